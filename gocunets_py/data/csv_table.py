"""Finding the table in a CSV file: its separator, its header and its columns."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import DataError
from .csv_numbers import is_number

LABEL_NAMES = ("label", "labels", "class", "target", "category", "y")
MISSING = ("", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "NULL", "null")
_INDEX_NAMES = ("", "id", "index", "unnamed: 0")
_SEPARATORS = ",;\t| "
_HEAD_ROWS, _HEAD_CHARACTERS = 100, 100_000
_MIN_NUMBERED_COLUMNS = 10

Row = tuple[int, list[str]]  # its first line, as an editor counts them, and its cells


def plain_name(cell: str) -> str:
    return cell.strip().removeprefix("#").strip().casefold()


def encoding_advice(text: str) -> str:
    """Bytes that are no Unicode matter only where they would change the result. Their code page cannot be known."""
    return " The sign \ufffd stands for a byte that is not UTF-8. Save the file as 'CSV UTF-8'." * ("\ufffd" in text)


class Table:
    """Titles above it, blank rows, blank columns and a first column of row numbers are passed over.

    Attributes:
        columns: The positions of the columns that hold data.
        text_columns: Those of them that have a name, and in the first rows words but no numbers.
        names: The header's cells, or None.
    """

    def __init__(self, path: Path, label: str | None) -> None:
        self.path, self.origin = path, f"'{path}'"
        self._label_names = {*LABEL_NAMES, plain_name(label)} if label and not label.isdecimal() else {*LABEL_NAMES}
        self.separator = self._find_separator()
        head = [(line, _trimmed(cells)) for line, cells in _head(self._all_rows())]
        counts = Counter(filter(None, (sum(map(is_number, cells)) for _, cells in head)))
        self._usual_numbers = max(counts, key=counts.__getitem__, default=1)
        numeric = [cells for _, cells in head if self._is_numeric(cells)]
        if not numeric:
            raise DataError(f"{self.origin} has no rows of numbers{' near its start' * (len(head) > 10)}.")
        usual = Counter(map(_filled, reversed(numeric))).most_common(1)[0][0]
        self.names, self._first_line = self._find_start(head, usual)
        body = [cells for line, cells in head if line >= self._first_line]
        if not body:
            raise DataError(f"{self.origin} has a header, but no rows after it.")
        self._width = len(self.names) if self.names else Counter(map(len, body)).most_common(1)[0][0]
        self._blank = [
            i
            for i in range(self._width)
            if not any(cells[i : i + 1] and cells[i].strip() for cells in (*body, self.names or []))
        ]
        self.columns = sorted(set(range(self._width)) - set(self._blank))
        first = self.names and plain_name(self.names[self.columns[0]])
        if first in _INDEX_NAMES and first not in self._label_names:
            del self.columns[0]
        self.text_columns = {i for i in self.columns if self.names and len(body) > 1 and _is_text(body, i)}

    def rows(self) -> Iterator[Row]:
        for line, cells in self._all_rows():
            if line < self._first_line or (self.names and cells[0] == self.names[0] and _trimmed(cells) == self.names):
                continue  # joined files repeat their header
            if len(cells) < self._width or any(map(str.strip, cells[self._width :])):
                like = "the header has" if self.names else "the other rows have"
                raise DataError(
                    f"Line {line} of {self.origin} has {len(_trimmed(cells))} cell(s), but {like} {self._width}."
                )
            if stray := [i for i in self._blank if cells[i].strip()]:
                raise self.fault(line, stray[0], f"is {cells[stray[0]][:40]!r}, but the first rows have nothing there.")
            yield line, cells

    def describe(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({self.names[column].strip()[:40]!r})" if self.names else "")

    def fault(self, line: int, column: int, problem: str) -> DataError:
        return DataError(
            f"On line {line} of {self.origin}, {self.describe(column)} {problem}{encoding_advice(problem)}"
        )

    def _lines(self) -> Iterator[str]:
        try:
            with (
                open(self.path, "rb") as file,
                io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace", newline="") as text,
            ):
                yield from text
        except OSError as error:
            raise DataError(f"Cannot read {self.origin}: {error.strerror}.") from error

    def _all_rows(self) -> Iterator[Row]:
        """All but blank rows and comments."""
        reader = csv.reader(self._lines(), delimiter=self.separator, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                comment = cells and cells[0].startswith(("#", "\x1a")) and _filled(cells) == 1
                if any(map(str.strip, cells)) and not comment:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"Line {line} of {self.origin} cannot be read: {error}. Is a quote left open?") from None

    def _find_separator(self) -> str:
        """Excel's `sep=` line, else the one that yields the most numbers."""
        lines = [text for _, (text,) in _head((0, [text]) for text in self._lines() if text.strip())]
        if lines and (stated := re.fullmatch(rf'"?sep=([{_SEPARATORS}])"?\s*', lines[0])):
            return stated[1]

        def numbers(separator: str) -> int:
            return sum(is_number(cell.strip('"')) for text in lines for cell in text.rstrip("\r\n").split(separator))

        return max(_SEPARATORS, key=numbers)

    def _is_numeric(self, cells: list[str]) -> bool:
        return sum(map(is_number, cells)) >= min(self._usual_numbers, _filled(cells) / 2)

    def _find_start(self, head: list[Row], usual: int) -> tuple[list[str] | None, int]:
        """The header, if there is one, and the first line of data. `usual` is how many cells a row fills."""
        header: Row | None = None
        for line, cells in head:
            names_label = not self._label_names.isdisjoint(map(plain_name, cells)) and 2 * _filled(cells) > usual
            if self._is_numeric(cells) and not _numbers_columns(cells, names_label):
                # A title such as "Year,2024" is short, and lacks the numbers that a ragged row would have.
                if (
                    header
                    or _filled(cells) >= usual
                    or sum(map(is_number, cells)) > 1
                    or (all(map(is_number, cells)) and usual < 3)
                ):
                    return (header[1], header[0] + 1) if header else (None, line)
            elif names_label:
                return cells, line + 1
            elif _filled(cells) + (not cells[0].strip()) >= usual:
                header = header or (line, cells)
        return (header[1], header[0] + 1) if header else (None, head[0][0])


def _head(rows: Iterable[Row]) -> Iterator[Row]:
    characters = 0
    for number, row in enumerate(itertools.islice(rows, _HEAD_ROWS)):
        yield row
        if (characters := characters + sum(map(len, row[1]))) > _HEAD_CHARACTERS and number > 20:
            return


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(i for i, cell in enumerate(cells) if cell.strip()) + 1]


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _is_text(rows: list[list[str]], column: int) -> bool:
    cells = [row[column].strip() for row in rows if column < len(row)]
    return not any(map(is_number, cells)) and any(cell not in MISSING for cell in cells)


def _numbers_columns(cells: list[str], names_label: bool) -> bool:
    """Whether this is a header such as pandas writes for columns that have no names: 0, 1, 2 and so on."""
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    from_0, from_1 = (numbers == [str(n) for n in range(first, first + len(numbers))] for first in (0, 1))
    if names_label:
        return from_0 or from_1
    return from_0 and (len(numbers) >= _MIN_NUMBERED_COLUMNS or not cells[0].strip()) and len(numbers) == _filled(cells)
