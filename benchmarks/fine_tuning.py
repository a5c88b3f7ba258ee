"""Accuracy of the default fine-tuning on 500 Fashion-MNIST pictures that are saved as files.

usage: python -m benchmarks.fine_tuning [NAME ...] [--pytorch RATE] [--size 224] [--tested 10000] [--seed 0]

Each run is `gocunets train --data FOLDER --weights NAME`, which holds out 50 of the pictures and tests its best epoch.
With --pytorch, timm's model gets the same recipe, the same 450 and 50 pictures, and torchvision's augmentations.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import gocunets_py as gn

FAMILIES = ["resnet18", "mobilenetv3_small_100", "efficientnet_b0", "convnext_atto"]
EPOCHS, BATCH, RATE = 18, 16, 3e-3  # as the command chooses them


def write_files(folder: Path, tested: int) -> None:
    """The last pictures of each class, in both parts."""
    for part, data, count in zip(("train", "test"), gn.data.fashion_mnist(), (500, tested)):
        for label in range(10):
            (folder / part / str(label)).mkdir(parents=True)
            for row in np.flatnonzero(data.y == label)[-count // 10 :]:
                Image.fromarray(data.x[row, 0]).save(folder / part / str(label) / f"{row}.png")


def ours(name: str, folder: Path, args: argparse.Namespace) -> float:
    flags = ["--data", folder, "--weights", name, "--size", args.size, "--seed", args.seed, "--out", folder / ".run"]
    flags += ["--threads", args.threads] * bool(args.threads)
    command = [sys.executable, "-m", "gocunets_py", "train", *map(str, flags), "--overwrite", "--json"]
    return json.loads(subprocess.check_output(command))["test_accuracy"]


def pytorch(name: str, folder: Path, args: argparse.Namespace) -> float:
    import timm
    import torch
    from torchvision.transforms import v2

    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads or torch.get_num_threads())
    device, rules = "cuda" if torch.cuda.is_available() else "cpu", gn.Preprocess(args.size)
    model = timm.create_model(name, pretrained=True, in_chans=1)
    model.reset_classifier(10)  # a plain Linear, as ours is: num_classes= would start MobileNet's ten times as large
    model.to(device)
    mean, std = (float(np.mean(model.pretrained_cfg[key])) for key in ("mean", "std"))
    parts = [*gn.data.load(folder, preprocess=rules).split(0.1, seed=args.seed)]
    parts.append(gn.data.load(folder, part="test", preprocess=rules))
    train, validation, test = ((torch.tensor(part.x) / 255, torch.tensor(part.y)) for part in parts)
    change = v2.Compose(
        [v2.RandomResizedCrop(args.size, (0.35, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2)]
    )

    head = list(model.get_classifier().parameters())
    backbone = [x for x in model.parameters() if all(x is not own for own in head)]
    optimizer = torch.optim.AdamW([{"params": head, "lr": RATE}, {"params": backbone, "lr": 0}], weight_decay=0.01)
    steps, best = len(train[1]) // BATCH, (float("inf"), {})

    def logits(x: torch.Tensor) -> torch.Tensor:
        return model((x.to(device) - mean) / std).cpu()

    @torch.no_grad()
    def answers(x: torch.Tensor) -> torch.Tensor:
        model.eval()
        return torch.cat([logits(batch) for batch in x.split(50)])

    schedule, criterion = None, torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    for epoch in range(EPOCHS):
        if epoch == 1:  # until now only the head has moved
            peaks, length = [RATE, args.pytorch], (EPOCHS - 1) * steps
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, length, cycle_momentum=False)
        model.train()
        for rows in torch.randperm(len(train[1])).split(BATCH)[:steps]:
            optimizer.zero_grad()
            x = torch.stack([change(picture) for picture in train[0][rows]])
            criterion(logits(x), train[1][rows]).backward()
            optimizer.step()
            if schedule:
                schedule.step()
        if (loss := criterion(answers(validation[0]), validation[1]).item()) < best[0]:
            best = loss, {key: x.clone() for key, x in model.state_dict().items()}
        print(f"epoch {epoch + 1}/{EPOCHS}  val_loss {loss:.4g}", file=sys.stderr, flush=True)
    model.load_state_dict(best[1])
    return (answers(test[0]).argmax(1) == test[1]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=FAMILIES)
    parser.add_argument("--pytorch", type=float, metavar="RATE", help="the --backbone-rate that our run printed")
    for flag, default in (("--size", 224), ("--tested", 10_000), ("--seed", 0), ("--threads", None)):
        parser.add_argument(flag, type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), args.tested)
        for name in args.names:
            run = pytorch if args.pytorch else ours
            print(f"{name}, {run.__name__}, size {args.size}: {run(name, Path(folder), args):.1%}", flush=True)


if __name__ == "__main__":
    main()
