"""Times the cpu backend beside PyTorch, in float32, and prints the ratios.

python -m benchmarks.cpu step | predict | compare | start | profile  [networks]

Contenders take turns, on a quiet machine. In `step` and `predict` each has a process, so that its memory can be read.
On a busy one, `taskset -c 0` gives each contender one thread, and times it by the processor time that it uses.
Predictions are also timed in onnxruntime where that and `onnx` are installed.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from gocunets_py.support.quota import usable_cores

from .cpu_contenders import ONE_CORE, onnxruntime, ours, pytorch
from .networks import CPU_BACKBONES, CPU_WORKLOADS

RUNS, PATIENCE = 5, 1000
BATCHES = {"resnet9": 64}
LAYOUTS = ["pytorch-first", "pytorch-last"]
NETWORKS = CPU_WORKLOADS | CPU_BACKBONES
HAS_ONNX = all(map(importlib.util.find_spec, ["onnx", "onnxruntime"]))
FIRST_STEP = """
import sys, time
from benchmarks.cpu import data, ours
work, _ = ours(sys.argv[1], *data(sys.argv[1]), training=True)
clock = time.process_time if len(sys.argv) > 2 else time.perf_counter
began = clock()
work()
print(clock() - began, time.process_time(), flush=True)
"""


def data(name, batch=None):
    pixels, labels = NETWORKS[name].data(batch or BATCHES.get(name, NETWORKS[name].batch))
    return pixels / np.float32(255), labels


def busy_seconds():
    """Of all cores together, where the system tells and it matters."""
    if ONE_CORE or not (stat := Path("/proc/stat")).exists():
        return 0
    user, nice, system = map(int, stat.read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def undisturbed(process):
    """One run. Another program on the same cores slows PyTorch many times over, so such a run is repeated."""
    for _ in range(PATIENCE):
        before = busy_seconds()
        time.sleep(0.2)  # the last contender's threads may still be spinning
        if busy_seconds() - before > 0.1:
            continue
        before = busy_seconds()
        print(file=process.stdin, flush=True)
        figures = json.loads(process.stdout.readline())
        if busy_seconds() - before < 1.05 * figures["busy"] + 0.03:
            return figures
    sys.exit("Other programs keep this machine too busy for a fair comparison.")


def measure(mode, name, contenders, batch=None):
    """Each contender's figures, with the median of its runs as `seconds`."""
    processes, figures = {}, {contender: [] for contender in contenders}
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, *data(name, batch))
        for contender in contenders:
            command = [sys.executable, "-m", "benchmarks.cpu_contenders", contender, mode, name, file.name]
            processes[contender] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            if not processes[contender].stdout.readline():
                sys.exit(f"{contender} failed on {name}.")
    for _ in range(RUNS):
        for contender, process in processes.items():
            figures[contender].append(undisturbed(process))
    for process in processes.values():
        process.communicate()
    return {who: runs[-1] | {"seconds": statistics.median(r["seconds"] for r in runs)} for who, runs in figures.items()}


def step(names):
    print("network          ours ms  PyTorch ms  ratio  ours MiB  PyTorch MiB  ratio  GFLOP/s  peak  speed-up  peak's")
    scaled = ["ours", "peak"] if ONE_CORE else ["ours", "ours-alone", "peak", "peak-alone"]
    for name in names:
        results = measure("step", name, [*scaled, *LAYOUTS])
        mine, peer = results["ours"]["seconds"] * 1e3, min(results[layout]["seconds"] for layout in LAYOUTS) * 1e3
        held, least = results["ours"]["mebibytes"], min(results[layout]["mebibytes"] for layout in LAYOUTS)
        rate = {who: r.get("flops", 0) / r["seconds"] / 1e9 for who, r in results.items()}
        print(
            f"{name:15}{mine:9.1f}{peer:12.1f}{mine / peer:7.2f}{held:10.0f}{least:13.0f}{held / least:7.2f}"
            f"{rate['ours']:9.0f}{rate['peak']:6.0f}"
            + "".join(f"{rate[who] / rate.get(f'{who}-alone', rate[who]):9.2f}" for who in ("ours", "peak")),
            flush=True,
        )
    print(results["ours"]["device"])


