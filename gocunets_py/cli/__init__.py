"""The `gocunets` command. Each command is a module with `configure(parser)` and `run(args)`."""

import argparse
import gc
import io
import signal
import sys
import warnings
from collections.abc import Sequence

from ..errors import DivergedError, Error
from ..support.remarks import discard
from . import doctor, evaluate, explain, export, importing, predict, profile, summary, train
from .output import note

__all__ = ["main"]

COMMANDS = (train, evaluate, predict, explain, summary, profile, export, doctor)
FAILED, MISTAKE = 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and gives its exit status."""
    if argv is None:  # the process is the command's own
        gc.freeze()  # the imports' objects last, so no collection need visit them
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(words, argparse.Namespace(words=words))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a class name that the locale cannot spell
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            for name in getattr(args, "imports", ()):
                importing.load(name)
            status = args.run(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        note("Interrupted.")
        return 128 + signal.SIGINT
    except (Error, OSError) as error:
        named = isinstance(error, OSError) and error.filename and f"Cannot use '{error.filename}': {error.strerror}."
        note(f"gocunets {args.command}: error: {named or error}")
        return FAILED if isinstance(error, DivergedError) else MISTAKE


class _Version(argparse.Action):
    """Unlike argparse's own, it costs the other commands no look at the installed packages."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata  # slow to import

        try:
            print(f"gocunets {metadata.version('gocunets_py')}")
        except metadata.PackageNotFoundError:
            parser.error("this copy is not installed, so only its pyproject.toml tells its version")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a script that relied on one would break when a flag is added.
    parser = argparse.ArgumentParser("gocunets", description="Train and use small CNNs.", allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.configure(command)
        if module is not doctor:
            importing.add(command)
        command.set_defaults(run=module.run)
    return parser
