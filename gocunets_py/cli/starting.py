"""The network and the data with which `train` starts, or resumes."""

import argparse
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ..backends.handler import Handler
from ..data.class_folders import LAYOUTS, ClassFolders
from ..data.dataset import Dataset
from ..data.file_table import FileTable, FileTables
from ..data.held_out import Seen
from ..data.image_files import Unreadable
from ..data.mask_folders import MaskFolders
from ..data.meanwhile import meanwhile
from ..data.pictures import Pictures
from ..data.targets import Task, UnknownClass
from ..errors import ConfigError, DataError
from ..models.weights import Weights
from ..network.network import Network
from ..trainers.distributed.mpi import world
from ..trainers.distributed.ranks import Ranks
from ..trainers.run.checkpoint import Checkpoint
from ..trainers.run.folder import RunFolder
from . import (
    data_options,
    defaults,
    importing,
    model_options,
    parts,
    recipe_options,
    transfer_options,
    version_1,
)
from .data_options import Reading
from .output import note
from .parts import Parts
from .target_scale import with_scale_of


def resumed(args: argparse.Namespace, saved: Checkpoint, h: Handler) -> tuple[Network, Parts, Reading]:
    defaults.for_older_run(args)
    net, path = model_options.with_scale(saved.network(h), args), data_options.path(args)
    reading, identity = Reading.of(args, net, recipe_options.task(args)), saved.description.identity
    if identity.first_version == 1:
        if not (data := version_1.parts(saved, path, args.validation, reading, identity.settings.get("seed", 0))):
            raise DataError(f"Cannot resume from '{saved.path}': the training data has changed since the run began.")
        return net, data, reading
    seen, train = _record(args), reading.load(path, "train", lambda _: recipe_options.enlargement(args, args.augment))
    return net, parts.for_training(args, reading, train, seen or Seen(), resumes=bool(seen)), reading


def _record(args: argparse.Namespace) -> Seen | None:
    """Only the first rank need have the folder."""
    return (world() if args.distributed else Ranks()).from_first("--resume", RunFolder(args.out).read_seen)


def fresh(args: argparse.Namespace, handler: Callable[[], Handler]) -> tuple[Network, Parts, Reading]:
    """The first call of `handler` opens it, which on a GPU takes most of a second."""
    net, seen, path = None, None, data_options.path(args)
    if not model_options.is_ready(args.model) and os.path.exists(args.model):
        if args.model.endswith(".py"):
            raise ConfigError(f"Name the function that makes the network: --model {args.model}:FUNCTION.")
        net, seen = model_options.load(args, handler()), model_options.seen(args)
        if seen is None and net._meaning.task:
            note("The model lies outside its run's folder, so there is no record of the samples that it has seen.")
        for layer in net.layers.values():
            layer.trainable = True
    reading = Reading.of(args, net, recipe_options.task(args))
    if weights := Weights(args.weights) if args.weights else None:
        named = args.model or transfer_options.architecture(weights, args.weights)
        rules = transfer_options.reading(args, weights, reading.source(path))
        reading = dataclasses.replace(reading, preprocess=data_options.samples(args, None, rules)[1])

    def enlarged(task: Task) -> float:
        return recipe_options.enlargement(args, defaults.augment(args, net, task))

    if isinstance(source := reading.source(path), Pictures):
        source.check()
    try:
        with _while_reading(source, handler):
            train = reading.load(path, "train", enlarged)
    except DataError as error:  # the model may need a new head
        other_task = isinstance(source, FileTable | FileTables) or (
            isinstance(source, Pictures) and not reading.classes
        )
        if not net or isinstance(error, Unreadable) or not (isinstance(error, UnknownClass) or other_task):
            raise
        task = recipe_options.task(args) if isinstance(source, Pictures) else reading.task
        train = dataclasses.replace(reading, classes=None, task=task).load(path, "train", enlarged)
    if train.classes and len(train.classes) < 2 and train.task != "multilabel":
        advice = f" {LAYOUTS}" * isinstance(source, ClassFolders)
        raise DataError(
            f"'{path}' has only the class {train.classes[0]!r}, but a classifier needs two or more.{advice}"
        )
    args.model = args.model or ("unet" if train.task == "segment" else named if weights else "fashion-cnn")

    @functools.cache
    def network() -> Network:
        made = transfer_options.with_head_for(net, train) if net else _new_network(args, train, handler())
        if isinstance(source, MaskFolders) and len(made._graph.outputs[0].shape) < 3:
            raise ConfigError(
                f"'{path}' holds masks, but {args.model} gives no class for each pixel. Leave --model out, for a U-Net."
            )
        return made

    with _while_reading(source, network):
        data = parts.for_training(args, reading, train, seen or Seen(), resumes=False)
    if (begun := network()) is not net:
        begun = with_scale_of(begun, data.train)
    defaults.settle(args, begun, data.train, new_head=bool(weights or (net and begun is not net)))
    return begun, data, reading


def _while_reading(source: object, work: Callable[[], object]) -> AbstractContextManager[None]:
    """Other processes decode pictures. With other data `work` comes first, so that its errors do not wait."""
    if isinstance(source, Pictures):
        return meanwhile(work)
    work()
    return nullcontext()


def _new_network(args: argparse.Namespace, train: Dataset, h: Handler) -> Network:
    if train.x.ndim == 2 and model_options.is_ready(args.model):
        raise ConfigError(
            f"'{args.data}' has {train.x.shape[1]:,} numbers a sample, which are not plainly a square image. Give "
            "--shape: C,H,W or HxW for an image, or C,T for a signal. For features, give a network of your own with "
            "--model FILE.py:FUNCTION."
        )
    shape, classes = data_options.input_shape(train), train.classes or math.prod(train.y.shape[1:2])
    if args.weights:
        weights = {"encoder" if args.model == "unet" else "weights": args.weights}
        return model_options.with_scale(model_options.build(args.model, shape, classes, h, **weights), args)
    build = importing.build if importing.names_function(args.model) else model_options.build
    return model_options.with_scale(build(args.model, shape, classes, h), args)
