"""Lists the kernels of a replayed training step on the GPU, with their times. PyTorch's profiler records them.

python -m benchmarks.kernels resnet20
"""

import argparse
import statistics
from collections import Counter

import torch

import gocunets_py as gn

from .networks import GPU_WORKLOADS

STEPS = 12


def record(trainer, data):
    """One list of (name, stream, start, end) a step, in microseconds from that step's start."""
    trainer.fit(data, epochs=1, progress=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trainer.fit(data, epochs=1, progress=False)
    steps = {}
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            steps.setdefault(event.correlation_id(), []).append(event)
    whole = [sorted(step, key=lambda event: event.start_ns()) for step in steps.values() if len(step) > 3]
    return [
        [
            (e.name(), e.device_resource_id(), *((t - step[0].start_ns()) / 1e3 for t in (e.start_ns(), e.end_ns())))
            for e in step
        ]
        for step in whole
    ]


def report(name, steps):
    step = sorted(steps, key=lambda step: max(end for *_, end in step))[len(steps) // 2]
    print(f"\n{name}: {len(step)} kernels, {max(end for *_, end in step):.1f} us under the profiler")
    print("   start  length  stream  kernel")
    totals, streams = Counter(), list(dict.fromkeys(stream for _, stream, *_ in step))
    for kernel, stream, start, end in step:
        print(f"{start:8.1f}{end - start:8.1f}{streams.index(stream):8}  {kernel[:90]}")
        kind = next(
            (
                kind
                for kind in ("map", "reduce", "forward", "backward_data", "backward_weights")
                if kernel.startswith(kind)
            ),
            "",
        )
        totals[kind or "libraries"] += end - start
    print("  ".join(f"{kind} {total:.0f} us" for kind, total in totals.most_common()))
    print(f"median kernel {statistics.median(end - start for *_, start, end in step):.1f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+", choices=GPU_WORKLOADS)
    for name in parser.parse_args().networks:
        workload = GPU_WORKLOADS[name]
        with gn.Handler("cudnn") as h:
            report(name, record(workload.trainer(h), workload.data(STEPS * workload.batch)))


if __name__ == "__main__":
    main()
