"""Times an epoch of `fit` on one-thread ranks against one such process, at the same global batch.

python -m benchmarks.ranks [network] [--ranks 2] [--steps 8] [--rounds 5]

Each round times both, so that a drifting machine slows them alike. The ranks start on this machine, under
`mpiexec.gforker` from PyPI's `mpich`. It exits with 1 if they reach less than 80% of a perfect speed-up by the clock.
Processor time is the busiest rank's, with its spinning in the sum. It says more on a machine that has other work.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gocunets_py as gn
from gocunets_py.trainers.distributed.mpi import world

from .networks import WORKLOADS

LEAST_EFFICIENCY = 0.8
CLOCKS = {"by the clock": time.perf_counter, "processor time": time.process_time}


def measure(args):
    ranks, workload, h = world(), WORKLOADS[args.network], gn.Handler("cpu", threads=1)
    alone, shared = (
        gn.Trainer(workload.build(h), gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), **options)
        for options in ({"batch_size": workload.batch}, {"batch_size": workload.batch, "distributed": True})
    )
    data = workload.data(args.steps * workload.batch)

    def step_seconds(trainer):
        began = [clock() for clock in CLOCKS.values()]
        trainer.fit(data, epochs=1, progress=False)
        return [(clock() - start) / args.steps for clock, start in zip(CLOCKS.values(), began)]

    def one_round():
        one = ranks.from_first("a round", lambda: step_seconds(alone))
        return one, np.max(ranks.gather("a round", step_seconds(shared)), axis=0)

    one_round()  # it compiles
    ones, manys = np.transpose([one_round() for _ in range(args.rounds)], (1, 2, 0))
    if ranks.rank:
        return 0
    nbytes = sum(array.nbytes for array in shared.net.state_dict().values())
    print(f"{args.network}, batch {workload.batch}, {nbytes / 1e6:.2f} MB summed each step; {h}")
    print(f"{'median ms a step':18}{'one process':>12}{f'{ranks.size} ranks':>10}  speed-up (least to most)")
    for name, one, many in zip(CLOCKS, ones, manys):
        least, median, most = np.percentile(one / many, [0, 50, 100])
        times = f"{1e3 * np.median(one):12.1f}{1e3 * np.median(many):10.1f}"
        print(f"{name:18}{times}  {median:.2f} ({least:.2f} to {most:.2f})")
    return int(np.median(ones[0] / manys[0]) < LEAST_EFFICIENCY * ranks.size)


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
