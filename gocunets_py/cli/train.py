"""Train a network into a run folder, or resume a run."""

import argparse
import math
import os
import tempfile
import time
from pathlib import Path

from ..backends.handler import Handler
from ..data.dataset import Dataset
from ..errors import ConfigError, Error
from ..network.network import Network
from ..trainers.distributed.mpi import world
from ..trainers.distributed.ranks import Ranks
from ..trainers.run.checkpoint import Checkpoint
from ..trainers.run.folder import BEST, LATEST, REPORT, RunFolder
from . import data_options, importing, model_options, options, recipe_options, transfer_options
from .output import note, report
from .settings import Settings, read_config


def configure(parser: argparse.ArgumentParser) -> None:
    add, ready = parser.add_argument, ", ".join(model_options.READY)
    add("--model", default="fashion-cnn", help=f"{ready}; a saved model; or FILE.py:FUNCTION (default: %(default)s)")
    add("--epochs", type=options.count, default=10, metavar="N", help="in the whole run (default: %(default)s)")
    add("--out", type=Path, metavar="FOLDER", help="for models, checkpoints and the report; without it, none is saved")
    add("--overwrite", action="store_true", help="replace a run that is already in --out")
    add("--resume", nargs="?", const="", metavar="FOLDER", help="go on with the run there, or in --out, as it began")
    add("--config", type=Path, metavar="FILE.toml", help="more flags, such as batch_size = 64; those typed here win")
    add("--monitor", default="val_loss", metavar="FIGURE", help="decides which epoch is best (default: %(default)s)")
    add("--patience", type=options.count, metavar="N", help="stop after N epochs in a row that are not the best")
    add("--checkpoint-seconds", type=float, default=600, metavar="S", help="inside an epoch (default: %(default)s)")
    add("--distributed", action="store_true", help="train with all the ranks that mpiexec or srun started")
    options.add_json(parser)
    data_options.add(parser)
    recipe_options.add(parser)
    transfer_options.add(parser)
    options.add_device(parser)


def run(typed: argparse.Namespace) -> None:
    ranks = world() if typed.distributed else Ranks()
    try:
        with ranks.together():
            _train(typed, ranks)
    except (Error, OSError, KeyboardInterrupt):
        if ranks.rank == 0:  # it has heard of any other's failure, and its status becomes the job's
            raise


def _train(typed: argparse.Namespace, ranks: Ranks) -> None:
    settings = Settings(configure)
    args, saved = _all_flags(typed, settings, ranks)
    transfer_options.check(args)
    if args.out and not saved and ranks.rank == 0:
        _check_out(args.out, overwrite=args.overwrite)
    with options.open_handler(args, args.seed) as h:
        net, train, validation = _network_and_data(args, saved, h)
        if args.freeze:
            transfer_options.freeze(net)
        trainer = recipe_options.trainer(args, net, train)
        if trainer._folder:
            trainer._folder.command = settings.of(args) | data_options.absolute_paths(args)
            trainer._folder.overwrite = args.overwrite
        if ranks.rank == 0:
            note(
                f"Training {args.model} on {len(train):,} samples of {train.x.shape[1:]}, validating on "
                f"{len(validation):,}, with the {h.backend} backend in {trainer.precision}"
                + (f" on {ranks.size} rank(s). " if ranks.distributed else ". ")
                + (f"Follow it in {args.out / REPORT}" if args.out else "Without --out, the model is not saved.")
            )
        started = time.perf_counter()
        history = trainer.fit(
            train,
            epochs=args.epochs,
            validation=validation,
            resume=args.resume is not None,
            monitor=args.monitor,
            patience=args.patience,
            checkpoint_seconds=args.checkpoint_seconds,
        )
        result = {"backend": h.backend, "epochs": len(history["epoch"])}
        result |= {name: values[-1] for name, values in history.items() if name.startswith(("train_", "val_"))}
        result["seconds"] = time.perf_counter() - started
    if args.out:
        result |= {key: str(args.out / name) for key, name in (("model", LATEST), ("best", BEST))}
    if ranks.rank == 0:
        report(result, as_json=args.json)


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


def _network_and_data(
    args: argparse.Namespace, saved: Checkpoint | None, h: Handler
) -> tuple[Network, Dataset, Dataset]:
    if saved:
        net = saved.network(h)
    elif args.weights:
        return transfer_options.network_and_data(args, h)
    elif os.path.exists(args.model) and not model_options.is_ready(args.model):
        if args.model.endswith(".py"):
            raise ConfigError(f"Name the function that makes the network: --model {args.model}:FUNCTION.")
        net = model_options.load(args, h)
    else:
        train, validation = data_options.for_training(args)
        build = importing.build if importing.names_function(args.model) else model_options.build
        return (
            build(args.model, train.x.shape[1:], train.classes or math.prod(train.y.shape[1:2]), h),
            train,
            validation,
        )
    return net, *data_options.for_training(args, net)


def _check_out(folder: Path, *, overwrite: bool) -> None:
    """Finds out before the data is read, and without making the folder, whether saving will work."""
    run = RunFolder(folder)
    if (files := run.run_files()) and not overwrite:
        resume = f", --resume {folder} to go on with it," if run.checkpoints() else ""
        raise ConfigError(f"'{folder}' already holds {files[0].name}. Pass another --out{resume} or --overwrite.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConfigError(f"Cannot write to --out '{folder}': {error.strerror} ('{nearest}').") from None
