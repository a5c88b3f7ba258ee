"""`install.py download FOLDER`, then `install.py build FOLDER`, put there what the checks of the AMD backend need.

conda/      AMD's hiprtc and HIP runtime, and clang, from conda-forge
debian/     MIOpen, its header and the libraries that it needs, from Debian unstable
standin/    a ROCm whose GPU is the CPU, with a Python that runs on it: standin/bin/python
"""

import platform
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "standin"
TOOLS = ("micromamba", "apt-get", "dpkg-deb", "g++", "ld")
CONDA_PACKAGES = ("hip-runtime-amd=6.3.3", "clang-19")
ROCM = "6.4"
DEBIAN_PACKAGES = ("libmiopen1", "libmiopen-dev", "libamdhip64-dev")
REPLACED = ("amdhip", "hiprtc", "rocblas", "comgr", "clang")  # by the stand-in
# These parts of MIOpen's kernels are written in GPU assembly or for matrix cores.
SWITCHED_OFF = ("GCN_ASM_KERNELS", "CONV_WINOGRAD", "CONV_IMPLICIT_GEMM_XDLOPS", "IMPLICIT_GEMM_NON_XDLOPS_INLINE_ASM")
SWITCHED_OFF += ("CK_USE_AMD_BUFFER_ADDRESSING", "CK_BLOCK_SYNC_LDS_WITHOUT_SYNC_VMEM")
SYMBOL_VERSIONS = """
hip_4.2 { global: hip*; };
hip_5.5 { hipModuleLaunchCooperativeKernel; };
hip_6.0 { hipGetDevicePropertiesR0600; };
"""


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"This failed: {shlex.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def unpack_debian(folder):
    """Through this machine's own mirror, but with a state of its own, so that the system never learns of sid."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "sid")
    query = ("--no-release-info", "--format", "$(REPO_URI)", f"Release: {release}", "Component: main")
    mirror, *_ = *run("apt-get", "indextargets", *query).split(), "http://deb.debian.org/debian"
    state = folder / "apt"
    for part in ("lists/partial", "archives/partial", "no-sources"):
        (state / part).mkdir(parents=True)
    (state / "status").touch()
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (state / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror} sid main\n")
    places = {"State": "", "State::status": "status", "Cache": "", "Etc::SourceList": "sources.list"}
    private = [f"-oDir::{key}={state / part}" for key, part in (places | {"Etc::SourceParts": "no-sources"}).items()]
    run("apt-get", *private, "update")
    relations = [line.split() for line in run("apt-cache", *private, "depends", "libmiopen1").splitlines()]
    needed = [line[1] for line in relations if line[0] == "Depends:" and not any(x in line[1] for x in REPLACED)]
    run("apt-get", *private, "download", *DEBIAN_PACKAGES, *needed, cwd=state)
    if not list(state.glob(f"libmiopen1_{ROCM}.*.deb")):
        sys.exit(f"The stand-in is written for the MIOpen of ROCm {ROCM}, which Debian unstable no longer has.")
    for package in state.glob("*.deb"):
        run("dpkg-deb", "--extract", package, folder)
    shutil.rmtree(state)


def script(path, *lines):
    path.unlink(missing_ok=True)
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)


def build(root):
    folder, debian, clang = root / "standin", root / "debian", root / "conda/bin/clang-19"
    venv.create(folder, clear=True, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "outer.pth").write_text(
        "".join(f"import site; site.addsitedir({x!r})\n" for x in site.getsitepackages())
    )

    lib, system = folder / "lib", debian / "usr/lib/x86_64-linux-gnu"
    (folder / "empty/hip").mkdir(parents=True)
    for header in ("hip_runtime.h", "hip_fp16.h", "hip_bfloat16.h"):  # hip.h takes their place
        (folder / "empty/hip" / header).touch()
    (folder / "include/hip").symlink_to(debian / "usr/include/hip")
    (folder / "include/miopen").symlink_to(debian / "usr/include/miopen")
    (lib / "versions").write_text(SYMBOL_VERSIONS)
    gxx = ("g++", "-std=c++17", "-O2", "-mf16c", "-fcf-protection=none", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__")
    gxx += ("-fno-omit-frame-pointer", "-isystem", folder / "include")
    runtime = [SOURCES / f"{name}.cpp" for name in ("runtime", "threads", "blas")]
    linking = ("-Wl,-soname,libamdhip64.so.6", f"-Wl,--version-script={lib / 'versions'}", "-Wl,--no-as-needed", "-lm")
    run(*gxx, *runtime, *linking, "-o", lib / "libamdhip64.so")
    run(*gxx, SOURCES / "hiprtc.cpp", "-o", lib / "libhiprtc.so")
    (lib / "librocblas.so.4").symlink_to("libamdhip64.so")
    (lib / "libMIOpen.so").symlink_to(system / "libMIOpen.so.1")

    python = Path(sys.executable).resolve()
    compiler = shlex.join(map(str, (python, "-I", "-S", SOURCES / "compile.py", clang)))
    script(folder / "bin/compile", f'exec {compiler} "$@"')
    settings = {
        "ROCM_PATH": folder,
        "MIOPEN_CUSTOM_CACHE_DIR": folder / "cache",
        "MIOPEN_USER_DB_PATH": folder / "cache",
    }
    settings |= {f"MIOPEN_DEBUG_{family}": 0 for family in SWITCHED_OFF}
    # sid's libraries need sid's C library, so Python starts under its loader.
    loader = (system / "ld-linux-x86-64.so.2", "--library-path", f"{lib}:{system}", "--preload", "libamdhip64.so")
    start = shlex.join(map(str, (*loader, "--argv0", folder / "bin/python", python)))
    exports = [f"export {name}={shlex.quote(str(value))}" for name, value in settings.items()]
    script(folder / "bin/python", *exports, f'exec {start} "$@"')


def download(folder):
    absent = [tool for tool in TOOLS if not shutil.which(tool)]
    if absent or platform.machine() != "x86_64":
        sys.exit(f"These checks need Debian on x86-64, with {', '.join(TOOLS)}. This machine lacks: {absent}")
    for part in ("conda", "debian"):
        shutil.rmtree(folder / part, ignore_errors=True)
    unpack_debian(folder / "debian")
    channel = ("--override-channels", "--channel", "conda-forge")
    run("micromamba", "create", "--yes", "--prefix", folder / "conda", *channel, *CONDA_PACKAGES)


if __name__ == "__main__":
    {"download": download, "build": build}[sys.argv[1]](Path(sys.argv[2]).resolve())
