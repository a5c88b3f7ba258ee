"""Running the user's Python. Only the command line itself may name it: never a config, a model or a checkpoint."""

import argparse
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .. import torch
from ..backends.handler import Handler
from ..errors import ConfigError, Error
from ..network.network import Network


def add(parser: argparse.ArgumentParser) -> None:
    text = "a Python file or module that registers layers of your own; may be repeated"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE.py", help=text)


def names_function(model: str | None) -> bool:
    return (model or "").rpartition(":")[0].endswith(".py")


def load(name: str) -> ModuleType:
    """A module by its name, or a file, which can import its neighbours as a script can."""
    if not name.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        with _blamed_on(name):
            return importlib.import_module(name)
    path = Path(name).resolve()
    if not path.is_file():
        raise ConfigError(f"There is no Python file '{name}'.")
    # Not the file's stem, which could be that of a module in use.
    key = f"<{path}>".replace(".", "_")
    if key not in sys.modules:
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec and spec.loader
        sys.path.append(str(path.parent))
        sys.modules[key] = module = importlib.util.module_from_spec(spec)
        with _blamed_on(name):
            spec.loader.exec_module(module)
    return sys.modules[key]


def build(model: str, input_shape: Sequence[int], classes: int | list[str], h: Handler) -> Network:
    """From `file.py:function`, which is called as a ready model is, or with those arguments that it names."""
    file, _, name = model.rpartition(":")
    function, form = getattr(load(file), name, None), f"{name}(input_shape, classes, *, handler)"
    if (arguments := _arguments(function, input_shape, classes, h)) is None:
        raise ConfigError(
            f"'{file}' must define the function {form}. One that returns a PyTorch module may leave any of these out."
        )
    if "torch" in sys.modules:  # so that --seed settles a module's first weights too
        sys.modules["torch"].manual_seed(h._seed)
    with _blamed_on(file):
        net = function(*arguments.args, **arguments.kwargs)  # type: ignore[misc]
    if "torch" in sys.modules and isinstance(net, sys.modules["torch"].nn.Module):
        return torch.load(net, np.zeros((1, *input_shape), np.float32), handler=h)
    if not isinstance(net, Network) or net.handler is not h:
        raise ConfigError(
            f"{form} must return a gn.Network that was made with handler=handler, or a torch.nn.Module, "
            f"but gave {net!r}."
        )
    return net


def _arguments(function: Any, shape: Sequence[int], classes: Any, h: Handler) -> inspect.BoundArguments | None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    count = classes if isinstance(classes, int) else len(classes)
    known = {"input_shape": shape, "classes": classes, "num_classes": count, "handler": h}
    named = {name: x for name, x in known.items() if name in signature.parameters}
    # Other names go by position, and only a ready model's whole form shows that optional ones are meant for that.
    forms = [((), named), ((shape, classes), {})]
    if "handler" in named or any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in signature.parameters.values()):
        forms.insert(0, ((shape, classes), {"handler": h}))
    for positional, keywords in forms:
        with suppress(TypeError):
            return signature.bind(*positional, **keywords)
    return None


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if Path(frame.filename) == Path(name).resolve()]
        kind = type(error) if isinstance(error, Error) else ConfigError
        raise kind(f"In '{name}'{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None
