"""Checking targets on the host, since a replayed step cannot raise."""

from typing import Any

import numpy as np

from ..data.columns import Column
from ..data.storage import pieces
from ..errors import DataError, ShapeError
from ..ir.graph import placeholder
from ..tensor.dtypes import FLOAT32, as_numbers
from ..tensor.layout import Shape
from ..tensor.volume import Volume
from ..tracing.arguments import Check
from ..tracing.context import Sketch


def checked_targets(loss: Any, targets: Any, output: Shape) -> Column:
    """`output` is the shape of a batch of any size."""
    array = targets if isinstance(targets, np.ndarray) and targets.dtype.kind in "iuf" else as_numbers(targets)
    if not array.ndim:
        raise ShapeError("Targets need an axis of samples, but got a single number.")
    column = Column(array, loss._target_type(array.shape, output) or Column.of(array).dtype, is_target=True)
    shape = output[:1] + array.shape[1:]
    loss._passes.get(
        (output, shape, column.dtype),
        lambda: Sketch().apply(loss, [placeholder(output, FLOAT32), placeholder(shape, column.dtype)]),
    )
    column.require_finite("the targets")
    check_targets(loss, array, output)
    return column


def check_targets(loss: Any, targets: np.ndarray, output: Shape) -> None:
    for start, piece in pieces(targets):
        if (fault := loss._wrong_targets(piece, output)) and fault[0].any():
            first = np.unravel_index(fault[0].argmax(), piece.shape)
            raise DataError(f"Sample {start + first[0]} (counting from 0) has the label {piece[first]}. {fault[1]}")


def check_volume(loss: Any, targets: Volume, output: Shape) -> None:
    loss._passes.get(("check", output), Check, lambda array: checked_targets(loss, array, output))(targets)
