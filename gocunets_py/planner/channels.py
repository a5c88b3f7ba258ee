"""Step 3, for matrix units: channel counts rounded up, and kept so from one convolution to the next."""

from dataclasses import replace

from ..ir.convolution import Conv
from ..ir.elementwise import Map, full, positions
from ..ir.graph import Op, Value
from ..ir.markers import Keep
from ..ir.movement import Pad, View, pad
from ..ir.reduction import Reduce
from ..ir.reshaping import Reshape
from ..tensor.layout import Shape

LEAST_FILL = 0.75


def pad_channels(node: Value, multiple: int) -> Value | None:
    """A convolution with more channels, or more of its narrow groups, until they fill whole multiples."""
    assert isinstance(node.op, Conv)
    g = node.op.geometry
    outs, ins = (-(-channels // multiple) * multiple for channels in (g.w[0], g.x[1]))
    narrow = g.w[0] == g.x[1] > multiple and multiple % g.w[1] == 0
    if (g.groups > 1 and not narrow) or (outs, ins) == (g.w[0], g.x[1]):
        return None
    groups = ins // g.w[1] if g.groups > 1 else 1
    padded = replace(g, x=_with_channels(g.x, ins), w=(outs, ins // groups, *g.kernel), groups=groups)
    shapes = {
        "forward": (padded.x, padded.w),
        "backward_data": (padded.y, padded.w),
        "backward_weights": (padded.x, padded.y),
    }[node.op.direction]
    operands = map(_padded, node.inputs, shapes)
    return replace(node.op, geometry=padded)(*operands)[: node.shape[0], : node.shape[1]]


def _with_channels(shape: Shape, channels: int) -> Shape:
    return (shape[0], channels, *shape[2:])


def _padded(x: Value, shape: Shape) -> Value:
    return pad(x, [(0, new - old) for old, new in zip(x.shape, shape)])


class KeepPadding:
    """A rule that moves the crop after a padded convolution past all that treats each channel by itself.

    Norms, activations and pools then work on whole vectors, and can ride on the convolutions. The spare channels hold
    anything, NaN too, until a padding makes them zero again.
    """

    def __init__(self, multiple: int) -> None:
        self._multiple = multiple
        self._wide: dict[Value, Value] = {}  # what each crop was cut from

    def __call__(self, node: Value) -> Value | None:
        source = next((x for x in node.inputs if x in self._wide), None)
        if source is None:
            if self.needs(node):
                self._wide[node] = node.inputs[0]
            return None
        wide, channels = self._wide[source], source.shape[1]
        if node.op == Pad(wide.shape, (0,) * wide.ndim, (1,) * wide.ndim, 0):
            zero = full((1,) * wide.ndim, 0, wide.dtype)
            return Map("where", wide.dtype)(positions(wide.shape, 1) < channels, wide, zero)
        if not (op := on_channels(node, wide.shape[1])):
            return None
        result = op(*(self._operand(x, wide.shape[1]) for x in node.inputs))
        self._wide[crop := result[:, :channels].inputs[0]] = result
        return crop

    def _operand(self, x: Value, channels: int) -> Value:
        if x in self._wide:
            return self._wide[x]
        return x if x.shape[1] == 1 else _padded(x, _with_channels(x.shape, channels))

    def needs(self, node: Value) -> bool:
        """Such a crop, unless too much of the work and the memory would go to spare channels."""
        if not isinstance(node.op, View) or not isinstance((x := node.inputs[0]).op, Conv) or node.ndim != x.ndim:
            return False
        channels, wide = node.shape[1], x.shape[1]
        rounded = self._multiple < channels < wide == -(-channels // self._multiple) * self._multiple
        is_activation = x.op.direction != "backward_weights" and x.dtype.itemsize == 2
        return rounded and is_activation and channels >= LEAST_FILL * wide and node.op == x[:, :channels].inputs[0].op


def on_channels(node: Value, channels: int) -> Op | None:
    """The operation of `node` on that many channels, if it leaves each where it is and mixes none."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, Map | Keep) or (isinstance(op, Reduce) and 1 not in op.axes):
        return op
    if not isinstance(op, Reshape | Pad | View) or node.shape[1:2] != x.shape[1:2]:
        return None
    if isinstance(op, Reshape):
        stays = node.shape[0] == x.shape[0]
    elif isinstance(op, Pad):
        stays = (op.before[1], op.spacing[1]) == (0, 1)
    else:
        moves = [step[1] for step in op.steps]
        stays = not op.start[1] and moves[1] == sum(map(abs, moves)) == sum(map(abs, op.steps[1])) == 1
    return replace(op, shape=_with_channels(node.shape, channels)) if stays else None
