"""A Wasserstein GAN on Fashion-MNIST. Its gradient penalty differentiates a gradient, inside one compiled step."""

import numpy as np
from _generated import arguments, judge

import gocunets_py as gn
from gocunets_py import layers as L

BATCH, CODE, CRITIC_UPDATES = 32, 32, 3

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
        *(L.Conv(32, 4, stride=2, padding=1), L.GroupNorm(1), L.LeakyReLU(0.2)),
        *(L.Flatten(), L.Dense(1)),
    ],
)
generator_optimizer, critic_optimizer = (gn.optimizers.Adam(rate, betas=(0.5, 0.9)) for rate in (3e-3, 2e-3))


def mean(x):
    return gn.ops.reduce(x, "avg", keepdims=False)


@gn.compile
def step(s, batches):
    for pixels in batches:
        real, fake = pixels / 255, gn.ops.stop_gradient(s(generator, s.normal((BATCH, CODE))))
        between = fake + s.random((BATCH, 1, 1, 1)) * (real - fake)
        slope = s.grad(gn.ops.reduce(s(critic, between), "add"), between)
        penalty = mean((gn.ops.sqrt(gn.ops.reduce(slope**2, "add", (1, 2, 3)) + 1e-12) - 1) ** 2)
        gap = mean(s(critic, real)) - mean(s(critic, fake))
        s.update(critic_optimizer, s.grad(10 * penalty - gap, critic))
    score = mean(s(critic, s(generator, s.normal((BATCH, CODE)))))
    s.update(generator_optimizer, s.grad(-score, generator))
    return gap, penalty


random = np.random.default_rng(0)
for number in range(1, (150 if args.quick else 5000) + 1):
    gap, penalty = step(train.x[random.integers(len(train), size=(CRITIC_UPDATES, BATCH))])
    if number % 75 == 0:
        print(f"step {number}  the critic's gap {gap:.3f}  penalty {penalty:.3f}")
assert judge(generator.predict, CODE, train, test, args.out) < 0.5
