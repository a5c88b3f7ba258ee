"""Fixtures for tests that look at which kernels a GPU backend runs."""

import pytest

from gocunets_py.backends.handler import BACKENDS
from gocunets_py.backends.nvidia.backend import CudnnBackend
from gocunets_py.planner.scheduling.bind import Task
from tests.emulator.tiles import EmulatedTiles


@pytest.fixture
def tensor_cores(handler):
    if handler._backend.name == "cudnn" and not handler._backend.card.tile_bytes:
        pytest.skip("the card lacks the tiled kernels' instructions")


@pytest.fixture
def tiled_everywhere(tensor_cores, monkeypatch):
    """New handlers take a tiled kernel wherever one can serve, with all the loops that it can run."""
    monkeypatch.setitem(BACKENDS, "emulated", EmulatedTiles)
    monkeypatch.setattr(CudnnBackend, "prepare", EmulatedTiles.prepare)


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels launched so far."""
    launch, names = Task.launch, []
    monkeypatch.setattr(Task, "launch", lambda task, *rest: (names.append(task.kernel.name), launch(task, *rest)))
    return names
