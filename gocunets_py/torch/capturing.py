"""Running `torch.export` on a module: in one mode, leaving it as it was, and refusing what export would get wrong."""

import contextlib
import logging
import os
import random
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as trees

from ..errors import DataError
from .calls import Calls
from .program import RECURRENT, ForwardFailed

LIBRARY = "gocunets_py"
PREFIX = "module"  # of every path in the exported graph
CUMULATIVE = -1.0  # stands for a norm's momentum=None, whose own code would read a tensor's number


class Capture(NamedTuple):
    exported: Any
    outputs: list[str]  # where each lies in what the module returns, such as "['out']"
    frozen: set[int]  # the ids of the parameters that need no gradient
    calls: Calls
    sees_batch: bool  # it reads a size of the data, or squeezes it


def _recurrence(name: str) -> Any:
    """An operator with the schema of PyTorch's, of which only the shapes are known.

    Export finds those of its own by running every step, and in version 2.11 gives an LSTM's states an axis too many.
    """

    def shapes(
        x: Any, hx: Any, weights: Any, biased: bool, depth: int, p: float, train: bool, both: bool, _: bool
    ) -> Any:
        states = hx if name == "lstm" else [hx]
        return x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + both)), *(x.new_empty(h.shape) for h in states)

    schema = str(getattr(torch.ops.aten, name).input._schema)
    torch.library.define(f"{LIBRARY}::{name}", schema[schema.index("(") :], tags=[torch.Tag.nondeterministic_seeded])
    torch.library.register_fake(f"{LIBRARY}::{name}", shapes)
    return getattr(getattr(torch.ops, LIBRARY), name)


_REFUSED = {
    torch.Tensor.register_hook: "it puts a hook on a gradient, which torch.export drops. Remove the register_hook.",
    torch._pack_padded_sequence: "it packs sequences, whose shape depends on the data. Run them padded, and mask.",
}
_SEE_BATCH = {"shape", "size", "__len__", "numel", "nelement", "nbytes", "is_same_size", "squeeze", "squeeze_"}
_BARE = torch.nn.Module()
_RECURRENCES = {getattr(torch, name): _recurrence(name) for name in RECURRENT}


class _Mended(TorchFunctionMode):
    """Sees each call into PyTorch. It notes which tensors come from the data, and refuses to read `stale` ones."""

    def __init__(self, inputs: Sequence[Any], stale: Mapping[int, str], calls: Calls) -> None:
        super().__init__()
        self.calls, self.sees_batch = calls, False
        self.from_data, self._stale = {id(x): x for x in inputs}, stale

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        read = list(map(id, tensors_of([arguments, options])))
        result = self._call(function, arguments, options or {})
        if (made := tensors_of([result])) and (names := [self._stale[x] for x in read if x in self._stale]):
            raise DataError(f"it carries {names[0]!r} from one call to the next. Pass that in, or start it at zero.")
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", name) if name == "__get__" else name  # such as `x.shape`
        self.calls.note(name, arguments, options or {}, result)
        if not self.from_data.keys().isdisjoint(read):
            self.from_data |= {id(x): x for x in made}
            self.sees_batch |= name in _SEE_BATCH
        return result

    @staticmethod
    def _call(function: Any, arguments: Any, options: Any) -> Any:
        if function in _REFUSED:
            raise DataError(_REFUSED[function])
        if function in _RECURRENCES:
            return _RECURRENCES[function](*arguments)
        # Export loses track of `x.data`, and would keep a constant in its place.
        if function == torch.Tensor.data.__get__:
            return arguments[0].detach()
        if function == torch.Tensor.data.__set__:
            arguments[0].detach().copy_(arguments[1].detach())
            return None
        return function(*arguments, **options)


