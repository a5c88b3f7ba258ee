"""Packages that only some users need, imported on first use."""

import importlib
from typing import Any

from ..errors import ConfigError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{purpose} needs the package {module} ({error}). Install it with: pip install 'gocunets_py[{extra}]'"
        ) from error
