"""The built-in layer that a step is, where there is one. Each rule gets the operator's arguments by PyTorch's names."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace as Arguments
from typing import Any, NamedTuple

from .. import layers as L
from ..errors import ConfigError
from .inventory import Held
from .operators.networks import per_axis_option
from .operators.table import ranks
from .program import RECURRENT, Batch, ByMode, Constant, Program, Result, Step, Weight, is_tensor, tensors_in

TRAINING = ByMode(True, False)


class Match(NamedTuple):
    layer: L.Layer
    inputs: list[Any]
    weights: dict[str, Any]


Rule = Callable[[Arguments], L.Layer | Match | None]
RULES: dict[str, Rule] = {
    "relu": lambda a: L.ReLU(),
    "relu6": lambda a: L.ClippedReLU(),
    "hardtanh": lambda a: L.ClippedReLU(a.max_val) if a.min_val == 0 else None,
    "leaky_relu": lambda a: L.LeakyReLU(a.negative_slope),
    "elu": lambda a: L.ELU(a.alpha) if a.scale == a.input_scale == 1 else None,
    "gelu": lambda a: L.GELU(getattr(a, "approximate", "none")),
    "silu": lambda a: L.SiLU(),
    "hardswish": lambda a: L.HardSwish(),
    "hardsigmoid": lambda a: L.HardSigmoid(),
    "sigmoid": lambda a: L.Sigmoid(),
    "tanh": lambda a: L.Tanh(),
    "softmax": lambda a: L.Softmax(a.dim) if a.shape else None,
    "dropout": lambda a: L.Dropout(a.p) if a.train == TRAINING else None,
    "add": lambda a: _joined(L.Add(), [a.x, a.other]) if not hasattr(a, "alpha") else None,
    "mul": lambda a: _joined(L.Multiply(), [a.x, a.other]),
    "cat": lambda a: _joined(L.Concat(a.dim), a.x) if len({len(x.kind.shape) for x in a.x}) == 1 else None,
    "mean": lambda a: L.Reduce("avg", tuple(a.dim), keepdims=a.keepdim) if getattr(a, "dim", None) else None,
    "pixel_shuffle": lambda a: L.DepthToSpace(a.upscale_factor) if len(a.shape) == 4 else None,
}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def matches(program: Program, owned: Mapping[str, Sequence[Held]]) -> dict[Step, Match]:
    """A layer with weights stands for a module only if it has all that the module `owned`, and all uses of them."""
    found = {step: each for step in program.steps if not step.problem and (each := _match(step))}
    uses = defaultdict[str, list[Any]](list)
    for user, terms in [(None, [program.outputs, program.updates]), *((x, x.arguments) for x in program.steps)]:
        for x in tensors_in(terms):
            if isinstance(x, Weight):
                uses[x.key].append(user)
    kept = {step: each for step, each in found.items() if not each.weights}
    for path, tensors in owned.items():
        own = {x.keys[0].rpartition(".")[2]: x for x in tensors if x.listed or x.keys[0] in uses}
        users = {user for x in own.values() for user in uses[x.keys[0]]}
        if not (path and users and users <= found.keys()) or any(len(x.keys) > 1 for x in own.values()):
            continue
        layer, weights = found[next(iter(users))].layer, {name: x.weight for name, x in own.items()}
        alike = all((found[x].layer.config, found[x].weights) == (layer.config, weights) for x in users)
        usual = all(x.is_parameter != name.startswith("running_") and x.listed for name, x in own.items())
        if alike and usual and program.updates.keys().isdisjoint(x.key for x in weights.values()):
            layer.name = path
            kept |= {user: found[user]._replace(layer=layer) for user in users}
    return kept


def _match(step: Step) -> Match | None:
    if step.op not in RULES or step.kinds[0].dtype != "float32":
        return None
    x = next(iter(step.arguments.values()))
    if not all(is_tensor(each) and each.kind.dtype == "float32" for each in (x if isinstance(x, list) else [x])):
        return None
    extras = {
        "x": x,
        "shape": () if isinstance(x, list) else x.kind.shape,
        "op": step.op,
        "result": step.kinds[0].shape,
    }
    try:
        found = RULES[step.op](Arguments(**step.arguments | extras, target=step.arguments.get("shape")))
    except ConfigError:  # an option follows the mode or the batch, or is out of the layer's range
        return None
    if isinstance(found, L.Layer):
        return Match(found, [x], {})
    return found if found and all(isinstance(each, Weight) for each in found.weights.values()) else None


def _is_data(term: Any) -> bool:
    """A float32 weight must not lift 16-bit activations, as it would in a built-in layer."""
    waiting, seen = [term], set()
    while waiting:
        x = waiting.pop()
        if isinstance(x, ByMode):
            waiting.append(x.evaluation)
        elif isinstance(x, Result) and x.step not in seen:
            seen.add(x.step)
            waiting += [
                part for each in reversed(x.step.arguments.values()) for part in _listed(each) if is_tensor(part)
            ]
        elif not isinstance(x, Result | Weight | Constant):
            return True
    return False


def _listed(term: Any) -> list[Any]:
    return term if isinstance(term, list) else [term]


def _joined(layer: L.Layer, terms: list[Any]) -> Match | None:
    plain = all(is_tensor(x) and x.kind.dtype == "float32" and _is_data(x) for x in terms)
    return Match(layer, terms, {}) if plain else None


def _weighted(layer: L.Layer, a: Arguments, *names: str) -> Match:
    return Match(layer, [a.x], {name: getattr(a, name) for name in names if getattr(a, name) is not None})


@rule(*ranks("conv{}d", "conv_transpose{}d"))
def _convolution(a: Arguments) -> Match | None:
    shape = a.weight.kind.shape
    if len(a.shape) != len(shape):
        return None
    options = {name: per_axis_option(getattr(a, name)) for name in ("stride", "padding", "dilation", "groups")}
    options["bias"] = a.bias is not None
    if "transpose" not in a.op:
        return _weighted(L.Conv(shape[0], shape[2:], **options), a, "weight", "bias")
    options["output_padding"] = per_axis_option(a.output_padding)
    return _weighted(L.ConvTranspose(shape[1] * a.groups, shape[2:], **options), a, "weight", "bias")


@rule("linear", "linear_on_channels")
def _dense(a: Arguments) -> Match | None:
    on_axis_1 = len(a.weight.kind.shape) == 2 and (len(a.shape) == 2 or a.op != "linear")
    if not on_axis_1 or (a.bias and a.bias.kind.shape != a.result[1:2]):
        return None
    return _weighted(L.Dense(a.result[1], bias=a.bias is not None, keepdims=len(a.shape) > 2), a, "weight", "bias")


@rule("batch_norm")
def _batch_norm(a: Arguments) -> Match | None:
    if a.training != TRAINING or a.running_mean is None or (a.weight is None) != (a.bias is None):
        return None
    layer = L.BatchNorm(momentum=a.momentum, eps=a.eps, affine=a.weight is not None)
    return _weighted(layer, a, "weight", "bias", "running_mean", "running_var")


@rule("group_norm")
def _group_norm(a: Arguments) -> Match | None:
    return _weighted(L.GroupNorm(a.num_groups, eps=a.eps), a, "weight", "bias") if a.weight and a.bias else None


@rule("layer_norm", "layer_norm_on_channels")
def _layer_norm(a: Arguments) -> Match | None:
    axis = tuple(range(-len(a.normalized_shape), 0)) if a.op == "layer_norm" else 1
    plain = a.weight and a.bias and len(a.shape) > len(a.normalized_shape)
    return _weighted(L.LayerNorm(axis=axis, eps=a.eps), a, "weight", "bias") if plain else None


@rule("prelu")
def _prelu(a: Arguments) -> Match | None:
    shape = a.weight.kind.shape
    return _weighted(L.PReLU(per_channel=shape != (1,)), a, "weight") if len(shape) == 1 else None


def _window(a: Arguments) -> dict[str, Any]:
    names = ("stride", "padding", "dilation", "ceil_mode")
    options = {name: per_axis_option(getattr(a, name)) for name in names if hasattr(a, name)}
    return options | {"window": per_axis_option(a.kernel_size)}


def _is_batched(a: Arguments) -> bool:
    return len(a.shape) == 2 + int(a.op[-2])


@rule(*ranks("max_pool{}d", "avg_pool{}d"))
def _pool(a: Arguments) -> L.Layer | None:
    if not _is_batched(a) or getattr(a, "divisor_override", None):
        return None
    return L.MaxPool(**_window(a)) if "max" in a.op else L.AvgPool(**_window(a), count_padding=a.count_include_pad)


@rule(*ranks("max_unpool{}d"))
def _unpool(a: Arguments) -> Match | None:
    """Where windows overlap, PyTorch's result depends on the order of its threads."""
    if not (isinstance(a.indices, Result) and a.indices.step.op.endswith("with_indices") and a.indices.position):
        return None
    pool = Arguments(**a.indices.step.arguments)
    apart = pool.stride in ([], pool.kernel_size) and set(pool.dilation) == {1}
    fits = apart and pool.self.kind.shape == a.result and _is_batched(a)
    return Match(L.MaxUnpool(**_window(pool)), [a.x, pool.self], {}) if fits else None


@rule(*ranks("adaptive_avg_pool{}d"))
def _global_pool(a: Arguments) -> L.Layer | None:
    if not _is_batched(a):
        return None
    return (
        L.Reduce("avg", tuple(range(2, len(a.shape)))) if set(a.result[2:]) == {1} else L.AdaptiveAvgPool(a.result[2:])
    )


@rule("reshape")
def _flatten(a: Arguments) -> L.Layer | None:
    follows = len(a.target) == 2 and isinstance(a.target[0], Batch) and isinstance(a.target[1], int)
    return L.Flatten() if follows and len(a.shape) > 2 and a.shape[0] == a.result[0] and a.target[0].axis == 0 else None


def without_zero_states(step: Step) -> None:
    """A recurrence that starts at zero has a faster form, so it must know."""
    if step.op in RECURRENT and all(map(_is_zero, _listed(step.arguments["hx"]))):
        step.arguments["hx"] = None


def _is_zero(term: Any) -> bool:
    while isinstance(term, Result) and term.step.op in ("copy", "reshape", "expand", "detach", "repeat"):
        term = term.step.arguments["self"]
    if isinstance(term, Constant):
        return not term.array().any()
    return isinstance(term, Result) and term.step.op == "full" and term.step.arguments["self"] == 0
