"""Races examples/speedrun.py against the CIFAR-10 speed record's own script, on the same pictures.

python -m benchmarks.speedrun FOLDER [--only ours cold peer] [--peer airbench94_muon.py] [--explain]

"ours" and "peer" give the median seconds and the mean accuracy of seven runs, after a warm-up that compiles. Both time
the whitening, the epochs and the evaluation with views. "cold" is the example's whole process, with an empty cache.
The peer's script comes from github.com/KellerJordan/cifar10-airbench, and needs a GPU and torchvision.
"""

import argparse
import contextlib
import importlib
import io
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
speedrun = importlib.import_module("speedrun")


def race(name, run, count):
    """`run(seed)` gives an accuracy, and the seconds of the timed parts."""
    start = time.perf_counter()
    run(count)
    warm_up = time.perf_counter() - start
    accuracies, parts = zip(*map(run, range(count)))
    seconds, each = statistics.median(map(sum, parts)), " + ".join(f"{x:.3f}" for x in np.median(parts, 0))
    accuracy = f"{np.mean(accuracies):.2%} +- {np.std(accuracies, ddof=1):.2%}"
    print(f"{name}: {seconds:.3f} s ({each}), {accuracy}, after {warm_up:.1f} s of warm-up", flush=True)
    return seconds


def ours(args, parts):
    small = {"widths": (24, 24, 32), "batch": 50} if args.samples else {}
    contender = speedrun.Race(*parts, backend=args.backend, precision=args.precision, **small)
    seconds = race("ours", contender.run, args.runs)
    print(contender.trainer.explain() if args.explain else contender.net.handler)
    return seconds


def cold(args, parts):
    with tempfile.TemporaryDirectory() as cache:
        caches = dict.fromkeys(("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR"), cache)
        command, start = (
            [sys.executable, EXAMPLES / "speedrun.py", "--quick" if args.samples else args.folder],
            time.perf_counter(),
        )
        subprocess.run(command, env=os.environ | caches, check=True)
        print(f"cold: {time.perf_counter() - start:.1f} s for the whole process", flush=True)


def peer(args, parts):
    """The script reads its data from ./cifar10, and prints its timer's total as the last cell of a table."""
    torch, script = importlib.import_module("torch"), str(Path(args.peer).resolve())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("cifar10").mkdir()
        for name, part in zip(("train", "test"), parts):
            images, labels = torch.tensor(np.ascontiguousarray(np.moveaxis(part.x, 1, -1))), torch.tensor(part.y).long()
            torch.save({"images": images, "labels": labels, "classes": part.classes}, f"cifar10/{name}.pt")
        sys.argv = [script]
        names = runpy.run_path(script)
        model = names["CifarNet"]().to("cuda", memory_format=torch.channels_last)
        model.compile(mode="max-autotune")

        def run(seed):
            torch.manual_seed(seed)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                accuracy = names["main"](seed, model)
            return accuracy, [float(printed.getvalue().rsplit("|", 2)[1])]

        return race("peer", run, args.runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="CIFAR-10's binary files, or Fashion-MNIST's IDX files")
    parser.add_argument("--only", nargs="+", choices=["ours", "cold", "peer"], default=["cold", "ours", "peer"])
    parser.add_argument("--peer", metavar="SCRIPT")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto", help="ours; the peer's is float16")
    parser.add_argument("--samples", type=int, help="only this many, and a narrow network, to try the benchmark itself")
    parser.add_argument("--explain", action="store_true", help="also list the launches of our step")
    arguments = parser.parse_args()
    if "peer" in arguments.only and not arguments.peer:
        parser.error("give --peer SCRIPT, or --only ours cold")
    data = [
        speedrun.gn.data.Dataset(*part[: arguments.samples], part.classes) for part in speedrun.read(arguments.folder)
    ]
    found = {name: globals()[name](arguments, data) for name in arguments.only}
    if {"ours", "peer"} <= found.keys():
        print(f"ours / peer: {found['ours'] / found['peer']:.2f}")
