"""Decoding many pictures at once."""

import collections
import contextlib
import dataclasses
import itertools
import json
import math
import os
import queue
import statistics
import subprocess
import sys
import warnings
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..errors import ConfigError, DataError
from ..support.quota import usable_cores
from ..tensor.layout import Shape
from . import decoder
from .decoder import Decoded, Header, Target
from .meanwhile import do_waiting_work
from .preprocess import MAX_SCALED, Preprocess, is_channels_last
from .source import Samples
from .storage import collect_images, most_in_memory, needing_room, pieces, release, scratch_file

MAX_UNREADABLE = 0.01
MAX_LISTED = 20
MEASURED, MAX_KEPT_SIDE, DEFAULT_SIDE = 256, 256, 64
MAX_WITHOUT_WORKERS, MAX_WORKERS = 16, 32
MAX_JOB_IMAGES, MAX_JOB_BYTES = 64, 8 << 20
_ODD = Header(grey=False, height=0, width=0, depth=8)


class Unreadable(DataError):
    pass


def read_images(
    paths: Sequence[str],
    shape: Shape | None,
    preprocess: Preprocess | None,
    *,
    skip: bool,
    like: Sequence[str] = (),
    enlarged: float = 1,
) -> Samples:
    """Every header has a say in what the arguments leave open. `like` are other pictures that decide the shape.

    With `skip`, up to 1% may be unreadable, and are listed. Pictures that have the detail for it are kept up to
    `enlarged` times the size that the result's Preprocess names.
    """
    rules = preprocess or Preprocess()
    wanted, own = channels_first(shape), _spread(paths)
    spread = _spread(like) if like and not wanted else own
    sides = [min(header.height, header.width) for header in spread]
    side = min(DEFAULT_SIDE, statistics.median_high(sides or [1]))

    def target_for(headers: Collection[Header]) -> Target:
        depth = 8 if rules.depth == 8 else max((header.depth for header in headers), default=8)
        options = (rules.crop, rules.interpolation, rules.resize, rules.background, depth, rules.pixels is False)
        channels, height, width = _shape_for(spread if like else headers, wanted, rules, side)
        return Target(channels, height, width, *options)

    # A colour picture of an odd size has the last word, whatever the others are.
    if like and _shape_for(spread, wanted, rules, side) != _shape_for([*spread, _ODD], wanted, rules, side):
        spread = [header for result in _decoded(like, None) for header in result.headers]
    # Reading all headers first would cost a third more, so a few of them predict what decoding then finds in all.
    x, kept, unreadable, headers, marks = _read(paths, _stored(target := target_for(own), own, enlarged), skip)
    if target != (target := target_for(headers)):
        del x
        x, kept, unreadable, headers, marks = _read(paths, _stored(target, own, enlarged), skip)
    if unreadable:
        message = f"Skipped {len(unreadable):,} unreadable image(s):{lines(unreadable, len(unreadable))}"
        warnings.warn(message, stacklevel=5)
    if target.depth == 32 and not target.unscaled:
        rules = _with_floats(rules, x, mixed=any(header.depth < 32 for header in headers), example=paths[0])
    if shape and shape != wanted:
        x = x[:, 0] if len(shape) == 2 else np.moveaxis(x, 1, -1)
    return Samples(x, dataclasses.replace(rules, size=target[1:3] if x.ndim == 4 else None), kept, paths, marks)


def _stored(target: Target, headers: list[Header], enlarged: float) -> Target:
    spare = [max(header.height / target.height, header.width / target.width) for header in headers]
    factor = min(enlarged, statistics.median_high(spare or [1]))
    if factor <= 1:
        return target
    detail = max(target.height, target.width)
    return target._replace(height=round(target.height * factor), width=round(target.width * factor), detail=detail)


