"""From a PyTorch module to a Network."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends.handler import Handler, as_handler
from ..errors import ConfigError, DataError
from ..network.network import Network
from ..nn.node import DeclaredInput, Node
from ..tensor.dtypes import FLOAT32, as_dtype
from .building import Builder
from .inventory import Held, inventory, package, require_module
from .layout import with_features_on_axis_1
from .merging import LARGE, SMALL, both_modes, merged, with_free_batch
from .program import ByMode, FixedBatch, ForwardFailed, Program


def load(module: Any, *examples: Any, handler: Handler | None = None) -> Network:
    """A `torch.nn.Module` as an ordinary Network, whose `state_dict` has the module's keys. The module is not changed.

    `examples` are the arguments of its `forward`. Of a tensor or an array only the type and the shape count, and the
    first axis is the batch, which may later be any. Anything else is fixed as given. Several tensors, in or out,
    become a list, in the order of their tuples and dictionaries.

    Batch norm, dropout and stochastic depth train as they do in PyTorch, and `requires_grad=False` is kept. A part
    that is set to `eval()` stays so only if the module itself is in training mode.

    >>> net = gn.torch.load(torch.nn.Conv2d(3, 8, 3), images)  # doctest: +SKIP
    """
    require_module(module, "gn.torch.load")
    from .capturing import as_examples, tensors_of  # these need PyTorch
    from .folding import folded

    h, examples = as_handler(handler), as_examples(examples)
    if not tensors_of(examples):
        raise ConfigError("gn.torch.load needs an example of each input, such as torch.zeros(1, 3, 224, 224).")
    try:
        held = inventory(module)
        if any(isinstance(each, package().jit.ScriptModule) for each in module.modules()):
            raise DataError("it is TorchScript, which torch.export does not read. Pass the module that it was made of.")
        if hooked := [key for key, each in held.items() if each.tensor._backward_hooks]:
            raise DataError(f"its {hooked[0]!r} has a hook on its gradient, which would be lost.")
        exports = _Exports(module, examples, held)
        modes, fixed = exports.both()
        program, spare = merged(*modes)
        program = with_features_on_axis_1(folded(program, held))
        inputs: list[Node] = [
            DeclaredInput(x.kind.shape, (), as_dtype(x.kind.dtype), not fixed) for x in program.inputs
        ]
        builder = Builder(program, held, inputs, ByMode("", "") if fixed else exports.alone())
    except DataError as error:
        raise DataError(f"Cannot import {type(module).__name__}: {error}") from error.__cause__
    for layer, declared in builder.sketch.declared.items():
        layer._create(h, declared, FLOAT32, builder.weights[layer])
        for name, parameter in layer.parameters().items():
            parameter.trainable = id(builder.sources[layer][name].tensor) not in exports.frozen
    if fixed:
        warnings.warn(f"The network takes only the example's own batch, since {fixed}.", stacklevel=2)
    if exports.drops_batch:
        warnings.warn(
            f"For a batch of one, {type(module).__name__} squeezes the batch's axis out of its output. The network "
            "gives the same numbers, but keeps that axis.",
            stacklevel=2,
        )
    if spare:
        warnings.warn(
            f"{type(module).__name__} gives the outputs {', '.join(spare)} only in training mode, and the network "
            "leaves them out. To train on them, return them in evaluation mode too.",
            stacklevel=2,
        )
    return Network(_ends(inputs), _ends(builder.outputs), handler=h)


def _ends(nodes: Sequence[Node]) -> Any:
    return nodes[0] if len(nodes) == 1 else list(nodes)


class _Exports:
    def __init__(self, module: Any, examples: Sequence[Any], held: Mapping[str, Held]) -> None:
        self._module, self._examples, self._held = module, examples, held
        self.frozen: set[int] = set()
        self.drops_batch = False
        self._calls: dict[tuple[bool, int | None], Any] = {}  # by mode and batch, where the module can tell the batch

    def _program(self, batch: int | None, *, training: bool) -> Program:
        from .capturing import capture
        from .reading import read

        found = capture(self._module, self._examples, batch, training=training)
        self.frozen = found.frozen if training else self.frozen
        if found.sees_batch:
            self._calls[training, batch] = found.calls
        return read(found, self._held)

    def alone(self) -> ByMode:
        """For each mode, how the module treats a batch of one otherwise than the exports do, if it does."""
        evaluation = self._parting(training=False, doubted=False)
        # SMALL is too near 1 to show `max(batch - 1, 1)`. Where it is training's only export, evaluation's is alike.
        return ByMode(self._parting(training=True, doubted=bool(evaluation)), evaluation)

    def _parting(self, *, training: bool, doubted: bool) -> str:
        from .calls import drops_batch, parting
        from .capturing import calls_at

        if not (batch := next((n for n in (LARGE, SMALL) if (training, n) in self._calls), None)):
            return ""
        try:
            one, many = calls_at(self._module, self._examples, 1, training=training), self._calls[training, batch]
            if doubted or parting(one, many, batch):  # a module may also act otherwise while it is exported
                many = calls_at(self._module, self._examples, LARGE, training=training)
                if reason := parting(one, many, LARGE):
                    return reason
        except ForwardFailed:
            return ""  # PyTorch has no result to differ from
        except DataError as error:
            return str(error).partition(". ")[0].rstrip(".")
        self.drops_batch |= drops_batch(one, many)
        return ""

    def both(self) -> tuple[tuple[Program, Program], str]:
        """Training and evaluation; and why they hold only for the example's batch, if that is so."""
        try:
            return self._free(), ""
        except FixedBatch as error:
            reason = str(error)
        except ForwardFailed as error:
            reason = f"with another batch {error}".replace(" on the example", "")
        return (self._program(None, training=True), self._program(None, training=False)), reason.rstrip(".")

    def _free(self) -> tuple[Program, Program]:
        from .capturing import tensors_of

        batches = {x.shape[:1] for x in tensors_of(self._examples)}
        if len(batches) > 1 or () in batches:
            raise FixedBatch("the examples do not share a first axis")
        training, evaluation = self._program(SMALL, training=True), self._program(LARGE, training=False)
        try:
            return both_modes(training, evaluation)
        except FixedBatch:
            return (
                with_free_batch(training, self._program(LARGE, training=True)),
                with_free_batch(self._program(SMALL, training=False), evaluation),
            )
