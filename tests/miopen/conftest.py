"""Nothing here skips: without the private folder, every check fails."""

import ctypes
import hashlib

import pytest

from gocunets_py.backends.amd.backend import MiopenBackend
from tests.miopen import FOLDER, KERNELS


def pytest_configure(config):
    if not (FOLDER / "standin/bin/python").exists():
        raise pytest.UsageError("These checks need MIOpen and hiprtc. Run them with: make test-amd")
    load = MiopenBackend.load

    def load_and_keep(backend, codes):
        for code in codes:
            (KERNELS / f"{hashlib.sha256(code.source.encode()).hexdigest()[:32]}.cu").write_text(code.source)
        return load(backend, codes)

    KERNELS.mkdir(exist_ok=True)
    MiopenBackend.load = load_and_keep


@pytest.fixture
def counted():
    """`counted(name)` is how far one of standin.h's counters has gone since it was last asked."""
    runtime, seen = ctypes.CDLL(FOLDER / "standin/lib/libamdhip64.so"), {}

    def since(name):
        before, seen[name] = seen.get(name, 0), ctypes.c_long.in_dll(runtime, f"standin_{name}").value
        return seen[name] - before

    return since
