"""Train a network into a run folder, or resume a run."""

import argparse
import contextlib
import dataclasses
import errno
import itertools
import math
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..backends.handler import Handler
from ..callbacks import TensorBoard
from ..data.class_folders import LAYOUTS, ClassFolders
from ..data.dataset import Dataset
from ..data.file_table import FileTable, FileTables
from ..data.held_out import Seen
from ..data.image_files import Unreadable
from ..data.mask_folders import MaskFolders
from ..data.pictures import Pictures
from ..data.targets import Task, UnknownClass
from ..errors import ConfigError, DataError, Error
from ..models.weights import Weights
from ..network.network import Network
from ..support.remarks import discard
from ..trainers.distributed.mpi import world
from ..trainers.distributed.ranks import Ranks
from ..trainers.run.checkpoint import Checkpoint
from ..trainers.run.epochs import best_epoch
from ..trainers.run.folder import BEST, LATEST, REPORT, RunFolder
from . import (
    data_options,
    defaults,
    importing,
    model_options,
    options,
    parts,
    recipe_options,
    transfer_options,
    version_1,
)
from .data_options import Reading
from .output import note, report, silenced
from .parts import Parts
from .settings import Settings, read_config
from .target_scale import with_scale_of

RUNS = Path("runs")


def configure(parser: argparse.ArgumentParser) -> None:
    add, ready = parser.add_argument, ", ".join(model_options.READY)
    add(
        "--model", help=f"{ready}; a saved model; or FILE.py:FUNCTION (default: by --weights, else fashion-cnn or unet)"
    )
    add("--epochs", type=options.count, metavar="N", help="in the whole run (default: 10, or more for few pictures)")
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="for models, checkpoints and the report (default: new, in runs/)",
    )
    add("--overwrite", action="store_true", help="replace a run that is already in --out")
    add("--resume", nargs="?", const="", metavar="FOLDER", help="go on with the run there, or in --out, as it began")
    add("--config", type=Path, metavar="FILE.toml", help="more flags, such as batch_size = 64; those typed here win")
    add("--monitor", default="val_loss", metavar="FIGURE", help="decides which epoch is best (default: %(default)s)")
    add("--tensorboard", action="store_true", help="also log to the folder tensorboard, inside the run's")
    add("--patience", type=options.count, metavar="N", help="stop after N epochs in a row that are not the best")
    add("--checkpoint-seconds", type=float, default=600, metavar="S", help="inside an epoch (default: %(default)s)")
    add("--distributed", action="store_true", help="train with all the ranks that mpiexec or srun started")
    options.add_json(parser)
    data_options.add(parser)
    recipe_options.add(parser)
    transfer_options.add(parser)
    model_options.add_scale(parser)
    options.add_device(parser)


def run(typed: argparse.Namespace) -> None:
    ranks = world() if typed.distributed else Ranks()
    try:
        with ranks.together(), silenced(ranks.rank > 0):
            _train(typed, ranks)
    except (Error, OSError, KeyboardInterrupt):
        if ranks.rank == 0:  # it has heard of any other's failure, and its status becomes the job's
            raise


def _train(typed: argparse.Namespace, ranks: Ranks) -> None:
    settings = Settings(configure)
    args, saved = _all_flags(typed, settings, ranks)
    transfer_options.check(args)
    if not saved:
        ranks.from_first("--out", lambda: _check_out(args.out, overwrite=args.overwrite))
    with options.open_handler(args, args.seed) as h:
        net, data, reading = _resumed(args, saved, h) if saved else _begun(args, h)
        if args.freeze:
            transfer_options.freeze(net)
        with _run_folder(args, ranks):
            result = _fit(args, settings, net, data, ranks)
        if ranks.rank == 0:
            result |= _test(args, h, data, reading) | {"model": str(args.out / LATEST), "best": str(args.out / BEST)}
            _report(result, as_json=args.json)


def _report(result: dict[str, Any], *, as_json: bool) -> None:
    try:
        report(result, as_json=as_json)
        sys.stdout.flush()
    except OSError as error:
        if error.errno != errno.EIO:  # the terminal has gone, and the run has succeeded all the same
            raise
        discard(sys.stdout)


def _fit(args: argparse.Namespace, settings: Settings, net: Network, data: Parts, ranks: Ranks) -> dict[str, Any]:
    (train, validation, seen), backend = data, net.handler.backend
    trainer = recipe_options.trainer(args, net, train)
    folder = trainer._folder
    assert folder
    folder.command = settings.of(args) | data_options.absolute_paths(args)
    folder.overwrite, folder.seen = args.overwrite, seen
    note(
        f"Training {args.model} on {len(train):,} samples of {data_options.input_shape(train)}, validating on "
        f"{len(validation or ()):,}, with the {backend} backend in {trainer.precision}"
        + (f" on {ranks.size} rank(s). " if ranks.distributed else ". ")
        + f"Follow it in {args.out / REPORT}"
    )
    started, monitor = time.perf_counter(), args.monitor if validation else args.monitor.replace("val_", "train_", 1)
    history = trainer.fit(
        train,
        epochs=args.epochs,
        validation=validation,
        drop_last=bool(args.drop_last),
        sampling=args.sampling or "shuffled",
        callbacks=[TensorBoard(args.out / "tensorboard")] if args.tensorboard else [],
        resume=args.resume is not None,
        monitor=monitor,
        patience=args.patience,
        checkpoint_seconds=args.checkpoint_seconds,
    )
    best = best_epoch(history[monitor], monitor.endswith(("loss", "mae")))
    result = {"backend": backend, "epochs": len(history["epoch"]), "best_epoch": best}
    result |= {name: values[-1] for name, values in history.items() if name.startswith(("train_", "val_"))}
    return result | {"seconds": time.perf_counter() - started}


