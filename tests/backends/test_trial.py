"""A candidate convolution is accepted only if it agrees with the generated loops."""

import numpy as np
import pytest

from gocunets_py.backends.gpu.direct import DirectKernel
from gocunets_py.backends.host import bytes_at
from gocunets_py.backends.trial import Trial
from gocunets_py.ir.convolution import DIRECTIONS, Conv, Geometry
from gocunets_py.ir.graph import placeholder
from gocunets_py.planner.backend import Options
from tests.emulator import EmulatedBackend

G = Geometry((2, 8, 7, 7), (8, 8, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1)
OPERANDS = {"forward": (G.x, G.w), "backward_data": (G.y, G.w), "backward_weights": (G.x, G.y)}


class Candidate:
    """The right answer, after `spoil(right, before, scratch)` has had its way with it."""

    name, scratch_bytes = "candidate", 8

    def __init__(self, backend, node, spoil=lambda right, before, scratch: right):
        self._node, self._kernel, self._spoil = node, backend.product(node), spoil

    def launch(self, pointers, scratch, stream):
        out = bytes_at(pointers[-1], self._node.nbytes).view(self._node.dtype)
        before = out.copy()
        self._kernel.launch(pointers, scratch, stream)
        with np.errstate(invalid="ignore"):
            out[:] = self._spoil(out, before, bytes_at(scratch, self.scratch_bytes).view(out.dtype))


FAULTS = {
    "leaves the last cell unwritten": lambda right, before, scratch: np.append(right[:-1], before[-1]),
    "adds to its destination": lambda right, before, scratch: right + before,
    "counts on zeroed scratch": lambda right, before, scratch: right + scratch[0],
    "is a tenth too large": lambda right, before, scratch: right * 1.1,
    "is one cell out": lambda right, before, scratch: np.roll(right, 1),
    "gets one cell wrong": lambda right, before, scratch: right + (np.arange(right.size) == 100),
    "gives zeros": lambda right, before, scratch: 0,
}


def trial_of(direction, dtype):
    backend = EmulatedBackend(Options())
    node = Conv(direction, G)(*(placeholder(shape, np.dtype(dtype)) for shape in OPERANDS[direction]))
    return backend, node, Trial(backend, node, lambda: DirectKernel(backend, node), dtype, backend.capture)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_only_the_right_candidate_passes(direction, dtype):
    backend, node, trial = trial_of(direction, dtype)
    assert trial.is_right(Candidate(backend, node))
    assert [fault for fault, spoil in FAULTS.items() if trial.is_right(Candidate(backend, node, spoil))] == []


def test_every_chunk_is_compared(monkeypatch):
    monkeypatch.setattr("gocunets_py.backends.trial.CHUNK_BYTES", 120)
    backend, node, trial = trial_of("forward", "float32")
    assert trial.is_right(Candidate(backend, node))
    assert [fault for fault, spoil in FAULTS.items() if trial.is_right(Candidate(backend, node, spoil))] == []


@pytest.mark.parametrize("stored", [0, np.nan])
def test_what_a_timed_prologue_stored_does_not_blind_the_check(stored):
    backend, node, trial = trial_of("forward", "float32")
    bytes_at(trial.pointers[0], node.inputs[0].nbytes).view(node.dtype)[:] = stored
    assert trial.is_right(Candidate(backend, node))
    assert not trial.is_right(Candidate(backend, node, FAULTS["is one cell out"]))


def test_float32_refuses_a_candidate_of_half_precision():
    backend, node, trial = trial_of("forward", "float32")
    assert not trial.is_right(Candidate(backend, node, lambda right, *_: right.astype(np.float16)))


def test_timing_gives_the_seconds_of_one_launch(monkeypatch):
    backend, node, trial = trial_of("forward", "float32")
    launches = []
    kernel = Candidate(backend, node)
    kernel.launch = lambda pointers, scratch, stream: backend.submit(stream, lambda: launches.append(1))
    monkeypatch.setattr("time.perf_counter", lambda: len(launches) * 5e-4)
    assert trial.seconds(kernel) == pytest.approx(5e-4)
    launches.clear()
    assert trial.seconds(kernel, to_beat=1e-5) == pytest.approx(5e-4)
    assert len(launches) == 3


@pytest.mark.parametrize(("times", "expected"), [([5e-3, 1e-4, *[2e-3] * 4], 1e-4), ([6e-3, 5e-3], 5e-3), ([0.5], 0.5)])
def test_one_hiccup_does_not_condemn_a_candidate(monkeypatch, times, expected):
    backend, node, trial = trial_of("forward", "float32")
    left = iter(times)
    monkeypatch.setattr(trial, "_time", lambda work: next(left))
    assert trial.seconds(Candidate(backend, node), to_beat=2e-4) == pytest.approx(expected)
