"""A run's record of the samples that its model has seen. It stays in the folder, so that no model tells of them."""

from pathlib import Path
from typing import Any

import numpy as np

from ...data.dataset import Dataset
from ...data.held_out import Seen, sample_keys
from ...errors import DataError
from ...support import tensor_file

KIND, VERSION = "record of samples", 2


def keys_of(data: Any) -> np.ndarray:
    """For what `fit` takes. A sample of several inputs has no keys, since no command reads such data."""
    if isinstance(data, Dataset):
        return data._keys()
    x = data[0] if isinstance(data, tuple | list) else data
    return sample_keys(x) if isinstance(x, np.ndarray) else Seen().trained


def write(path: Path, seen: Seen) -> None:
    tensor_file.write(path, kind=KIND, version=VERSION, description={}, tensors=seen._asdict())


def read(path: Path) -> Seen:
    tensors = tensor_file.read(path, kind=KIND, newest_version=VERSION).tensors
    if tensors.keys() != {*Seen._fields} or any(x.dtype != np.uint64 or x.ndim != 1 for x in tensors.values()):
        raise DataError(f"Cannot read '{path}': it is no record of samples.")
    return Seen(**tensors)
