"""What a table's cells of labels hold: a name, a number, or several, as in `cat;dog` and `haze primary`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..errors import DataError
from .csv_numbers import is_number, parse, parse_formatted
from .csv_table import MISSING, encoding_advice
from .targets import FEW, Targets, Wanted, as_number, flag, labels_of

_PLURALS = ("labels", "tags", "classes", "categories", "genres", "attributes")
_BRACKETS = re.compile(r"\[.*\]")


def _bare_label(label: str) -> str:
    """Without what typing and pasting add. A letter's case stays, as it tells handwriting's classes apart."""
    word = " ".join(unicodedata.normalize("NFKC", label).strip(".*\0\u200b\ufeff").split())
    return word.casefold() if len(word) > 1 else unicodedata.normalize("NFC", label)


def label_targets(targets: Targets, mark: str) -> Targets:
    """From a column's cells to names or numbers. `mark` is the decimal one."""
    labels = list(targets.values)
    numbers = {label: parse(label, mark) for label in dict.fromkeys(labels)}
    if len(numbers) > FEW:  # a few prices or percentages may name classes, as on banknotes
        numbers = {label: parse_formatted(label, mark) if x is None else x for label, x in numbers.items()}
    words = dict.fromkeys(label for label, number in numbers.items() if number is None)
    # Digits and letters may be classes together, but a rare word among numbers is a slip.
    slips = len(words) < len(numbers) and sum(map(words.__contains__, labels)) == len(words) < len(labels) / 2
    slips |= sum(bool(number and number % 1) for number in numbers.values()) > max(FEW, len(words))
    for word in words:
        if word in MISSING and (word != "NA" or len(words) == 1):
            raise targets.fault(labels.index(word), f"has no label: its cell is {word!r}.")
        if slips or encoding_advice(word):
            problem = ", but the others are numbers" * slips + "." + encoding_advice(word)
            raise targets.fault(labels.index(word), f"has the label {word[:40]!r}{problem}")
    if "NA" in words and not all(word.isupper() for word in words):  # as EU and APAC are
        return targets._replace(doubt=str(targets.fault(labels.index("NA"), "has no label, unless 'NA' is one.")))
    if (signs := [word for word in words if not any(map(str.isalnum, word))]) in (["?"], ["-"], ["--"]):
        problem = f"has no label, unless {signs[0]!r} is one."
        return targets._replace(doubt=str(targets.fault(labels.index(signs[0]), problem)))
    spellings: dict[str, str] = {}
    for word in words:
        if (first := spellings.setdefault(_bare_label(word), word)) != word and labels_of([word], [first])[0] < 0:
            problem = f"has the label {word[:40]!r}, which may be a slip for {first[:40]!r}."
            return targets._replace(doubt=str(targets.fault(labels.index(word), problem)))
    return targets if words else targets._replace(values=np.array([numbers[label] for label in labels]))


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
    spellings = {_bare_label(name): name for name in names}
    if not task and (slip := next((name for name in names if spellings[_bare_label(name)] != name), None)):
        meant = spellings[_bare_label(slip)]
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
