"""Finding the table in a text file, and reading its numbers."""

import array
import csv
import functools
import io
import itertools
import json
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..errors import DataError
from .csv_numbers import LARGEST, decimal_mark, is_formatted_number, is_number, parse, parse_formatted, parse_plain
from .storage import collect

LABEL_NAMES = ("label", "labels", "class", "target", "category")
MISSING = ("", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "<NA>")
MISSING += ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?")  # type: ignore[assignment]
_INDEX_NAMES = ("", "id", "index", "unnamed: 0")
_IDENTIFIER = re.compile(
    r"(?i:(?!class|label))((?i:index|idx|row|unnamed: 0\.\d+|id[\W_].*|(.*[\W_])?id)|.*[a-z]I[Dd])"
)
_SUMMARIES = {"sum", "average", "avg", "mean", "median", "all", "summe", "gesamt", "mittelwert", "somme", "moyenne"}
_SUMMARIES |= {f"{kind}total{s}" for kind in ("", "grand ", "sub", "sub ") for s in ("", "s")}
_STATISTICS = {"min", "max", "minimum", "maximum", "count", "sd", "std", "stdev"}  # alone, they may be names
_UNIT = re.compile(r"[(\[]?(1/|10\^)?([^\W\d]|[%°$£€])")
_NO_UNIT = re.compile(r"(?i)\W*|[(\[].*[)\]]|units?:?|n/?a|none|text|string|name")
_SEPARATORS = ",;\t| "
_HEAD_ROWS, _HEAD_CHARACTERS, _BLOCK_CELLS = 100, 100_000, 4096
_MIN_NUMBERED_COLUMNS, _MIN_COMPARED_ROWS = 10, 10

Row = tuple[int, list[str]]  # its first line, as an editor counts them, and its cells


def plain_name(cell: str) -> str:
    return cell.strip().removeprefix("#").strip().casefold()


def encoding_advice(text: str) -> str:
    """Bytes that are no Unicode matter only where they would change the result. Their code page cannot be known."""
    return " The sign \ufffd stands for a byte that is not UTF-8. Save the file as 'CSV UTF-8'." * ("\ufffd" in text)


