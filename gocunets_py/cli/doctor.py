"""Try each backend on what a training step does, and say why any that fails does, and what to install."""

import argparse
import json
import platform
import textwrap
from typing import Any

import numpy as np

from ..backends.handler import BACKENDS, Handler
from ..errors import Error
from ..support.files import cache_folder
from . import checkup, options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=list(BACKENDS), help="try only this one, and exit with 1 if it fails")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    findings = {name: _examine(name) for name in ([args.backend] if args.backend else BACKENDS)}
    if args.json:
        print(json.dumps({"backends": findings, "cache": str(cache_folder())}))
    else:
        print(f"Python {platform.python_version()} and NumPy {np.__version__} on {platform.platform(terse=True)}")
        print(f"Kernels and tuning results are cached in {cache_folder()}")
        for name, found in findings.items():
            _show(name, found)
    return 0 if any(found["works"] for found in findings.values()) else 1


def _examine(name: str) -> dict[str, Any]:
    found: dict[str, Any] = {"works": False, "libraries": [], "checks": {}}
    doing = ""
    try:
        with Handler(name) as h:
            found["device"] = h._backend.description
            found["libraries"] = [library._asdict() for library in h._backend.libraries()]
            for doing, check in checkup.checks(name).items():
                found["checks"][doing] = check(h)
            doing = "speed"
            return found | {"works": True, "detail": found["device"], "tflops": checkup.teraflops(h)}
    except Error as error:
        detail = str(error)
    except Exception as error:  # a broken installation can raise anything, and this is the command that reports it
        detail = f"{type(error).__name__}: {error}. Reinstall gocunets_py in a new virtual environment."
    return found | {"detail": f"In the check '{doing}': {detail}" if doing else detail}


def _show(name: str, found: dict[str, Any]) -> None:
    start = f"{name:11}{'works' if found['works'] else 'fails':7}"
    indent = " " * len(start)
    words, *command = found["detail"].partition("pip install ")
    print(f"\n{textwrap.fill(words, 110, initial_indent=start, subsequent_indent=indent)}")
    if any(command):
        print(indent + "".join(command))  # on one line, to be copied
    rows = [("device", found["device"])] if "device" in found and not found["works"] else []
    rows += [(library["name"], f"{library['version']}, {library['path']}") for library in found["libraries"]]
    rows += [(check, f"ok: {words}") for check, words in found["checks"].items()]
    if found["works"]:
        rows.append(("speed", f"{found['tflops']:.3g} TFLOP/s in a 3x3 convolution"))
    for title, text in rows:
        print(f"  {title:16}{text}")
