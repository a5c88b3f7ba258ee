"""An ONNX graph under construction, whose numbers may follow the batch."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ConfigError
from ..tensor.dtypes import BOOL, FLOAT32, FLOAT64, DType, is_float
from .operators.arithmetic import INT64
from .reading import package

OPSET, IR_VERSION = 21, 10


class Number(NamedTuple):
    """What one number is in each of the traces, which differ in their batch."""

    each: tuple[Any, ...]

    @property
    def varies(self) -> bool:
        return len({repr(number) for number in self.each}) > 1


def across(lists: Sequence[Sequence[Any]]) -> list[Number]:
    """From one list a trace, one Number an entry."""
    return [Number(each) for each in zip(*lists, strict=True)]


def carrier(dtype: DType) -> DType:
    """The type that values of `dtype` travel in. Runtimes have few operators for the others."""
    return dtype if dtype in (BOOL, FLOAT64) else FLOAT32 if is_float(dtype) else INT64


class Writer:
    def __init__(self, batches: Sequence[int], first_input: str) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope = ""  # the layer that nodes are named after
        self._onnx, self._batches, self._first_input = package(), batches, first_input
        self._taken, self._batch = Counter[str](), ""
        self._small: dict[tuple[Any, ...], str] = {}

    def fresh(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else self.fresh(f"{name}_{self._taken[name]}")

    def type_number(self, dtype: DType) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(dtype)

    def node(self, op: str, *inputs: Any, name: str = "", output: str = "", **attributes: Any) -> str:
        """An input is a tensor's name, or else a constant."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = self.fresh(name or f"{self.scope}/{op}")
        output = output or self.fresh(f"{name}/out")
        self.nodes.append(self._onnx.helper.make_node(op, names, [output], name, **attributes))
        return output

    def constant(self, array: Any, name: str = "") -> str:
        array = np.asarray(array)
        array = array.astype(carrier(array.dtype), copy=False)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 16 and not name else None
        if key in self._small:
            return self._small[key]
        self.constants[name := self.fresh(name or f"{self.scope}/constant")] = array
        if key:
            self._small[key] = name
        return name

    def cast(self, x: str, dtype: DType) -> str:
        return self.node("Cast", x, to=self.type_number(dtype))

    def vector(self, numbers: Sequence[Number]) -> str:
        if not any(number.varies for number in numbers):
            return self.constant(np.array([number.each[0] for number in numbers], INT64))
        parts = [self._following(number) if number.varies else [number.each[0]] for number in numbers]
        return self.node("Concat", *parts, axis=0) if len(parts) > 1 else self._following(numbers[0])

    def scalar(self, number: Number, dtype: DType) -> str:
        if not number.varies:
            return self.constant(np.array(number.each[0], dtype))
        inverted = is_float(dtype) and 0 < abs(number.each[0]) < 1  # such as 1 / N
        whole = [1 / each if inverted and each else each for each in number.each]
        if not np.allclose(whole, np.round(whole), rtol=1e-6):
            raise self.unfit(number.each)
        x = self.cast(self.node("Squeeze", self._following(Number(tuple(map(round, whole))))), carrier(dtype))
        return self.node("Reciprocal", x) if inverted else x

    def reshape(self, x: str, shape: Sequence[Number]) -> str:
        if x in self.constants and not any(number.varies for number in shape):
            return self.constant(self.constants[x].reshape([number.each[0] for number in shape]), f"{x}.reshaped")
        if sum(number.varies for number in shape) == 1 and all(0 not in number.each for number in shape):
            return self.node("Reshape", x, [-1 if number.varies else number.each[0] for number in shape])
        return self.node("Reshape", x, self.vector(shape), allowzero=1)

    def _following(self, number: Number) -> str:
        """A vector of one number that is linear in the batch."""
        (a, b, c), (first, second, third) = self._batches, number.each
        rise, run = second - first, b - a
        offset = first - a * rise // run
        if c * rise // run + offset != third:
            raise self.unfit(number.each)
        x = self._batch = self._batch or self.node("Shape", self._first_input, name="batch", end=1)
        rise, run = (rise // run, 1) if rise % run == 0 else (rise, run)
        for op, operand, neutral in (("Mul", rise, 1), ("Div", run, 1), ("Add", offset, 0)):
            x = x if operand == neutral else self.node(op, x, [operand])
        return x

    def unfit(self, found: Any) -> ConfigError:
        return ConfigError(
            f"Cannot export {self.scope!r} with a free batch: at batches of {self._batches} it uses {found}, "
            "which is not linear in the batch."
        )
