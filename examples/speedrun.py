"""Train a small network in eight epochs, with the recipe of Keller Jordan's CIFAR-10 speed record, airbench94_muon.

It takes CIFAR-10's binary files, or Fashion-MNIST padded to 32x32 and repeated over three channels. We have not had
CIFAR-10, so we claim nothing on it. --quick trains a narrow network on 200 pictures that come with the package.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from cifar10 import read as read_cifar10

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py import ops

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
EPOCHS, WHITENING_EPOCHS, WHITENING_SAMPLES = 8, 3, 5000


class Mean(L.Layer):
    """After a Dense layer, it makes that one's sums means."""

    class Config(L.Config):
        count: int

    def apply(self, ctx, x):
        return x / self.config.count


def network(widths, h):
    layers = [L.Conv(24, 2, name="whiten"), L.GELU()]
    for width in widths:
        for pooling in [L.MaxPool(2)], []:
            conv, norm = L.Conv(width, 3, padding="same", bias=False), L.BatchNorm(momentum=0.4, eps=1e-12)
            layers += [conv, *pooling, norm, L.GELU()]
    layers += [L.MaxPool(3), L.Flatten(), L.Dense(10, bias=False, name="head"), Mean(widths[-1])]
    net = gn.Network.chain((3, 32, 32), layers, handler=h)
    net.preprocess = gn.Preprocess(mean=MEAN, std=STD)
    for key, parameter in net.parameters().items():
        parameter.trainable = key.startswith(("conv", "head")) or key.endswith("bias")
    return net


def initialise(net, random):
    """Each convolution starts by passing its input on, in as many channels as that has."""
    state = {}
    for key, old in net.state_dict().items():
        if key.startswith("batchnorm"):
            state[key] = np.full(old.shape, float(key.endswith(("weight", "running_var"))))
            continue
        state[key] = new = random.uniform(-1, 1, old.shape) / np.sqrt(12 if key == "whiten.bias" else old[0].size)
        if key.startswith("conv"):
            channels = np.arange(new.shape[1])
            new[channels] = 0
            new[channels, channels, 1, 1] = 1
    state["head.weight"] /= state["head.weight"].std()
    net.load_state_dict(state)
    net["whiten"].bias.trainable = True


def patch_covariance(s, images):
    """Of all the 2x2 patches, once normalised."""
    x = (ops.cast(images, "float32") / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    patches = ops.concat([x[:, :, None, a : a + 31, b : b + 31] for a in (0, 1) for b in (0, 1)], 2)
    patches = ops.reshape(patches, (x.shape[0], 12, -1))
    return ops.reduce(patches @ ops.transpose(patches, (0, 2, 1)), "avg", 0, keepdims=False) / patches.shape[2]


def whitening(covariance):
    """Filters whose answers are uncorrelated and of equal variance, each with both signs."""
    variances, directions = np.linalg.eigh(np.asarray(covariance))
    filters = (directions / np.sqrt(variances + 5e-4)).T.reshape(12, 3, 2, 2)
    return np.concatenate([filters, -filters])


class Renormalising(gn.optimizers.Muon):
    """It keeps each filter at a mean length of 1, so that the rate alone says how far the filters turn."""

    def apply(self, ctx, weight, gradient):
        return super().apply(ctx, weight * (weight.shape[0] ** 0.5 / ops.reduce(weight, "norm2")), gradient)


def falling(peak, share=1):
    """In a line, to reach 0 after `share` of the run."""
    return lambda step, steps: peak * ops.maximum(1 - step / (share * steps), 0)


def optimizer(batch):
    def sgd(rate, share=1):
        """The recipe's rates are for the sum of a batch's losses, and ours is their mean."""
        return gn.optimizers.SGD(falling(rate * batch, share), momentum=0.85, nesterov=True, l2=2e-6 / rate)

    groups = {"*.bias": sgd(0.053), "whiten.bias": sgd(0.053, WHITENING_EPOCHS / EPOCHS), "head.*": sgd(0.67)}
    return Renormalising(falling(0.24), momentum=0.6, steps=3, weight_decay=0, groups=groups)


class FreezeWhitening(gn.Callback):
    """Its bias has stopped moving by then, and without it the backward pass ends a layer sooner."""

    def on_epoch_end(self, trainer, logs):
        trainer.net["whiten"].bias.trainable = logs["epoch"] < WHITENING_EPOCHS


class Race:
    """Its runs share their plans, so only the first waits for the compiler."""

    def __init__(self, train, test, *, widths=(64, 256, 256), batch=2000, backend="auto", precision="auto"):
        self.train, self.test, self.batch, h = train, test, batch, gn.Handler(backend, tf32=True)
        self.net, self.covariance = network(widths, h), gn.compile(patch_covariance, handler=h)
        self.trainer = gn.Trainer(
            self.net,
            gn.losses.CrossEntropy(label_smoothing=0.2),
            optimizer(batch),
            batch_size=batch,
            precision=precision,
            augment=[gn.augment.Flip(alternate=True), gn.augment.Crop(2, mode="reflect")],
        )

    def run(self, seed):
        """The accuracy, and the seconds of what the record times: whitening, the epochs and the last evaluation."""
        initialise(self.net, random := np.random.default_rng(seed))
        order = random.permutation(len(self.train))  # the trainer's own seed is part of its plans
        train = gn.data.Dataset(self.train.x[order], self.train.y[order], self.train.classes)
        start = time.perf_counter()
        self.net["whiten"].weight.value.copy_from(whitening(self.covariance(train.x[:WHITENING_SAMPLES])))
        seconds = [time.perf_counter() - start]
        history = self.trainer.fit(train, epochs=EPOCHS, callbacks=[FreezeWhitening()], progress=False)
        start = time.perf_counter()
        guesses = self.net.predict(
            self.test.x, batch_size=self.batch, views=6, precision=self.trainer.precision
        ).argmax(1)
        return np.mean(guesses == self.test.y), [*seconds, sum(history["seconds"]), time.perf_counter() - start]


def read(folder):
    if folder and any(Path(folder).glob("data_batch_*.bin")):
        return [read_cifar10(folder, name) for name in ("data_batch_*.bin", "test_batch.bin")]
    parts = [gn.data.load(folder, part=x) for x in ("train", "test")] if folder else gn.data.fashion_mnist(sample=True)
    return [gn.data.Dataset(np.pad(x.x, [(0, 0), (0, 0), (2, 2), (2, 2)]).repeat(3, 1), x.y, x.classes) for x in parts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?", help="cifar-10-batches-bin, or Fashion-MNIST's IDX files")
    source.add_argument("--quick", action="store_true")
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()

    train, test = read(args.folder)
    if args.quick:
        train, test = (gn.data.Dataset(*part[:200], part.classes) for part in (train, test))
    race, accuracies = Race(train, test, **({"widths": (24, 24, 32), "batch": 50} if args.quick else {})), []
    for seed in range(args.runs):
        accuracy, seconds = race.run(seed)
        accuracies.append(accuracy)
        print(f"Run {seed + 1}: {accuracy:.2%} in {sum(seconds):.2f} s" + ", with compiling" * (not seed))
    accuracy, baseline = statistics.mean(accuracies), np.mean(test.y == np.bincount(train.y).argmax())
    print(f"Mean test accuracy {accuracy:.2%}; always answering the commonest class gets {baseline:.1%}.")
    assert accuracy > 5 * baseline


if __name__ == "__main__":
    main()
