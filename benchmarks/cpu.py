"""Times the cpu backend beside PyTorch, in float32, and prints the ratios.

python -m benchmarks.cpu step | predict | start | profile  [networks]

Each contender has a process of its own, so that its memory can be read. They take turns, on a quiet machine.
On a busy one, `taskset -c 0` gives each contender one thread, and times it by the processor time that it uses.
`predict` also times onnxruntime where that and `onnx` are installed.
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

import numpy as np

from .cpu_contenders import ONE_CORE, ours
from .networks import CPU_WORKLOADS

RUNS, PATIENCE = 5, 1000
BATCHES = {"resnet9": 64}
LAYOUTS = ["pytorch-first", "pytorch-last"]
FIRST_STEP = """
import time, numpy as np, gocunets_py as gn
net = gn.models.fashion_cnn((1, 28, 28), 10, handler=gn.Handler("cpu"))
trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3))
print(float(trainer.step(np.ones((128, 1, 28, 28), "float32"), np.zeros(128, int))), time.process_time(), flush=True)
"""


def data(name, batch=None):
    pixels, labels = CPU_WORKLOADS[name].data(batch or BATCHES.get(name, CPU_WORKLOADS[name].batch))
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
    others = ["onnxruntime"] * all(map(importlib.util.find_spec, ["onnx", "onnxruntime"]))
    print("network         batch   ours ms  PyTorch ms  ratio" + "  onnxruntime ms  ratio" * len(others))
    for name in names:
        for batch in (1, 256):
            results = measure("predict", name, ["ours", *LAYOUTS, *others], batch)
            times = {who: figures["seconds"] * 1e3 for who, figures in results.items()}
            mine, peer = times["ours"], min(times[layout] for layout in LAYOUTS)
            line = f"{name:15}{batch:6}{mine:10.3f}{peer:12.3f}{mine / peer:7.2f}"
            print(line + "".join(f"{times[who]:16.3f}{mine / times[who]:7.2f}" for who in others), flush=True)


def start(_):
    """From starting Python to the first loss of fashion-cnn, with an empty cache and then with a full one."""
    seconds = {"cold": [], "warm": []}
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as folder:
            for times in seconds.values():
                environment = os.environ | {"XDG_CACHE_HOME": folder}
                began = time.perf_counter()
                with subprocess.Popen([sys.executable, "-c", FIRST_STEP], stdout=subprocess.PIPE, env=environment) as p:
                    _, busy = map(float, p.stdout.readline().split())
                    times.append(busy if ONE_CORE else time.perf_counter() - began)
    print(", ".join(f"{cache} {statistics.median(times):.2f} s" for cache, times in seconds.items()))


def profile(names):
    """Each task of one training step."""
    from gocunets_py.backends.cpu.backend import CpuExecutable

    calls, run = [], CpuExecutable.run
    CpuExecutable.run = lambda *call: (calls.append(call), run(*call))
    for name in names:
        work, _ = ours(name, *data(name), training=True)
        work()
        executable, pointers, workspace = calls[-1]
        seconds = executable.profile(pointers, workspace)
        print(f"{name}: {sum(seconds) * 1e3:.2f} ms in {len(seconds)} tasks")
        for task, time_taken in zip(executable.tasks, seconds):
            print(f"{time_taken * 1e3:9.3f} ms  {task.kernel.name}")


def main():
    modes = {mode.__name__: mode for mode in (step, predict, start, profile)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("networks", nargs="*", default=list(CPU_WORKLOADS), help=", ".join(CPU_WORKLOADS))
    arguments = parser.parse_args()
    modes[arguments.mode](arguments.networks)


if __name__ == "__main__":
    main()
