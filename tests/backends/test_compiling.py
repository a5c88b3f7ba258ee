"""Compiling GPU kernels in the background."""

import threading
from concurrent.futures import ThreadPoolExecutor

from gocunets_py.backends.gpu import compiling


def test_a_kernel_that_is_wanted_does_not_wait_for_its_turn(monkeypatch, tmp_path):
    built, go_on = [], threading.Event()

    def build(source):
        assert source == "wanted" or go_on.wait(30)
        built.append(source)
        return source.encode()

    monkeypatch.setattr("gocunets_py.backends.cache.cache_folder", lambda: tmp_path)
    with ThreadPoolExecutor(1) as threads:
        monkeypatch.setattr(compiling, "_threads", lambda: threads)
        slow, wanted = map(compiling.Compiler(build).submit, ["slow", "wanted"])
        assert wanted() == b"wanted"
        go_on.set()
        assert slow() == b"slow"
    assert built == ["wanted", "slow"]
