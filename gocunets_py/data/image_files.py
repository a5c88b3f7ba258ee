"""Finding images, and decoding many of them at once."""

import collections
import contextlib
import itertools
import json
import math
import os
import queue
import statistics
import subprocess
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..errors import ConfigError, DataError
from ..tensor.layout import Shape
from . import decoder
from .decoder import Target
from .preprocess import Preprocess
from .storage import collect_images

_READ = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".pnm",
    ".ppm",
    ".pgm",
    ".pbm",
)
_REPORTED = (".heic", ".heif", ".avif", ".jxl")  # photos that would otherwise go missing without a word
MAX_UNREADABLE = 0.01
MAX_LISTED = 20
MEASURED, MAX_KEPT_SIDE, DEFAULT_SIDE = 256, 256, 64
MAX_WITHOUT_WORKERS, MAX_WORKERS = 16, 32
MAX_JOB_IMAGES, MAX_JOB_BYTES = 64, 8 << 20

Result = tuple[bytes, list[str | None]]


def is_image(name: str) -> bool:
    return name.lower().endswith(_READ + _REPORTED)


def entries(folder: str) -> tuple[list[str], list[str]]:
    """The paths of the subfolders and of the images, sorted, without hidden ones."""
    try:
        with os.scandir(folder) as found:
            shown = [entry for entry in found if not entry.name.startswith(".") and entry.name != "__MACOSX"]
        # A broken link is kept, to be reported as unreadable. Opening a pipe would hang.
        images = [x for x in shown if is_image(x.name) and (x.is_file() or not os.path.exists(x))]
        return sorted(x.path for x in shown if x.is_dir()), sorted(x.path for x in images)
    except OSError as error:
        raise DataError(f"Cannot read '{error.filename}': {error.strerror}.") from error


def walk(folder: str) -> Iterator[str]:
    """A folder's images, then each subfolder's. Links are followed, but not in circles."""
    waiting, seen = [folder], set()
    while waiting:
        if (real := os.path.realpath(current := waiting.pop())) not in seen:
            seen.add(real)
            folders, images = entries(current)
            waiting += reversed(folders)
            yield from images


def choose_target(paths: Sequence[str], shape: Shape | None, preprocess: Preprocess | None) -> Target:
    """Where the arguments leave the channels or the size open, the headers of an even spread of `paths` decide."""
    rules = preprocess or Preprocess()
    if shape and (len(shape) != 3 or shape[1] * shape[2] > decoder.MAX_PIXELS):
        raise ConfigError(f"Images need a shape (channels, height, width) within 100 megapixels, not {shape}.")
    channels = shape[0] if shape else rules._channels
    size = rules.size or (shape and (shape[1], shape[2]))
    # Lazy, since no worker runs yet: given a size, the first colour image settles the rest.
    found: Iterable[tuple[bool, int, int]] = filter(None, map(decoder.measure, paths[:: -(-len(paths) // MEASURED)]))
    if not size:
        found = [*found] or [(True, 1, 1)]
        sizes = [(height, width) for _, height, width in found]
        uniform = len(set(sizes)) == 1 and max(sizes[0]) <= MAX_KEPT_SIDE
        side = min(DEFAULT_SIDE, statistics.median_high(map(min, sizes)))
        size = sizes[0] if uniform else (side, side)
    channels = channels or (1 if all(grey for grey, *_ in found) else 3)
    if channels not in (1, 3):
        raise ConfigError(f"Images are read as 1 channel or 3, but {channels} are needed.")
    return Target(channels, size[0], size[1], rules.crop, rules.interpolation)


def read_images(paths: Sequence[str], target: Target, *, skip: bool) -> tuple[np.ndarray, list[int]]:
    """uint8 samples, and which of `paths` they are. With `skip`, up to 1% may be unreadable, and are listed."""
    from tqdm import tqdm  # slow to import

    kept, unreadable, most = list[int](), list[str](), int(MAX_UNREADABLE * len(paths)) if skip else 0
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules

    def pixels(results: Iterator[Result]) -> Iterator[bytes]:
        for data, faults in results:
            for number, fault in enumerate(faults, len(kept) + len(unreadable)):
                unreadable.append(f"'{paths[number]}': {fault}") if fault else kept.append(number)
            if len(unreadable) > most:
                rule = "More than 1% of the images are unreadable" if skip else "Cannot read every image"
                raise DataError(f"{rule}. Of {len(paths):,}, these are:{_lines(unreadable, MAX_LISTED)}")
            bar.update(len(faults))
            yield data

    with (
        tqdm(desc="Decoding", total=len(paths), unit="image", leave=False, delay=0.3, disable=not watched) as bar,
        contextlib.closing(_decoded(paths, target)) as results,
    ):
        x = collect_images(pixels(results), *target[:3])
    if unreadable:
        warnings.warn(f"Skipped {len(unreadable):,} unreadable image(s):{_lines(unreadable, most)}", stacklevel=4)
    return x, kept


def _lines(items: list[str], most: int) -> str:
    return "".join(f"\n  {item}" for item in items[:most] + ["and more"] * (len(items) > most))


def _decoded(paths: Sequence[str], target: Target) -> Generator[Result, None, None]:
    """Results in order. Processes do the work, since on small images threads would mostly wait for Python's lock."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(cores, MAX_WORKERS, math.ceil(len(paths) / MAX_WITHOUT_WORKERS))
    step = max(1, min(MAX_JOB_IMAGES, MAX_JOB_BYTES // math.prod(target[:3]), len(paths) // (4 * count)))
    jobs = [paths[start : start + step] for start in range(0, len(paths), step)]
    if count == 1:
        yield from (decoder.decode_all(job, target) for job in jobs)
        return
    idle = queue.SimpleQueue[_Worker]()

    def run(job: Sequence[str]) -> Result:
        worker = idle.get()
        try:
            return worker.decode(job)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        for _ in range(count):
            idle.put(worker := _Worker(target))
            stack.callback(worker.close)
        stack.callback(threads.shutdown, cancel_futures=True)
        # A few jobs ahead: enough that a slow one idles no worker, and few enough to keep memory flat.
        futures = (threads.submit(run, job) for job in jobs)
        ahead = collections.deque(itertools.islice(futures, 2 * count + 2))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(futures, 1))


class _Worker:
    """Not `multiprocessing`: a fork is unsafe beside a GPU's threads, and a spawn runs the user's script again."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._process = subprocess.Popen(
            [sys.executable, "-P", decoder.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout

    def decode(self, paths: Sequence[str]) -> Result:
        with contextlib.suppress(BrokenPipeError):  # reported below
            self._requests.write(json.dumps([paths, self._target]).encode() + b"\n")
            self._requests.flush()
        if (line := self._answers.readline()).endswith(b"\n"):
            faults = json.loads(line)
            size = faults.count(None) * math.prod(self._target[:3])
            if len(data := self._answers.read(size)) == size:
                return data, faults
        raise DataError(
            f"The image decoder died with status {self._process.wait()}, between '{paths[0]}' and '{paths[-1]}'. "
            "One of those files may have crashed it, or memory ran out."
        )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._answers.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
