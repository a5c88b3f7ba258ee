"""Zalando's Fashion-MNIST: the full set, and the sample that ships with this package."""

from importlib import resources
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..support.files import cache_folder
from ..tensor.layout import Shape
from .array_files import read_array
from .download import fetch_unzipped
from .preprocess import Preprocess
from .samples import arrange
from .source import Samples
from .targets import Targets

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")

_DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Each file's size and SHA-256 once unzipped.
_FILES = {
    "train-images-idx3-ubyte": (47_040_016, "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"),
    "train-labels-idx1-ubyte": (60_008, "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"),
    "t10k-images-idx3-ubyte": (7_840_016, "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"),
    "t10k-labels-idx1-ubyte": (10_008, "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"),
}


class FashionMnist:
    """All of it, from Debian's copy or else downloaded once; or a balanced sample of 6,000 and 1,000 images."""

    parts = ("train", "test")

    def __init__(self, *, sample: bool) -> None:
        self._sample = sample

    def targets(self, part: str) -> Targets:
        return Targets(self._read(part, "y", "labels-idx1"), f"Fashion-MNIST's {part} part", names=list(CLASSES))

    def samples(self, part: str, shape: Shape | None, preprocess: Preprocess | None) -> Samples:
        return arrange(self._read(part, "x", "images-idx3"), f"Fashion-MNIST's {part} part", shape, preprocess)

    def _read(self, part: str, letter: str, role: str) -> np.ndarray:
        if not self._sample:
            return read_array(_file(f"{'train' if part == 'train' else 't10k'}-{role}-ubyte"))
        with (resources.files(__package__) / "fashion_mnist_sample.npz").open("rb") as file, np.load(file) as arrays:
            return arrays[f"{letter}_{part}"]


def _file(name: str) -> Path:
    installed = _DEBIAN_FOLDER / f"{name}.gz"
    if installed.exists():
        return installed
    cached = cache_folder() / "fashion-mnist" / name
    size, sha256 = _FILES[name]
    try:
        fetch_unzipped(f"{_URL}/{name}.gz", cached, size=size, sha256=sha256)
    except DataError as error:
        raise DataError(
            f"{error} Without a download, use 'fashion-mnist-sample', install Debian's or Ubuntu's package "
            "dataset-fashion-mnist, or copy the four IDX files into a folder and give its path."
        ) from error
    return cached
