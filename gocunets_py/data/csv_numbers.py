"""Numbers as spreadsheets write them: `1234.5`, `1,234.5`, `1.234,5`, `1 234,5`."""

import re
from collections.abc import Iterable

import numpy as np

from ..errors import DataError

_GROUPS = {".": ",' \u00a0\u202f\u2019", ",": ".' \u00a0\u202f\u2019"}  # by the decimal mark
_NUMBERS = {
    mark: re.compile(
        rf"[-+\u2212]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{groups}]\d{{3}})+|\d*)([{mark}]\d*)?(?<!,)([eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, groups in _GROUPS.items()
}
_PLAIN = {mark: str.maketrans(f"{mark}\u2212", ".-", groups) for mark, groups in _GROUPS.items()}
_MAX_LENGTH = 400
_UNIT = re.compile(r"\s?[$£€¥₹]\s?|\s?%$")
_TRUTHS = {"true": 1.0, "false": 0.0}
LARGEST = float(np.finfo(np.float32).max)


def parse(cell: str, mark: str) -> float | None:
    cell = cell.strip()
    return float(cell.translate(_PLAIN[mark])) if len(cell) < _MAX_LENGTH and _NUMBERS[mark].fullmatch(cell) else None


def without_unit(cell: str) -> str:
    return _UNIT.sub("", cell.strip(), count=1)


def parse_formatted(cell: str, mark: str) -> float | None:
    """Also a truth value, a sum of money or a percentage, as the number that the spreadsheet holds."""
    if (number := parse(without_unit(cell), mark)) is None:
        return _TRUTHS.get(cell.strip().lower())
    return number / 100 if "%" in cell else number


def is_formatted_number(cell: str) -> bool:
    return cell.isdecimal() or is_number(without_unit(cell)) or cell.strip().lower() in _TRUTHS


def parse_plain(cells: list[str], mark: str) -> np.ndarray | None:
    """The usual cells, at NumPy's speed. None leaves them to the slower code that can say what is wrong."""
    text = "\n".join(cells)
    if "_" in text or (mark == "," and "." in text):  # Python would read 1_0, and 1.000 as one
        return None
    try:
        numbers = np.array([cell.replace(",", ".") for cell in cells] if mark == "," else cells, np.float64)
    except ValueError:
        return None
    return numbers if np.abs(numbers).max() <= LARGEST else None


def is_number(cell: str) -> bool:
    return cell.isdecimal() or parse(cell, ".") is not None or parse(cell, ",") is not None


def decimal_mark(rows: Iterable[tuple[int, Iterable[str]]], separator: str, origin: str) -> str:
    """For a file with commas in its numbers. The first number that can be read in only one way decides."""
    doubtful = ""
    for line, cells in rows:
        for cell in cells:
            if "," in cell or "." in cell:
                marks = [mark for mark in _NUMBERS if parse_formatted(cell, mark) is not None]
                if len(marks) == 1:
                    return marks[0]
                if marks and "," in cell and not doubtful:
                    doubtful = f"Line {line} of {origin} has {cell!r}"
    if doubtful and separator != ";":  # semicolons are what spreadsheets use where the comma is the decimal mark
        raise DataError(f"{doubtful}, whose comma could mark decimals or thousands. Save the file without either.")
    return "," if doubtful else "."
