"""One training step, set up by each framework in a process of its own. `steps.py` starts these.

Each prints a line when it is ready, waits for one, times its step, and prints its figures as JSON.
"""

import contextlib
import fcntl
import json
import math
import statistics
import sys
import time

RUNS, STEPS = 7, 50
MAX_DATA_BYTES = 1 << 29


@contextlib.contextmanager
def alone_on_the_gpu():
    """Whoever picks kernels by timing must not be disturbed by another."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def median_milliseconds(step, wait):
    def run():
        wait()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        wait()
        return (time.perf_counter() - start) / STEPS * 1e3

    run()
    return statistics.median(run() for _ in range(RUNS))


def ours(workload):
    """Through `fit`, so each step also gathers its batch from a data set and counts its hits."""
    import gocunets_py as gn

    h, steps = gn.Handler("cudnn"), min(4 * STEPS, MAX_DATA_BYTES // (workload.batch * math.prod(workload.shape)))
    trainer, data = workload.trainer(h), workload.data(steps * workload.batch)
    with alone_on_the_gpu():
        trainer.fit(data, epochs=1, progress=False)
    # A step allocates nothing, so what is held once the data set has gone is the peak.
    figures = {"mebibytes": h._backend.pool.used_bytes() / 2**20, "device": h._backend.description}
    yield
    seconds = trainer.fit(data, epochs=RUNS + 1, progress=False)["seconds"][1:]
    yield figures | {"milliseconds": statistics.median(seconds) / steps * 1e3}


def pytorch(workload, name, mode):
    import torch

    from .torch_networks import build

    torch.backends.cudnn.benchmark = True
    layout = {3: torch.channels_last, 4: torch.channels_last_3d}.get(len(workload.shape), torch.contiguous_format)
    net = build(name).to("cuda", memory_format=layout)
    pixels, labels = (torch.from_numpy(array).cuda() for array in workload.data(workload.batch))
    x = (pixels / 255).contiguous(memory_format=layout)
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, fused=True, capturable=True)

    def loss():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return torch.nn.functional.cross_entropy(net(x), labels)

    def step(loss):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def peak(loss):
        step(loss)
        step(loss)
        torch.cuda.reset_peak_memory_stats()
        step(loss)
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() / 2**20

    compiled, graph, stream = torch.compile(loss, mode=mode), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        with alone_on_the_gpu():
            eager = peak(loss)
        least = min(eager, peak(compiled))
    with torch.cuda.graph(graph, stream=stream):
        step(compiled)
    yield
    yield {"milliseconds": median_milliseconds(graph.replay, torch.cuda.synchronize), "mebibytes": least}


def main(name, contender):
    from .networks import GPU_WORKLOADS

    workload, modes = GPU_WORKLOADS[name], {"compile": "default", "autotune": "max-autotune-no-cudagraphs"}
    with contextlib.redirect_stdout(sys.stderr):
        stages = ours(workload) if contender == "ours" else pytorch(workload, name, modes[contender])
        next(stages)
    print("ready", flush=True)
    sys.stdin.readline()
    print(json.dumps(next(stages)), flush=True)
    sys.stdin.read()  # ending takes seconds, and would disturb the next one's timing


if __name__ == "__main__":
    main(*sys.argv[1:])