class _Flat(torch.nn.Module):
    """From tensors to tensors, whatever holds them. A second call shows if the module reads what the first left."""

    def __init__(self, module: Any, examples: Sequence[Any], notes: dict[str, Any], calls: int) -> None:
        super().__init__()
        self.add_module(PREFIX, module)
        # Behind functions, where export does not take their contents for the module's own.
        self.leaves, self.note, self.calls = lambda: trees.tree_flatten(tuple(examples)), notes.update, calls

    def forward(self, *tensors: Any) -> Any:
        (leaves, layout), given, module = self.leaves(), iter(tensors), self.get_submodule(PREFIX)
        arguments = trees.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], layout)
        kept: dict[int, str] = {}
        for _ in range(self.calls):
            own = [*enumerate(tensors), *module.named_parameters(), *module.named_buffers(), *_attributes(module)]
            with (mode := _Mended(tensors, kept, Calls(dict(own)))):
                outputs = dict(_places(module(*arguments), ""))
            mode.calls.note("return", outputs, {}, None)
            kept = {id(x): name for name, x in _attributes(module) if id(x) in mode.from_data}
            kept = {key: name for key, name in kept.items() if key not in map(id, tensors)}
        self.note(outputs=list(outputs), functions=_own_functions(outputs.values()), keeps=bool(kept))
        self.note(calls=mode.calls, sees_batch=mode.sees_batch)
        return tuple(outputs.values())


def _attributes(module: Any) -> Iterator[tuple[str, Any]]:
    """The tensors that are neither parameters nor buffers."""
    for path, each in module.named_modules():
        for name in vars(each).keys() - vars(_BARE):
            yield from ((f"{path}.{name}".lstrip("."), x) for x in tensors_of([vars(each)[name]]))


def _places(result: Any, place: str) -> Iterator[tuple[str, Any]]:
    if torch.is_tensor(result):
        yield place, result
    elif isinstance(result, list | tuple):
        for position, part in enumerate(result):
            yield from _places(part, f"{place}[{position}]")
    elif isinstance(result, dict) or hasattr(result, "__dataclass_fields__"):
        for key, part in (result if isinstance(result, dict) else vars(result)).items():
            yield from _places(part, f"{place}[{key!r}]")


def _own_functions(outputs: Any) -> list[str]:
    """The autograd.Functions behind `outputs`. Export keeps only their forward passes."""
    seen, waiting = set(), [y.grad_fn for y in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return sorted({node._forward_cls.__name__ for node in seen if hasattr(node, "_forward_cls")})


@contextlib.contextmanager
def _restored(module: Any) -> Iterator[None]:
    """Puts back modes, counters and caches, all of which `train` and `forward` may set."""
    attributes = [vars(each) for each in module.modules()]
    containers = [x for own in attributes for x in (own, *own.values()) if isinstance(x, dict | list)]
    saved = [(x, list(x.items() if isinstance(x, dict) else x)) for x in containers]
    flags = [(x, x.requires_grad) for x in module.parameters()]
    # Export runs on stand-ins for parameters and buffers, but on these themselves.
    plain = [(x, x._version, x.detach().clone()) for _, x in _attributes(module) if not x.is_inference()]
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            container.update(dict(contents)) if isinstance(container, dict) else container.extend(contents)
        for parameter, flag in flags:
            parameter.requires_grad = flag
        for tensor, version, numbers in plain:
            if tensor._version != version:
                tensor.detach().copy_(numbers)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Export prints the graph so far when it fails, and warns of attributes that `_restored` takes care of."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _generators() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), *rest


def _where(error: BaseException) -> str:
    """The last line outside PyTorch."""
    own = (os.path.dirname(torch.__file__), os.path.dirname(__file__), contextlib.__file__)
    lines = [x for x in traceback.extract_tb(error.__traceback__) if x.line and not x.filename.startswith(own)]
    return f" at {lines[-1].filename}:{lines[-1].lineno} (`{lines[-1].line}`)" if lines else ""


def _failure(error: Exception) -> DataError:
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, GuardOnDataDependentSymNode) or any(x.endswith(("cond.py", "while_loop.py")) for x in files):
        return DataError(
            f"its control flow, or a shape, depends on the data{_where(error)}. A network is one fixed graph: compute "
            "both branches, and choose with torch.where."
        )
    cause = str(error).strip().partition("\n")[0]
    return ForwardFailed(f"it fails on the example{_where(error)}, with {type(error).__name__}: {cause}")


