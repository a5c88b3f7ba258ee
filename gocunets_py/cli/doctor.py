"""Try each backend, and say why any that fails does, and what to install."""

import argparse
import json
import platform
import textwrap

import numpy as np

from ..backends.handler import BACKENDS, Handler
from ..errors import BackendError, Error
from ..files import cache_folder
from ..layers.convolution import Conv
from ..tensor.volume import Volume
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=list(BACKENDS), help="try only this one, and exit with 1 if it fails")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    findings = {name: _examine(name) for name in ([args.backend] if args.backend else BACKENDS)}
    if args.json:
        backends = {name: {"works": works, "detail": detail} for name, (works, detail) in findings.items()}
        print(json.dumps({"backends": backends, "cache": str(cache_folder())}))
    else:
        print(f"Python {platform.python_version()} and NumPy {np.__version__} on {platform.platform(terse=True)}")
        print(f"Kernels and tuning results are cached in {cache_folder()}\n")
        for name, (works, detail) in findings.items():
            start = f"{name:11}{'works' if works else 'fails':7}"
            print(textwrap.fill(detail, 110, initial_indent=start, subsequent_indent=" " * len(start)))
    return 0 if any(works for works, _ in findings.values()) else 1


def _examine(name: str) -> tuple[bool, str]:
    try:
        with Handler(name) as h:
            _convolve(h)
            return True, h._backend.description
    except Error as error:
        return False, str(error)
    except Exception as error:  # a broken installation can raise anything, and this is the command that reports it
        return False, f"{type(error).__name__}: {error}. Reinstall gocunets_py in a new virtual environment."


def _convolve(h: Handler) -> None:
    """A 2x2 kernel of ones over 0..8 sums each window; going back, each cell counts the windows that hold it."""
    conv = Conv(1, 2, bias=False, init="ones")
    y = conv.forward(h, Volume.from_numpy(h, np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3)))
    dx = conv.backward(h, Volume.from_numpy(h, np.ones(y.shape, np.float32)))
    sums, counts = [8, 12, 20, 24], [1, 2, 1, 2, 4, 2, 1, 2, 1]
    for what, volume, right in (
        ("result", y, sums),
        ("input gradient", dx, counts),
        ("gradient", conv.weight.grad, sums),
    ):
        if not np.allclose(found := volume.to_numpy().ravel(), right, atol=1e-3):
            raise BackendError(f"A convolution's {what} is {found.tolist()}, not {right}. Use another backend.")