def predict(names):
    others = ["onnxruntime"] * HAS_ONNX
    print("network         batch   ours ms  PyTorch ms  ratio" + "  onnxruntime ms  ratio" * len(others))
    for name in names:
        for batch in (1, 256):
            results = measure("predict", name, ["ours", *LAYOUTS, *others], batch)
            times = {who: figures["seconds"] * 1e3 for who, figures in results.items()}
            mine, peer = times["ours"], min(times[layout] for layout in LAYOUTS)
            line = f"{name:15}{batch:6}{mine:10.3f}{peer:12.3f}{mine / peer:7.2f}"
            print(line + "".join(f"{times[who]:16.3f}{mine / times[who]:7.2f}" for who in others), flush=True)


def in_turns(*works, seconds=0.15):
    """Each one's median milliseconds a call."""
    clock, times = time.process_time if ONE_CORE else time.perf_counter, [[] for _ in works]
    for work in works * 2:
        work()
    for _ in range(3):
        for work, taken in zip(works, times):
            time.sleep(0.06)  # until the last one's threads have stopped spinning
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                began = clock()
                work()
                taken.append(clock() - began)
    return [statistics.median(taken) * 1e3 for taken in times]


def compare(names, kernels=0):
    """With `kernels`, it lists the step's slowest in place of timing a prediction."""
    import torch

    torch.set_num_threads(usable_cores())
    predicts = HAS_ONNX and not kernels
    print("network             ours ms  PyTorch ms  ratio" + "  one sample  onnxruntime  ratio" * predicts)
    for name in names:
        x, labels = data(name)
        work, figures = ours(name, x, labels, training=True)
        mine, peer = in_turns(work, pytorch(name, x, labels, training=True, channels_last=True)[0])
        print(f"{name:19}{mine:8.1f}{peer:12.1f}{mine / peer:7.2f}", end="", flush=True)
        if predicts:
            mine, peer = in_turns(ours(name, x[:1], labels, training=False)[0], onnxruntime(name, x[:1])[0])
            print(f"{mine:12.2f}{peer:13.2f}{mine / peer:7.2f}", end="")
        print(flush=True)
        if kernels:
            print_tasks(work, kernels)
    print(figures["device"])


def start(names):
    """Seconds for the first step, and from starting Python to its end, with an empty cache and then with a full one."""
    print("network             cold step  process  warm step  process")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name:19}", end="")
            for _ in ("cold", "warm"):
                command, began = [sys.executable, "-c", FIRST_STEP, name, *["busy"] * ONE_CORE], time.perf_counter()
                with subprocess.Popen(
                    command, stdout=subprocess.PIPE, env=os.environ | {"XDG_CACHE_HOME": folder}
                ) as p:
                    step, busy = map(float, p.stdout.readline().split())
                    print(f"{step:10.1f}{busy if ONE_CORE else time.perf_counter() - began:9.1f}", end=" ")
            print(flush=True)


def print_tasks(work, most=None):
    """The tasks of the last program that `work` runs: all in their order, or the `most` that take longest."""
    from gocunets_py.backends.cpu.backend import CpuExecutable

    with mock.patch.object(CpuExecutable, "run", autospec=True, side_effect=CpuExecutable.run) as run:
        work()
    executable, pointers, workspace = run.call_args.args
    timed = list(zip(executable.profile(pointers, workspace, 3), executable.tasks))
    print(f"  {sum(seconds for seconds, _ in timed) * 1e3:.2f} ms in {len(timed)} tasks")
    for seconds, task in sorted(timed, key=lambda pair: -pair[0])[:most] if most else timed:
        items = [stage.items for stage in task.kernel.stages[:4]]
        print(f"{seconds * 1e3:9.3f} ms  {task.kernel.name}, {task.kernel.cycles / 1e6:.1f}M cycles, items {items}")


def profile(names):
    """Each task of one training step."""
    for name in names:
        print(name)
        print_tasks(ours(name, *data(name), training=True)[0])


def main():
    modes = {mode.__name__: mode for mode in (step, predict, compare, start, profile)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("networks", nargs="*", help=", ".join(NETWORKS))
    parser.add_argument("--kernels", type=int, default=0, help="with compare: list this many of the slowest")
    arguments = parser.parse_args()
    if arguments.mode == "compare":
        compare(arguments.networks or NETWORKS, arguments.kernels)
    else:
        modes[arguments.mode](arguments.networks or CPU_WORKLOADS)


if __name__ == "__main__":
    main()
