"""Train a network, and save it."""

import argparse
import math
import tempfile
import time
from pathlib import Path

from ..errors import ConfigError
from ..trainers.losses import MSE, CrossEntropy
from ..trainers.optimizers import Adam
from ..trainers.schedules import OneCycle
from ..trainers.trainer import PRECISIONS, Trainer
from . import data_options, model_options, options
from .model_options import MODEL_FILE, READY
from .output import note, report


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="fashion-cnn", metavar="NAME", help=f"{', '.join(READY)} (default: %(default)s)")
    add("--epochs", type=options.count, default=10, metavar="N", help="default: %(default)s")
    add("--batch-size", type=options.count, default=128, metavar="N", help="default: %(default)s")
    add("--rate", type=options.positive, default=3e-3, help="the peak of Adam's one-cycle rate (default: %(default)s)")
    add("--precision", choices=["auto", *PRECISIONS], default="auto", help="auto is bfloat16 on a GPU that has it")
    add("--seed", type=options.natural, default=0, metavar="N", help="for weights and shuffling (default: 0)")
    add("--out", type=Path, metavar="FOLDER", help=f"where {MODEL_FILE} goes; without it, nothing is saved")
    add("--overwrite", action="store_true", help="replace a model that is already in --out")
    options.add_json(parser)
    data_options.add(parser)
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    if args.out:
        _check_out(args.out, overwrite=args.overwrite)
    with options.open_handler(args, args.seed) as h:
        train, validation = data_options.for_training(args)
        net = model_options.build(args.model, train.x.shape[1:], train.classes or math.prod(train.y.shape[1:2]), h)
        loss, optimizer = CrossEntropy() if train.classes else MSE(), Adam(OneCycle(args.rate))
        trainer = Trainer(net, loss, optimizer, batch_size=args.batch_size, precision=args.precision, seed=args.seed)
        note(
            f"Training {args.model} on {len(train):,} samples of {train.x.shape[1:]}, validating on "
            f"{len(validation):,}, with the {h.backend} backend in {trainer.precision}."
            + ("" if args.out else " Without --out, the model is not saved.")
        )
        started = time.perf_counter()
        history = trainer.fit(train, epochs=args.epochs, validation=validation)
        result = {"backend": h.backend, "epochs": args.epochs}
        result |= {name: values[-1] for name, values in history.items() if name.startswith(("train_", "val_"))}
        result["seconds"] = time.perf_counter() - started
        if args.out:
            net.save(args.out / MODEL_FILE)
            result["model"] = str(args.out / MODEL_FILE)
    report(result, as_json=args.json)


def _check_out(folder: Path, *, overwrite: bool) -> None:
    """Finds out before training, and without making the folder, whether saving will work."""
    if (folder / MODEL_FILE).exists() and not (overwrite and (folder / MODEL_FILE).is_file()):
        raise ConfigError(f"'{folder}' already holds {MODEL_FILE}. Choose another --out, or pass --overwrite.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConfigError(f"Cannot write to --out '{folder}': {error.strerror} ('{nearest}').") from None
