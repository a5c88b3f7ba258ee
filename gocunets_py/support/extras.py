"""Packages that only some users need, imported on first use."""

import importlib
import shlex
from typing import Any

from ..errors import ConfigError


def install_command(extra: str) -> str:
    """It names the extra's own packages, since this one is not published and its user may have no clone."""
    from importlib import metadata  # slow to import

    try:
        lines = metadata.requires("gocunets_py") or []
    except metadata.PackageNotFoundError:  # a clone that is only on the path
        lines = []
    wanted = [line.partition(";")[0].strip() for line in lines if line.endswith(f'extra == "{extra}"')]
    return shlex.join(["pip", "install", *(wanted or [f".[{extra}]"])])


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"{purpose} needs the package {module} ({error}). Run: {install_command(extra)}") from error
