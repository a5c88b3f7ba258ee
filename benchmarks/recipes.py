"""What a recipe adds to a step, as the time of `fit`'s epochs beside those of plain Adam with no augmentation.

python -m benchmarks.recipes [--backend cpu] [--steps 100] [--size 224]
"""

import argparse
import statistics

import numpy as np

import gocunets_py as gn
from gocunets_py import augment

from .networks import WORKLOADS

ROUNDS = 5


class Lion(gn.optimizers.Optimizer):
    def apply(self, ctx, weight, gradient):
        mean = ctx.state("mean", weight.shape)
        ctx.update(mean, 0.99 * mean + 0.01 * gradient)
        return weight - ctx.rate * gn.ops.sign(0.9 * mean + 0.1 * gradient)


def compare(title, steps, cases):
    """Each case is a trainer and its data. They take turns, so that a drifting machine slows all alike."""
    seconds = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (trainer, data) in cases.items():
            seconds[name].append(trainer.fit(data, epochs=2, progress=False)["seconds"][1])
    plain = statistics.median(next(iter(seconds.values())))
    print(title)
    for name, times in seconds.items():
        middle = statistics.median(times)
        print(f"  {name:44}{1000 * middle / steps:9.3f} ms{middle / plain:8.3f}x", flush=True)


def optimizers(h, args):
    workload = WORKLOADS["resnet20"]
    data, schedule = workload.data(args.steps * workload.batch), gn.schedules.Cosine(1e-4)
    groups = {"*.weight": {"l2": 5e-4}, "*.bias": {"rate_scale": 2}, "*1.*": {"rate_scale": 0.1}}

    def case(optimizer, **options):
        return gn.Trainer(
            workload.build(h), gn.losses.CrossEntropy(), optimizer, batch_size=workload.batch, **options
        ), data

    cases = {"Adam": case(gn.optimizers.Adam(1e-3))}
    cases["Lion, with a schedule, groups and ema"] = case(Lion(schedule, groups=groups), ema=0.999)
    compare(f"resnet20, batch {workload.batch}", args.steps, cases)


def augmentations(h, args):
    net, count = gn.models.backbone("resnet18", (3, args.size, args.size), 10, handler=h), args.steps * args.batch // 2
    photo = [augment.ResizedCrop(), augment.Flip(), augment.ColorJitter(0.2, 0.2, 0.2)]
    more = [*photo[:2], augment.Affine(degrees=10), augment.ColorJitter(0.2, 0.2, 0.2, 0.05), augment.CutMix(1)]
    plain, larger = (
        (
            np.random.default_rng(0).integers(256, size=(count, n, n, 3), dtype=np.uint8).transpose(0, 3, 1, 2),
            np.arange(count) % 10,
        )
        for n in (args.size, args.size * 8 // 7)
    )

    def case(steps, data):
        return gn.Trainer(
            net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-4), batch_size=args.batch, augment=steps
        ), data

    cases = {"None": case([], plain), "ResizedCrop, Flip, ColorJitter": case(photo, larger)}
    cases["Those, with Affine, hue and CutMix"] = case(more, larger)
    compare(f"ResNet-18 at {args.size}, batch {args.batch}", count / args.batch, cases)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["optimizers", "augmentations"])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=64, help="ResNet-18's")
    arguments = parser.parse_args()
    with gn.Handler(arguments.backend) as handler:
        for part in optimizers, augmentations:
            if arguments.only in (None, part.__name__):
                part(handler, arguments)
        print(handler)
