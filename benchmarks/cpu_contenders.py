"""One contender on the CPU. `cpu.py` starts these; each line on standard input asks for one timed run."""

import contextlib
import io
import json
import os
import resource
import sys
import time

import numpy as np

MIN_SECONDS = 1.0
ONE_CORE = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1


def ours(name, x, labels, *, training, threads=None):
    import gocunets_py as gn
    from gocunets_py.ir.graph import ancestors

    from .networks import CPU_BACKBONES, CPU_WORKLOADS

    h = gn.Handler("cpu", threads=threads)
    figures, compile_program = {"device": h._backend.description}, h._backend.compile

    def counting(program):
        """A plain convolution's operations, whatever the algorithm."""
        figures["flops"] = 2 * sum(value.op.multiply_adds(value) for value in ancestors(program.writes.values()))
        return compile_program(program)

    h._backend.compile = counting
    trainer = (CPU_WORKLOADS | CPU_BACKBONES)[name].trainer(h, len(x))
    if training:
        return lambda: float(trainer.step(x, labels)), figures
    return lambda: trainer.net.predict(x, batch_size=len(x)), figures


def pytorch(name, x, labels, *, training, channels_last):
    import torch

    from .torch_networks import build

    layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    layout = layouts.get(x.ndim, torch.contiguous_format)
    net = build(name).to(memory_format=layout).train(training)
    x, labels = torch.from_numpy(x).contiguous(memory_format=layout), torch.from_numpy(labels)
    if not training:
        return torch.inference_mode()(lambda: net(x).numpy()), {}
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, fused=True)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(net(x), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, {}


def onnxruntime(name, x):
    import warnings

    import onnxruntime
    import torch

    from .torch_networks import build

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            build(name).eval(), torch.from_numpy(x), model := io.BytesIO(), input_names=["x"], dynamo=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.getvalue(), options)
    return lambda: session.run(None, {"x": x}), {}


def peak(threads):
    """Nothing but independent multiply-adds, in registers."""
    import gocunets_py as gn
    from gocunets_py.backends.cpu.ir import Code
    from gocunets_py.backends.cpu.stages import SCRATCH, Runner, Stage

    h, code, steps, items = gn.Handler("cpu", threads=threads), Code(), 100_000, 256
    machine, out = h._backend._machine, gn.Volume.zeros(h, (64,))
    lanes, cell = machine.lanes(out.dtype), code.operand(0, "float")
    factor = cell.load(lanes)
    sums = [factor + i for i in range(machine.processor.registers - 4)]
    for _ in code.loop(0, steps, sums):
        sums[:] = [code.intrinsic("fmuladd", x, factor, factor) for x in sums]
    cell.store(sum(sums[1:], sums[0]))
    runner = Runner([Stage(code.source(), [(SCRATCH, 0)], steps * items, items)], machine, h._backend._pool)
    return lambda: runner.run([], out.pointer), {"flops": 2 * lanes * len(sums) * steps * items}


def prepare(contender, mode, name, path):
    """The batch comes in a file, so that no contender imports another's package."""
    family, _, variant = contender.partition("-")
    training, threads, (x, labels) = mode == "step", 1 if variant == "alone" else None, np.load(path).values()
    if family == "ours":
        return ours(name, x, labels, training=training, threads=threads)
    if family == "pytorch":
        return pytorch(name, x, labels, training=training, channels_last=variant == "last")
    return peak(threads) if family == "peak" else onnxruntime(name, x)


def main(*arguments):
    with contextlib.redirect_stdout(sys.stderr):
        work, figures = prepare(*arguments)
        for _ in range(3):
            work()
    print("ready", flush=True)
    for _ in sys.stdin:
        start, used, calls = time.perf_counter(), time.process_time(), 0
        while (elapsed := time.perf_counter() - start) < MIN_SECONDS:
            work()
            calls += 1
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        busy = time.process_time() - used
        figures |= {"seconds": (busy if ONE_CORE else elapsed) / calls, "mebibytes": resident, "busy": busy}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
