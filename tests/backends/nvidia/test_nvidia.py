"""The NVIDIA backend's choices, with no GPU: a mock of cuDNN's frontend, over the emulator."""

import ctypes
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends import handler as handlers
from gocunets_py.backends import tuning
from gocunets_py.backends.cache import DiskCache
from gocunets_py.backends.host import bytes_at
from gocunets_py.backends.nvidia import card, libraries, nvrtc, plans
from gocunets_py.backends.nvidia.backend import CudnnBackend
from gocunets_py.backends.nvidia.offers import NvidiaOffers
from gocunets_py.backends.nvidia.ways import Ways
from gocunets_py.backends.trial import Trial
from gocunets_py.ir.convolution import Conv, Geometry
from gocunets_py.ir.graph import placeholder
from gocunets_py.planner.backend import Options
from gocunets_py.support.lru import LruCache
from gocunets_py.tensor.dtypes import FLOAT32
from tests.emulator import EmulatedBackend
from tests.emulator.tiles import EmulatedTiles
from tests.support.cards import CARDS

G = Geometry((2, 8, 5, 5), (8, 8, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1)
NODE = Conv("forward", G)(placeholder(G.x, FLOAT32), placeholder(G.w, FLOAT32))


class NotSupported(Exception):
    pass


class Cudnn:
    """Its plans are called "eng0" and so on. `faults` has what a plan raises at a stage, and `wrong` give zeros."""

    cudnnGraphNotSupportedError = NotSupported
    numerical_note = SimpleNamespace(REDUCED_PRECISION_REDUCTION=0, NONDETERMINISTIC=1, TENSOR_CORE=2)
    behavior_note = SimpleNamespace(RUNTIME_COMPILATION=0)
    heur_mode = SimpleNamespace(A=0, FALLBACK=1)

    def __init__(self):
        self.backend = EmulatedBackend(Options())
        self.seconds = {"eng0": 3.0, "eng1": 1.0, "eng2": 2.0, "loops": 9.0}
        self.faults, self.wrong, self.timed = {}, set(), []
        self.compiled_first = set()

    def create_handle(self):
        return SimpleNamespace(backend_handle=7)

    def set_stream(self, handle, stream):
        pass

    def destroy_handle(self, handle):
        pass

    def pygraph(self, handle):
        return Graph(self)

    def tuner(self, **options):
        self.backend.options, handles = Options(**options), [plans.DnnHandle(0)]

        def offers(node):
            return NvidiaOffers(Ways.bare(node, CARDS["t4"]), self.backend, handles, lambda work: "xmma", LruCache())

        return tuning.Tuner(offers, (self.backend.options,), deterministic=self.backend.options.deterministic)


class Graph:
    def __init__(self, cudnn):
        self.cudnn, self.selected, self.barred = cudnn, None, set()

    def meet(self, stage, index):
        if fault := self.cudnn.faults.get((stage, index)) or self.cudnn.faults.get(stage):
            raise fault

    def create_execution_plans(self, modes):
        self.meet("list", None)

    def deselect_numeric_notes(self, notes):
        pass

    def deselect_behavior_notes(self, notes):
        self.barred = self.cudnn.compiled_first

    def get_execution_plan_count(self):
        return 3

    def get_plan_name_at_index(self, index):
        return f"eng{index}"

    def build_plan_at_index(self, index):
        self.meet("build", index)
        if index in self.barred:
            raise NotSupported("Deselecting execution plan")
        self.selected = index

    def get_workspace_size_plan_at_index(self, index):
        return 100 * index

    def get_workspace_size(self):
        return 100 * self.selected

    def serialize(self):
        return [self.selected]

    def deserialize(self, handle, data):
        (self.selected,) = data
        self.meet("restore", self.selected)

    def execute_plan_at_index(self, operands, scratch, index, handle):
        self.meet("run", index)
        self.cudnn.backend.product(NODE).launch(list(operands.values()), scratch, False)
        if index in self.cudnn.wrong:
            bytes_at(operands[3], NODE.nbytes)[:] = 0

    def execute(self, operands, scratch, handle):
        self.execute_plan_at_index(operands, scratch, self.selected, handle)


@pytest.fixture
def cudnn(monkeypatch, tmp_path):
    mock = Cudnn()

    def seconds(trial, kernel, to_beat, buffers):
        trial.launcher(kernel)()
        mock.timed.append(kernel.name)
        return mock.seconds[kernel.name]

    monkeypatch.setattr("gocunets_py.backends.cache.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(plans, "frontend", lambda: mock)
    monkeypatch.setattr(plans, "_graph", lambda node, handle: Graph(mock))
    monkeypatch.setattr(Trial, "seconds", seconds)
    return mock


def test_the_fastest_right_plan_wins_and_the_next_process_restores_it(cudnn):
    assert cudnn.tuner().kernel(NODE).name == "eng1"
    assert cudnn.timed == ["eng0", "eng1", "loops"]  # a small problem gets a short search
    kernel = cudnn.tuner().kernel(NODE)
    assert isinstance(kernel, plans.SavedPlan) and kernel.name == "eng1" and len(cudnn.timed) == 3


def test_a_wrong_plan_loses_however_fast(cudnn):
    cudnn.wrong = {1}
    assert cudnn.tuner().kernel(NODE).name == "eng0"
    assert [each.name for each in cudnn.tuner().algorithms(NODE)] == ["eng2", "eng0", "loops"]


@pytest.mark.parametrize(("small_below", "chosen"), [(2**22, "eng2"), (0, "eng1")])
def test_a_small_problem_waits_for_no_plan_that_cudnn_must_compile(cudnn, monkeypatch, small_below, chosen):
    monkeypatch.setattr("gocunets_py.backends.nvidia.offers.SMALL_PROBLEM", small_below)
    cudnn.compiled_first = {1}
    assert cudnn.tuner().kernel(NODE).name == chosen


def test_plans_are_timed_and_checked_once_whatever_loops_stand_around_them(cudnn, monkeypatch):
    known, handles, made, checked, is_right = LruCache(), [plans.DnnHandle(0)], [], [], Trial.is_right

    def offers(seconds_left):
        ways = Ways.bare(NODE, CARDS["t4"])
        ways.key, ways.bare_seconds_left = str(seconds_left), seconds_left
        made.append(NvidiaOffers(ways, cudnn.backend, handles, None, known))
        return made[-1]

    monkeypatch.setattr(Trial, "is_right", lambda trial, kernel: checked.append(kernel.name) or is_right(trial, kernel))
    cudnn.wrong = {1}
    assert [each.name for each in tuning.Tuner(offers, None, deterministic=False).kernels([0, 10])] == ["eng0"] * 2
    assert [sorted(each._times.values()) for each in made] == [[1, 3, 9], [11, 13, 19]]
    assert cudnn.timed == ["eng0", "eng1", "loops", "loops"] and checked == ["eng1", "eng0", "eng1"]


def test_other_work_starts_before_the_trials_and_only_if_there_are_any(cudnn):
    timed_by_then = []
    for _ in range(2):
        cudnn.tuner().kernels([NODE], lambda: timed_by_then.append(len(cudnn.timed)))
    assert timed_by_then == [0] and cudnn.timed


def test_options_bar_plans(cudnn):
    assert cudnn.tuner(deterministic=True).kernel(NODE).name == "eng0" and not cudnn.timed
    assert cudnn.tuner(workspace_limit=99).kernel(NODE).name == "eng0"


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        ("build", NotSupported("Deselecting execution plan")),
        ("build", NotSupported("cudnnFinalize Descriptor Failed cudnn_status: CUDNN_STATUS_NOT_SUPPORTED_SHAPE")),
        ("run", RuntimeError("execute failed with code: CUDNN_STATUS_NOT_SUPPORTED")),
    ],
)
def test_a_plan_that_cudnn_does_not_support_is_dropped(cudnn, stage, fault):
    cudnn.faults[stage, 1] = fault
    assert cudnn.tuner().kernel(NODE).name in ("eng0", "eng2")


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        ("restore", RuntimeError("Unable to load any libcudart.so.* library.")),
        ("restore", TypeError("incompatible function arguments")),
        ("list", NotSupported("Heuristic query failed: CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED")),
        ("build", NotSupported("cudnn_status: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH")),
        ("build", NotSupported("cudnn_status: CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING")),
        ("run", RuntimeError("execute failed with code: CUDNN_STATUS_EXECUTION_FAILED")),
    ],
)
def test_any_other_failure_is_raised_with_its_cure_and_nothing_is_cached(cudnn, stage, fault):
    cudnn.faults[stage] = fault
    with pytest.raises(gn.BackendError, match=r"cuDNN failed: .*pip install") as raised:
        cudnn.tuner().kernel(NODE)
    assert str(fault).rstrip(".") in str(raised.value)
    cudnn.faults.clear()
    assert cudnn.tuner().kernel(NODE).name == "eng1"


