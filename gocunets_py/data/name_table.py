"""Telling whether a table names pictures, and in which column."""

import csv
import re
from collections import Counter
from pathlib import Path

from ..errors import DataError
from .csv_numbers import is_number
from .csv_table import LABEL_NAMES, Row, Table, filled, head_of, plain_name
from .folders import without_ending
from .picture_index import PictureIndex, best_place, places
from .pictures import PICTURE_WORDS, words
from .targets import listed

MAX_WIDTH_UNNAMED = 16  # of a table with a label, beyond which its numbers are the inputs, wherever they came from
_FILE_WORDS = re.compile(f"{PICTURE_WORDS.pattern}|(file|image|img)(s|names?|paths?|ids?)?|fname|paths?")


def has_ending(cell: str) -> bool:
    return "." in cell and without_ending(cell.strip()) != cell.strip()


class NameTable(Table):
    """It may have no number at all, so the file names show where it starts and what parts its cells."""

    def __init__(self, path: Path, label: str | None, indices: list[PictureIndex]) -> None:
        self.indices = indices
        super().__init__(path, label)
        # A last cell may well be empty, where a picture has none of several labels.
        rows = head_of(row for row in self._all_rows() if row[0] >= self._first_line)
        self._head = [cells for _, cells in rows if len(cells) >= self._width]

    def _likeliest_separator(self, lines: list[str]) -> str:
        texts = [text for text in lines if not text.startswith("#")] or lines

        def evidence(separator: str) -> tuple[bool, int, int]:
            """Labels in one cell may have a separator of their own, which the header then lacks."""
            rows = list(csv.reader(texts, delimiter=separator, skipinitialspace=True))
            width, agreeing = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
            endings = sum(any(map(has_ending, cells)) for cells in rows)
            return width > 1 and 2 * agreeing > len(rows), 2 * endings >= len(rows), agreeing

        try:
            best = max(",;\t|", key=evidence)
            return " " if not evidence(best)[0] and self.path.suffix.lower() == ".txt" and evidence(" ")[0] else best
        except csv.Error:  # reading the rows names the line
            return ","

    def _find_start(self, head: list[Row]) -> tuple[list[str], int]:
        remarks = ("sep=", "#") if self.separator == " " and sum(x[0].startswith("#") for _, x in head) > 1 else "sep="
        wide = [(line, cells) for line, cells in head if not cells[0].lower().startswith(remarks)]
        width = Counter(map(len, (cells for _, cells in wide))).most_common(1)[0][0] if wide else 0
        if not (width and any(map(filled, (cells for _, cells in wide)))):
            raise DataError(f"{self.origin} is empty.")
        heading = next((n for n, (_, x) in enumerate(wide) if len(x) >= width and any(map(self._is_heading, x))), None)
        has_endings = any(has_ending(cell) for _, cells in wide[:20] for cell in cells)
        # A table of numbers should cost no search through the folders around it.
        free = [i for i, cell in enumerate(wide[-1][1][:2]) if width <= 2 or not is_number(cell)]

        def names_file(cells: list[str]) -> bool:
            if has_endings:
                return any(map(has_ending, cells))
            return any(index.find(cell.strip()) for i in free for cell in cells[i : i + 1] for index in self.indices)

        for number, (line, cells) in enumerate(wide[: 20 if has_endings or heading is None else 0]):
            if names_file(cells):
                above = [row for row in wide[:number] if len(row[1]) >= width and 2 * filled(row[1]) >= width]
                named = [row for row in above if any(map(self._is_heading, row[1]))]
                header = max(named or above, key=lambda row: (filled(row[1]), row[0] * bool(named)), default=None)
                return (header[1], header[0] + 1) if header else ([], line)
        line, cells = wide[heading] if heading is not None else next(x for x in wide if len(x[1]) >= width)
        return cells, line + 1

    def _is_heading(self, cell: str) -> bool:
        """A name such as img_07 is a file's."""
        is_about_files = any(map(_FILE_WORDS.fullmatch, words(cell))) and not re.search(r"\d|/", cell)
        return plain_name(cell) in (*self._label_names, "id") or is_about_files

    def cells(self, column: int) -> list[str]:
        """In the first rows."""
        return [cells[column].strip() for cells in self._head]


def find_names(path: Path, asked: str | None, images: str | None) -> tuple[NameTable, int, PictureIndex] | None:
    """The table, its column of names and the pictures' place. None if it is a table of numbers."""
    try:
        table = NameTable(path, asked and plain_name(asked), indices := places(path, images))
    except DataError:
        if images:
            raise
        return None  # the reader of numbers says what is wrong
    columns = [i for i in range(table._width) if i not in table._blank and table._head]
    names = {i: plain_name(table.names[i]) if table.names else "" for i in columns}
    numeric = [i for i in table.columns if all(map(is_number, table.cells(i)))]
    labelled = [i for i in columns if names[i] in (*LABEL_NAMES, asked and plain_name(asked))]
    features = len({*numeric} - {*labelled}) if labelled or not table.names else 0
    by_ending = [i for i in columns if 2 * sum(map(has_ending, table.cells(i))) > len(table._head)]
    by_name = [i for i in columns if i not in labelled and any(map(_FILE_WORDS.fullmatch, words(names[i])))]
    if not images and features >= MAX_WIDTH_UNNAMED:
        return None
    by_place = [i for i in columns[:3] if i not in labelled and _all_differ(table, i)]
    by_place = [i for i in by_place if images or not (features and all(map(is_number, table.cells(i))))]
    if not images and len(columns) > 2:
        by_place = [i for i in by_place if names[i] == "id" or not all(map(is_number, table.cells(i)))]
    # A column with no name counts the rows, and so may a first one that another rivals.
    by_place.sort(key=lambda i: (bool(table.names) and not names[i], table.rises(i, rows=2) == {1}))
    for column in dict.fromkeys([*by_ending, *by_name, *by_place]):
        cells = table.cells(column)
        index = best_place(path, indices, cells)
        if index and (column in by_ending or 2 * sum(bool(index.find(cell)) for cell in cells) > len(cells)):
            return table, column, index
    meant = [*by_ending, *(i for i in by_name if images or i in table.text_columns), *columns * bool(images)]
    # With no pictures around, a table that has measurements and a label is read as those.
    measured = [i for i in numeric if i not in (*meant[:1], *labelled) and not set(table.cells(i)) <= {"0", "1"}]
    if meant and (images or not (features or (measured and len(columns) > 2))):
        raise DataError(
            f"No file that {table.describe(meant[0])} of {table.origin} names was found, such as "
            f"{listed(table.cells(meant[0])[:3])}. They were looked for in {listed([x.folder for x in indices])}. "
            "Name their folder with --images (images= in Python)."
        )
    return None


def _all_differ(table: NameTable, column: int) -> bool:
    cells = table.cells(column)
    return 2 * len(set(cells)) > len(cells)