def tensors_of(examples: Sequence[Any]) -> list[Any]:
    return [x for x in trees.tree_leaves(tuple(examples)) if torch.is_tensor(x)]


def as_examples(examples: Sequence[Any]) -> tuple[Any, ...]:
    return trees.tree_map_only(np.ndarray, lambda x: torch.from_numpy(x.copy()), tuple(examples))


def _stand_ins(module: Any, examples: Sequence[Any], batch: int | None) -> tuple[Any, ...]:
    """They take no memory, and have the module's device and float type."""
    like = next((x for x in [*module.parameters(), *module.buffers()] if x.is_floating_point()), torch.empty(0))
    shapes = [(x.shape if batch is None else (batch, *x.shape[1:]), x.dtype) for x in tensors_of(examples)]
    with FakeTensorMode(allow_non_fake_inputs=True):
        return tuple(
            torch.empty(shape, dtype=like.dtype if dtype.is_floating_point else dtype, device=like.device)
            for shape, dtype in shapes
        )


@contextlib.contextmanager
def _in_mode(module: Any, training: bool) -> Iterator[None]:
    """A module that is in training mode keeps the modes of its parts, such as a batch norm that was set to `eval`."""
    with _restored(module), _quietly(), torch.inference_mode(False), torch.enable_grad():
        if not (training and module.training):
            module.train()  # even before `eval`, since it empties the caches that some modules keep for that
            module.train(training)
        for each in module.modules():
            if isinstance(each, torch.nn.modules.batchnorm._BatchNorm) and each.momentum is None:
                each.momentum = CUMULATIVE
        yield


def calls_at(module: Any, examples: Sequence[Any], batch: int, *, training: bool) -> Calls:
    """From a pass over stand-ins, which is several times quicker than an export."""
    notes: dict[str, Any] = {}
    try:
        with _in_mode(module, training):
            flat, inputs = _Flat(module, examples, notes, 1), _stand_ins(module, examples, batch)
            with inputs[0].fake_mode as fake:
                own = {key: fake.from_tensor(x) for key, x in [*flat.named_parameters(), *flat.named_buffers()]}
                torch.func.functional_call(flat, own, inputs)
    except DataError:
        raise
    except ValueError as error:  # as a batch norm raises for one value a channel
        raise _failure(error) from error
    except Exception:  # only export tells control flow on the data from a failure of the module's own
        return capture(module, examples, batch, training=training).calls
    return notes["calls"]


def capture(module: Any, examples: Sequence[Any], batch: int | None, *, training: bool, calls: int = 1) -> Capture:
    notes: dict[str, Any] = {}
    with _in_mode(module, training):
        frozen, before = {id(x) for x in module.parameters() if not x.requires_grad}, _generators()
        try:
            flat = _Flat(module, examples, notes, calls)
            exported = torch.export.export(flat, _stand_ins(module, examples, batch), strict=False)
        except DataError:
            raise
        except Exception as error:
            raise _failure(error) from error
    if _generators() != before:
        raise DataError("it draws from Python's or NumPy's random numbers, and one draw would be kept. Use torch.rand.")
    if training and notes["functions"]:
        raise DataError(
            f"it has backward passes of its own, which torch.export drops: {', '.join(notes['functions'])}. Remove "
            "backward hooks, and write an autograd.Function with detach, as in `x + (x.round() - x).detach()`."
        )
    if notes["keeps"] and calls == 1:
        capture(module, examples, batch, training=training, calls=2)
    if not notes["outputs"]:
        raise DataError("it returns no tensor.")
    return Capture(exported, notes["outputs"], frozen, notes["calls"], notes["sees_batch"])
