"""A CSV file with a row for each sample: numbers, and a label."""

import dataclasses
import functools
import itertools
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import ConfigError, DataError
from ..tensor.layout import Shape
from .csv_numbers import decimal_mark, is_number, parse
from .csv_table import LABEL_NAMES, MISSING, Table, encoding_advice, plain_name
from .preprocess import Preprocess
from .samples import arrange
from .source import Samples
from .storage import collect
from .targets import Targets, listed

_LARGEST = float(np.finfo(np.float32).max)
_ROWS_TO_FIND_LABELS = 2000
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def is_csv(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".csv", ".tsv", ".txt")


class _Contents(NamedTuple):
    x: np.ndarray
    columns: list[int]
    labels: list[str]
    lines: list[int]
    mark: str


class _CommaInNumber(Exception):
    pass


class CsvFile:
    parts = ("train",)

    def __init__(self, path: Path, label: str | int | None, preprocess: Preprocess | None) -> None:
        self._known = [plain_name(name) for name in (preprocess and preprocess.columns) or ()]
        self._label = None if label is None else str(label)
        self._table = Table(path, self._label)

    def targets(self, part: str) -> Targets:
        *_, labels, lines, mark = self._labelled
        counts = Counter(labels)
        targets = Targets(labels, self._table.origin, lambda sample: f"Line {lines[sample]}")
        if missing := [label for label in counts if label in MISSING]:
            raise targets.fault(labels.index(missing[0]), f"has no label: its cell is {missing[0]!r}.")
        if garbled := next(filter(encoding_advice, counts), None):
            raise targets.fault(labels.index(garbled), f"has the label {garbled[:40]!r}.{encoding_advice(garbled)}")
        numbers = {label: parse(label, mark) for label in counts}
        if not (words := [label for label, number in numbers.items() if number is None]):
            return targets._replace(values=np.array([numbers[label] for label in labels]))
        # Digits and letters may be classes together, but a rare word among numbers is a slip.
        if all(counts[word] == 1 for word in words) and 2 * len(words) < len(labels):
            raise targets.fault(labels.index(words[0]), f"has the label {words[0][:40]!r}, but the others are numbers.")
        return targets

    def samples(self, part: str, shape: Shape | None, preprocess: Preprocess | None) -> Samples:
        table, contents = self._table, self._labelled
        names = [plain_name(table.names[column]) for column in contents.columns] if table.names else []
        if names and len(set(names)) == len(names) and not self._known:
            preprocess = dataclasses.replace(preprocess or Preprocess(), columns=tuple(names))
        return Samples(*arrange(contents.x, table.origin, shape, preprocess, untyped=True))

    def unlabelled(self, shape: Shape, preprocess: Preprocess | None) -> np.ndarray:
        """The samples, whether or not the file has a label column."""
        if (columns := self._known_columns()) is None:
            label, needed, channels = self._named_label(), math.prod(shape), shape[0]
            rest = len(self._table.columns) - len(self._table.text_columns) - 1
            resizable = preprocess and preprocess.size and rest == channels * math.isqrt(abs(rest) // channels) ** 2
            if label is None and rest + 1 != needed and (rest == needed or resizable):
                label = self._label_at_an_end()
            columns = self._input_columns(label)
        return arrange(self._read(columns, None).x, self._table.origin, shape, preprocess, untyped=True)[0]

    @functools.cached_property
    def _labelled(self) -> _Contents:
        if len(self._table.columns) < 2:
            raise DataError(f"{self._table.origin} has one column, but needs a label and at least one number a row.")
        columns, label = self._known_columns(), self._named_label()
        if label is None:
            others = set(self._table.columns) - set(columns or ())
            label = others.pop() if len(others) == 1 else self._label_at_an_end()
        contents = self._read(columns or self._input_columns(label), label)
        x, _, labels, lines, _ = contents
        if len(labels) > 2 and _TOTAL.fullmatch(labels[-1]) and labels.count(labels[-1]) == 1:
            warnings.warn(f"Left out line {lines[-1]} of {self._table.origin}, a row of {labels[-1]!r}.", stacklevel=2)
            return contents._replace(x=x[:-1], labels=labels[:-1], lines=lines[:-1])
        return contents

    # ---- Which columns hold the inputs

    def _known_columns(self) -> list[int] | None:
        """Those that the training file had, in its order. None where only their positions can tell."""
        places = {plain_name(name): column for column, name in enumerate(self._table.names or ())}
        missing = [name for name in self._known if name not in places]
        if 0 < len(missing) < len(self._known):
            advice = encoding_advice("".join([*missing, *places]))
            raise DataError(
                f"{self._table.origin} lacks columns that the training data had: {listed(missing)}.{advice}"
            )
        return None if missing or not self._known else [places[name] for name in self._known]

    def _input_columns(self, label: int | None) -> list[int]:
        table = self._table
        if text := [table.describe(column) for column in sorted(table.text_columns - {label})]:
            warnings.warn(f"Left out what holds only text in {table.origin}: {', '.join(text[:12])}.", stacklevel=2)
        if not (
            columns := [column for column in table.columns if column != label and column not in table.text_columns]
        ):
            raise DataError(f"{table.origin} has no column of numbers.")
        return columns

    # ---- Which column holds the labels

    def _named_label(self) -> int | None:
        table, asked = self._table, self._label
        names = {column: plain_name(table.names[column]) for column in table.columns} if table.names else {}
        for wanted in LABEL_NAMES if asked is None else [plain_name(asked)]:
            if len(found := [column for column, name in names.items() if name == wanted]) > 1:
                raise DataError(f"{table.origin} has {len(found)} columns called {wanted!r}. Give --label a number.")
            if found:
                return found[0]
        if asked is None:
            return None
        places = {str(column + 1): column for column in table.columns} | {
            "first": table.columns[0],
            "last": table.columns[-1],
        }
        if plain_name(asked) not in places:
            known = f"Its columns are {listed(table.names)}" if table.names else "It has no header"
            raise ConfigError(
                f"{table.origin} has no column {asked!r}. {known}. "
                "The label's is given by its name, by its number counting from 1, or as first or last."
                + encoding_advice("".join(table.names or ()))
            )
        return places[plain_name(asked)]

    def _label_at_an_end(self) -> int:
        table = self._table
        ends = table.columns[0], table.columns[-1]
        rows = [
            [cells[end].strip() for end in ends] for _, cells in itertools.islice(table.rows(), _ROWS_TO_FIND_LABELS)
        ]
        cells = dict(zip(ends, zip(*rows)))

        def has_words(end: int) -> bool:
            all_differ = len(set(cells[end])) == len(rows) > 10  # as file names do
            return not all_differ and 2 * sum(not is_number(cell) for cell in cells[end]) > len(rows)

        def has_odd_name(end: int) -> bool:
            stems = {column: re.sub(r"\d+", "", name) for column, name in enumerate(table.names or ())}
            others = {stems.get(column) for column in table.columns if column != end}
            return len(others) == 1 and stems.get(end) not in others

        def counts_classes(end: int) -> bool:
            values = {parse(cell, ".") for cell in cells[end]}
            return 1 < len(values) < len(rows) and any(values == {*range(low, low + len(values))} for low in (0, 1))

        for clue in (has_words, has_odd_name, counts_classes):
            if len(found := list(filter(clue, ends))) == 1:
                if clue is counts_classes:
                    warnings.warn(f"Taking {table.describe(found[0])} of {table.origin} as the labels.", stacklevel=2)
                return found[0]
        raise DataError(
            f"No column of {table.origin} is called label, and the labels could be first or last. "
            "Name their column with --label or label=: by its name, by its number, or as first or last."
        )

    # ---- Numbers

    def _read(self, columns: list[int], label: int | None) -> _Contents:
        try:
            return self._read_with(columns, label, None)
        except _CommaInNumber:
            return self._read_with(
                columns, label, decimal_mark(self._table.rows(), self._table.separator, self._table.origin)
            )

    def _read_with(self, columns: list[int], label: int | None, mark: str | None) -> _Contents:
        labels, lines = list[str](), list[int]()

        def rows() -> Iterator[np.ndarray]:
            for line, cells in self._table.rows():
                lines.append(line)
                if label is not None:
                    labels.append(cells[label].strip())
                    if mark is None and "," in labels[-1] and is_number(labels[-1]):
                        raise _CommaInNumber
                row = _plain_numbers(list(map(cells.__getitem__, columns)), mark)
                yield np.array([self._number(line, i, cells[i], mark) for i in columns]) if row is None else row

        x = collect(rows(), np.float32, (len(columns),))
        if not lines:
            raise DataError(f"{self._table.origin} has a header, but no rows after it.")
        return _Contents(x, columns, labels, lines, mark or ".")

    def _number(self, line: int, column: int, cell: str, mark: str | None) -> float:
        number = parse(cell, mark or ".")
        if mark is None and "," in cell and is_number(cell):
            raise _CommaInNumber
        if number is not None and abs(number) <= _LARGEST:
            return number
        if not cell.strip():
            problem = "is empty. Fill it in, or remove the row."
        elif number is None and is_number(cell):
            problem = f"is {cell!r}, but elsewhere the decimal mark is {mark!r}."
        else:
            problem = f"is {cell[:40]!r}, but must be a finite number{' that fits float32' * (number is not None)}."
        raise self._table.fault(line, column, problem)


def _plain_numbers(cells: list[str], mark: str | None) -> np.ndarray | None:
    """The usual row, parsed at NumPy's speed. None leaves it to the slower code that can say what is wrong."""
    text = "\n".join(cells)
    if "_" in text or (mark == "," and "." in text):  # Python would read 1_0, and 1.000 as one
        return None
    try:
        row = np.array([cell.replace(",", ".") for cell in cells] if mark == "," else cells, np.float64)
    except ValueError:
        return None
    return row if np.abs(row).max() <= _LARGEST else None
