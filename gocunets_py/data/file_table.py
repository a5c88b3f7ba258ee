"""A table with a column of pictures' file names, whose other columns are a label, several labels or numbers."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import ConfigError, DataError
from .csv_numbers import is_number
from .csv_table import LABEL_NAMES, MISSING, Row, plain_name
from .folders import entries, table_files
from .image_files import lines
from .label_cells import as_lists, label_targets
from .name_table import NameTable, find_names, has_ending
from .picture_index import PictureIndex
from .pictures import Pictures, mask_words, part_named
from .source import PART_NAMES
from .targets import Targets, Wanted, flag, listed

_SPLIT_NAMES, _HELD_NAMES = ("split", "set", "subset", "part", "usage", "dataset", "data set"), ("is_valid", "is_val")
_REMARKS = re.compile("(remark|note|comment|description|source|url|author|licen[cs]e|date)s?")
_CLASS_NUMBERS = re.compile("(class|label|category)[-_ ]?(id|idx|index)")
_TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


class FileTable(Pictures):
    """A column such as `split` or `is_valid` gives it parts."""

    parts: tuple[str, ...]

    def __init__(self, table: NameTable, column: int, index: PictureIndex, label: str | None) -> None:
        self._table, self._column, self._index, self._asked = table, column, index, label
        self._names = [plain_name(name) for name in table.names]
        self._rows: dict[str, list[Row]] = {}
        rows = [(line, [cell.strip() for cell in cells]) for line, cells in table.rows()]
        self._split = next((i for i in table.columns if i != column and self._parts_in(i, rows)), None)
        for row, part in zip(rows, ["train"] * len(rows) if self._split is None else self._parts_in(self._split, rows)):
            self._rows.setdefault(part, []).append(row)
        self.parts, self._all, self._files = tuple(self._rows), rows, dict[str, list[str]]()

    def _parts_in(self, column: int, rows: list[Row]) -> list[str]:
        name, cells = self._names[column] if self._names else "", [cells[column].lower() for _, cells in rows]
        if name in _HELD_NAMES and {_TRUTHS.get(cell, cell) for cell in cells} <= {"0", "1"}:
            return ["val" if _TRUTHS.get(cell, cell) == "1" else "train" for cell in cells]
        is_split = name in _SPLIT_NAMES or (name not in LABEL_NAMES and len(set(cells)) > 1)
        return [PART_NAMES[cell] for cell in cells] if is_split and set(cells) <= PART_NAMES.keys() else []

    def files(self, part: str) -> list[str]:
        if part not in self._files:
            names = [(line, cells[self._column]) for line, cells in self._rows[part]]
            index = self._index_of(part)
            found, faults = [index.find(name) for _, name in names], []
            for (line, name), paths in zip(names, found):
                if len(paths) != 1:
                    ending = "" if has_ending(name) else ", with any picture's ending,"
                    missing = f"no {name[:200]!r}{ending} is in '{index.folder}'.{self._table.advice(line, name)}"
                    faults.append(
                        f"line {line}: " + (f"{name!r} could be any of {listed(paths)}" if paths else missing)
                    )
            if faults:
                raise DataError(f"{len(faults):,} name(s) in {self._table.origin} give no one file:{lines(faults)}")
            self._files[part] = [paths[0] for paths in found]
        return self._files[part]

    def _index_of(self, part: str) -> PictureIndex:
        """The part's own folder, where the table's lacks its names or another part has them too."""
        own = [index for index in self._table.indices if index.part == part]
        if self._split is None or not own:
            return self._index
        names = {each: {cells[self._column] for _, cells in rows} for each, rows in self._rows.items()}
        mine = names.pop(part)
        if all(len(self._index.find(name)) == 1 for name in mine) and all(map(mine.isdisjoint, names.values())):
            return self._index
        counts = {index: sum(len(index.find(name)) == 1 for name in mine) for index in own}
        return max(own, key=counts.__getitem__) if any(counts.values()) else self._index

    @property
    def has_targets(self) -> bool:
        return any(
            cell for _, cells in self._all for i, cell in enumerate(cells) if i not in (self._column, self._split)
        )

    def lacks_targets_of(self, other: "FileTable") -> bool:
        is_named = self._names and other._names and not {*self._names} & {*LABEL_NAMES}
        return bool(is_named) and not {other._names[i] for i in other._labels} <= {*self._names}

    def divides_folders(self) -> bool:
        named = [i for i, name in enumerate(self._names) if name in LABEL_NAMES][:1]
        pairs = {(os.path.dirname(x), row[i]) for i in named for x, (_, row) in zip(self.every_file(), self._all)}
        return len(pairs) > len(dict(pairs))

    def every_file(self) -> list[str]:
        """In the table's order."""
        files = {line: path for part in self.parts for (line, _), path in zip(self._rows[part], self.files(part))}
        return [files[line] for line in sorted(files)]

    def targets(self, part: str, task: Wanted = None, classes: Sequence[str] | None = None) -> Targets:
        rows, table, columns = self._rows[part], self._table, self._labels
        self._require_one_row_each(part)
        names = [table.names[i].strip() for i in columns] if table.names else None
        targets = Targets([], table.origin, lambda sample: f"Line {rows[sample][0]}", columns=names)
        if len(columns) > 1:
            values = [[table._number(line, i, _TRUTHS.get(x[i].lower(), x[i])) for i in columns] for line, x in rows]
            numbers = np.array(values, np.float32)
            binary = np.isin(numbers, (-1, 0, 1)).all(0)
            could_be_labels = binary.any() if names else (numbers % 1 == 0).all()
            if could_be_labels and not (binary.all() or task or classes or self._asked):
                raise self._either(columns, f" If all are numbers to predict, pass {flag('regress')}.")
            are_signs = task != "regress" and (abs(numbers) == 1).all()  # -1 for no, as in CelebA
            return targets._replace(values=numbers.clip(0) if are_signs else numbers, names=names)
        cells, every = ([cells[columns[0]] for _, cells in each] for each in (rows, self._all))
        heading = self._names[columns[0]] if self._names else ""
        listing = as_lists(targets._replace(values=cells), every, heading, table.mark, task, classes)
        return listing if listing.names else label_targets(listing, table.mark)

    def _require_one_row_each(self, part: str) -> None:
        first: dict[str, Row] = {}
        for path, (line, cells) in zip(self.files(part), self._rows[part]):
            earlier, others = first.setdefault(path, (line, cells))
            if any(cells[i] != others[i] for i in self._labels):
                raise DataError(
                    f"Lines {earlier} and {line} of {self._table.origin} give '{path}' different targets. "
                    "A picture has one row, with several labels in one cell, such as cat;dog."
                )

    @functools.cached_property
    def _labels(self) -> list[int]:
        table = self._table
        free = [i for i in range(table._width) if i not in (self._column, self._split, *table._blank)]
        if self._asked:
            whole = plain_name(self._asked) in self._names
            return [self._find(name, free) for name in ([self._asked] if whole else self._asked.split(","))]
        free = [i for i in free if any(cells[i] for _, cells in self._all)]
        free = [i for i in free if i in table.columns and i not in table.identifiers] or free[-1:]
        if not free:
            raise DataError(f"{table.origin} names files, but has no column of labels or numbers for them.")

        def is_numeric(i: int) -> bool:
            cells = [cells[i] for _, cells in self._all if cells[i] not in MISSING]
            return 2 * sum(is_number(_TRUTHS.get(cell.lower(), cell)) for cell in cells) > len(cells)

        chosen = [i for i in free if self._names and self._names[i] in (*LABEL_NAMES, "tags")]
        chosen = chosen or [i for i in free if self._names and _CLASS_NUMBERS.fullmatch(self._names[i])]
        aside = [i for i in free if self._names and _REMARKS.fullmatch(self._names[i])]
        free, every = [i for i in free if i not in aside] or free, free
        if len(chosen) > 1 or not (chosen or len(free) == 1 or all(map(is_numeric, free))):
            raise self._either(chosen or free)
        if left := [i for i in every if i not in (chosen or free)]:
            warnings.warn(f"Left out of {table.origin}: {', '.join(map(table.describe, left[:12]))}.", stacklevel=2)
        return chosen or free

    def _either(self, columns: list[int], advice: str = "") -> DataError:
        return DataError(
            f"In {self._table.origin}, the targets could be {' or '.join(map(self._table.describe, columns[:12]))}. "
            f"Name their column, or several with commas, with --label (label= in Python).{advice}"
        )

    def _find(self, name: str, free: list[int]) -> int:
        known = {str(i + 1): i for i in free} | ({"first": free[0], "last": free[-1]} if free else {})
        known |= {self._names[i]: i for i in reversed(free) if self._names}
        if plain_name(name) not in known:
            columns = f"Its columns are {listed(self._table.names)}" if self._names else "It has no header"
            raise ConfigError(f"{self._table.origin} has no column of targets {name.strip()!r}. {columns}.")
        return known[plain_name(name)]


