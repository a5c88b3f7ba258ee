"""The flags that name data, and reading what they name."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..data import loading
from ..data.dataset import Dataset
from ..data.decoder import FRAMINGS
from ..data.folders import listing_once
from ..data.mask_folders import MaskFolders
from ..data.preprocess import MAX_CHANNELS, Preprocess, is_channels_last
from ..data.source import Source
from ..data.targets import TASKS, Task, Wanted
from ..errors import ConfigError
from ..network.network import Network
from ..tensor.layout import Shape
from . import options

UNET_STEP = 4  # it halves its input twice


def add(parser: argparse.ArgumentParser, *, training: bool = True) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        metavar="PATH",
        help="a folder of class folders or of pictures and masks, a table of numbers or of file names, an .npz file, a "
        "folder of IDX or npy files, fashion-mnist or fashion-mnist-sample",
    )
    group.add_argument("--task", choices=TASKS, help="what the targets are for, where they could be for several")
    group.add_argument("--masks", metavar="NAME", help="the masks' folder, or a part of their names, if in doubt")
    add_reading(group)
    if training:
        group.add_argument("--validation", metavar="PATH", help="validation data that lies apart from --data")
        group.add_argument("--size", type=options.sizes, metavar="N|HxW", help="scale images to this size")


def add_reading(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--label", metavar="COLUMN", help="a table's label: a name, a number from 1, first or last; or a list")
    add("--images", metavar="FOLDER", help="the pictures of a table or of masks, where they are not found")
    add("--columns", type=options.names, metavar="LIST", help="a table's input columns (default: those of numbers)")
    add("--shape", type=options.image_shape, metavar="C,H,W", help="one sample, where the file does not tell")
    add("--resize", choices=FRAMINGS, help="how a picture of other proportions fits (default: the model's, or pad)")


@dataclass(frozen=True)
class Reading:
    """How a command reads data. What a model knows is never guessed again."""

    label: str | None = None
    ignored: int | None = None
    task: Wanted = None
    classes: list[str] | None = None
    shape: Shape | None = None
    preprocess: Preprocess | None = None
    layout: dict[str, Any] = field(default_factory=dict)  # the flags that tell what kind of data it is
    _sources: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, args: argparse.Namespace, net: Network | None, task: Wanted = None, default: Preprocess | None = None
    ) -> "Reading":
        """`task` is the one that the flags ask for. `default` is for a network that does not exist yet."""
        layout = {"task": args.task or task, "images": args.images, "masks": args.masks}
        task = task or (_task_of(net) if net else None)
        classes = net.classes if net and task != "regress" else None
        return cls(args.label, args.ignore_index, task, classes, *samples(args, net, default), layout)

    def like(self, train: Dataset) -> "Reading":
        """For the other parts."""
        shape, task = self.shape or input_shape(train), train.task
        return dataclasses.replace(self, task=task, classes=train.classes, shape=shape, preprocess=train.preprocess)

    def source(self, path: str) -> Source | MaskFolders:
        if path not in self._sources:
            layout = self.layout
            if self._sources and os.path.isdir(path):  # --validation has folders of its own, perhaps of those names
                layout = {key: x for key, x in layout.items() if key == "task" or (x and _lies_in(path, x))}
            with listing_once():
                self._sources[path] = source = loading.open_source(path, self.label, self.preprocess, **layout)
            if isinstance(source, MaskFolders):
                source.side_step, source.ignores_bars = UNET_STEP, True
        return self._sources[path]

    def first_part(self, path: str, *wanted: str) -> str | None:
        return next((part for part in wanted if part in self.source(path).parts), None)

    def load(self, path: str, part: str, enlarged: Callable[[Task], float] = loading.as_they_are) -> Dataset:
        if self.shape and is_channels_last(self.shape):  # the augmentations take channels first
            enlarged = loading.as_they_are
        options = (self.task, self.classes, self.shape, self.preprocess, self.ignored)
        with listing_once():
            return loading.read_part(self.source(path), path, part, *options, enlarged)


def _lies_in(folder: str, name: str) -> bool:
    return not os.path.isabs(name) and os.path.isdir(os.path.join(folder, name))


def input_shape(data: Dataset) -> Shape:
    """What a network for it takes. Pictures may be stored larger, for a resized crop."""
    size = data.preprocess.size if data.paths and data.preprocess and not is_channels_last(data.x.shape[1:]) else None
    return (data.x.shape[1], *size) if size else data.x.shape[1:]


def _task_of(net: Network) -> Wanted:
    if net._meaning.task or net.classes:
        return net._meaning.task
    kind = net._outputs()[0].kind
    if kind == "logits" and math.prod(net._graph.outputs[0].shape) == 1:
        return "regress"
    return "labels" if kind == "softmax" else None


def samples(
    args: argparse.Namespace, net: Network | None, default: Preprocess | None = None
) -> tuple[Shape | None, Preprocess | None]:
    """A sample's shape, channels first, and the Preprocess to read it with."""
    shape, rules = (net._graph.inputs[0].shape, net._meaning.inputs[0].reading) if net else (None, default)
    changes = {name: x for name in ("size", "resize", "columns") if (x := getattr(args, name, None))}
    if args.resize in ("pad", "stretch"):
        changes["crop"] = 1.0
    if args.shape and args.shape != shape:
        shape = tuple(args.shape)
        if len(shape) > 2 and shape[-1] <= MAX_CHANNELS < shape[0]:
            shape, changes["interleaved"] = (shape[-1], *shape[:-1]), True
    return shape, dataclasses.replace(rules or Preprocess(), **changes) if changes else rules


def path(args: argparse.Namespace) -> str:
    if args.data is None:
        raise ConfigError("--data is needed. For a first try, use --data fashion-mnist-sample.")
    return args.data


def absolute_paths(args: argparse.Namespace) -> dict[str, str]:
    """For a run that may be resumed from another folder."""
    paths = {"data": args.data, "validation": args.validation}
    beside = args.data if os.path.isdir(args.data) else os.path.dirname(args.data)
    folders = {flag: x for flag in ("images", "masks") if (x := getattr(args, flag)) and os.path.isdir(x)}
    paths |= {flag: x for flag, x in folders.items() if not _lies_in(beside, x)}
    return {flag: os.path.abspath(path) for flag, path in paths.items() if path and path not in loading.NAMED}
