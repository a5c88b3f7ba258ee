"""The cpu backend's threads, its cache of compiled code, and other processors."""

import gc
import os
import re
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import ops
from gocunets_py.backends.cpu import backend, jit, machine, pool
from gocunets_py.backends.cpu.ir import Code
from gocunets_py.backends.cpu.machine import Processor
from gocunets_py.backends.cpu.sharing import Sharing
from gocunets_py.backends.cpu.stages import Runner, Stage, stages_of, workspace_bytes
from gocunets_py.backends.handler import Handler
from gocunets_py.errors import BackendError, ConfigError
from gocunets_py.ops.normalization import normalize
from gocunets_py.ops.pooling import Pooling, window_maxima
from gocunets_py.support.lru import LruCache
from gocunets_py.tensor.volume import Volume
from gocunets_py.tracing.trace import Trace
from tests.support.programs import Case


def counting(h):
    """A plan that is large enough to be shared among threads, and the volume that it adds one to."""
    x, trace = Volume.zeros(h, (300, 1001)), Trace(h, "channels_last")
    trace.write(x, trace.read(x) + 1)
    return trace.compile(), x


def count_to(h, number):
    plan, x = counting(h)
    for _ in range(number):
        plan.run()
    return np.unique(x.to_numpy()).tolist()


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "gocunets-cpu"}


def test_importing_the_package_leaves_llvm_alone():
    script = "import sys, gocunets_py, gocunets_py.backends.handler; sys.exit('llvmlite' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_no_item_is_lost_or_done_twice(threads):
    assert count_to(Handler("cpu", threads=threads), 2000) == [2000]


@pytest.mark.parametrize(("threads", "items"), [(1, 5), (2, 2), (3, 2), (3, 40), (7, 9)])
def test_a_threads_own_memory_lasts_from_its_first_item_of_a_stage_to_its_last(threads, items):
    """The first item notes the stage's number in that memory, and each item reports what it finds there."""
    h, code, stages = Handler("cpu", threads=threads), Code(), 300
    numbers, reports = np.arange(stages), np.full((stages, items), -1)
    for _ in code.when(code.fresh):
        code.own("i64").store(code.operand(0, "i64").load())
    (code.operand(1, "i64") + code.item).store(code.own("i64").load())
    work = [Stage(code.source(), [(0, 8 * n), (1, 8 * n * items)], 1e9, items, 8) for n in range(stages)]
    runner = Runner(work, h._backend._machine, h._backend._pool)
    workspace = h._allocate(workspace_bytes(work, 0, h._backend._machine))
    for _ in range(50):
        numbers += stages
        runner.run([numbers.ctypes.data, reports.ctypes.data], workspace.pointer)
        assert (reports == numbers[:, None]).all()


def test_a_short_program_follows_whichever_of_one_thread_and_all_is_quicker():
    sharing = Sharing()
    for quicker in (False, True, False):
        ways = []
        for run in range(1500):
            ways.append(sharing.shared)
            sharing.record((1 if sharing.shared == quicker else 2) + 100 * (run % 3 == 0))  # every third is disturbed
        assert ways[500:].count(quicker) >= 980


def test_a_short_program_gives_the_same_bits_on_one_thread_and_on_all(monkeypatch):
    h, results = Handler("cpu", threads=3), {True: set(), False: set()}
    net = gn.models.fashion_cnn((1, 28, 28), 10, handler=h)
    x = np.random.default_rng(0).random((1, 1, 28, 28), "float32")
    net.predict(x)
    ways, run = [], h._backend._pool.run
    monkeypatch.setattr(h._backend._pool, "run", lambda *call: ways.append(call[-1]) or run(*call))
    for _ in range(30):
        y = net.predict(x)
        results[ways[-1]].add(y.tobytes())
    assert len(results[True]) == 1
    assert results[True] == results[False]


def test_a_mistyped_number_of_threads_is_refused():
    with pytest.raises(ConfigError, match=r"threads.*1,?024.*1000000"):
        Handler("cpu", threads=10**6)


