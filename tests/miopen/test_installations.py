"""What a user sees when a part of ROCm is missing. Each case is a process with a ROCm folder of its own."""

import os
import subprocess
import sys

from tests.miopen import FOLDER

STANDIN, REAL = FOLDER / "standin", FOLDER / "conda"
PROGRAM = """
import pathlib, warnings
import gocunets_py as gn
from gocunets_py.backends.nvidia import libraries as nvidia
from gocunets_py.backends.amd import libraries as amd

nvidia.driver_version, amd.DRIVER = lambda: None, pathlib.Path(".")
warnings.simplefilter("always")
try:
    gn.Handler("miopen")
except gn.BackendError as error:
    print("refused:", " ".join(str(error).split()))
print(gn.Handler().backend, gn.Handler().backend)
"""


def rocm(folder, **libraries):
    (folder / "lib").mkdir()
    for name, target in libraries.items():
        (folder / "lib" / f"lib{name}.so").symlink_to(target)
    return folder


def assert_refused(folder, *words, first="", python=sys.executable):
    environment = os.environ | {"ROCM_PATH": str(folder)}
    result = subprocess.run([python, "-c", first + PROGRAM], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    refusal, chosen = result.stdout.splitlines()
    assert all(word in refusal for word in (*words, "ROCm 6.4 or later", "pip install 'hip-python")), refusal
    assert chosen == "cpu cpu"
    assert result.stderr.count("Using the CPU although there is an AMD GPU") == 1 and words[0] in result.stderr


def test_without_hip_python():
    assert_refused(REAL, "hip-python", first="import sys; sys.modules['rocm'] = None")


def test_a_runtime_that_cannot_be_loaded(tmp_path):
    assert_refused(rocm(tmp_path, amdhip64=__file__), "hipGetDeviceCount", "libamdhip64.so")


def test_amds_own_runtime_without_a_gpu(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    monkeypatch.setenv("LD_PRELOAD", str(REAL / "lib/libstdc++.so.6"))  # newer than the one that NumPy would load
    assert_refused(REAL, "No AMD GPU was found", "hipGetDeviceCount", "hipErrorNoDevice")


def test_a_miopen_that_cannot_be_loaded(tmp_path):
    assert_refused(rocm(tmp_path, amdhip64=STANDIN / "lib/libamdhip64.so", MIOpen=__file__), "MIOpen library")


def test_a_miopen_that_lacks_a_function(tmp_path):
    folder = rocm(tmp_path, amdhip64=STANDIN / "lib/libamdhip64.so", MIOpen=STANDIN / "lib/libhiprtc.so")
    assert_refused(folder, "too old", "miopenGetVersion")


def test_a_hiprtc_that_cannot_be_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = f"import os; os.environ['ROCM_PATH'] = {str(tmp_path)!r}"
    parts = {"amdhip64": STANDIN / "lib/libamdhip64.so", "MIOpen": STANDIN / "lib/libMIOpen.so", "hiprtc": __file__}
    rocm(tmp_path, **parts)
    # The stand-in's Python would put its own ROCm back for the compiler's process.
    first += f"; import sys; sys.executable = {sys.executable!r}"
    assert_refused(tmp_path, "hiprtc failed", "libhiprtc.so", first=first, python=STANDIN / "bin/python")
