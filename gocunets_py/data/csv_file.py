"""A table with a row for each sample: which column holds the targets, and which the inputs."""

import functools
import itertools
import math
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from ..errors import ConfigError, DataError
from ..tensor.layout import Shape
from .csv_numbers import is_number, parse, without_unit
from .csv_table import LABEL_NAMES, Table, encoding_advice, plain_name
from .label_cells import label_targets
from .preprocess import Preprocess
from .samples import arrange
from .source import Samples
from .targets import Targets, listed

_HOW = "with --label (label= in Python): by its name, by its number counting from 1, or as first or last."
# Words in the names of columns that are often the target.
_OUTCOMES = {"outcome", "survived", "churn", "diagnosis", "result"}
_AMOUNTS = {"price", "cost", "charges", "sales", "revenue", "salary", "income", "yield", "score", "rating", "quality"}
_MEASURES = _AMOUNTS | {"age", "count", "days", "years", "weight", "height", "duration"}
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\b")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", name))


def _reordered(first: list[str], second: list[str]) -> bool:
    """By the words that each header has in just one name, as width and width_cm do."""

    def places(names: list[str]) -> dict[str, int]:
        counts = Counter(word for name in names for word in _words(name))
        return {word: i for i, name in enumerate(names) for word in _words(name) if counts[word] == 1}

    here, there = places(first), places(second)
    order = [column for _, column in sorted((here[word], there[word]) for word in here.keys() & there)]
    return order != sorted(order)


