"""Loading data, beside PyTorch's DataLoader and at ten times the size: `python -m benchmarks.loading`.

`--against FOLDER` compares it with another checkout, such as the latest release, in place of those two.
Every load runs in a process of its own, on files that the system has cached. Linux only.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import gocunets_py as gn

CORES = len(os.sched_getaffinity(0))
DISTINCT, CLASSES = 100, 10
# A JPEG's width and height, and the side that it is loaded at.
JPEGS = [(32, 32, 32), (500, 375, 224)]


def write_jpegs(folder, count, width, height):
    """Smooth colours under grain, which compress about as photos do."""
    random, files = np.random.default_rng(0), []
    for number in range(count):
        files.append(folder / str(number % CLASSES) / f"{number}.jpg")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        if number >= DISTINCT:
            os.link(files[number % DISTINCT], files[-1])
            continue
        smooth = Image.fromarray(random.integers(0, 236, (8, 8, 3), np.uint8)).resize((width, height))
        pixels = np.minimum(smooth, 235) + random.integers(0, 20, (height, width, 1), np.uint8)
        Image.fromarray(pixels).save(files[-1], quality=85)
    return folder


def write_csv(path, count):
    data = gn.data.load("fashion-mnist-sample")
    lines = [",".join(map(str, [y, *x.ravel().tolist()])) + "\n" for x, y in zip(data.x, data.y)]
    path.write_text(
        "label," + ",".join(f"pixel{n}" for n in range(784)) + "\n" + "".join(lines * (count // len(lines)))
    )
    return path


def write_features(path, count):
    rows = np.random.default_rng(0).normal(size=(count, 7)).round(4).tolist()
    lines = (",".join(map(str, [*row, f"class{number % CLASSES}"])) + "\n" for number, row in enumerate(rows))
    path.write_text("a,b,c,d,e,f,g,label\n" + "".join(lines))
    return path


def write_npz(path, count):
    np.savez(path, x=np.broadcast_to(np.uint8(7), (count, 3, 64, 64)), y=np.arange(count) % CLASSES)
    return path


class Photos:
    """What torchvision's ImageFolder does with Resize and CenterCrop, less the conversion to floats."""

    def __init__(self, folder, side):
        self.paths, self.side = sorted(Path(folder).glob("*/*.jpg")), side

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        with Image.open(self.paths[number]) as stored:
            image = stored.convert("RGB")
        image = image.resize([self.side * n // min(image.size) for n in image.size], Image.Resampling.BILINEAR)
        left, top = ((n - self.side) // 2 for n in image.size)
        return np.array(image.crop((left, top, left + self.side, top + self.side))), number % CLASSES


def peak_mebibytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def load_once(who, path, side):
    if who == "torch":
        from torch.utils.data import DataLoader
    started, used = time.perf_counter(), sum(os.times()[:4])
    if who == "torch":  # it keeps nothing, where we keep every sample
        count = sum(len(x) for x, _ in DataLoader(Photos(path, side), batch_size=128, num_workers=CORES))
    else:
        count = len(gn.data.load(path, preprocess=gn.Preprocess(side or None)))
    print(json.dumps([time.perf_counter() - started, sum(os.times()[:4]) - used, peak_mebibytes(), count]))


def measure(runs, *cases):
    """Each case's median seconds, CPU seconds and peak memory. They take turns, so other load falls on all alike."""

    def once(who, path, side, count):
        command = [sys.executable, "-P", __file__, "--once", str(who), str(path), str(side)]
        checkout = who if isinstance(who, Path) else Path(__file__).parents[1]
        *figures, loaded = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}))
        assert loaded == count
        return figures

    rounds = [[once(*case) for case in cases] for _ in range(runs)]
    return [tuple(map(statistics.median, zip(*figures))) for figures in zip(*rounds)]


def compare(title, names, figures):
    print(title)
    for name, (seconds, cpu, memory) in zip(names, figures):
        print(f"  {name:12}{seconds:7.2f} s {cpu:7.2f} CPU s {memory:6.0f} MiB in the main process")
    first, second = figures
    print(f"  {'ratio':12}{second[0] / first[0]:7.2f}   {second[1] / first[1]:7.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["peer", "scaling"])
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    parser.add_argument("--once", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        return load_once(*args.once[:2], int(args.once[2]))
    print(f"{CORES} cores, Pillow {Image.__version__}, median of {args.runs}")
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        for width, height, side in JPEGS * (args.only != "scaling" and not args.against):
            folder = write_jpegs(root / "photos", 10_000, width, height)
            cases = [(who, folder, side, 10_000) for who in ("torch", "ours")]
            compare(f"10,000 JPEGs, {width}x{height} to {side}", ("DataLoader", "ours"), measure(args.runs, *cases))
            shutil.rmtree(folder)
        for name, count, side, write in [
            ("JPEGs", 12_000, 64, lambda count: write_jpegs(root / f"photos{count}", count, 96, 96)),
            ("CSV rows", 6_000, 0, lambda count: write_csv(root / f"{count}.csv", count)),
            ("CSV rows of features", 60_000, 0, lambda count: write_features(root / f"features{count}.csv", count)),
            ("npz images", 12_000, 0, lambda count: write_npz(root / f"{count}.npz", count)),
        ] * (args.only != "peer"):
            if args.against:
                path = write(count)
                cases = [(who, path, side, count) for who in (args.against.resolve(), "ours")]
                compare(f"{count:,} {name}", (args.against.name, "ours"), measure(args.runs, *cases))
                continue
            cases = [("ours", write(n), side, n) for n in (count, 10 * count)]
            compare(name, (f"{count:,}", f"{10 * count:,}"), measure(args.runs, *cases))


if __name__ == "__main__":
    main()