def test_loops_for_want_of_a_plan_are_announced_every_time(cudnn, monkeypatch):
    monkeypatch.setattr(tuning, "NOTICEABLE", 0)
    cudnn.faults["list"] = NotSupported("No valid engine configs")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="generated loops, which are slow"):
            assert cudnn.tuner().kernel(NODE).name == "loops"


def test_choices_saved_under_earlier_rules_are_not_used(cudnn):
    key = NvidiaOffers(Ways.bare(NODE, CARDS["t4"]), cudnn.backend, [], None, LruCache()).key
    for context in [(Options(),), (tuning.RULES - 1, Options())]:
        DiskCache(*context).put(key, b"loops")
    assert cudnn.tuner().kernel(NODE).name == "eng1"
    DiskCache(tuning.RULES, Options()).put(key, b"loops")
    assert cudnn.tuner().kernel(NODE).name == "loops"


def test_a_handles_address_is_an_integer_with_either_frontend(cudnn):
    assert plans.DnnHandle(0).address == 7
    cudnn.create_handle = lambda: 8
    assert plans.DnnHandle(0).address == 8


# ---- Other cards


def test_an_old_card_is_passed_over_with_the_reason(monkeypatch):
    found = {"name": b"GeForce GTX 1080", "major": 6, "minor": 1}
    runtime = SimpleNamespace(
        getDeviceCount=lambda: 1, getDeviceProperties=lambda device: found, CUDARuntimeError=OSError
    )
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, driver=SimpleNamespace(CUDADriverError=OSError)))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(libraries, "driver_version", lambda: 12)
    monkeypatch.setattr(handlers, "has_amd_gpu", lambda: False)
    with pytest.raises(gn.BackendError, match=r"GTX 1080 has compute capability 6\.1, but cuDNN needs 7\.5"):
        gn.Handler("cudnn")
    with pytest.warns(RuntimeWarning, match=r"Using the CPU although .*capability 6\.1"):
        assert gn.Handler().backend == "cpu"


