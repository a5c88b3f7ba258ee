"""Times a training step on the GPU beside `torch.compile` with a CUDA graph, and prints the ratios.

python -m benchmarks.steps [networks] [--autotune fashion-cnn] [--no-peers]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from .networks import GPU_WORKLOADS, WORKLOADS


def measure(names, contender):
    """All get ready together, because compiling is slow. Then each is timed alone."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "benchmarks.contenders"]
    processes = {name: subprocess.Popen([*command, name, contender], **pipes) for name in names}
    ready = [name for name, process in processes.items() if process.stdout.readline()]
    for name in ready:
        print(file=processes[name].stdin, flush=True)
        if answer := processes[name].stdout.readline():
            yield name, json.loads(answer)
    for process in processes.values():
        process.stdin.close()
    for process in processes.values():
        process.wait()


def line(name, contender, figures, mine):
    text = f"{name:20}{contender:10}{figures['milliseconds']:9.4f}{figures['mebibytes']:8.0f}"
    if contender == "ours" or not mine:
        return text
    return text + "".join(f"{mine[key] / figures[key]:11.2f}x" for key in ("milliseconds", "mebibytes"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(WORKLOADS), help=", ".join(GPU_WORKLOADS))
    parser.add_argument("--autotune", nargs="+", default=[], help="also try max-autotune on these; it takes minutes")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--save", type=Path, help="a JSON file for the figures, which chart.py can draw")
    arguments = parser.parse_args()
    stages = {"ours": arguments.networks}
    if not arguments.no_peers:
        stages |= {"compile": arguments.networks, "autotune": arguments.autotune}

    # Each figure is shown and saved as it comes, so a run that is cut short keeps those that it has.
    results = {}
    print(f"{'network':20}{'contender':10}{'ms':>9}{'MiB':>8}{'our time':>12}{'our memory':>12}")
    for contender, names in stages.items():
        for name, figures in measure(names, contender):
            results[name, contender] = figures
            print(line(name, contender, figures, results.get((name, "ours"))), flush=True)
            if arguments.save:
                rows = [{"network": net, "contender": who} | each for (net, who), each in results.items()]
                arguments.save.write_text(json.dumps(rows, indent=1))
    print(next((figures["device"] for figures in results.values() if "device" in figures), ""))
    if failed := [(name, who) for who, names in stages.items() for name in names if (name, who) not in results]:
        sys.exit(f"These failed: {failed}")


if __name__ == "__main__":
    main()
