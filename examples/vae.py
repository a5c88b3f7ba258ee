"""A variational autoencoder on Fashion-MNIST: two networks under one optimizer, with a draw between them."""

import numpy as np
from _generated import arguments, judge

import gocunets_py as gn
from gocunets_py import layers as L

CODE = 8

args = arguments(__doc__)
train, test = gn.data.fashion_mnist(sample=args.quick)
x = gn.Input((1, 28, 28))
features = L.ReLU()(L.Dense(256)(L.Flatten()(x)))
encoder = gn.Network(x, [L.Dense(CODE)(features), L.Dense(CODE)(features)])
decoder = gn.Network.chain((CODE,), [L.Dense(256), L.ReLU(), L.Dense(28 * 28), L.Reshape((1, 28, 28)), L.Sigmoid()])
optimizer, bce = gn.optimizers.Adam(gn.schedules.OneCycle(3e-3)), gn.losses.BinaryCrossEntropy()


def step(s, images, _):
    """Both figures are in nats an image."""
    mean, log_variance = s(encoder, images)
    code = mean + gn.ops.exp(log_variance / 2) * s.normal(mean.shape)
    divergence = gn.ops.reduce(mean**2 + gn.ops.exp(log_variance) - log_variance - 1, "avg") * CODE / 2
    loss = s(bce, s(decoder, code), images) * 28 * 28 + divergence
    s.update(optimizer, s.grad(loss, [encoder, decoder]))
    return {"loss": loss, "divergence": divergence}


trainer = gn.Trainer.from_step(step, {"encoder": encoder, "decoder": decoder}, batch_size=64)
found = trainer.fit(train.x, epochs=6 if args.quick else 30, validation=test.x)["val_loss"][-1]
shares, held_out = np.clip(train.x.mean(0) / 255, 1e-3, 1), test.x / 255
baseline = -(held_out * np.log(shares) + (1 - held_out) * np.log1p(-shares)).sum() / len(held_out)
print(f"A test image takes at most {found:.0f} nats; under the mean image it takes {baseline:.0f}.")
assert found < 0.8 * baseline
judge(decoder.predict, CODE, train, test, args.out)
