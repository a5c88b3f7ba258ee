"""Rebuilding a graph under a rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..ir.graph import Input, Op, Value, ancestors, origin
from ..ir.markers import CustomGradient
from .backend import Program

Rule = Callable[[Value], Value | None]


def rewrite(
    outputs: Sequence[Value], rule: Rule = lambda _: None, given: Mapping[Value, Value] | None = None
) -> list[Value]:
    """`outputs` again, with `given` values replaced, twins merged and `rule` offered each other node.

    The running order is kept. Gradient rules are dropped, so differentiate first.
    """
    new = dict(given or {})
    twins: dict[tuple[Op, tuple[Value, ...]], Value] = {}
    for value in ancestors(outputs, stop=lambda value: value in new or isinstance(value.op, Input)):
        if value in new:
            continue
        if isinstance(value.op, Input):
            new[value] = value
        elif isinstance(value.op, CustomGradient):
            new[value] = new[value.inputs[0]]
        else:
            key = (value.op, tuple(new[x] for x in value.inputs))
            if key not in twins:
                token = origin.set(value.origin)
                try:
                    node = Value(*key, value.shape, value.dtype)
                    replacement = rule(node)
                finally:
                    origin.reset(token)
                twins[key] = node if replacement is None else replacement
            new[value] = twins[key]
    return [new[value] for value in outputs]


def are_twins(a: Value, b: Value, sources: Sequence[Value]) -> bool:
    """Whether both come from `sources` by the same operations."""
    return len(set(rewrite([a, b], given={x: x for x in sources}))) == 1


def apply_rule(program: Program, rule: Rule = lambda _: None, needs: Callable[[Value], bool] | None = None) -> Program:
    """A program with no value that the rule `needs` is spared the pass."""
    if needs and not any(map(needs, ancestors(program.writes.values()))):
        return program
    return replace(program, writes=dict(zip(program.writes, rewrite(list(program.writes.values()), rule))))
