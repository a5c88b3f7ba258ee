"""`train`'s flags from elsewhere: a config file, or a checkpoint. They pass the same checks as those that are typed."""

import argparse
import difflib
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError

TYPED_ONLY = ("help", "config", "resume", "overwrite", "json", "distributed")


class Settings:
    """Flags by name, as JSON or TOML holds them: `{"batch_size": 64, "augment": ["flip", "crop:4"]}`."""

    def __init__(self, configure: Callable[[argparse.ArgumentParser], None]) -> None:
        configure(parser := argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False))
        self._parser = parser
        self._flags = {
            action.dest: action.option_strings for action in parser._actions if action.dest not in TYPED_ONLY
        }

    def of(self, args: argparse.Namespace) -> dict[str, Any]:
        values = {name: getattr(args, name) for name in self._flags}
        return {name: str(x) if isinstance(x, Path) else x for name, x in values.items() if x is not None}

    def apply(self, settings: Mapping[str, Any], source: object, onto: argparse.Namespace) -> None:
        try:
            words = [word for key, value in settings.items() for word in self._words(key.replace("-", "_"), value)]
            self._parser.parse_args(words, onto)
        except (argparse.ArgumentError, ConfigError) as error:
            raise ConfigError(f"In '{source}': {error}") from None

    def apply_typed(self, words: list[str], onto: argparse.Namespace) -> None:
        self._parser.parse_known_args(words, onto)

    def _words(self, name: str, value: Any) -> list[str]:
        if name not in self._flags:
            if name in (*TYPED_ONLY, "import"):
                raise ConfigError(f"{name} can be given only on the command line, as --{name}.")
            nearest = difflib.get_close_matches(name, self._flags, cutoff=0)
            raise ConfigError(f"there is no setting {name!r}. The nearest are: {', '.join(nearest)}.")
        flag, *opposite = self._flags[name]
        if isinstance(value, bool):
            return [flag] if value else [each for each in opposite if each.startswith("--no-")]
        return [f"{flag}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"]


def read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"'{path}' is not TOML: {error}") from None
