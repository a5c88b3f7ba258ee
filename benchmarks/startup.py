"""Wall times of whole processes on the GPU, with an empty cache and a full one.

python -m benchmarks.startup [networks] [--data FOLDER]

With networks, it times just their first steps, and then the step that each cold start has tuned.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

FIRST_STEP = """
import json, time
from benchmarks.contenders import ours
from benchmarks.networks import GPU_WORKLOADS
import gocunets_py as gn
workload = GPU_WORKLOADS["{name}"]
float(workload.trainer(gn.Handler("cudnn")).step(*workload.data(workload.batch)))
print(json.dumps([time.time(), *(list(ours(workload))[1:] if {timed} else [])]))
"""


def run(*arguments, cache):
    """When the process began, how long it took, and its last line."""
    began, environment = time.time(), os.environ | dict.fromkeys(("XDG_CACHE_HOME", "CUDA_CACHE_PATH"), cache)
    output = subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, check=True).stdout
    return began, time.time() - began, json.loads(output.splitlines()[-1])


def torch_recipe(data):
    """The command line's default recipe in eager PyTorch, with the data on the device."""
    import torch

    import gocunets_py as gn

    from .torch_networks import build

    torch.backends.cudnn.benchmark = True
    parts = [gn.data.load(data).split(0.1)[0], gn.data.load(data, part="test")]  # the command holds out a tenth
    (x, y), (test_x, test_y) = ((torch.tensor(p.x).cuda() / 255, torch.tensor(p.y).long().cuda()) for p in parts)
    net = build("fashion-cnn").to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, 3 * -(-len(x) // 128), cycle_momentum=False)
    for _ in range(3):
        net.train()
        for rows in torch.randperm(len(x), device="cuda").split(128):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(net(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            accuracy = (net.eval()(test_x).argmax(1) == test_y).float().mean().item()
    print(json.dumps({"test_accuracy": accuracy}))


def whole_runs(data):
    ours = ["-m", "gocunets_py", "train", "--data", data, "--epochs", "3", "--backend", "cudnn", "--json"]
    theirs = ["-c", "import sys; from benchmarks.startup import torch_recipe; torch_recipe(sys.argv[1])", data]
    with tempfile.TemporaryDirectory() as cache:
        commands = {f"ours, {state}": [*ours, "--out", f"{cache}/{state}"] for state in ("cold", "warm")}
        for title, arguments in (commands | {"PyTorch, eager": theirs}).items():
            _, seconds, result = run(*arguments, cache=cache)
            print(f"3 epochs of Fashion-MNIST, {title}: {result['test_accuracy']:.2%} in {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mnist", help="Fashion-MNIST, by name or as a folder")
    parser.add_argument("networks", nargs="*")
    args = parser.parse_args()
    for name in args.networks or ("fashion-cnn", "resnet20"):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                began, _, (ended, *steps) = run("-c", FIRST_STEP.format(name=name, timed=state == "cold"), cache=cache)
                step = "".join(f", and a step takes {each['milliseconds']:.4f} ms" for each in steps)
                print(f"{name}, {state}: the first step ends {ended - began:.1f} s after the process starts{step}")
    if not args.networks:
        whole_runs(args.data)


if __name__ == "__main__":
    main()
