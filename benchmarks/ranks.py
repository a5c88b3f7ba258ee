"""Times an epoch of `fit` on one-thread ranks against one such process, at the same global batch.

python -m benchmarks.ranks [network] [--ranks 2] [--steps 8] [--rounds 5]

Each round times both, so that a drifting machine slows them alike. The ranks start on this machine, under
`mpiexec.gforker` from PyPI's `mpich`. It exits with 1 if they reach less than 80% of a perfect speed-up.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

import gocunets_py as gn
from gocunets_py.trainers.mpi import world

from .networks import WORKLOADS

LEAST_EFFICIENCY = 0.8


def measure(args):
    ranks, workload, h = world(), WORKLOADS[args.network], gn.Handler("cpu", threads=1)
    alone, shared = (
        gn.Trainer(workload.build(h), gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), **options)
        for options in ({"batch_size": workload.batch}, {"batch_size": workload.batch, "distributed": True})
    )
    data = workload.data(args.steps * workload.batch)

    def step_seconds(trainer):
        return trainer.fit(data, epochs=1, progress=False)["seconds"][0] / args.steps

    rounds = [
        (ranks.from_first("a round", lambda: step_seconds(alone)), step_seconds(shared)) for _ in range(args.rounds + 1)
    ][1:]  # the first compiles
    if ranks.rank:
        return 0
    ones, manys = zip(*rounds)
    ratios = sorted(one / many for one, many in rounds)
    nbytes = sum(array.nbytes for array in shared.net.state_dict().values())
    print(f"{args.network}, batch {workload.batch}, {nbytes / 1e6:.2f} MB summed each step; {h}")
    for name, seconds in (("one process", ones), (f"{ranks.size} ranks", manys)):
        print(f"{name:12} median {1e3 * statistics.median(seconds):7.1f} ms a step, best {1e3 * min(seconds):7.1f}")
    print(f"speed-up     median {statistics.median(ratios):.2f}, rounds from {ratios[0]:.2f} to {ratios[-1]:.2f}")
    return int(statistics.median(ratios) < LEAST_EFFICIENCY * ranks.size)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network", nargs="?", default="resnet20", choices=WORKLOADS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)
    if (args := parser.parse_args()).launched:
        return measure(args)
    launcher = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", str(args.ranks)]
    command = [*launcher, sys.executable, "-m", "benchmarks.ranks", *sys.argv[1:], "--launched"]
    return subprocess.run(command, env=os.environ | {"UCX_TLS": "self,sm"}).returncode  # shared memory, no sockets


if __name__ == "__main__":
    sys.exit(main())
