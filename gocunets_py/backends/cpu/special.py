"""Transcendental functions."""

from .ir import Register


def function(name: str, *operands: Register) -> Register:
    return _from_c_library(name, *operands)


def _from_c_library(name: str, *operands: Register) -> Register:
    code = operands[0].code
    arguments = code.alike(*operands)
    kind, lanes = arguments[0].kind, arguments[0].lanes
    results = [
        code.call(name + "f" * (kind == "float"), kind, 1, *(x.shuffle([lane]) for x in arguments))
        for lane in range(lanes)
    ]
    return code.pack(results)