def _telltale(x: np.ndarray, labels: list[str]) -> int | None:
    """In rows that are sorted by class, a column that only rises or falls, as a time or a serial number does."""
    classes, runs = len(set(labels)), sum(1 for _ in itertools.groupby(labels))
    if not 1 < classes == runs <= len(x) // 10:
        return None
    spread = np.diff(x[:: 1 + len(x) // 1000], axis=0)
    ordered = ((spread >= 0).all(0) | (spread <= 0).all(0)) & (2 * np.count_nonzero(spread, 0) > len(spread))
    return int(ordered.argmax()) if 0 < ordered.sum() < min(4, x.shape[1]) else None


def _numbers_rows(column: np.ndarray) -> bool:
    """In any order, as after a shuffle."""
    low = column.min()
    return len(column) >= 20 and low in (0, 1) and np.array_equal(np.sort(column), low + np.arange(len(column)))


def _restates(column: np.ndarray, labels: list[str]) -> bool:
    pairs = set(zip(column.tolist(), labels))
    return 1 < len(pairs) == len(set(labels)) == len({number for number, _ in pairs}) <= len(labels) // 3


class CsvFile:
    parts = ("train",)

    def __init__(
        self, path: Path, label: str | int | None, preprocess: Preprocess | None, *, every_row: bool = False
    ) -> None:
        self._asked = None if label is None else plain_name(str(label))
        self._table = table = Table(path, self._asked, every_row=every_row)
        self._names, self._read = [plain_name(name) for name in table.names], functools.cache(table.read)
        # The training file's columns, in its order. A file with none of them is read by position.
        known = [plain_name(name) for name in (preprocess and preprocess.columns) or ()]
        places = {name: column for column, name in enumerate(self._names)}
        if 0 < len(missing := [name for name in known if name not in places]) < len(known):
            advice = encoding_advice("".join([*missing, *places]))
            raise DataError(f"{table.origin} lacks columns that the training data had: {listed(missing)}.{advice}")
        if missing and _reordered(known, self._names):
            raise DataError(
                f"{table.origin} seems to have the training data's columns under other names, and in another order. "
                f"Call them {listed(known)}."
            )
        self._known = () if missing else tuple(places[name] for name in known)

    def targets(self, part: str) -> Targets:
        _, labels, lines = self._read(self._inputs, self._label)
        measured = bool(self._names and _words(self._names[self._label]) & _MEASURES)
        targets = Targets(labels, self._table.origin, lambda sample: f"Line {lines[sample]}", measured=measured)
        columns = [self._table.names[self._label].strip()] if self._names else None
        return label_targets(targets._replace(columns=columns), self._table.mark)

    def samples(self, part: str, shape: Shape | None, preprocess: Preprocess | None) -> Samples:
        every = self._numeric(self._label)
        columns = every if shape and len(every) == math.prod(shape) and not self._known else self._inputs
        names, (x, labels, _) = [self._names[i] for i in columns if self._names], self._read(columns, self._label)
        if not (self._known or shape) and (column := _telltale(x, labels)) is not None:
            raise self._doubt(columns[column])
        if names and not (self._known or shape):
            if [_numbers_rows(values) for values in x.T[:2]] == [True, False]:
                raise self._doubt(columns[0], "has each row's number once, so it may only number them")
            alike = _words(self._names[self._label]) | {*LABEL_NAMES, "code", "encoded"}
            for column, name, values in zip(columns, names, x.T):
                if _words(name) & alike and _restates(values, labels):
                    raise self._doubt(column, "is the label again, as a number")
        return arrange(x, self._table.origin, shape, preprocess, columns=names)

    def unlabelled(self, shape: Shape, preprocess: Preprocess | None) -> np.ndarray:
        """The samples, whether or not the file has a label column."""

        def fit(columns: tuple[int, ...]) -> bool:
            square = shape[0] * math.isqrt(len(columns) // shape[0]) ** 2 if preprocess and preprocess.size else 0
            return len(columns) in (math.prod(shape), square)

        columns = self._known or self._numeric(self._named_label())
        if not (self._known or fit(columns)):
            columns = tuple(i for i in columns if i not in self._counting(columns))
            columns = self._inputs if fit(columns[1:]) and not fit(columns) else columns
        return arrange(self._read(columns, None)[0], self._table.origin, shape, preprocess, columns=[], marked=False).x

    def _numeric(self, label: int | None) -> tuple[int, ...]:
        return tuple(
            i for i in self._table.columns if i not in (label, *self._table.text_columns, *self._table.identifiers)
        )

    def _counting(self, columns: tuple[int, ...]) -> list[int]:
        """The one or two columns that count the rows. They would give away the class of sorted rows."""
        found = [i for i in columns if self._table.rises(i, rows=8) == {1}]
        return found if len(found) < min(3, len(columns)) else []

    @functools.cached_property
    def _inputs(self) -> tuple[int, ...]:
        if self._known:
            return self._known
        table, numeric = self._table, self._numeric(self._label)
        numbering = table.identifiers + self._counting(numeric)
        for left, what in (table.text_columns, "holds only text or nothing"), (numbering, "only numbers the rows"):
            if shown := ", ".join(map(table.describe, sorted({*left} - {self._label})[:12])):
                warnings.warn(f"Left out what {what} in {table.origin}: {shown}.", stacklevel=2)
        if not (columns := tuple(i for i in numeric if i not in numbering)):
            raise DataError(f"{table.origin} has no column of numbers besides the label's.")
        if self._names and [bool(table.rises(i, rows=20)) for i in columns[:2]] == [True, False]:
            raise self._doubt(columns[0])
        return columns

    def _doubt(self, column: int, why: str = "follows the order of the rows, so it may only number them") -> DataError:
        return DataError(
            f"In {self._table.origin}, {self._table.describe(column)} {why}. Remove it, or name the inputs with "
            "--columns (Preprocess(columns=) in Python)."
        )

    def _either(self, first: int, second: int) -> DataError:
        both = f"{self._table.describe(first)} or {self._table.describe(second)}"
        return DataError(f"In {self._table.origin}, {both} could be the label. Choose {_HOW}")

    def _named_label(self) -> int | None:
        table, asked = self._table, self._asked
        names = {i: self._names[i] for i in table.columns if self._names and i not in self._known}
        found = [i for name in ([asked] if asked else LABEL_NAMES) for i in names if names[i] == name]
        if rivals := [i for i in found[1:] if i not in table.text_columns or names[i] == names[found[0]]]:
            raise self._either(found[0], rivals[0])
        places = {str(i + 1): i for i in table.columns} | {"first": table.columns[0], "last": table.columns[-1]}
        if asked and not found and asked not in places:
            known = f"Its columns are {listed(table.names)}" if self._names else "It has no header"
            advice = encoding_advice("".join(table.names))
            raise ConfigError(f"{table.origin} has no column {asked!r}. {known}. Give the label's {_HOW}{advice}")
        return found[0] if found else places.get(asked or "")

    @functools.cached_property
    def _label(self) -> int:
        table, free = self._table, [i for i in self._table.columns if i not in self._known]
        if not free or len(free) + len(self._known) < 2:
            raise DataError(f"{table.origin} needs a label and at least one other number a row, but has one column.")
        if (label := self._named_label()) is None:
            label = free[0] if len(free) == 1 else self._likeliest_label(free)
        if self._names and not self._asked and (rivals := self._rivals(label, free)):
            raise self._either(label, rivals[0])
        return label

    def _rivals(self, label: int, free: list[int]) -> list[int]:
        """Columns whose names make them as likely a target."""
        words = {i: _words(self._names[i]) for i in free}
        if self._names[label] in ("label", "labels", "target", "y") or (own := words.pop(label)) & _OUTCOMES:
            return []
        ends = free[-1:] if label in self._table.text_columns else (free[0], free[-1])
        family = own & {*LABEL_NAMES, "y"} if self._names[label] not in LABEL_NAMES else set()
        return [i for i in words if words[i] & (_OUTCOMES | family) or (i in ends and words[i] & _AMOUNTS)]

    def _likeliest_label(self, free: list[int]) -> int:
        table = self._table
        names = {self._names[i]: i for i in free if self._names}
        if len(alike := [i for name, i in names.items() if name.rstrip("0123456789_ ") in LABEL_NAMES]) > 1:
            raise self._either(*alike[:2])
        is_y = "y" in names and (not {"x", "z"} & {*names} or len(free) == 2)  # beside those it may be a coordinate
        if is_y and names["y"] == free[-1]:
            return names["y"]
        ends = free[0], free[-1]
        beside = {free[0]: free[1], free[-1]: free[-2]}
        looked_at = (*ends, *beside.values(), names.get("y", free[0]))
        cells = dict(zip(looked_at, zip(*([row[i].strip() for i in looked_at] for _, row in table.rows()))))

        def has_words(end: int) -> bool:
            all_differ = len(set(cells[end])) == len(cells[end]) > 10  # as file names do
            words = sum(not (is_number(without_unit(cell)) or _DATE.match(cell)) for cell in cells[end])
            return not all_differ and 2 * words > len(cells[end])

        def has_odd_name(end: int) -> bool:
            stems = {re.sub(r"\d+", "", name) for name, i in names.items() if i != end}
            return len(stems) == 1 and re.sub(r"\d+", "", self._names[end]) not in stems

        def counts_classes(end: int) -> bool:
            values = {parse(cell, table.mark) for cell in set(cells[end])}
            runs = [{-1, 1}, *({*range(low, low + len(values))} for low in (0, 1))]
            return 1 < len(values) < len(cells[end]) and values in runs

        if is_y and (names["y"] == free[0] or not any(map(has_words, ends))):
            if counts_classes(free[-1]) and not (has_odd_name(names["y"]) or counts_classes(names["y"])):
                raise self._either(names["y"], free[-1])
            return names["y"]
        for clue in (has_words, has_odd_name):
            if len(found := list(filter(clue, ends))) == 1:
                if names and found[0] == free[0] and not has_odd_name(free[0]) and counts_classes(free[-1]):
                    raise self._either(*ends)
                # A last column of remarks or sites often follows the label.
                rival, is_constant = beside[found[0]], len(set(cells[found[0]])) == 1 < len(cells[found[0]])
                if names and clue is has_words and (is_constant or has_words(rival)):
                    raise self._either(found[0], rival)
                return found[0]
        # Among named columns, a first one of 0 and 1 is more often a feature, and one called y is a rival.
        if len(found := list(filter(counts_classes, ends))) == 1 and not (
            names and (found[0] == free[0] or "y" in names)
        ):
            warnings.warn(f"Taking {table.describe(found[0])} of {table.origin} as the labels.", stacklevel=2)
            return found[0]
        raise DataError(f"The label of {table.origin} could be first or last, or another column. Name it {_HOW}")
