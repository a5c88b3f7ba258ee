"""Results for standard output and remarks for standard error. Names from files stay plain text in both."""

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def printable(text: str) -> str:
    """With escapes for what would steer a terminal, and for the bytes of a file name that are not text."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell(text: str) -> str:
    """What a spreadsheet will show, and not run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text) else text


def note(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def report(figures: Mapping[str, Any], *, as_json: bool) -> None:
    """One line of JSON, where null stands for a number that is not finite; or a line for each figure."""
    if as_json:
        print(json.dumps({k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in figures.items()}))
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        print(f"{name:{width}}  {f'{value:.4g}' if isinstance(value, float) else printable(str(value))}")
