"""Reading unlabelled inputs for prediction."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gocunets_py.data.array_files import read_array
from gocunets_py.data.dataset import require_finite
from gocunets_py.data.idx_folder import IdxFolder
from gocunets_py.errors import DataError


def read_inputs(path: str | os.PathLike[str], input_shape: Sequence[int]) -> np.ndarray:
    """Read an IDX or npy file, or an IDX folder's test part (else its training part), as `(N, *input_shape)`.

    The file may have its channels first or last, and may leave out a single channel's axis or a single sample's.
    """
    file = Path(path)
    if os.path.isdir(file):
        folder = IdxFolder(file)
        file = folder.file("test" if folder.has("test") else "train", "images")
    inputs = np.ascontiguousarray(_fit(read_array(file), tuple(input_shape), file))
    require_finite(inputs, f"'{file}'")
    return inputs


def _fit(array: np.ndarray, input_shape: tuple[int, ...], file: Path) -> np.ndarray:
    channels, *spatial = input_shape
    for batch in (array, array[None]):
        first, last = batch.shape[1:] == input_shape, batch.shape[1:] == (*spatial, channels)
        if first and last and channels > 1 and math.prod(spatial) > 1:
            raise DataError(
                f"The shape of '{file}', {array.shape}, is ambiguous for a model that takes {input_shape}: "
                "its channels could be first or last. Give predict an array with its channels first."
            )
        if first:
            return batch
        if last:
            return np.moveaxis(batch, -1, 1)
        if channels == 1 and batch.shape[1:] == tuple(spatial):
            return batch[:, None]
    raise DataError(f"'{file}' holds an array of shape {array.shape}, but the model takes samples of {input_shape}.")