@pytest.mark.skipif(os.environ.get("GOCUNETS_TEST_NVRTC") != "1", reason="needs NVRTC; set GOCUNETS_TEST_NVRTC=1")
def test_a_card_newer_than_the_compiler_gets_ptx():
    assert nvrtc.architecture_for(card.LOWEST_CAPABILITY) == "sm_75"
    architecture = nvrtc.architecture_for(999)
    assert b".entry nothing" in nvrtc.compile_kernel('extern "C" __global__ void nothing() {}', architecture)


def test_fused_kernels_stay_within_a_small_cards_shared_memory(monkeypatch):
    """Their tilings may take all of it, so they may declare none besides."""
    small, codes = CARDS["rtx3060"], []

    class Planned(Exception):
        pass

    class Small(EmulatedTiles):
        card = small

        def load(self, given):
            codes.extend(given)
            return [None] * len(given)

        def prepare(self, schedule):
            super().prepare(schedule)
            if len(schedule.steps) > 2:
                raise Planned

    monkeypatch.setitem(handlers.BACKENDS, "emulated", Small)
    layers = [L.Conv(16, 3, padding=1), L.BatchNorm(), L.ReLU(), L.Conv(64, 3, padding=1), L.Flatten(), L.Dense(2)]
    net = gn.Network.chain((8, 14, 14), layers, handler=gn.Handler("emulated"))
    with pytest.raises(Planned):
        gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1)).step(np.ones((128, 8, 14, 14)), [0] * 128)
    assert any(code.name.endswith("sums") for code in codes)
    for code in (code for code in codes if code.dynamic_shared_bytes):
        assert code.dynamic_shared_bytes <= small.shared_bytes
        assert code.source.count("__shared__") == code.source.count("extern __shared__")