def test_handlers_on_several_threads():
    results = []
    callers = [threading.Thread(target=lambda: results.append(count_to(Handler("cpu"), 200))) for _ in range(4)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert results == [[200]] * 4


def test_close_ends_the_threads_and_later_use_raises():
    before, h = workers(), Handler("cpu", threads=3)
    plan, _ = counting(h)
    plan.run()
    assert len(workers() - before) == 2
    h.close()
    assert not workers() - before
    with pytest.raises(BackendError, match="closed"):
        plan.run()


def test_a_dropped_handler_ends_its_threads():
    before = workers()
    assert count_to(Handler("cpu", threads=3), 1) == [1]
    gc.collect()
    assert not workers() - before


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread")
def test_an_idle_worker_sleeps_and_wakes():
    before, h = workers(), Handler("cpu", threads=2)
    plan, _ = counting(h)
    (worker,) = workers() - before
    clock = time.pthread_getcpuclockid(worker.ident)

    def settled():
        for _ in range(100):
            earlier = time.clock_gettime_ns(clock)
            time.sleep(0.1)
            if time.clock_gettime_ns(clock) == earlier:
                return earlier
        pytest.fail("the worker never stopped using the processor")

    asleep = settled()
    plan.run()
    assert settled() > asleep


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_fork_the_old_handler_raises_and_a_new_one_works():
    h = Handler("cpu", threads=2)
    plan, x = counting(h)
    plan.run()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            with pytest.raises(BackendError, match="fork"):
                plan.run()
            del h, plan, x
            gc.collect()  # must not wait for the parent's workers
            status = int(count_to(Handler("cpu", threads=2), 3) != [3])
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    plan.run()
    assert (x.to_numpy() == 2).all()


def test_ctrl_c_ends_a_long_step_early_and_leaves_its_state_whole():
    h = Handler("cpu")
    volumes = [Volume.from_numpy(h, np.eye(512, dtype="float32")) for _ in range(2)]
    trace = Trace(h, "channels_last")
    y = a = trace.read(volumes[0])
    for _ in range(400):  # over 50 billion multiplications
        y = y @ a
    trace.write(volumes[1], trace.read(volumes[1]) + y)
    plan = trace.compile()
    threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        plan.run()
    np.testing.assert_array_equal(volumes[1].to_numpy(), np.eye(512))
    assert count_to(h, 3) == [3]


def test_python_gets_turns_during_a_long_recurrence(monkeypatch):
    h, steps, native_calls = Handler("cpu"), 2000, []
    net = gn.Network.chain((1, steps), [gn.layers.LSTM(256, last=True)], handler=h)
    monkeypatch.setattr(h._backend._pool, "run", lambda *_: native_calls.append(None))
    net.predict(np.zeros((64, 1, steps), "float32"))
    # No core does more than 32 multiplications a cycle, and a turn is due every 3e8 cycles, or at worst twice that.
    assert len(native_calls) >= steps * 64 * 4 * 256 * 256 / 32 / 6e8 + 2


# ---- The cache


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Counts what a fresh process would compile to run one plan, with its cache in `tmp_path / "cache"`."""
    monkeypatch.setattr("gocunets_py.backends.cache.cache_folder", lambda: tmp_path / "cache")
    h, sources, real = Handler("cpu"), [], jit.object_code
    monkeypatch.setattr(jit, "object_code", lambda source, *how: sources.append(source) or real(source, *how))

    def run():
        sources.clear()
        monkeypatch.setattr(jit, "_loaded", LruCache())
        assert count_to(h, 2) == [2]
        return len(sources)

    return run


def test_compiled_code_is_found_again(compilations):
    assert [compilations(), compilations()] == [1, 0]


def test_batches_compiled_on_several_threads_are_found_again_function_by_function(monkeypatch, compilations):
    def storing(number):
        code = Code()
        code.operand(0, "i64").store(code.item + number)
        return Stage(code.source(), [(0, 8 * number)], 1)

    def run(numbers):
        monkeypatch.setattr(jit, "_loaded", LruCache())
        out = np.zeros(40, np.int64)
        Runner([storing(number) for number in numbers], h._backend._machine, h._backend._pool).run([out.ctypes.data], 0)
        assert out.tolist() == [number * (number in numbers) for number in range(40)]

    h, compiled, real = Handler("cpu", threads=3), [], jit.object_code
    monkeypatch.setattr(jit, "BATCH_CHARACTERS", 1500)
    monkeypatch.setattr(jit, "object_code", lambda *how: compiled.append(how[0].count("define")) or real(*how))
    run([*range(30), 5])
    assert sum(compiled) == 30 and 1 < max(compiled) < 10
    run([29, 35, 3, 17])
    assert sum(compiled) == 31


def test_truncated_code_is_a_miss(compilations, tmp_path):
    compilations()
    (path,) = (tmp_path / "cache").iterdir()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE entries SET data = substr(data, 1, 200)")
    assert [compilations(), compilations()] == [1, 0]


def test_a_corrupt_cache_is_a_miss(compilations, tmp_path):
    compilations()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(b"not a database" * 1000)
    assert [compilations(), compilations()] == [1, 0]


def test_a_cache_that_cannot_be_written_is_a_miss(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be stops even root")
    assert [compilations(), compilations()] == [1, 1]


def test_another_processors_code_is_a_miss(compilations, monkeypatch):
    compilations()
    monkeypatch.setattr(jit, "_loaded", LruCache())
    host, real, names = machine.host(), jit.object_code, []
    other = "" if host.name == "generic" else "generic"  # as under qemu
    monkeypatch.setattr(machine, "host", lambda: Processor.of(host.triple, other, host.features))
    monkeypatch.setattr(jit, "object_code", lambda *how: names.append(how[1].name) or real(*how))
    assert count_to(Handler("cpu"), 2) == [2]
    assert names == [other] * 2  # the pool and the loop


# ---- Processors that this machine may not be able to run


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (Processor.of("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\tv\d+\.4s"),
        (Processor.of("arm64-apple-darwin", "apple-m1", ""), r"fmla(\.4s\tv|\tv\d+\.4s)"),
        (Processor.of("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"), r"vfmadd\d+ps\t.*%zmm"),
    ],
    ids=["linux-arm", "macos-arm", "avx512"],
)
def test_a_training_step_compiles_for(monkeypatch, processor, instruction):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    h = Handler("cpu", deterministic=True)
    monkeypatch.setattr(h._backend, "_machine", machine.Machine(processor, 2, 8))
    monkeypatch.setattr(backend, "Runner", lambda *_: SimpleNamespace(is_shared=False))
    case = Case(h, 0, "channels_last")
    x, first, second = (case.normal(shape, "float32") for shape in [(8, 3, 24, 24), (20, 3, 3, 3), (32, 20, 3, 3)])
    scale, shift = (case.normal((1, 20, 1, 1), "float32") for _ in range(2))
    y = ops.tanh(normalize(ops.conv(x, first, padding=1), (0, 2, 3), scale, shift, 1e-5))
    y = ops.conv(y, second, padding=1, _pins=("winograd_4",) * 3)
    y = window_maxima(ops.cast(y, "float16"), Pooling.over(y.shape, 2, None, 0, 1, False))
    case.output_with_gradients(y, first, second, scale)
    tasks = case.trace.compile().executable.tasks

    sources = {str(stage.work) for task in tasks for stage in stages_of(task)}
    assert all(jit.object_code(source, processor, True) for source in [pool.source(processor), *sources])
    product = next(stage.work for task in tasks if task.kernel.name == "winograd_4" for stage in task.kernel.stages)
    assert re.search(instruction, jit._target(processor, True).emit_assembly(llvm.parse_assembly(str(product))))