class FileTables(Pictures):
    """A folder with a table for each part."""

    parts: dict[str, FileTable]

    def __init__(self, parts: dict[str, FileTable]) -> None:
        self.parts = parts

    def files(self, part: str) -> list[str]:
        return self.parts[part].files(self.parts[part].parts[0])

    def targets(self, part: str, task: Wanted = None, classes: Sequence[str] | None = None) -> Targets:
        return self.parts[part].targets(self.parts[part].parts[0], task, classes)


def open_table(path: Path, label: str | int | None, images: str | None) -> FileTable | None:
    """None if it is a table of numbers."""
    asked = None if label is None else str(label)
    return FileTable(*found, asked) if (found := find_names(path, asked, images)) else None


def open_tables(folder: Path, label: str | int | None, images: str | None) -> FileTable | FileTables | None:
    """Those that lie in `folder`, or else in its folders for parts or labels.

    One that lacks the targets, as a competition's test.csv does, is passed over.
    """

    def tables_in(place: str) -> dict[Path, FileTable]:
        opened = {path: open_table(path, label, images) for path in table_files(place)}
        return {path: table for path, table in opened.items() if table and table.has_targets}

    inner = [x for x in entries(str(folder))[0] if part_named(name := os.path.basename(x)) or mask_words(name)]
    tables = tables_in(str(folder)) or {path: table for place in inner for path, table in tables_in(place).items()}
    parts = {
        (path.parent != folder and part_named(path.parent.name)) or part_named(path.stem) or "train": table
        for path, table in tables.items()
    }
    if len(parts) < len(tables) or (len(parts) > 1 and any(len(table.parts) > 1 for table in tables.values())):
        raise DataError(f"'{folder}' holds several tables of pictures: {listed(list(map(str, tables)))}. Name one.")
    if "train" not in parts and (unread := [x for x in table_files(str(folder)) if part_named(x.stem) == "train"]):
        raise DataError(
            f"'{unread[0]}' has no column that names pictures around it, with labels beside that. Name their folder "
            "with --images (images= in Python). A table of numbers is given by its own path."
        )
    if {"train", "test"} <= {*parts} and parts["test"].lacks_targets_of(parts["train"]):
        del parts["test"]
    return FileTables(parts) if len(parts) > 1 else next(iter(parts.values()), None)


def open_tables_over_folders(folder: Path) -> FileTable | None:
    """Folders are no classes if a table beside them gives the pictures of one several labels."""
    for path in table_files(str(folder)):
        with contextlib.suppress(DataError):  # it may be about anything
            if (table := open_table(path, None, None)) and table.divides_folders():
                return table
    return None