@pytest.mark.parametrize(("library_seconds", "prologues"), [(1e-9, 0), (9.0, 2)])
def test_a_kernel_that_takes_on_loops_is_timed_whole_and_remembered(monkeypatch, cudnn, library_seconds, prologues):
    timed, handles = [], [plans.DnnHandle(0)]

    def seconds(trial, kernel, to_beat, buffers):
        timed.append(kernel.name)
        if not kernel.name.startswith("tiled"):
            return library_seconds
        trial.launcher(kernel, buffers)()
        return 1.0 if "prologue" in kernel.name else 2.0

    class Tuned(EmulatedTiles):
        prepare = CudnnBackend.prepare

        def __init__(self, options):
            super().__init__(options)
            known = LruCache()
            self._tuner = tuning.Tuner(lambda ways: Offers(ways, self, handles, None, known), (), deterministic=False)

    class Offers(NvidiaOffers):
        def _theirs(self):
            yield tuning.Candidate(self._backend.product(self.node), 0, "gemm")

        def restore(self, name, data):
            return next(self._theirs()) if name == "numpy" else super().restore(name, data)

    def kernels_of_a_step():
        layers = [L.Conv(8, 1), L.BatchNorm(), L.Tanh(), L.Conv(8, 3, groups=8), L.Flatten(), L.Dense(2)]
        net, bound = gn.Network.chain((8, 20, 20), layers, handler=gn.Handler("emulated")), Ways.bound
        with monkeypatch.context() as patch:
            names = []
            patch.setattr(Ways, "bound", lambda ways, kernel: names.append(kernel.name) or bound(ways, kernel))
            gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.1)).step(np.ones((3, 8, 20, 20)), [0] * 3)
        return names

    monkeypatch.setitem(handlers.BACKENDS, "emulated", Tuned)
    everything = {"SMALL_PROBLEM": 0, "CERTAIN": 0, "WORTH_TRYING": 1e9, "RIVAL": 1e9, "SECONDS_PER_TILING": 1e-12}
    for name, number in everything.items():
        monkeypatch.setattr(f"gocunets_py.backends.nvidia.offers.{name}", number)
    monkeypatch.setattr(Trial, "seconds", seconds)
    first = kernels_of_a_step()
    assert timed and sum("prologue" in name for name in first) == prologues
    timed.clear()
    assert kernels_of_a_step() == first and not timed


def test_the_frontend_gets_the_libraries_that_all_else_uses(monkeypatch, tmp_path):
    """Whatever LD_LIBRARY_PATH holds, and with no CUDA toolkit."""
    opened, seen = [], {}
    for name in ("libcudnn.so.9", "libcudnn_adv.so.9", "libcudnn_graph.so.9"):
        (tmp_path / name).touch()

    def module(name):
        seen.update(os.environ)
        return SimpleNamespace(backend_version_string=lambda: theirs)

    monkeypatch.setattr(os, "environ", {"LD_LIBRARY_PATH": "/opt/other"})
    monkeypatch.setattr(libraries, "library", lambda name: SimpleNamespace(_name=str(tmp_path / f"lib{name}.so")))
    monkeypatch.setattr(libraries, "describe", lambda name: SimpleNamespace(version="9.19.0"))
    monkeypatch.setattr(libraries, "module", module)
    monkeypatch.setattr(ctypes, "CDLL", opened.append)
    theirs = "9.19.0"
    libraries.frontend.__wrapped__()
    assert seen == {"LD_LIBRARY_PATH": str(tmp_path), "CUDNN_FRONTEND_CUDART_LIB_NAME": str(tmp_path / "libcudart.so")}
    assert os.environ["LD_LIBRARY_PATH"] == "/opt/other"
    assert opened[:2] == [str(tmp_path / f"libcudnn_{part}.so.9") for part in ("graph", "adv")]
    theirs = "9.1.0"
    with pytest.raises(gn.BackendError, match=r"cuDNN twice: 9\.19\.0 .* and 9\.1\.0"):
        libraries.frontend.__wrapped__()
