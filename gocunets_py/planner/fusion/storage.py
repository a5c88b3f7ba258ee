"""Which values go to memory. Every other value is recomputed, in registers, by each loop that wants it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ir.elementwise import Map, unwidened
from ...ir.graph import Input, Value
from ...ir.movement import Concat, Pad, View
from ...ir.reduction import Reduce
from ...ir.reshaping import Reshape
from ..lower import is_product

# Storing costs a write and a read, so a shared value is stored once recomputing it reads more than twice its size.
MAX_READ_RATIO = 2.25
MAX_RECOMPUTED_OPERATIONS = 150
NEGLIGIBLE = 16  # an operand this many times smaller than a loop does not count as its traffic
MAX_REPEATED = {NEGLIGIBLE: 2, 4: 30}  # operations, by how often a large loop would repeat them
LARGE = 1 << 20  # cells, from which a loop's arithmetic matters more than another launch


class Recipe(NamedTuple):
    """What computing a value takes: the bytes that it reads of each stored value, and its operations."""

    reads: dict[Value, float]
    operations: int


class Storage:
    def __init__(self, order: Sequence[Value], required: Iterable[Value], late: Iterable[Value] = ()) -> None:
        self.stored = set(required)
        self.late = set(late)  # not to be made earlier than where they stand
        self.recipes: dict[Value, Recipe] = {}
        for value in order:
            if is_product(value):
                self.stored.update(value.inputs)
            if is_product(value) or isinstance(value.op, Input | Reduce | Concat):
                self.stored.add(value)

        users = Counter(x for value in order for x in set(value.inputs))
        for value in order:
            if value.size >= LARGE and not is_product(value):
                for x in value.inputs:
                    self._store_if_repeated(x, value.size)
                    narrows = isinstance(value.op, Map) and value.nbytes < x.nbytes
                    if narrows and isinstance(x.op, Reduce) and users[x] == 1:
                        self.stored.add(value)  # in place of the wider sums
            self.recipes[value] = self._recipe(value)
            whole = not isinstance(value.op, Concat)  # each of whose parts has a loop to itself
            while whole and self.recipes[value].operations > MAX_RECOMPUTED_OPERATIONS and self._shorten(value):
                self.recipes[value] = self._recipe(value)
            narrow = unwidened(value)
            if users[value] > 1 and sum(self.use(narrow).reads.values()) > MAX_READ_RATIO * narrow.nbytes:
                self.stored.add(narrow)
                self.recipes[value] = self._recipe(value)
        # A value may have been stored after its first users were seen. They load it too, so they must wait for it.
        for value in order:
            self.recipes[value] = self._recipe(value)

    def use(self, value: Value) -> Recipe:
        """What a loop pays for `value`."""
        return Recipe({value: value.nbytes}, 0) if value in self.stored else self.recipes[value]

    def _recipe(self, value: Value) -> Recipe:
        reads: dict[Value, float] = {}
        operations = 1
        for x in value.inputs:
            recipe, share = self.use(x), value.size / x.size if value.size < x.size else 1
            operations += recipe.operations
            for source, nbytes in recipe.reads.items():
                reads[source] = max(reads.get(source, 0), nbytes * share)
        return Recipe(reads, operations)

    def _store_if_repeated(self, x: Value, cells: int) -> None:
        """A thread computes a channel's scale once, but a sample's gate, or what a pool spreads, again at each cell."""
        source = narrow = unwidened(x)
        recipe = self.use(narrow)
        while source not in self.stored and isinstance(source.op, View | Pad | Reshape):
            source = source.inputs[0]
        if source in self.stored:  # such as a convolution's windows, which take no arithmetic
            return
        costly = any(x.size * times <= cells and recipe.operations > most for times, most in MAX_REPEATED.items())
        if costly and sum(n > 1 for n in x.shape) > 1 and recipe.reads:
            self.stored.add(narrow)
            self.recipes[x] = self._recipe(x)

    def _shorten(self, value: Value) -> bool:
        """Stores the costliest input, from before any view that would blow it up."""
        chain = [max(value.inputs, key=lambda x: self.use(x).operations)]
        if chain[0] in self.stored:
            return False
        while isinstance(chain[-1].op, View | Pad | Reshape) or unwidened(chain[-1]) is not chain[-1]:
            if chain[-1].inputs[0] in self.stored:
                break
            chain.append(chain[-1].inputs[0])
        self.stored.add(chain.pop())
        for link in reversed(chain):
            self.recipes[link] = self._recipe(link)
        return True
