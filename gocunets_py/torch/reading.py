"""From an exported graph to a Program. What the graph does in place, and through views, becomes new values."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import DataError
from .capturing import CUMULATIVE, LIBRARY, PREFIX, Capture
from .inventory import COUNTER, Held, as_array, kind_of
from .program import Constant, Input, Kind, Program, Result, Step, Weight, tensors_in

# Arguments that say where and how a result is stored. Its type is recorded with its shape.
_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "out_dtype"}
_STORAGE |= {"cudnn_enabled", "cudnn_enable"}
# Operators that are settled by their first argument and their result's shape and type, and what stands for each.
_ALIKE = {
    "copy": "alias clone contiguous lift_fresh_copy to to_copy type_as positive conj resolve_conj",
    "reshape": "view view_as reshape reshape_as unsafe_view flatten unflatten squeeze unsqueeze ravel",
    "expand": "expand expand_as broadcast_to",
}
_BY_SHAPE = {name: op for op, names in _ALIKE.items() for name in names.split()}
_FILLS: dict[str, int | str] = {"zeros": 0, "zero": 0, "empty": 0, "empty_strided": 0, "ones": 1}
_FILLS |= {"full": "fill_value", "fill": "value", "scalar_tensor": "s"}  # the arguments that hold the number
_SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk"}


@dataclass(eq=False)
class _Cell:
    """One of the graph's tensors. A view has the `base` that it was taken from, by the step `taken`."""

    term: Any
    example: Any
    base: "_Cell | None" = None
    taken: Any = None
    writes: int = 0  # to the memory, of which `term` knows

    @property
    def root(self) -> "_Cell":
        cell = self
        while cell.base:
            cell = cell.base
        return cell


def leaves(x: Any) -> list[Any]:
    return [leaf for part in x for leaf in leaves(part)] if isinstance(x, list | tuple) else [x]


