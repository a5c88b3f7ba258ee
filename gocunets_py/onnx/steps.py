"""One node of an ONNX graph as plain data, and running it: on symbolic values, or at once if it has only constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic

from ..errors import DataError, Error
from ..ir.graph import Input, Value, ancestors, evaluated
from ..ir.markers import Marker
from ..ir.movement import View
from ..ir.reshaping import Reshape
from ..planner.rewrite import rewrite
from ..tensor.layout import check_limits
from .operators import OPERATORS
from .operators.table import MAX_FOLDED_BYTES

Attribute = int | float | str | tuple[int, ...] | tuple[float, ...] | tuple[str, ...]


class Step(pydantic.BaseModel, frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="constants"):
    """An empty name is an input that is left out, or an output that nobody reads."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Attribute] = {}
    name: str = ""

    def label(self) -> str:
        return f"{self.op!r:.60} node {self.name or next(filter(None, self.outputs), '')!r:.120}".replace("'", "", 2)

    def unsupported(self) -> str | None:
        """What is wrong with it, whatever its inputs."""
        if self.op not in OPERATORS:
            return "is not a supported operator."
        wrong = OPERATORS[self.op].unsupported(self.attributes)
        return f"has the unsupported attribute(s) {', '.join(wrong)}." if wrong else None


class Budget:
    """The bytes that folding constants may still take."""

    def __init__(self) -> None:
        self._left = MAX_FOLDED_BYTES

    def spend(self, nbytes: int) -> None:
        if nbytes > self._left:
            raise DataError(
                f"makes {nbytes / 2**20:,.1f} MiB of constants, which passes the limit of "
                f"{MAX_FOLDED_BYTES >> 20} MiB for a whole model."
            )
        self._left -= nbytes


def is_foldable(step: Step, operands: Sequence[Any]) -> bool:
    return OPERATORS[step.op].foldable and all(x is None or isinstance(x, np.ndarray) for x in operands)


def run(step: Step, operands: Sequence[Any], opset: int, budget: Budget) -> list[Any]:
    """A Value for each output, or an array where the operands, or their shapes, settle it."""
    try:
        with np.errstate(all="ignore"):
            results = OPERATORS[step.op](operands, step.attributes, opset, len(step.outputs))[: len(step.outputs)]
            if len(results) < len(step.outputs):
                raise DataError(f"has {len(step.outputs)} outputs, but gives {len(results)}.")
            if is_foldable(step, operands):
                results = [_evaluated(y, budget) if isinstance(y, Value) else y for y in results]
    except Error:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        shapes = ", ".join("none" if x is None else str(x.shape) for x in operands)
        raise DataError(f"has attributes and inputs that do not fit together: {shapes} ({error}).") from error
    for y in results:
        check_limits(y.shape)
    return results


def _evaluated(result: Value, budget: Budget) -> np.ndarray:
    (result,) = rewrite([result])
    budget.spend(max((value.nbytes for value in ancestors([result]) if not _is_free(value)), default=0))
    return evaluated([result])[0]


def _is_free(value: Value) -> bool:
    rearranges = isinstance(value.op, View | Reshape | Marker) and value.size <= value.inputs[0].size
    return rearranges or isinstance(value.op, Input)
