"""A training step of a two-layer LSTM, beside PyTorch's in the same run: `python -m benchmarks.lstm`."""

import argparse
import statistics
import time

import numpy as np
import torch

import gocunets_py as gn
from gocunets_py import layers as L

BATCH, TIME_STEPS, WIDTH, LAYERS, CLASSES = 64, 128, 128, 2, 10
RATE, WARM_UP = 1e-3, 5
# A name, the activations' type, and whether float32 products may use tf32.
SETTINGS = [("float32", "float32", False), ("tf32", "float32", True), ("bfloat16", "bfloat16", False)]


def milliseconds(step, wait, runs, steps):
    """One step's time: the median of `runs` runs of `steps` steps."""

    def run(count):
        wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return 1e3 * (time.perf_counter() - start) / count

    run(WARM_UP)
    return statistics.median(run(steps) for _ in range(runs))


def our_step(h, x, labels, precision):
    """The step, and the first weights."""
    layers = [L.LSTM(WIDTH, layers=LAYERS, last=True, name="lstm"), L.Dense(CLASSES, name="head")]
    net = gn.Network.chain(x.shape[1:], layers, handler=h)
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(RATE), precision=precision)
    batch = gn.Volume.from_numpy(h, x), gn.Volume.from_numpy(h, labels)
    return (lambda: trainer.step(*batch)), net.state_dict()


def torch_step(device, state, x, labels, precision):
    model = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(WIDTH, WIDTH, LAYERS), "head": torch.nn.Linear(WIDTH, CLASSES)})
    model.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True, capturable=device == "cuda")
    # PyTorch gets its input in the order that cuDNN wants, and so is spared the transpose that we pay for.
    x, labels = torch.tensor(x.transpose(2, 0, 1).copy(), device=device), torch.tensor(labels, device=device)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(model["head"](model["lstm"](x)[0][-1]), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def captured(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    backend, device, wait = ("cudnn", "cuda", torch.cuda.synchronize) if on_gpu else ("cpu", "cpu", lambda: None)
    random = np.random.default_rng(0)
    x, labels = random.standard_normal((BATCH, WIDTH, TIME_STEPS), np.float32), random.integers(CLASSES, size=BATCH)
    with gn.Handler(backend) as h:
        print(f"{h._backend.description}; PyTorch {torch.__version__}")
    print(f"Batch {BATCH}, {TIME_STEPS} steps, {WIDTH} wide; median of {options.runs} runs of {options.steps} steps.")

    for name, precision, tf32 in SETTINGS if on_gpu else SETTINGS[:1]:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        with gn.Handler(backend, tf32=tf32) as h:
            step, state = our_step(h, x, labels, precision)
            losses = [float(step()) for _ in range(WARM_UP)]
            ours = milliseconds(step, h.synchronize, options.runs, options.steps)
        peer = torch_step(device, state, x, labels, precision)
        peer_losses = [float(peer()) for _ in range(WARM_UP)]
        print(f"{name}: ours {ours:.3f} ms; loss at step {WARM_UP} {losses[-1]:.4f}, PyTorch's {peer_losses[-1]:.4f}")
        for mode in ["eager", "CUDA graph"] if on_gpu else ["eager"]:
            theirs = milliseconds(peer if mode == "eager" else captured(peer), wait, options.runs, options.steps)
            print(f"  PyTorch {mode}: {theirs:.3f} ms; ours takes {ours / theirs:.2f} times that", flush=True)


if __name__ == "__main__":
    main()