def _test(args: argparse.Namespace, h: Handler, data: Parts, reading: Reading) -> dict[str, float]:
    """The best model on the test part, which nothing has looked at until now."""
    if not (args.out / BEST).exists() or not reading.first_part(args.data, "test"):
        return {}
    best = Network.load(args.out / BEST, handler=h)
    try:
        test, _ = parts.for_evaluation(args.data, "test", Reading.of(args, best), data.seen)
        figures = recipe_options.trainer(args, best, data.train, fits=False).evaluate(test)
    except DataError as error:  # the run itself is whole
        warnings.warn(f"The test part gives no figures. {error}", stacklevel=1)
        return {}
    return {f"test_{name}": figure for name, figure in figures.items()}


def _all_flags(
    typed: argparse.Namespace, settings: Settings, ranks: Ranks
) -> tuple[argparse.Namespace, Checkpoint | None]:
    """Typed flags win over the config's, and those over the flags with which a resumed run began."""
    config = read_config(typed.config) if typed.config else {}

    def over(args: argparse.Namespace) -> argparse.Namespace:
        settings.apply(config, typed.config, args)
        settings.apply_typed(typed.words, args)
        return args

    args, saved = over(argparse.Namespace()), None
    if args.resume is not None:
        folder = _folder_to_resume(typed, args)
        if saved := ranks.from_first("--resume", lambda: _checkpoint(folder, can_start=args.data is not None)):
            settings.apply(saved.description.command or {}, saved.path, args := argparse.Namespace())
            began_as = args.model
            if over(args).model != began_as and not importing.names_function(args.model):
                raise ConfigError(f"The run in '{folder}' trains {began_as}, not {args.model}. Leave --model out.")
        args.out = folder
    if importing.names_function(args.model):
        if args.model == typed.model:
            importing.load(args.model.rpartition(":")[0])
        elif not saved:
            raise ConfigError(f"A config may not name Python to run. Pass --model {args.model} on the command line.")
    return args, saved


def _folder_to_resume(typed: argparse.Namespace, args: argparse.Namespace) -> Path:
    folder = Path(args.resume) if args.resume else args.out
    if folder is None or args.overwrite or (typed.out and typed.out.resolve() != folder.resolve()):
        raise ConfigError("--resume FOLDER goes on in that folder. It takes neither --overwrite nor another --out.")
    if folder.is_file():
        raise ConfigError(f"--resume takes a run's folder, such as '{folder.parent}', but '{folder}' is a file.")
    return folder


def _checkpoint(path: Path, *, can_start: bool) -> Checkpoint | None:
    folder = RunFolder(path)
    if not folder.checkpoints():
        if not can_start:
            raise ConfigError(f"'{path}' holds no checkpoint to resume. To start a run there, add --data.")
        return None
    with folder.locked():
        saved = folder.newest_checkpoint()
    if saved and saved.description.command is None:
        raise ConfigError(f"The run in '{path}' was started from Python. Resume it there, with fit(resume=True).")
    return saved


def _resumed(args: argparse.Namespace, saved: Checkpoint, h: Handler) -> tuple[Network, Parts, Reading]:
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


def _begun(args: argparse.Namespace, h: Handler) -> tuple[Network, Parts, Reading]:
    net, seen, path = None, None, data_options.path(args)
    if not model_options.is_ready(args.model) and os.path.exists(args.model):
        if args.model.endswith(".py"):
            raise ConfigError(f"Name the function that makes the network: --model {args.model}:FUNCTION.")
        net, seen = model_options.load(args, h), model_options.seen(args)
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
    begun = transfer_options.with_head_for(net, train) if net else _new_network(args, train, h)
    if isinstance(source, MaskFolders) and len(begun._graph.outputs[0].shape) < 3:
        raise ConfigError(
            f"'{path}' holds masks, but {args.model} gives no class for each pixel. Leave --model out, for a U-Net."
        )
    data = parts.for_training(args, reading, train, seen or Seen(), resumes=False)
    if begun is not net:
        begun = with_scale_of(begun, data.train)
    defaults.settle(args, begun, data.train, new_head=bool(weights or (net and begun is not net)))
    return begun, data, reading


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


@contextlib.contextmanager
def _run_folder(args: argparse.Namespace, ranks: Ranks) -> Iterator[None]:
    """Gives a run with no --out a folder of its own, which goes again if the run never starts."""
    if args.out:
        yield
        return
    args.out = ranks.from_first("--out", lambda: _new_folder(Path(os.path.abspath(args.data)).stem or "run"))
    try:
        yield
    finally:
        if ranks.rank == 0 and not RunFolder(args.out).run_files():
            shutil.rmtree(args.out, ignore_errors=True)


def _new_folder(name: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := RUNS / f"{name[:50]}-{number}").mkdir()
            break
    return folder


def _check_out(out: Path | None, *, overwrite: bool) -> None:
    """Finds out before the data is read, and without making the folder, whether saving will work."""
    run = RunFolder(folder := out or RUNS)
    if out and (files := run.run_files()) and not overwrite:
        resume = f", --resume {folder} to go on with it," if run.checkpoints() else ""
        raise ConfigError(f"'{folder}' already holds {files[0].name}. Pass another --out{resume} or --overwrite.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConfigError(f"Cannot write to --out '{folder}': {error.strerror} ('{nearest}').") from None
