"""Machines other than this one: cgroups' limits, a processor without F16C, and Windows."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.amd import backend as amd
from gocunets_py.backends.cpu import backend, machine
from gocunets_py.support import quota
from tests.support.processes import child_environment

MIB = 1 << 20
SLURM = "0::/slurm/job_7/step_0\n"


@pytest.fixture
def system(tmp_path, monkeypatch):
    def make(membership, files):
        named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        meminfo = f"MemTotal: 9999999 kB\nMemAvailable: {900 << 10} kB\nSwapFree: {100 << 10} kB\n"
        for name, text in (named | {"proc/self/cgroup": membership, "proc/meminfo": meminfo}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(quota, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {}, 8),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "1600000 100000\n"}, 8),
        (SLURM, {"slurm/job_7/cpu.max": "200000 100000", "slurm/job_7/step_0/cpu.max": "max 100000"}, 2),
        (SLURM, {"slurm/job_8/cpu.max": "200000 100000"}, 8),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        # Docker without a cgroup namespace: the path is the host's, and the container has its own at the top.
        ("3:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": 50, "cpu,cpuacct/cpu.cfs_period_us": 100}, 1),
    ],
)
def test_cores_follow_the_cgroup(system, membership, files, cores):
    system(membership, files)
    assert quota.usable_cores() == cores


def version_2(folder, limit, used, cache=0):
    stat = f"anon 5\nactive_file {cache * MIB}\ninactive_file {cache * MIB}\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used * MIB, f"{folder}/memory.stat": stat}


VERSION_1 = {
    "memory/a/memory.limit_in_bytes": 300 * MIB,
    "memory/a/memory.usage_in_bytes": 200 * MIB,
    "memory/a/memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MIB}\n",
}


@pytest.mark.parametrize(
    ("membership", "files", "mebibytes"),
    [
        ("0::/\n", {}, 1000),
        ("0::/\n", version_2(".", "max\n", 10), 1000),
        ("0::/\n", version_2(".", 500 * MIB, 400, cache=100), 300),
        (SLURM, version_2("slurm/job_7", 200 * MIB, 50) | version_2("slurm/job_7/step_0", "max", 50), 150),
        ("4:memory:/a/b\n0::/\n", VERSION_1, 150),
    ],
)
def test_memory_follows_the_cgroup(system, membership, files, mebibytes):
    system(membership, files)
    assert quota.available_memory() == mebibytes * MIB


def test_a_job_past_its_limit_is_refused_and_not_killed(system):
    h = gn.Handler("cpu")
    system(SLURM, version_2("slurm/job_7", 200 * MIB, 166))
    with pytest.raises(gn.OutOfMemoryError, match="leaves 2 MiB"):
        [gn.Volume.zeros(h, (MIB,)) for _ in range(20)]  # each would fit alone


class Rounding(L.Layer):
    _keeps_precision = True

    def apply(self, ctx, halves, singles):
        return [gn.ops.cast(halves, "float32"), gn.ops.cast(singles, "float16")]


@pytest.mark.skipif(not machine.host().triple.startswith("x86"), reason="F16C is x86's")
def test_float16_without_f16c(monkeypatch):
    plain = replace(machine.host(), name="x86-64", features="+sse2", vector_bytes=16, registers=16)
    monkeypatch.setattr(machine, "host", lambda: plain)
    monkeypatch.setattr(backend, "QUICK_OPERATIONS", 0)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (exact[:-1] + exact[1:]) / 2
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        singles = np.concatenate([exact, ties, *near, np.float32([65519.99, 65520, -1e30, 1e-30, 3e-8, 2.9e-8])])
        expected = singles.astype(np.float16)
    with gn.Handler("cpu") as h:
        widened, rounded = Rounding().forward(h, [gn.Volume.from_numpy(h, x) for x in (halves, singles)])
        np.testing.assert_array_equal(widened.to_numpy(), exact)
        np.testing.assert_array_equal(rounded.to_numpy(), expected)
        assert (np.signbit(rounded.to_numpy()) == np.signbit(expected))[~np.isnan(expected)].all()


def test_windows_is_told_to_use_wsl():
    program = "import sys; sys.platform = 'win32'; import gocunets_py"
    result = subprocess.run([sys.executable, "-c", program], env=child_environment(), capture_output=True, text=True)
    assert "ImportError" in result.stderr and "WSL" in result.stderr


def test_an_upload_to_an_amd_gpu_has_read_its_source_when_it_returns(monkeypatch):
    monkeypatch.setattr(amd, "bindings", mock.Mock())
    monkeypatch.setattr(amd, "hip", hip := mock.Mock())
    device = amd.MiopenBackend.__new__(amd.MiopenBackend)
    device._stream = mock.Mock()
    device.upload(256, np.zeros(4, np.uint8))
    assert [call.args[0] for call in hip.call_args_list] == ["hipMemcpyAsync", "hipStreamSynchronize"]
