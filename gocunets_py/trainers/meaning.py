"""Training settles what a network's inputs and outputs mean."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..data.preprocess import Preprocess
from ..data.storage import pieces
from ..losses.loss import Loss
from ..network.meaning import InputMeaning, Scale
from ..network.nesting import Standardize
from ..network.network import Network
from ..tensor.dtypes import is_float
from ..tensor.layout import Shape
from .labels import class_names

_OF_PICTURES = ("size", "resize", "interpolation", "background", "depth", "mask_values", "palette", "original_size")
# Pictures whose deviation lies outside these bounds train slowly or not at all.
_FAINT, _HARSH = 0.02, 4
_LOOKED_AT = 1 << 16  # numbers, to tell pixels that were divided by 255


def settle(net: Network, loss: Loss, output: Shape, data: Any, inputs: Sequence[np.ndarray]) -> None:
    """Records what the network is about to be trained on, so that its file is all that prediction needs."""
    before, given = net._meaning, data if isinstance(data, Dataset) else None
    # A loss of the user's may well fit probabilities to floats, so those alone do not make a regression.
    shown = given and (given._task or (given.task if given.task != "regress" else None))
    task = loss._task(output) or before.task or shown or None
    classes = class_names(net, loss, output, data)
    settle_inputs(net, data, inputs)
    net._meaning = dataclasses.replace(net._meaning, task=task, classes=classes)


def settle_inputs(net: Network, data: Any, inputs: Sequence[np.ndarray]) -> None:
    before, given = net._meaning, data if isinstance(data, Dataset) else None
    whole = isinstance(data, Dataset | tuple | list | np.ndarray)  # of a loader, `inputs` are any one batch
    meanings = [
        _input(net, meaning, x, None if position else given, whole) if is_float(node._like.dtype) else meaning
        for position, (node, meaning, x) in enumerate(zip(net._graph.inputs, before.inputs, inputs))
    ]
    for position, (node, meaning, x) in enumerate(zip(net._graph.inputs, meanings, inputs)):
        if meaning.rules.size and x.shape[1:] != node.shape:  # stored larger, for a resized crop
            meanings[position] = meaning.changed(size=node.shape[1:])
    net._meaning = dataclasses.replace(before, inputs=tuple(meanings))
    net._share_inputs(before)


def _input(net: Network, meaning: InputMeaning, x: np.ndarray, data: Dataset | None, whole: bool) -> InputMeaning:
    own, read = meaning.preprocess, data.preprocess if data else None
    scale = meaning.scale if meaning.scale in ("pixels", "numbers") else _scale(x, own, read)
    if read is None and not (whole and x.dtype == np.uint16):
        return InputMeaning(own, scale)
    settled, nests = InputMeaning(read or own, scale), any(isinstance(layer, Standardize) for layer in net._graph.names)
    if own and read:
        taken = ("crop", "interleaved", "targets", *_OF_PICTURES * bool(read.size), *["columns"] * bool(read.columns))
        settled = InputMeaning(dataclasses.replace(own, **{name: getattr(read, name) for name in taken}), scale)
    elif read and nests:  # a network inside has its own
        settled = settled.changed(mean=None, std=None)
    if x.dtype == np.uint16 and scale == "pixels":  # for whole numbers in files whose type does not tell
        settled = settled.changed(depth=16)
    elif x.dtype == np.uint8 and settled.rules.depth == 16:
        settled = settled.changed(depth=None)
    is_deep = x.ndim > 3 and (x.dtype == np.uint16 or (x.dtype.kind == "f" and bool(data and data.paths)))
    # A mean and std that came with weights for 8-bit pictures say nothing about deeper ones. Version 1 has depth 8.
    is_open = not meaning.rules.depth and (meaning.scale == "pixels" or not (meaning.scale or settled.standardises))
    return _with_contrast(settled, x) if is_deep and is_open and not nests else settled


def _scale(x: np.ndarray, own: Preprocess | None, read: Preprocess | None) -> Scale:
    stated = own.pixels if own else None
    if x.dtype.kind in "biu":
        return "numbers" if (read.pixels if read and stated is None else stated) is False else "pixels"
    return "pixels" if stated or (read and read.pixels) or (stated is None and _is_divided(x)) else "numbers"


def _is_divided(x: np.ndarray) -> bool:
    """Whether floats are plainly 8-bit pixels that were divided by 255."""
    if x.ndim < 3 and math.prod(x.shape[1:]) < 64:
        return False
    levels = x[: 1 + _LOOKED_AT // x[0].size].astype(np.float32) * 255
    whole = np.rint(levels)
    fits = whole.min() >= 0 and whole.max() <= 255 and np.abs(levels - whole).max() < 1e-3
    return bool(fits and len(np.unique(whole)) > 16)


def _with_contrast(meaning: InputMeaning, x: np.ndarray) -> InputMeaning:
    """Instruments often use a small part of 16 bits, and floats come on any scale."""
    mean = sum(piece.sum(dtype=np.float64) for _, piece in pieces(x)) / x.size
    std = math.sqrt(sum(np.square(piece - mean).sum() for _, piece in pieces(x)) / x.size)
    full = 65535 / meaning.rules.range if x.dtype == np.uint16 and meaning.scale == "pixels" else 1
    if _FAINT <= std / full / min(meaning.rules.std or (1,)) <= _HARSH or not 1e-20 < std < 1e20:
        return meaning
    return meaning.changed(mean=float(mean / full), std=std / full)
