"""Ten epochs of ResNet-18 on a folder of JPEGs, as whole processes: `gocunets train` beside a PyTorch script.

usage: python -m benchmarks.photos [cold warm augmentation pytorch] [--pictures 10000] [--size 224] [--epochs 10]

It makes the pictures and random weights, so it needs no network. Both sides crop, flip and jitter the colours of
batches of 64. Ours also validates on a tenth, and keeps a run folder. "cold" starts with empty caches, and "warm" with
those that it left. "augmentation" is what those three changes add to a step.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = ("cold", "warm", "augmentation", "pytorch")
BATCH, CLASSES, PHOTO = 64, 10, (500, 375)


def write_photo(path: Path) -> None:
    """Clouds with detail at every scale, which compress as a photograph does, to about 50 kB."""
    import numpy as np
    from PIL import Image

    random, total = np.random.default_rng(int(path.stem)), np.zeros((*PHOTO[::-1], 3), np.int16)
    for cells, depth in ((6, 150), (40, 60), (200, 45)):
        noise = Image.fromarray(random.integers(0, depth, (cells * 3 // 4, cells, 3), np.uint8))
        total += np.asarray(noise.resize(PHOTO, Image.Resampling.BILINEAR))
    total[:, int(path.parent.name) * 50 :][:, :50] //= 2
    Image.fromarray(total.astype(np.uint8)).save(path, quality=90)


def prepare(folder: Path, count: int) -> None:
    paths = [folder / "photos" / str(number % CLASSES) / f"{number}.jpg" for number in range(count)]
    for path in paths[:CLASSES]:
        path.parent.mkdir(parents=True)
    with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(write_photo, paths)

    from safetensors.numpy import save_file

    import gocunets_py as gn

    (folder / "weights").mkdir()
    net = gn.models.resnet18((3, 224, 224), 1000, handler=gn.Handler("reference"))
    save_file(net.state_dict(), folder / "weights" / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": {"interpolation": "bicubic", "crop_pct": 0.95}}
    (folder / "weights" / "config.json").write_text(json.dumps(config))
    os.sync()  # else the first checkpoint would wait for the pictures to reach the disk
    print(f"{count:,} JPEGs of {sum(path.stat().st_size for path in paths) / count / 1e3:.0f} kB", flush=True)


def pytorch(folder: Path, args: argparse.Namespace) -> None:
    """As its users write it: a worker a core, pinned batches, channels last and bfloat16."""
    import torch
    import torchvision
    from torchvision.transforms import v2

    device = "cuda" if (has_gpu := torch.cuda.is_available()) else "cpu"
    torch.backends.cudnn.benchmark = True
    steps = [
        v2.RandomResizedCrop(args.size),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.2, 0.2, 0.2),
        v2.PILToTensor(),
    ]
    batches = torch.utils.data.DataLoader(
        torchvision.datasets.ImageFolder(folder / "photos", v2.Compose(steps)),
        BATCH,
        shuffle=True,
        drop_last=True,
        num_workers=len(os.sched_getaffinity(0)),
        pin_memory=has_gpu,
        persistent_workers=True,
    )
    model = torchvision.models.resnet18(num_classes=CLASSES).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for epoch in range(args.epochs):
        for pixels, labels in batches:
            x = (pixels.to(device, non_blocking=True) / 255).contiguous(memory_format=torch.channels_last)
            with torch.autocast(device, torch.bfloat16, enabled=has_gpu):
                loss = torch.nn.functional.cross_entropy(model(x), labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}  loss {loss.item():.3f}", flush=True)


def augmentation(folder: Path, args: argparse.Namespace) -> None:
    """The least time of an epoch, with pictures stored as the command stores them, and with none of that."""
    import numpy as np

    import gocunets_py as gn
    from gocunets_py.cli import defaults, recipe_options

    changes, steps = defaults.PHOTO_AUGMENT["classify"], max(1, min(40, args.pictures // BATCH))
    net, times = gn.models.pretrained(folder / "weights", CLASSES, size=args.size), []
    for text in (changes, None):
        side = round(args.size * recipe_options.enlargement(argparse.Namespace(enlarge=None), text))
        x = np.frombuffer(np.random.default_rng(0).bytes(BATCH * side * side * 3), np.uint8).reshape(-1, side, side, 3)
        data = np.moveaxis(np.tile(x, (steps, 1, 1, 1)), -1, 1), np.arange(steps * BATCH) % CLASSES
        options = {"batch_size": BATCH, "augment": recipe_options.augmentations(text)}
        trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.AdamW(1e-3), **options)
        times.append(min(trainer.fit(data, epochs=4, progress=False)["seconds"]) / steps)
        print(f"{times[-1] * 1e3:.3f} ms a step with {text}", flush=True)
        if text and args.explain:
            args.explain.write_text(trainer.explain())
    print(f"augmentation adds {times[0] / times[1] - 1:.1%}", flush=True)


def timed(job: str, folder: Path, args: argparse.Namespace) -> float:
    """Of a whole process, whose lines are shown with their times."""
    shared = ["--size", args.size, "--epochs", args.epochs]
    if job in ("cold", "warm"):
        words = ["gocunets_py", "train", "--data", folder / "photos", "--weights", folder / "weights", "--json"]
        words += ["--batch-size", BATCH, "--out", folder / job]
    else:
        words = ["benchmarks.photos", job, "--inside", folder, "--pictures", args.pictures]
        words += ["--explain", args.explain] * bool(args.explain)
    caches = {name: str(folder / "cache" / name) for name in ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR")}
    command, start = [sys.executable, "-m", *map(str, words + shared)], time.perf_counter()
    environment = os.environ | (caches if job != "pytorch" else {})
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for line in run.stdout or ():
            print(f"  {time.perf_counter() - start:5.1f} s  {line.rstrip():.130}", flush=True)
    seconds = time.perf_counter() - start
    print(f"{job}: {f'failed with status {run.returncode}' if run.returncode else f'{seconds:.1f} s'}", flush=True)
    return float("nan") if run.returncode else seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    for flag, default in (("--pictures", 10_000), ("--size", 224), ("--epochs", 10)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--explain", type=Path, help="a file for the augmented step's launches")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        return {"pytorch": pytorch, "augmentation": augmentation}[args.jobs[0]](args.inside, args)
    with tempfile.TemporaryDirectory() as name:
        prepare(Path(name), args.pictures)
        seconds = {job: timed(job, Path(name), args) for job in args.jobs}
    for job in ("warm", "cold"):
        if job in seconds and "pytorch" in seconds:
            print(f"{job} / pytorch: {seconds[job] / seconds['pytorch']:.2f}")


if __name__ == "__main__":
    main()
