"""Several labels in one cell: `cat;dog`, `haze primary` or `['cat', 'dog']`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..errors import DataError
from .csv_file import bare_label
from .csv_numbers import is_number, parse
from .csv_table import MISSING, encoding_advice
from .targets import Targets, Wanted, as_number, flag, labels_of

_PLURALS = ("labels", "tags", "classes", "categories", "genres", "attributes")
_BRACKETS = re.compile(r"\[.*\]")


def as_lists(
    targets: Targets, every: Sequence[str], heading: str, mark: str, task: Wanted, classes: Sequence[str] | None
) -> Targets:
    """With rows of 0 and 1 and their names, or as it is if each cell is one label. `every` is the whole column."""
    distinct = [cell for cell in dict.fromkeys(every) if cell not in MISSING]
    are_numbers = all(parse(cell, mark) is not None for cell in distinct)
    if task not in (None, "multilabel") or (not task and are_numbers and heading not in _PLURALS):
        return targets
    bracketed = all(map(_BRACKETS.fullmatch, distinct))
    sign = next((sign for sign in ";|," if any(sign in cell for cell in distinct)), "," if bracketed else " ")
    if sign == " " and classes and set(distinct) <= set(classes):
        sign = ";"

    def split(cell: str) -> list[str]:
        items = (cell[1:-1] if bracketed else cell).split(None if sign == " " else sign) if cell not in MISSING else []
        bare = (item.strip().strip("'\"") if bracketed else item.strip() for item in items)
        return [unicodedata.normalize("NFC", item) for item in bare if item]

    lists = [split(cell) for cell in distinct]
    several, names = [own for own in lists if len(own) > 1], sorted({item for own in lists for item in own})
    if task is None and not (several or bracketed):
        return targets
    if numeric := all(map(is_number, names)):
        whole = None not in map(as_number, names)
        names.sort(key=lambda name: int(name) if whole else 0)
        # A box or a point has the same count of numbers in every row.
        alike = len({*map(len, lists)}) == 1 and max(map(len, names)) > 2
        if task is None and several and (are_numbers or alike or not whole or any(len({*x}) < len(x) for x in lists)):
            raise DataError(
                f"In {targets.origin}, {sign.join(several[0])[:40]!r} could be labels or measurements. For labels, "
                f"pass {flag('multilabel')}. For {flag('regress')}, give each number a column."
            )
    if task is None and not (bracketed or numeric):
        uses, alone = Counter(item for own in lists for item in set(own)), {own[0] for own in lists if len(own) == 1}
        recombined = [own for own in several if all(uses[item] > 1 for item in own)]
        is_plain = (
            sign in ";|" or heading == "tags" or len(lists) > len(uses) or any(set(own) <= alone for own in several)
        )
        if not is_plain and not (recombined and heading in _PLURALS):
            if not recombined:  # as "golden retriever" is beside "labrador retriever"
                return targets
            doubt = f"In {targets.origin}, {sign.join(recombined[0])!r} could be one class or several labels."
            return targets._replace(doubt=f"{doubt} For several, pass {flag('multilabel')}.")
    spellings = {bare_label(name): name for name in names}
    if not task and (slip := next((name for name in names if spellings[bare_label(name)] != name), None)):
        meant = spellings[bare_label(slip)]
        raise DataError(
            f"{targets.origin} has the label {slip[:40]!r}, which may be a slip for {meant[:40]!r}. "
            f"If both are labels, pass {flag('multilabel')}."
        )
    if advice := encoding_advice("".join(names)):
        raise DataError(f"Some labels of {targets.origin} cannot be read.{advice}")
    names += [name for name, place in zip(classes or (), labels_of(classes or (), names)) if place < 0]
    places, rows = {name: i for i, name in enumerate(names)}, np.zeros((len(targets.values), len(names)), np.float32)
    for row, cell in zip(rows, targets.values):
        row[[places[item] for item in split(cell)]] = 1
    return targets._replace(values=rows, names=names)
