"""Train a network into a run folder, or resume a run."""

import argparse
import errno
import functools
import sys
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..backends.handler import Handler
from ..callbacks.tensorboard import TensorBoard, require_library
from ..errors import ConfigError, DataError, Error
from ..network.network import Network
from ..support.remarks import discard
from ..trainers.distributed.mpi import world
from ..trainers.distributed.ranks import Ranks
from ..trainers.run.checkpoint import Checkpoint
from ..trainers.run.epochs import best_epoch
from ..trainers.run.folder import BEST, LATEST, REPORT, RunFolder
from . import (
    data_options,
    importing,
    model_options,
    options,
    out_folder,
    parts,
    recipe_options,
    starting,
    transfer_options,
)
from .data_options import Reading
from .output import note, report, silenced
from .parts import Parts
from .settings import Settings, read_config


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
    if args.tensorboard:
        require_library("--tensorboard")  # before the data, which may take minutes
    if not saved:
        ranks.from_first("--out", lambda: out_folder.check(args.out, overwrite=args.overwrite))
    with ExitStack() as stack:
        handler = functools.cache(lambda: stack.enter_context(options.open_handler(args, args.seed)))
        net, data, reading = starting.resumed(args, saved, handler()) if saved else starting.fresh(args, handler)
        if args.freeze:
            transfer_options.freeze(net)
        with out_folder.settled(args, ranks):
            result = _fit(args, settings, net, data, ranks)
        if ranks.rank == 0:
            result |= _test(args, handler(), data, reading)
            result |= {"model": str(args.out / LATEST), "best": str(args.out / BEST)}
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
