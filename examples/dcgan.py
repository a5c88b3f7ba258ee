"""A DCGAN on Fashion-MNIST: two networks and two optimizers, in a loop of your own."""

import argparse

import numpy as np

import gocunets_py as gn
from gocunets_py import layers as L

BATCH, CODE = 64, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--quick", action="store_true", help="a few hundred steps on the sample that ships with the package"
)
parser.add_argument("--out", help="an npy file for 1,000 generated images")
args = parser.parse_args()

train, test = gn.data.fashion_mnist(sample=args.quick)
h, random = gn.Handler(), np.random.default_rng(0)
generator = gn.Network.chain(
    (CODE,),
    [
        *(L.Dense(32 * 7 * 7, bias=False), L.Reshape((32, 7, 7)), L.BatchNorm(), L.ReLU()),
        *(L.ConvTranspose(16, 4, stride=2, padding=1, bias=False), L.BatchNorm(), L.ReLU()),
        *(L.ConvTranspose(1, 4, stride=2, padding=1), L.Sigmoid()),
    ],
    handler=h,
)
critic = gn.Network.chain(
    (1, 28, 28),
    [
        *(L.Conv(16, 4, stride=2, padding=1), L.LeakyReLU(0.2)),
        *(L.Conv(32, 4, stride=2, padding=1, bias=False), L.BatchNorm(), L.LeakyReLU(0.2)),
        *(L.Flatten(), L.Dense(1)),
    ],
    handler=h,
)
generator_optimizer, critic_optimizer = (gn.optimizers.Adam(rate, betas=(0.5, 0.999)) for rate in (2e-3, 5e-4))
loss = gn.losses.BinaryCrossEntropy()
as_real, as_fake = (gn.Volume.from_numpy(h, np.full((BATCH, 1), target), dtype="float32") for target in (1, 0))


def judge(images, verdict, **options):
    """Runs the critic both ways, and gives the loss and the images' gradient."""
    value, gradient = loss.value_and_grad(h, critic.forward(images), verdict)
    return value, critic.backward(gradient, **options)


for step in range(1, (400 if args.quick else 5000) + 1):
    real = gn.Volume.from_numpy(h, train.x[random.integers(len(train), size=BATCH)] / 255, dtype="float32")
    fake = generator.forward(gn.Volume.from_numpy(h, random.standard_normal((BATCH, CODE), np.float32)))
    real_loss, _ = judge(real, as_real)
    fake_loss, _ = judge(fake, as_fake, accumulate=True)
    critic_optimizer.step(critic.parameters())
    generator_loss, gradient = judge(fake, as_real, weights=False)
    generator.backward(gradient)
    generator_optimizer.step(generator.parameters())
    if step % 200 == 0:
        print(f"step {step}  critic's loss {float(real_loss) + float(fake_loss):.3f}  generator's {generator_loss:.3f}")


def distance(a, b):
    """How far apart two sets of images lie: the mean gap between their sorted shadows on 200 random lines."""
    lines = np.random.default_rng(1).normal(0, 1 / 28, (28 * 28, 200))
    shadows = [np.sort(images.reshape(len(images), -1) @ lines, axis=0) for images in (a, b)]
    return np.abs(shadows[0] - shadows[1]).mean()


made, held_out = generator.predict(random.standard_normal((1000, CODE))), test.x[:1000] / 255
if args.out:
    np.save(args.out, made)
mean_image = np.broadcast_to(train.x.mean(0) / 255, made.shape)
found, baseline, floor = (distance(images, held_out) for images in (made, mean_image, train.x[:1000] / 255))
print(f"Distance from test images {found:.3f}; the mean image is at {baseline:.3f}, and real images at {floor:.3f}.")
assert found < 0.5 * baseline