def _memory(tensor: Any) -> int:
    return tensor.untyped_storage()._cdata


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _call(target: Any, arguments: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    """Runs an operator on the CPU, with `given` in place of its tensors. One that works in place gets a copy."""
    named = {name: given.get(name, x) for name, x in arguments.items()}
    named = {name: "cpu" if isinstance(x, torch.device) else x for name, x in named.items()}
    first, *others = [named.pop(x.name) for x in target._schema.arguments if not x.kwarg_only]
    return target(first.clone() if target._schema.is_mutable else first, *others, **named)


def _overwritten(view: Result, given: Mapping[str, Any]) -> Any:
    base, step = given["base"].clone(), view.step
    assert step.evaluate
    leaves(step.evaluate({next(iter(step.arguments)): base}))[view.position].copy_(given["new"])
    return base


class _Reader:
    def __init__(self, capture: Capture, held: Mapping[str, Held]) -> None:
        self.steps: list[Step] = []
        self._path, self._gradients = "", True
        self._by_place = {_place(each.tensor): each for each in held.values()}
        self._by_key = {key: each for each in held.values() for key in each.keys}
        self.weights: dict[str, _Cell] = {}
        self.attributes: dict[str, _Cell] = {}  # tensors that the module has not registered
        self.inputs: list[Input] = []
        exported = capture.exported
        nodes = [node for node in exported.graph.nodes if node.op == "placeholder"]
        sources = [self._source(*pair, exported) for pair in zip(exported.graph_signature.input_specs, nodes)]
        self.outputs = [self.read(cell) for cell in self._graph(exported.graph_module, sources)]

    def _source(self, spec: Any, node: Any, exported: Any) -> _Cell:
        example = node.meta["val"]
        if spec.target is None:
            self.inputs.append(Input(len(self.inputs), kind_of(example)))
            return _Cell(self.inputs[-1], example)
        # A constant may be a parameter that the module also keeps in a list, or the `data` of one.
        tensor = exported.constants.get(spec.target, exported.state_dict.get(spec.target))
        if isinstance(tensor, torch._subclasses.FakeTensor):
            raise DataError(f"torch.export loses track of a tensor, which it calls {spec.target!r}.")
        named = self._by_key.get(spec.target.removeprefix(f"{PREFIX}."))
        if (held := named or self._by_place.get(_place(tensor))) is None:
            cell = _Cell(Constant(as_array(tensor).tobytes(), kind_of(tensor)), example)
            if spec.target.startswith(f"{PREFIX}.") and "lifted_tensor" not in spec.target:
                self.attributes[spec.target.removeprefix(f"{PREFIX}.")] = cell
            return cell
        cell = self.weights.setdefault(held.keys[0], _Cell(held.weight, example))
        if named or tensor.requires_grad:
            return cell
        return self._cell(self._add("detach", {"self": cell.term}, [example]), 0, example, cell)

    def _graph(self, module: Any, sources: Sequence[Any]) -> Any:
        known, given = dict[Any, Any](), iter(sources)
        for node in module.graph.nodes:
            positional, named = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if stack := node.meta.get("nn_module_stack"):
                self._path = list(stack.values())[-1][0].removeprefix(PREFIX).removeprefix(".")
            if node.op == "output":
                return positional[0]
            if node.op == "call_function":
                known[node] = self._node(node.target, positional, named, node.meta.get("val"))
            else:
                known[node] = next(given) if node.op == "placeholder" else getattr(module, node.target)

    def _node(self, target: Any, positional: Sequence[Any], named: Mapping[str, Any], example: Any) -> Any:
        name = getattr(target, "__name__", str(target)).partition(".")[0]
        if target is operator.getitem:
            return positional[0][positional[1]]
        if name == "wrap_with_autocast":
            return self._graph(positional[4], positional[5:])
        if name == "wrap_with_set_grad_enabled":
            before, self._gradients = self._gradients, positional[0]
            results = self._graph(positional[1], positional[2:])
            self._gradients = before
            return results
        if example is None and not getattr(getattr(target, "_schema", None), "is_mutable", False):
            return None  # an assertion, or a mark for a profiler
        examples = leaves(example)
        if name in ("cond", "while_loop"):
            problem = "is control flow that depends on the data."
        elif example is not None and not all(torch.is_tensor(x) for x in examples):
            problem = "turns data into a Python number, on which no fixed graph can depend."
        elif example is not None and not all(isinstance(n, int) for x in examples for n in x.shape):
            problem = "gives a shape that depends on the data."
        elif any(x.is_complex() for x in examples if x is not None):
            problem = "gives complex numbers, which are not supported."
        elif example is None or getattr(target, "namespace", None) not in ("aten", LIBRARY):
            name, problem = str(target), "is not a supported operator."
        else:
            schema = target._schema.arguments
            defaults = {x.name: x.default_value for x in schema}
            arguments = defaults | {x.name: given for x, given in zip(schema, positional)} | dict(named)
            cells = self._operator(name, target, arguments, examples)
            return cells if isinstance(example, list | tuple) else cells[0]
        if example is None:  # its effect is unknown, so it cannot be left out
            raise DataError(f"{name} in {self._path!r} changes tensors in place, and {problem}")
        operands = [self.read(x) for x in leaves(positional) if isinstance(x, _Cell)]
        step = Step(name, {"tensors": operands}, [Kind((), "float32")] * len(examples), self._path, problem=problem)
        self.steps.append(step)
        cells = [_Cell(Result(step, position), x) for position, x in enumerate(examples)]
        return cells if isinstance(example, list | tuple) else cells[0]

    def _operator(self, name: str, target: Any, arguments: dict[str, Any], examples: list[Any]) -> list[_Cell]:
        def term(x: Any) -> Any:
            return list(map(term, x)) if isinstance(x, list | tuple) else self.read(x) if isinstance(x, _Cell) else x

        schema, terms = target._schema.arguments, {key: term(x) for key, x in arguments.items()}
        first, in_place = next(iter(arguments.values()), None), name.endswith("_") and not name.endswith("__")
        name = name.strip("_").removeprefix("i") if name in ("__iand__", "__ior__") else name.strip("_")
        step = self._simplified(name, terms, examples)
        if step is None:
            unset = {x.name for x in schema if x.is_out or (x.kwarg_only and terms[x.name] == x.default_value)}
            kept = {key: x for key, x in terms.items() if key not in _STORAGE | unset}
            step = self._add(name, kept, examples)
            step.keywords = frozenset(x.name for x in schema if x.kwarg_only)
            if torch.Tag.nondeterministic_seeded not in target.tags and not any(x.is_out for x in schema):
                step.evaluate = functools.partial(_call, target, terms)
            if kept.get("momentum") == CUMULATIVE:
                self._average(step)
        if in_place and torch.Tag.inplace_view in target.tags:  # such as `squeeze_`, which changes no memory
            return [self._cell(step, 0, examples[0], first)]
        if written := [arguments[x.name] for x in schema if x.alias_info and x.alias_info.is_write]:
            for position, cell in enumerate(written):
                self._write(cell, Result(step, position), tracked=self._gradients)
            return written
        shared = [isinstance(first, _Cell) and _memory(x) == _memory(first.example) for x in examples]
        if any(shared) and self._gradients:
            return [self._cell(step, position, x, first) for position, x in enumerate(examples)]
        cells = [
            self._cell(step, position, x, first if shared[position] else None) for position, x in enumerate(examples)
        ]
        if not self._gradients:
            cells = [self._detached(cell) for cell in cells]
        return cells

    def _simplified(self, name: str, terms: dict[str, Any], examples: list[Any]) -> Step | None:
        """Families of operators that differ only in how they are told a shape."""
        first, shape, dtype = next(iter(terms.values()), None), list(examples[0].shape), examples[0].dtype
        stem = name.removeprefix("new_").removesuffix("_like")
        if (op := _BY_SHAPE.get(name)) == "copy":
            step = self._add(op, {"self": first}, examples)
            step.evaluate = lambda given: given["self"].to(dtype)
        elif op and not (name == "view" and "dtype" in terms):
            step = self._add(op, {"self": first, "shape": shape}, examples)
            step.evaluate = lambda given: getattr(given["self"], str(op))(shape)
        elif stem in _FILLS or name == "copy":
            number = terms["src"] if name == "copy" else terms.get(str(_FILLS[stem]), _FILLS[stem])
            step = self._add(
                "expand" if list(tensors_in(number)) else "full", {"self": number, "shape": shape}, examples
            )
            step.evaluate = lambda given: torch.as_tensor(given["self"], dtype=dtype).expand(shape).contiguous()
        elif name in _SPLITS:
            axis = terms["dim"]
            sizes = [x.shape[axis] for x in examples]
            step = self._add("split", {"self": first, "sizes": sizes, "dim": axis}, examples)
            step.evaluate = lambda given: given["self"].split(sizes, axis)
        elif stem in ("rand", "uniform", "randn") or (name == "normal" and "self" in terms):
            low, high = terms.get("from", terms.get("mean", 0)), terms.get("to", terms.get("std", 1))
            op = "uniform" if stem in ("rand", "uniform") else "gaussian"
            step = self._add(op, {"shape": shape, "first": low, "second": high}, examples)
        elif name == "bernoulli":
            step = self._add(name, {"shape": shape, "p": terms.get("p", first)}, examples)
        else:
            return None
        return step

    def _average(self, step: Step) -> None:
        """With momentum=None, each of the batches so far counts alike."""
        mean, counter = step.arguments["running_mean"], None
        if isinstance(mean, Weight) and step.statistics:
            counter = self.weights.get(mean.key.removesuffix("running_mean") + COUNTER)
        if counter is None:
            step.arguments["momentum"] = 0.0
        else:
            self.steps.remove(step)
            step.arguments["momentum"] = Result(self._add("reciprocal", {"self": self.read(counter)}, [torch.ones(())]))
            self.steps.append(step)

    def _add(self, op: str, arguments: dict[str, Any], examples: Sequence[Any]) -> Step:
        self.steps.append(Step(op, arguments, list(map(kind_of, examples)), self._path))
        if op in ("detach", "revalued"):
            self.steps[-1].evaluate = lambda given: next(iter(given.values()))
        return self.steps[-1]

    def _cell(self, step: Step, position: int, example: Any, base: _Cell | None) -> _Cell:
        return _Cell(Result(step, position), example, base, Result(step, position), base.root.writes if base else 0)

    def _detached(self, cell: _Cell) -> _Cell:
        return self._cell(self._add("detach", {"self": cell.term}, [cell.example]), 0, cell.example, cell)

    def read(self, cell: _Cell) -> Any:
        """A view whose memory has been written since is taken again."""
        if cell.base and cell.writes != cell.root.writes:
            step = cell.taken.step
            arguments = step.arguments | {next(iter(step.arguments)): self.read(cell.base)}
            self.steps.append(replace(step, arguments=arguments))
            cell.term, cell.writes = Result(self.steps[-1], cell.taken.position), cell.root.writes
        return cell.term

    def _write(self, cell: _Cell, new: Any, *, tracked: bool) -> None:
        """A write that autograd does not see changes the numbers, and leaves the gradient to the old value."""
        changed = []
        while True:
            old = self.read(cell)
            if not tracked and cell.example.is_floating_point():
                new = Result(self._add("revalued", {"new": new, "old": old}, [cell.example]))
            changed.append((cell, new))
            if not cell.base:
                break
            view, base = cell.taken, self.read(cell.base)
            tracked = tracked and view.step.op != "detach"
            if view.step.op == "reshape":
                step = self._simplified("reshape", {"self": new}, [cell.base.example])
                assert step
                new = Result(step)
            elif view.step.op not in ("copy", "detach", "dropout", "feature_dropout"):
                others = list(view.step.arguments.values())[1:]
                arguments = {"base": base, "new": new, "op": view.step.op, "others": others, "position": view.position}
                new = Result(self._add("overwritten", arguments, [cell.base.example]))
                new.step.evaluate = functools.partial(_overwritten, view)
            cell = cell.base
        writes = cell.writes + 1
        for each, term in changed:
            each.term, each.writes = term, writes


def read(capture: Capture, held: Mapping[str, Held]) -> Program:
    reader = _Reader(capture, held)
    written = {key: cell.term for key, cell in reader.weights.items() if cell.writes}
    if changed := [key for key in written if held[key].is_parameter]:
        raise DataError(f"its forward pass changes the parameter {changed[0]!r}, which only an optimizer may.")
    if changed := [name for name, cell in reader.attributes.items() if cell.writes]:
        raise DataError(f"its forward pass changes {changed[0]!r}, which is no buffer. Give it to register_buffer.")
    counters = {key: term for key, term in written.items() if key.rpartition(".")[2] == COUNTER}
    updates = {key: term for key, term in written.items() if key not in counters}
    program = Program(reader.inputs, reader.steps, dict(zip(capture.outputs, reader.outputs)), updates)
    used = {x for step in program.pruned().steps for x in tensors_in(step.arguments)}
    program.updates |= {key: term for key, term in counters.items() if term in used}
    return program.pruned()
