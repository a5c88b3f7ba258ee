"""Times a training step on the GPU beside `torch.compile` with a CUDA graph, and prints the ratios.

python -m benchmarks.steps [networks] [--autotune fashion-cnn] [--no-peers]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from .networks import GPU_WORKLOADS, WORKLOADS


def measure(entries):
    """All get ready together, because compiling is slow. Then each is timed alone."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = {
        entry: subprocess.Popen([sys.executable, "-m", "benchmarks.contenders", *entry], **pipes) for entry in entries
    }
    ready = [entry for entry, process in processes.items() if process.stdout.readline()]
    answers = {entry: processes[entry].communicate("\n")[0] for entry in ready}
    return {entry: json.loads(answer) for entry, answer in answers.items() if answer}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(WORKLOADS), help=", ".join(GPU_WORKLOADS))
    parser.add_argument("--autotune", nargs="+", default=[], help="also try max-autotune on these; it takes minutes")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--save", type=Path, help="a JSON file for the figures, which chart.py can draw")
    arguments = parser.parse_args()
    ours = [(name, "ours") for name in arguments.networks]
    peers = [(name, "compile") for name in arguments.networks] + [(name, "autotune") for name in arguments.autotune]
    results = measure(ours)
    results |= measure([] if arguments.no_peers else peers)
    if arguments.save:
        rows = [{"network": name, "contender": who} | figures for (name, who), figures in results.items()]
        arguments.save.write_text(json.dumps(rows, indent=1))

    print(next((figures["device"] for figures in results.values() if "device" in figures), ""))
    print(f"{'network':20}{'contender':10}{'ms':>9}{'MiB':>8}{'our time':>10}{'our memory':>12}")
    for (name, contender), figures in sorted(results.items(), key=lambda item: arguments.networks.index(item[0][0])):
        line = f"{name:20}{contender:10}{figures['milliseconds']:9.4f}{figures['mebibytes']:8.0f}"
        if contender != "ours" and (mine := results.get((name, "ours"))):
            line += f"{mine['milliseconds'] / figures['milliseconds']:9.2f}x"
            line += f"{mine['mebibytes'] / figures['mebibytes']:11.2f}x"
        print(line)
    if failed := [entry for entry in ours + peers * (not arguments.no_peers) if entry not in results]:
        sys.exit(f"These failed: {failed}")


if __name__ == "__main__":
    main()
