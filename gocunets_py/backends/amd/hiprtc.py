"""HIP source to machine code. It needs no GPU.

hiprtc can crash on a GPU that it does not know, so it runs in a child: this file, as a script without our package.
"""

import subprocess
import sys
from typing import Any

OPTIONS = ("-std=c++17", "-O3", "-w")


def compile_kernel(source: str, architecture: str) -> bytes:
    """A code object for a target such as "gfx90a:sramecc+:xnack-"."""
    from ...errors import BackendError
    from .libraries import cure

    command = [sys.executable, "-P", __file__, f"--offload-arch={architecture}", *OPTIONS]
    child = subprocess.run(command, input=source.encode(), capture_output=True)
    if child.returncode:
        ending = f"crashed, with signal {-child.returncode}" if child.returncode < 0 else "failed"
        log = child.stderr.decode(errors="replace").strip()[:4000]
        raise BackendError(f"hiprtc {ending} on a kernel for {architecture}. {cure()}\n{log}")
    return child.stdout


def _compile(source: bytes, options: list[bytes]) -> bytearray:
    from rocm.bindings import hiprtc

    def call(name: str, *arguments: Any) -> Any:
        status, *results = getattr(hiprtc, name)(*arguments)
        if status:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace") if name == "hiprtcCompileProgram" else ""
            raise RuntimeError(f"{name} returned status {int(status)}, {status.name}.\n{log}")
        return results[0] if results else None

    def fetch(what: str) -> bytearray:
        if data := bytearray(call(f"hiprtcGet{what}Size", program)):
            call(f"hiprtcGet{what}", program, data)
        return data

    program = call("hiprtcCreateProgram", source, b"kernel.cu", 0, [], [])
    call("hiprtcCompileProgram", program, len(options), options)
    return fetch("Code")


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(_compile(sys.stdin.buffer.read(), [option.encode() for option in sys.argv[1:]]))
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
