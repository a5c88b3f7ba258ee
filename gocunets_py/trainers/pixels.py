"""Between a network's own range of pixels and the 0..1 that augmentations get."""

from collections.abc import Sequence

from ..ir.elementwise import widen
from ..ir.graph import Value
from ..network.inputs import scaled
from ..network.network import Network
from ..tensor.dtypes import is_float


def to_unit(net: Network, position: int, x: Value) -> Value:
    """For augmentations, which get pixels from 0 to 1, whatever their range is to the network."""
    if not is_float(net._graph.inputs[position]._like.dtype):
        return x
    x, span = scaled(x, net._meaning.inputs[position]), _span(net, position)
    return x if span == 1 else widen(x) / span


def from_unit(net: Network, position: int, x: Value) -> Value:
    return x if (span := _span(net, position)) == 1 or not is_float(x.dtype) else x * span


def read_alike(networks: Sequence[Network]) -> bool:
    """Whether whole numbers become the same floats for the first input of each."""
    return len({(net._meaning.inputs[0].scale == "numbers", _span(net, 0)) for net in networks}) < 2


def _span(net: Network, position: int) -> int:
    meaning = net._meaning.inputs[position]
    return 1 if meaning.scale == "numbers" else meaning.rules.range