def sizes_of(paths: Sequence[str]) -> list[tuple[int, int] | None]:
    """Each picture's height and width when upright, or None if it is unreadable."""
    found = (decoder.decode_all([path], None).headers for path in paths)
    return [(headers[0].height, headers[0].width) if headers else None for headers in found]


def channels_first(shape: Shape | None) -> Shape | None:
    """Other frameworks' models take `(height, width, channels)`, or a grey picture as `(height, width)`."""
    if shape is None:
        return None
    shape = (shape[2], *shape[:2]) if is_channels_last(shape) else shape
    shape = (1, *shape) if len(shape) == 2 and min(shape) > 4 else shape
    if len(shape) != 3 or shape[1] * shape[2] > decoder.MAX_PIXELS:
        raise ConfigError(f"Images need a shape (channels, height, width) within 100 megapixels, not {shape}.")
    return shape


def _spread(paths: Sequence[str]) -> list[Header]:
    """The headers of an even spread of `paths`."""
    chosen = paths[:: -(-len(paths) // MEASURED)]
    return [header for path in chosen for header in decoder.decode_all([path], None).headers]


def _shape_for(headers: Collection[Header], shape: Shape | None, rules: Preprocess, side: int) -> tuple[int, int, int]:
    sizes = list({(header.height, header.width) for header in headers})
    uniform = sizes[0] if len(sizes) == 1 and max(sizes[0]) <= MAX_KEPT_SIDE else None
    height, width = rules.size or (shape and shape[1:]) or uniform or (side, side)
    channels = (shape[0] if shape else rules._channels) or (1 if all(header.grey for header in headers) else 3)
    if channels not in (1, 3):
        raise ConfigError(f"Images are read as 1 channel or 3, but {channels} are needed.")
    return channels, height, width


def _with_floats(rules: Preprocess, x: np.ndarray, *, mixed: bool, example: str) -> Preprocess:
    """Beside floats, integer pixels have been scaled to 0..1, so the floats must be on that scale too."""
    if mixed and (largest := max(np.abs(piece).max() for _, piece in pieces(x))) > MAX_SCALED:
        raise DataError(
            f"Some of the pictures around '{example}' are 8-bit or 16-bit pixels, which are scaled to 0..1, but others "
            f"hold numbers as large as {largest:g}. Save all of them at one depth."
        )
    return dataclasses.replace(rules, pixels=mixed or bool(rules.pixels))


def _read(
    paths: Sequence[str], target: Target, skip: bool
) -> tuple[np.ndarray, list[int], list[str], set[Header], np.ndarray]:
    """The samples, which of `paths` they are, the others' faults, the different headers, and the samples' marks."""
    from tqdm import tqdm  # slow to import

    kept, unreadable, headers, marks = list[int](), list[str](), set[Header](), bytearray()
    most, watched = int(MAX_UNREADABLE * len(paths)) * skip, sys.stderr.isatty() or "ipykernel" in sys.modules

    def pixels(results: Iterator[Decoded]) -> Iterator[bytes]:
        for data, faults, found, marked in results:
            for number, fault in enumerate(faults, len(kept) + len(unreadable)):
                unreadable.append(f"'{paths[number]}': {fault}") if fault else kept.append(number)
            if len(unreadable) > most:
                rule = "More than 1% of the images are unreadable" if skip else "Cannot read every image"
                raise Unreadable(f"{rule}. Of {len(paths):,}, these are:{lines(unreadable)}")
            headers.update(found)
            marks.extend(bytes.fromhex(marked))
            bar.update(len(faults))
            yield data

    dtype = decoder.DTYPES[target.depth]
    # Workers write a large set straight to its file. Through pipes, this process would hold them all back.
    direct = _workers(len(paths)) > 1 and len(paths) * target.nbytes > most_in_memory()
    with (
        tqdm(desc="Decoding", total=len(paths), unit="image", leave=False, delay=0.3, disable=not watched) as bar,
        scratch_file() if direct else contextlib.nullcontext() as file,
        contextlib.closing(_decoded(paths, target, file.fileno() if file else None)) as results,
    ):
        x = collect_images(pixels(results), *target[:3], dtype)
        if file:
            with needing_room():
                x = np.memmap(file, dtype, "r+").reshape(-1, target.height, target.width, target.channels)
            x = np.moveaxis(_without_gaps(x, kept), -1, 1)
    return x, kept, unreadable, headers, np.frombuffer(marks, "<u8").reshape(-1, 2)


def _without_gaps(x: np.ndarray, kept: list[int]) -> np.ndarray:
    """The rows `kept`, moved to the front."""
    if kept[-1] >= len(kept):
        for start, piece in pieces(x[: len(kept)]):
            if (rows := kept[start : start + len(piece)])[-1] >= start + len(piece):
                piece[...] = x[rows]
                release(x)
    return x[: len(kept)]


def lines(items: list[str], most: int = MAX_LISTED) -> str:
    return "".join(f"\n  {item}" for item in items[:most] + ["and more"] * (len(items) > most))


def _workers(pictures: int) -> int:
    return min(usable_cores(), MAX_WORKERS, math.ceil(pictures / MAX_WITHOUT_WORKERS))


def _jobs(pictures: int, workers: int, held_bytes: int) -> Iterator[slice]:
    """They shrink towards the end, so that all workers finish together. A job holds `held_bytes` a picture."""
    start, most = 0, min(MAX_JOB_IMAGES, MAX_JOB_BYTES // max(1, held_bytes))
    while start < pictures:
        yield slice(start, start := start + max(1, min(most, (pictures - start) // (2 * workers))))


def _decoded(paths: Sequence[str], target: Target | None, file: int | None = None) -> Generator[Decoded, None, None]:
    """Results in order. Processes do the work, since on small images threads would mostly wait for Python's lock."""
    count = _workers(len(paths))
    jobs = _jobs(len(paths), count, target.nbytes if target and file is None else 0)
    if count == 1:
        do_waiting_work()
        yield from (decoder.decode_all(paths[job], target) for job in jobs)
        return
    idle = queue.SimpleQueue[_Worker]()

    def run(job: slice) -> Decoded:
        worker = idle.get()
        try:
            return worker.decode(paths[job], job.start)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        for _ in range(count):
            idle.put(worker := _Worker(target, file))
            stack.callback(worker.close)
        stack.callback(threads.shutdown, cancel_futures=True)
        # Jobs that give pixels run only a few ahead: a slow one then idles no worker, and memory stays flat.
        futures = (threads.submit(run, job) for job in jobs)
        ahead = collections.deque(itertools.islice(futures, 2 * count + 2 if file is None else None))
        do_waiting_work()
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(futures, 1))


class _Worker:
    """Not `multiprocessing`: a fork is unsafe beside a GPU's threads, and a spawn runs the user's script again."""

    def __init__(self, target: Target | None, file: int | None) -> None:
        self._target, self._file = target, file
        self._process = subprocess.Popen(
            [sys.executable, "-P", decoder.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[] if file is None else [file],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout

    def decode(self, paths: Sequence[str], first: int) -> Decoded:
        """With a file, the pixels go to the place of the picture `first`, and the result has none."""
        nbytes = self._target.nbytes if self._target else 0
        place = None if self._file is None else [self._file, first * nbytes]
        with contextlib.suppress(BrokenPipeError):  # reported below
            self._requests.write(json.dumps([paths, self._target, place]).encode() + b"\n")
            self._requests.flush()
        if (line := self._answers.readline()).endswith(b"\n"):
            faults, headers, marks, failure = json.loads(line)
            if failure:
                with needing_room():
                    raise OSError(failure, os.strerror(failure))
            size = 0 if place else faults.count(None) * nbytes
            if len(data := self._answers.read(size)) == size:
                return Decoded(data, faults, [Header(*header) for header in headers], marks)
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
