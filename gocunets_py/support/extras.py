"""Packages that only some users need, imported on first use."""

import importlib
from typing import Any

from ..errors import ConfigError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{purpose} needs the package {module} ({error}). In the clone, run: pip install '.[{extra}]'"
        ) from error
