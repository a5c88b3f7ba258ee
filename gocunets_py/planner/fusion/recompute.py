"""Making an activation again in the backward pass, where keeping it would only cost memory."""

from collections import Counter
from collections.abc import Sequence

from ...ir.convolution import Conv
from ...ir.elementwise import Map
from ...ir.graph import Value
from ..lower import is_product
from .storage import NEGLIGIBLE, Storage

MIN_BYTES = 1 << 20


def remake_activations(order: Sequence[Value], storage: Storage) -> tuple[list[Value], dict[Value, Value]]:
    """Gives a weight gradient, and all after it, a fresh twin of its input. Returns the order, and each one's twin.

    That is done where the input comes from one stored value that a later loop reads anyway, as a batch norm's gradient
    reads what its ReLU came from. That loop then makes the twin too, for the price of one write. Nodes change in place.
    """
    gradients = {x for x in order if isinstance(x.op, Conv) and x.op.direction == "backward_weights"}
    uses = Counter(gradient.inputs[0] for gradient in gradients)
    looped = (x for x in order if x in storage.stored and not is_product(x))
    last_read = {source: x.serial for x in looped for source in storage.recipes[x].reads}
    result, twins = [], {}
    for value in order:
        if value in gradients:
            x, dy = value.inputs
            sources = [source for source in storage.recipes[x].reads if source.size * NEGLIGIBLE >= x.size]
            kept_anyway = len(sources) == 1 and last_read.get(sources[0], 0) > value.serial
            worthwhile = isinstance(x.op, Map) and uses[x] == 1 and x.nbytes >= MIN_BYTES and x.serial < dy.serial
            if kept_anyway and worthwhile:
                twins[x] = Value(x.op, x.inputs, x.shape, x.dtype)
                twins[x].origin = value.origin
                result.append(twins[x])
        value.inputs = tuple(twins.get(x, x) for x in value.inputs)
        result.append(value)
    return result, twins
