"""The time of `predict`, from a NumPy array to a NumPy array, beside a peer's.

python -m benchmarks.inference         # imported ONNX models on the CPU, beside onnxruntime
python -m benchmarks.inference --gpu   # ResNet-18 at batch 1, beside PyTorch with a CUDA graph
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import gocunets_py as gn

REAL = Path(__file__).parents[2] / "shared" / "real"
ROUNDS, ROUND_SECONDS = 7, 0.1


def milliseconds(*contenders, clock=time.perf_counter):
    """Each one's median over rounds in which they take turns. A round's figure is the median of its calls."""
    rounds = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for call, medians in zip(contenders, rounds):
            time.sleep(0.05)  # the other's threads spin for a while after its last call
            times, end = [], time.perf_counter() + ROUND_SECONDS
            while len(times) < 5 or time.perf_counter() < end:
                start = clock()
                call()
                times.append(clock() - start)
            medians.append(statistics.median(times))
    return [statistics.median(medians) * 1e3 for medians in rounds]


def gpu():
    import torch

    from .torch_networks import resnet18

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    peer = resnet18().eval()
    state = {key: value.numpy().copy() for key, value in peer.state_dict().items()}
    x = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)

    def graphed(layout):
        model = resnet18().eval()
        model.load_state_dict(peer.state_dict())
        model.to("cuda", memory_format=layout)
        given, host = torch.zeros(x.shape, device="cuda"), torch.from_numpy(x)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.no_grad():
            with torch.cuda.stream(stream):
                for _ in range(3):
                    model(given.contiguous(memory_format=layout))
            with torch.cuda.graph(graph, stream=stream):
                result = model(given.contiguous(memory_format=layout))

        def predict(model=model):  # the graph does not keep the weights alive
            given.copy_(host, non_blocking=True)
            graph.replay()
            return result.cpu().numpy()

        return predict

    def compare(tf32):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        first, last = graphed(torch.contiguous_format), graphed(torch.channels_last)
        with gn.Handler("cudnn", tf32=tf32) as h:
            net = gn.models.resnet18(x.shape[1:], 1000, handler=h)
            net.load_state_dict(state)
            difference = np.abs(net.predict(x) - first()).max()
            ours, *theirs = milliseconds(lambda: net.predict(x), first, last)
            print(
                f"tf32={tf32!s:5} ours {ours:.3f} ms  PyTorch {theirs[0]:.3f} ms, channels last {theirs[1]:.3f} ms  "
                f"ratio {ours / min(theirs):.2f}"
            )
            print(f"  largest difference {difference:.1e}; {h!r}; PyTorch {torch.__version__}", flush=True)

    compare(tf32=False)
    compare(tf32=True)


def cpu(names, threads):
    import onnxruntime

    h, options = gn.Handler("cpu", threads=threads), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = h._backend._machine.threads, 3
    # On one thread, processor time leaves out what other programs take.
    clock = time.process_time if threads == 1 else time.perf_counter
    print(f"{h!r}; onnxruntime {onnxruntime.__version__}")
    print(f"{'model':20}{'batch':>6}{'ours, ms':>11}{'onnxruntime':>13}{'ratio':>7}{'difference':>12}")

    def compare(path, batch):
        net, session = gn.onnx.load(path, handler=h), onnxruntime.InferenceSession(path, options)
        (given,) = session.get_inputs()
        x = np.random.default_rng(0).random((batch, *given.shape[1:]), np.float32)
        found = net.predict(x)
        pairs = zip(found if isinstance(found, list) else [found], session.run(None, {given.name: x}))
        difference = max(np.abs(a - b).max() for a, b in pairs)
        ours, theirs = milliseconds(lambda: net.predict(x), lambda: session.run(None, {given.name: x}), clock=clock)
        print(f"{path.stem:20}{batch:6}{ours:11.3f}{theirs:13.3f}{ours / theirs:7.2f}{difference:12.1e}", flush=True)

    for path in [Path(name) for name in names if name.endswith(".onnx")] if names else sorted(REAL.glob("*.onnx")):
        compare(path, 1)
    shapes = {"fashion_cnn": (1, 28, 28), "resnet20": (3, 32, 32), "unet": (3, 64, 64), "resnet18": (3, 224, 224)}
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in shapes.items():
            if not names or name in names:
                gn.onnx.save(getattr(gn.models, name)(shape, 10, handler=h), path := Path(folder, f"{name}.onnx"))
                for batch in (1, 8 if shape[1] > 32 else 64):
                    compare(path, batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="on the CPU, only these: names, or .onnx files")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    gpu() if args.gpu else cpu(args.models, args.threads)
