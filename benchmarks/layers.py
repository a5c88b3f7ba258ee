"""Layers called directly on the GPU, beside PyTorch: Reduce and Concat against a copy, and Conv's time on the host.

python -m benchmarks.layers
"""

import functools
import itertools
import statistics
import time

import numpy as np
import torch

import gocunets_py as gn
from gocunets_py import layers as L

SHAPE = (256, 64, 32, 32)
SETS = 3  # of operands, used in turn so that none is still in the cache
CALLS, RUNS = 30, 7
FORMATS = {"channels_first": torch.contiguous_format, "channels_last": torch.channels_last}


def median_microseconds(calls, wait, *, host_only=False, count=CALLS):
    def run():
        wait()
        start = time.perf_counter()
        for call in itertools.islice(itertools.cycle(calls), count):
            call()
        if not host_only:
            wait()
        return (time.perf_counter() - start) / count * 1e6

    run()
    return statistics.median(run() for _ in range(RUNS))


def torch_max(x, axes):
    """PyTorch gives indices along one axis only."""
    if axes == (0, 2, 3):
        return x.transpose(0, 1).flatten(1).max(1)
    return x.max(1) if axes == (1,) else x.flatten(2).max(2)


def bandwidth(h):
    arrays = [np.random.default_rng(seed).random(SHAPE, np.float32) for seed in range(SETS)]
    source = torch.empty(2**28, device="cuda").uniform_()
    target = torch.empty_like(source)
    peak = 2 * source.nbytes / median_microseconds([lambda: target.copy_(source)], torch.cuda.synchronize)
    print(f"A copy moves {peak / 1e6:.2f} TB/s, reads and writes together. Operands are {SHAPE} float32.")
    print(f"{'':44}{'us':>8}{'of copy':>9}{'PyTorch':>9}{'ratio':>8}")

    def compare(title, nbytes, ours, theirs):
        mine, peer = median_microseconds(ours, h.synchronize), median_microseconds(theirs, torch.cuda.synchronize)
        print(f"{title:44}{mine:8.1f}{nbytes / mine / peak:9.0%}{peer:9.1f}{mine / peer:7.2f}x")

    for layout, memory_format in FORMATS.items():
        volumes = [gn.Volume.from_numpy(h, array, layout=layout) for array in arrays]
        tensors = [torch.from_numpy(array).cuda().contiguous(memory_format=memory_format) for array in arrays]
        for (op, peer), axes in itertools.product(
            {"add": torch.sum, "max": torch_max}.items(), [(1,), (2, 3), (0, 2, 3)]
        ):
            layer = L.Reduce(op, axes, indices="uint32" if op == "max" else None)
            written = 4 * np.prod(layer.output_shape(SHAPE)) * (1 + (op == "max"))
            ours = [functools.partial(layer.forward, h, x) for x in volumes]
            theirs = [functools.partial(peer, x, axes) for x in tensors]
            compare(f"{layout} Reduce {op} {axes}", arrays[0].nbytes + written, ours, theirs)
        ours, theirs = functools.partial(L.Concat().forward, h, volumes), functools.partial(torch.cat, tensors, 1)
        compare(f"{layout} Concat", 2 * SETS * arrays[0].nbytes, [ours], [theirs])


def host_time(h):
    print("\nHost time of a warm Conv(16, 3) with a bias, on (8, 16, 16, 16) float32")
    array = np.random.default_rng(0).random((8, 16, 16, 16), np.float32)
    for layout, memory_format in FORMATS.items():
        x, tensor = gn.Volume.from_numpy(h, array, layout=layout), torch.from_numpy(array).cuda()
        ours = functools.partial(L.Conv(16, 3, padding=1).forward, h, x)
        module = torch.nn.Conv2d(16, 16, 3, padding=1).to("cuda", memory_format=memory_format)
        theirs = functools.partial(module, tensor.contiguous(memory_format=memory_format))
        mine = median_microseconds([ours], h.synchronize, host_only=True, count=100)
        peer = median_microseconds([theirs], torch.cuda.synchronize, host_only=True, count=100)
        print(f"{layout:44}{mine:8.1f}{'':9}{peer:9.1f}{mine / peer:7.2f}x")


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    with gn.Handler("cudnn") as handler:
        print(handler)
        bandwidth(handler)
        host_time(handler)
