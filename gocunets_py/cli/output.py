"""Results for standard output and remarks for standard error. Names from files stay plain text in both."""

import contextlib
import contextvars
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TextIO, cast

from ..support.remarks import Remarks

_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
# Controls, line breaks, what turns the direction of the text after it, and the bytes of a name that are not text.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_silent = contextvars.ContextVar("silent", default=False)


def printable(text: str) -> str:
    """With escapes for what would steer a terminal. Other spaces and joiners belong to names, and stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def cell(text: str) -> str:
    """What a spreadsheet will show, and not run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text) else text


@contextlib.contextmanager
def silenced(silent: bool) -> Iterator[None]:
    token = _silent.set(silent)
    try:
        yield
    finally:
        _silent.reset(token)


def note(message: str) -> None:
    if not _silent.get():
        print("\n".join(map(printable, message.split("\n"))), file=cast(TextIO, Remarks(sys.stderr)), flush=True)


def report(figures: Mapping[str, Any], *, as_json: bool) -> None:
    """One line of JSON, where null stands for a number that is not finite; or a line for each figure."""
    if as_json:
        print(json.dumps(_finite(figures)))
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        print(f"{name:{width}}  {f'{value:.4g}' if isinstance(value, float) else printable(str(value))}")


def _finite(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {name: _finite(each) for name, each in x.items()}
    return None if isinstance(x, float) and not math.isfinite(x) else x


def table(title: str, rows: Mapping[str, Mapping[str, float]]) -> None:
    """After an empty line. A dash stands for a figure that has no meaning."""
    lines = [[title, *next(iter(rows.values()))]]
    lines += [
        [printable(name), *("-" if math.isnan(x) else f"{x:.4f}" for x in row.values())] for name, row in rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print("", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), sep="\n")
