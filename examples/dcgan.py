"""A DCGAN on Fashion-MNIST: two networks and two optimizers in one step, which a Trainer runs."""

from _generated import arguments, judge

import gocunets_py as gn
from gocunets_py import layers as L

CODE = 32

args = arguments(__doc__)
train, test = gn.data.fashion_mnist(sample=args.quick)
generator = gn.Network.chain(
    (CODE,),
    [
        *(L.Dense(32 * 7 * 7, bias=False), L.Reshape((32, 7, 7)), L.BatchNorm(), L.ReLU()),
        *(L.ConvTranspose(16, 4, stride=2, padding=1, bias=False), L.BatchNorm(), L.ReLU()),
        *(L.ConvTranspose(1, 4, stride=2, padding=1), L.Sigmoid()),
    ],
)
critic = gn.Network.chain(
    (1, 28, 28),
    [
        *(L.Conv(16, 4, stride=2, padding=1), L.LeakyReLU(0.2)),
        *(L.Conv(32, 4, stride=2, padding=1, bias=False), L.BatchNorm(), L.LeakyReLU(0.2)),
        *(L.Flatten(), L.Dense(1)),
    ],
)
generator_optimizer, critic_optimizer = (gn.optimizers.Adam(rate, betas=(0.5, 0.999)) for rate in (2e-3, 5e-4))
bce = gn.losses.BinaryCrossEntropy()


def step(s, real, _):
    fake = s(generator, s.normal((real.shape[0], CODE)))
    critic_loss = s(bce, s(critic, real), 1) + s(bce, s(critic, gn.ops.stop_gradient(fake)), 0)
    s.update(critic_optimizer, s.grad(critic_loss, critic))
    generator_loss = s(bce, s(critic, fake), 1)  # by the critic that has just been updated
    s.update(generator_optimizer, s.grad(generator_loss, generator))
    return {"critic": critic_loss, "generator": generator_loss}


trainer = gn.Trainer.from_step(step, {"generator": generator, "critic": critic}, batch_size=64)
trainer.fit(train.x, epochs=(25_000 if args.quick else 300_000) // len(train))
assert judge(generator.predict, CODE, train, test, args.out) < 0.5
