"""The `handler` fixture runs a test on every backend that works here, or on those named by `--backend`."""

import functools
import os
import shutil
import signal

import pytest

from gocunets_py.backends.amd.libraries import has_gpu as has_amd_gpu
from gocunets_py.backends.cpu import machine
from gocunets_py.backends.handler import BACKENDS, Handler
from gocunets_py.backends.nvidia import libraries
from gocunets_py.errors import BackendError
from tests.emulator import EmulatedBackend, compiler
from tests.support.cards import CARDS, stand_in_for
from tests.support.commands import gocunets  # noqa: F401
from tests.support.cpu import shaped_like
from tests.support.kernels import launched, tensor_cores, tiled_everywhere  # noqa: F401

BACKENDS["emulated"] = EmulatedBackend
collect_ignore = ["miopen"]  # `make test-amd` installs what those need, and names them


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="test only this backend, which must work; may be repeated")
    parser.addoption("--card", choices=list(CARDS), help="let the NVIDIA GPU stand in for this one")
    parser.addoption("--avx2", action="store_true", help="on a host with AVX-512, compile for AVX2")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*backends): run on these backends alone")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # tests send it, and a shell's background job ignores it
    # Tests neither read nor fill the user's own cache. This one is kept, because compiling dominates their time.
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "kernels")
    if config.getoption("card"):
        stand_in_for(config.getoption("card"))
    if config.getoption("avx2"):
        processor = shaped_like("avx2")
        machine.host = lambda: processor
    if not shutil.which("g++") and "emulated" not in (config.getoption("backend") or ()):
        compiler._build = lambda *_: pytest.skip("the emulated backend needs g++")


@functools.cache
def _has_miopen():
    try:
        return has_amd_gpu() and Handler("miopen").close() is None
    except BackendError:
        return False


def _backends(config):
    found = ["reference", "cpu", "emulated", *["cudnn"] * bool(libraries.extra()), *["miopen"] * _has_miopen()]
    return config.getoption("backend") or found


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        names = [name for name in _backends(metafunc.config) if not only or name in only.args]
        absent = pytest.param(None, marks=pytest.mark.skip(reason=f"needs the backend {only and only.args[0]}"))
        metafunc.parametrize("backend", names or [absent], scope="session")


@pytest.fixture(scope="session")
def handler(backend):
    """Shared by all tests. One that needs options, a fresh seed or `close` makes its own from `backend`."""
    with Handler(backend) as h:
        yield h
