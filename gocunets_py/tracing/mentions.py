"""The networks, layers and optimizers that a function names, found without running it.

Bytecode keeps the order of the code, which numbers them in a state dict, and needs no source file. `co_freevars` is
sorted, and `co_names` does not say whose attribute a name is.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from .protocols import Module, UpdateRule


def mentioned(function: Any) -> list[Any]:
    """In the order of its code, through containers, attributes and the functions of its own module."""
    found: list[Any] = []
    seen: dict[int, Any] = {}

    def visit(item: Any, home: str | None = None) -> None:
        if id(item) in seen or isinstance(item, type | int | float | str):
            return
        seen[id(item)] = item
        if isinstance(item, dict | list | tuple):
            inside = list(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, functools.partial):
            inside, home = [item.func, item.args, item.keywords], None
        elif inspect.isfunction(item) or inspect.ismethod(item):
            inside, home = list(_named_by(item)) if home in (None, item.__module__) else [], item.__module__
        else:
            inside = []
            if hasattr(type(item), "_in_step") or hasattr(type(item), "_remembered"):
                found.extend([item] * isinstance(item, Module | UpdateRule))
        for each in inside:
            visit(each, home)

    visit(function if inspect.isroutine(function) or isinstance(function, functools.partial) else function.__call__)
    return found


def _named_by(function: Any) -> Iterator[Any]:
    code, known = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not yet assigned
            known[name] = cell.cell_contents
    if inspect.ismethod(function) and code.co_argcount:
        known[code.co_varnames[0]] = function.__self__
    latest = None
    for instruction in _instructions(code):
        name = (
            instruction.argval[-1]
            if isinstance(instruction.argval, tuple) and instruction.argval
            else instruction.argval
        )
        if instruction.opname == "LOAD_GLOBAL":
            latest = function.__globals__.get(name)
        elif instruction.opname == "LOAD_DEREF" or "LOAD_FAST" in instruction.opname:  # also STORE_FAST_LOAD_FAST
            latest = known.get(name)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and not inspect.ismodule(latest):
            latest = getattr(latest, "__dict__", {}).get(name)
        elif instruction.opname != "EXTENDED_ARG":
            latest = None
        yield latest
    yield function.__defaults__


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield from _instructions(instruction.argval) if isinstance(instruction.argval, CodeType) else [instruction]
