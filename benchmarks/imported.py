"""PyTorch modules trained here: beside the same networks in our layers, beside `torch.compile`, and from a DataLoader.

python -m benchmarks.imported [steps] [script] [loader] [--networks resnet18 ...] [--backend cudnn]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import torchvision

import gocunets_py as gn

from .networks import GPU_WORKLOADS, PHOTO, Workload, backbone
from .torch_networks import build

EPOCHS = 6
SETUP = """
import torch, torchvision
torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10)
x, y = torch.randn({samples}, 3, {size}, {size}), torch.randint(10, ({samples},))
"""
OURS = """
import gocunets_py as gn
net = gn.torch.load(model, x[:2])
history = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.AdamW(1e-3)).fit((x, y), epochs=5, progress=False)
gn.torch.store(net, model)
print(history["train_loss"][-1])
"""
COMPILED = """
model, x, y = model.to("cuda", memory_format=torch.channels_last), x.cuda(), y.cuda()
compiled, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
for _ in range(5):
    for rows in torch.randperm(len(x), device="cuda").split(128):
        batch = x[rows].contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(compiled(batch), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(loss.item())
"""


def trainer_of(net, batch):
    return gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(1e-3), batch_size=batch)


def milliseconds(trainer, data, steps):
    return statistics.median(trainer.fit(data, epochs=EPOCHS, progress=False)["seconds"][1:]) / steps * 1e3


def twins(name):
    if name == "convnext_tiny":  # torchvision's, which moves its channels last and back in every block
        module = torchvision.models.convnext_tiny(num_classes=10, stochastic_depth_prob=0)
        return Workload(backbone(name), PHOTO, 64, 10), module
    return GPU_WORKLOADS[name], build(name)


def steps(options):
    h = gn.Handler(options.backend)
    for name in options.networks:
        workload, module = twins(name)
        batch, start = options.batch or workload.batch, time.perf_counter()
        imported = gn.torch.load(module, torch.zeros(1, *workload.shape), handler=h)
        loading, data = time.perf_counter() - start, workload.data(options.steps * batch)
        trainers = [trainer_of(net, batch) for net in (workload.build(h), imported)]
        rounds = [[milliseconds(trainer, data, options.steps) for trainer in trainers] for _ in range(2)]
        native, ours = np.min(rounds, 0)
        print(
            f"{name}: {ours:.3f} ms imported, {native:.3f} in our layers ({ours / native:.3f}x); load {loading:.1f} s"
        )


def script(options):
    """Whole processes, each with empty caches. Every batch is full, so that PyTorch compiles once."""
    seconds = {}
    for title, code in (("ours", OURS), ("torch.compile", COMPILED)):
        with tempfile.TemporaryDirectory() as cache:
            folders = (
                "XDG_CACHE_HOME",
                "TORCHINDUCTOR_CACHE_DIR",
                "TRITON_CACHE_DIR",
                "CUDA_CACHE_PATH",
                "CUPY_CACHE_DIR",
            )
            environment, start = os.environ | {name: f"{cache}/{name}" for name in folders}, time.perf_counter()
            command = [sys.executable, "-c", SETUP.format(samples=options.samples, size=options.size) + code]
            loss = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, text=True).stdout
            seconds[title] = time.perf_counter() - start
        print(f"five epochs of ResNet-18, {title}: {seconds[title]:.1f} s, to a loss of {float(loss):.3f}", flush=True)
    print(f"ratio {seconds['ours'] / seconds['torch.compile']:.2f}")


def loader(options):
    """Batches that are ready made, so that only the feed is timed."""
    h, batch = gn.Handler(options.backend), options.batch or 64
    trainer = trainer_of(gn.torch.load(build("resnet18"), torch.zeros(1, *PHOTO), handler=h), batch)
    x, y = torch.randn(options.steps * batch, *PHOTO), torch.randint(10, (options.steps * batch,))
    places = {"the host": lambda each: each}
    if options.backend != "cpu":
        places |= {"pinned memory": torch.Tensor.pin_memory, "the GPU": torch.Tensor.cuda}
    print(f"ResNet-18, a data set on the device: {milliseconds(trainer, (x, y), options.steps):.3f} ms a step")
    for title, move in places.items():
        batches = list(zip(move(x).split(batch), move(y).split(batch)))
        data = torch.utils.data.DataLoader(batches, batch_size=None)
        print(f"a DataLoader of float32 tensors in {title}: {milliseconds(trainer, data, options.steps):.3f} ms")


def main():
    parts = {function.__name__: function for function in (steps, script, loader)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--networks", nargs="+", default=["resnet18", "efficientnet_b0", "convnext_tiny"])
    parser.add_argument("--backend", default="cudnn")
    parser.add_argument("--batch", type=int, help="default: the workload's")
    parser.add_argument("--steps", type=int, default=30, help="in an epoch")
    parser.add_argument("--samples", type=int, default=10240, help="for the script")
    parser.add_argument("--size", type=int, default=64, help="of the script's pictures")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