class Table:
    """Titles above it, a row of units, blank rows, blank columns, an index and rows of totals are passed over.

    Of the `columns` that hold data, `text_columns` have only words, or nothing, in the first rows. `identifiers` are
    called so, and are among the `columns` only in the last place, where they may be the label. With `every_row`,
    totals and headers of numbers are samples, as they were for a run that began in format version 1.
    """

    def __init__(self, path: Path, label: str | None, *, every_row: bool = False) -> None:
        self.path, self.origin, self._every_row = path, f"'{path}'", every_row
        self._label_names = {*LABEL_NAMES, "y", "label" if not label or label.isdecimal() else label}
        self.separator = self._find_separator()
        head = [(line, _trimmed(cells)) for line, cells in head_of(self._all_rows())]
        self.names, self._first_line = self._find_start(head)
        if not (body := [cells for line, cells in head if line >= self._first_line and cells != self.names]):
            raise DataError(f"{self.origin} has a header, but no rows after it.")
        units = bool(self.names) and _are_units(body[0], body[1:])
        self._units = None if units is False else next(line for line, cells in head if cells is body[0])
        if units and self._units:
            self._first_line, body = self._units + 1, body[1:]
        if self.names and all(len(cells) == len(self.names) + 1 and cells[0].isdecimal() for cells in body):
            self.names = [""] * (len({cells[0] for cells in body}) == len(body) > 3) + self.names  # R's row names
        self._width = len(self.names) or Counter(map(len, body)).most_common(1)[0][0]
        used = sorted({i for cells in (*body, self.names) for i, x in enumerate(cells[: self._width]) if x.strip()})
        self._blank, self._first = sorted({*range(self._width)} - {*used}), used[0]
        self._head = [cells for cells in body if len(cells) == self._width and not _summary(cells, used[:1])]
        names = {i: self.names[i].strip(" #") for i in used if self.names and plain_name(self.names[i]) != label}
        index = used[:-1][:1] if names.get(used[0], "?").casefold() in _INDEX_NAMES else []
        self.identifiers = [i for i, name in names.items() if _IDENTIFIER.fullmatch(name) and i not in index]
        self.columns = [i for i in used if i not in index + self.identifiers or i == used[-1]]
        self.text_columns = {i for i in self.columns if self.names and len(body) > 1 and _is_text(body, i)}

    @functools.cached_property
    def mark(self) -> str:
        """The decimal one."""
        sign, number = ('"', r'"[^",]+,\d') if self.separator == "," else (",", r"\d,\d")
        has_commas = any(sign in text and re.search(number, text) for text in self._lines())
        return decimal_mark(self.rows(), self.separator, self.origin) if has_commas else "."

    def rows(self) -> Iterator[Row]:
        for line, cells in self._without_totals():
            if len(cells) < self._width or any(map(str.strip, cells[self._width :])):
                like = f"{'the header has' if self.names else 'the other rows have'} {self._width}"
                raise DataError(f"Line {line} of {self.origin} has {len(_trimmed(cells))} cell(s), but {like}.")
            if self._blank and (stray := [i for i in self._blank if cells[i].strip()]):
                raise self._fault(
                    line, stray[0], f"is {cells[stray[0]][:40]!r}, but the first rows have nothing there."
                )
            yield line, cells

    def read(self, columns: tuple[int, ...], label: int | None) -> tuple[np.ndarray, list[str], Sequence[int]]:
        """Each row's numbers in `columns`, its cell in the column `label`, and its line."""
        # No long lists: the garbage collector would go through them again and again, in quadratic time.
        labels, lines, rows = list[tuple[str, ...]](), array.array("q"), self.rows()

        def blocks() -> Iterator[np.ndarray]:
            while block := list(itertools.islice(rows, 1 + _BLOCK_CELLS // len(columns))):
                lines.extend(line for line, _ in block)
                labels.append(tuple([sys.intern(cells[label].strip()) for _, cells in block if label is not None]))
                if (x := parse_plain([cells[i] for _, cells in block for i in columns], self.mark)) is None:
                    x = np.array([self._number(line, i, cells[i]) for line, cells in block for i in columns])
                yield x

        if not columns or not len(x := collect(blocks(), np.float32, (len(columns),))):
            raise DataError(f"{self.origin} has no numbers besides its header and its labels.")
        if not self._every_row and _ends_in_sums(x):
            warnings.warn(f"Left out line {lines.pop()} of {self.origin}, the sum of those above.", stacklevel=1)
        return x[: len(lines)], list(itertools.islice(itertools.chain.from_iterable(labels), len(lines))), lines

    def rises(self, column: int, rows: int) -> set[int]:
        """The steps by which a column of whole numbers rises all through the first rows, if there are so many."""
        cells = [cells[column].strip() for cells in self._head]
        whole = len(cells) >= rows and all(cell.isdecimal() and len(cell) < 20 for cell in cells)
        steps = {int(b) - int(a) for a, b in itertools.pairwise(cells)} if whole else {0}
        return steps if min(steps) > 0 else set()

    def describe(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({self.names[column].strip()[:40]!r})" if self.names else "")

    def advice(self, line: int, text: str) -> str:
        return encoding_advice(text) + " If that row gives the units, remove it." * (line == self._units)

    def _fault(self, line: int, column: int, text: str) -> DataError:
        return DataError(f"On line {line} of {self.origin}, {self.describe(column)} {text}{self.advice(line, text)}")

    def _number(self, line: int, column: int, cell: str) -> float:
        if (number := parse_formatted(cell, self.mark)) is not None and abs(number) <= LARGEST:
            return number
        if number is None and is_number(cell):
            raise self._fault(line, column, f"is {cell!r}, but elsewhere the decimal mark is {self.mark!r}.")
        problem = f"is {cell[:40]!r}, but must be a finite number{' that fits float32' * (number is not None)}."
        raise self._fault(line, column, problem if cell.strip() else "is empty. Fill it in, or remove the row.")

    def _without_totals(self) -> Iterator[Row]:
        """A word such as Total or Mean marks a summary only in the last rows, and only once: else it is a class."""
        watched, waiting, counts = {self._first, -1, *self.text_columns}, list[tuple[str, Row]](), Counter[str]()
        for line, cells in self._all_rows():
            if line < self._first_line or (self.names and cells[0] == self.names[0] and _trimmed(cells) == self.names):
                continue  # joined files repeat their header
            if word := _summary(cells, watched):
                waiting.append((word, (line, cells)))
                counts[word] += 1
                continue
            if waiting:
                yield from (row for _, row in waiting)
                waiting.clear()
            yield line, cells
        only_names = all(_summary_word(word) in _STATISTICS for word, _ in waiting)
        for word, row in waiting:
            if self._every_row or only_names or counts[word] > 1 or row[0] <= self._first_line + 1:
                yield row
            else:
                warnings.warn(f"Left out line {row[0]} of {self.origin}, a row of {word.strip()!r}.", stacklevel=1)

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
                comment = cells and cells[0].startswith(("#", "\x1a")) and filled(cells) == 1
                if any(map(str.strip, cells)) and not comment:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"Line {line} of {self.origin} cannot be read: {error}. Is a quote left open?") from None

    def _find_separator(self) -> str:
        """Excel's `sep=` line, if there is one."""
        lines = [text for _, (text,) in head_of((0, [text]) for text in self._lines() if text.strip())]
        stated = re.fullmatch(rf'"?sep=([{_SEPARATORS}])"?\s*', "".join(lines[:1]))
        return stated[1] if stated else self._likeliest_separator(lines)

    def _likeliest_separator(self, lines: list[str]) -> str:
        def numbers(separator: str) -> int:
            cells = (cell.strip('"') for text in lines for cell in text.rstrip("\r\n").split(separator))
            return sum(map(is_formatted_number, cells))

        return max(_SEPARATORS, key=numbers)

    def _find_start(self, head: list[Row]) -> tuple[list[str], int]:
        """The header, if there is one, and the first line of data."""
        counted = is_number if any(is_number(cell) for _, cells in head for cell in cells) else is_formatted_number
        counts = Counter(filter(None, (sum(map(counted, cells)) for _, cells in head)))
        numbers = max(counts, key=counts.__getitem__, default=1)
        numeric = {line: cells for line, cells in head if sum(map(counted, cells)) >= min(numbers, filled(cells) / 2)}
        if not numeric:
            raise DataError(f"{self.origin} has no rows of numbers{' near its start' * (len(head) > 10)}.")
        usual = Counter(map(filled, reversed(numeric.values()))).most_common(1)[0][0]  # cells in a row
        header: Row | None = None
        for line, cells in head:
            names_label = not self._label_names.isdisjoint(map(plain_name, cells)) and 2 * filled(cells) > usual
            if line in numeric and not _numbers_columns(cells, names_label):
                body = [row for at, row in head if at > line]
                if not (header or self._every_row) and _heads_by_numbers(cells, body, names_label):
                    return cells, line + 1
                # A title such as "Year,2024" is short, and lacks the numbers that a ragged row would have.
                found = sum(map(counted, cells))
                if header or filled(cells) >= usual or found > 1 or (found == len(cells) and usual < 3):
                    return (header[1], header[0] + 1) if header else ([], line)
            elif names_label:
                return cells, line + 1
            elif filled(cells) + (not cells[0].strip()) >= usual:
                header = header or (line, cells)
        return (header[1], header[0] + 1) if header else ([], head[0][0])


def head_of(rows: Iterable[Row]) -> Iterator[Row]:
    characters = 0
    for number, row in enumerate(itertools.islice(rows, _HEAD_ROWS)):
        yield row
        if (characters := characters + sum(map(len, row[1]))) > _HEAD_CHARACTERS and number > 20:
            return


def _summary(cells: list[str], columns: Iterable[int]) -> str | None:
    for i in columns:
        if i < len(cells) and ((word := _summary_word(cells[i])) in _SUMMARIES or word in _STATISTICS):
            return cells[i]
    return None


def _summary_word(cell: str) -> str:
    return cell.strip().rstrip(":").lower()


def _ends_in_sums(x: np.ndarray) -> bool:
    """As AutoSum leaves a table, with no word to say so."""
    if len(x) <= _MIN_COMPARED_ROWS or not (np.abs(x[-1]) > np.abs(x[:-1][-_HEAD_ROWS:]).max(0)).any():
        return False
    enough = np.count_nonzero(x[:-1][-_HEAD_ROWS:].any(1)) >= _MIN_COMPARED_ROWS
    return bool(enough) and np.allclose(x[:-1].sum(0, np.float64), x[-1], rtol=1e-3)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(i for i, cell in enumerate(cells) if cell.strip()) + 1]


def filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _is_text(rows: list[list[str]], column: int) -> bool:
    cells = [row[column].strip() for row in rows if column < len(row)]
    return not any(map(is_formatted_number, cells)) and (any(cell not in MISSING for cell in cells) or not any(cells))


def _are_units(cells: list[str], below: list[list[str]]) -> bool | None:
    """Words or signs above numbers, and no number. None if it also has a name or a label, as a sample would."""
    numeric = [all(is_formatted_number(row[i]) for row in below[:5] if i < len(row)) for i in range(len(cells))]
    worded = any(x.strip() not in MISSING and _UNIT.match(x.strip()) for x in itertools.compress(cells, numeric))
    if not (below and worded) or any(map(is_formatted_number, cells)):
        return False
    return all(is_one or _NO_UNIT.fullmatch(cell.strip()) for cell, is_one in zip(cells, numeric)) or None


def _numbers_columns(cells: list[str], names_label: bool) -> bool:
    """Whether this is a header such as pandas writes for columns that have no names: 0, 1, 2 and so on."""
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    from_0, from_1 = (numbers == [str(n) for n in range(first, first + len(numbers))] for first in (0, 1))
    if names_label:
        return from_0 or from_1
    return from_0 and (len(numbers) >= _MIN_NUMBERED_COLUMNS or not cells[0].strip()) and len(numbers) == filled(cells)


def _heads_by_numbers(cells: list[str], body: list[list[str]], names_label: bool) -> bool:
    """Whether a row that is unlike all below it names their columns: by wavelengths, say, or as pandas counts."""

    def steps(row: list[str]) -> np.ndarray:
        return np.diff([parse(cell, ".") or parse(cell, ",") or 0 for cell in row if is_number(cell)])

    def in_order(row: list[str]) -> bool:
        return len(found := steps(row)) > 1 and abs(np.sign(found).sum()) == len(found)

    if len(body) < _MIN_COMPARED_ROWS or any(len(row) != len(cells) for row in body):
        return False
    if not (words := [i for i, cell in enumerate(cells) if not is_number(cell)]):
        counted = [str(n) for n in range(len(cells))]
        fractions = sum(not row[0].strip("- ").isdecimal() for row in body)
        return cells in (counted, [*counted[:-1], "0"]) and len(cells) > 2 and fractions == len(body)
    if not in_order(cells) or any(row[i] == cells[i] for row in body for i in words):
        return False
    plain = names_label or len(cells) > _MIN_NUMBERED_COLUMNS or np.allclose(steps(cells), steps(cells)[0])
    return bool(plain) and (names_label or 2 * sum(map(in_order, body)) < len(body))
