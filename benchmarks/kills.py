"""Kill a deterministic run with SIGKILL at random moments, resume it each time, and compare it with an unbroken run.

The run keeps an average of its weights, and has groups with optimizers of their own. Its checkpoints, which a thread
writes while it trains on, follow each other closely, and some kills wait for a write. The exit status is 1 if any
bit differs.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

import gocunets_py as gn
from gocunets_py import layers as L

EPOCHS, BATCH = 4, 32


def train(args, folder, checkpoint_seconds):
    data, validation = gn.data.fashion_mnist(sample=True)
    with gn.Handler(args.backend, deterministic=True) as h:
        layers = [
            L.Conv(8, 3, stride=2),
            L.BatchNorm(),
            L.ReLU(),
            L.MaxPool(2),
            L.Flatten(),
            L.Dropout(0.2),
            L.Dense(10),
        ]
        groups = {"conv1.weight": gn.optimizers.Muon(0.02), "*.bias": {"weight_decay": 0, "rate_scale": 2}}
        trainer = gn.Trainer(
            gn.Network.chain((1, 28, 28), layers, handler=h),
            gn.losses.CrossEntropy(),
            gn.optimizers.AdamW(gn.schedules.OneCycle(1e-2), groups=groups),
            batch_size=BATCH,
            augment=[gn.augment.Flip(), gn.augment.Crop(2)],
            metrics=["accuracy", "balanced_accuracy"],
            accumulate=3,
            ema=0.99,
            run_dir=folder,
        )
        options = {"resume": True, "checkpoint_seconds": checkpoint_seconds, "progress": False}
        trainer.fit(data[: args.steps * BATCH], epochs=EPOCHS, validation=validation[: 4 * BATCH], **options)


def saved_step(folder):
    return max((int(path.stem.partition("-")[2]) for path in folder.glob("checkpoint-*")), default=-1)


def is_writing(folder):
    return any(folder.glob(".*.tmp"))


def outcome(folder):
    history = [json.loads(line) | {"seconds": 0} for line in (folder / "history.jsonl").read_text().splitlines()]
    models = [(folder / name).read_bytes() for name in ("model.safetensors", "best.safetensors")]
    # The models are averages, so the last weights and the optimizers' memory are only here.
    state = {key: tensor.tobytes() for key, tensor in load_file(max(folder.glob("checkpoint-*"))).items()}
    return sorted(path.name for path in folder.glob("[!c]*")), saved_step(folder), history, models, state


def kill_once(folder, step, chance):
    """Soon after the process starts; or once `step` is saved, either soon after or as soon as a write is seen."""
    with subprocess.Popen([sys.executable, *sys.argv, "--child", folder]) as child:
        if chance.random() < 0.2:
            time.sleep(chance.uniform(0, 0.7))
        else:
            step = min(max(step, saved_step(folder) + 1), EPOCHS * args.steps)
            while child.poll() is None and saved_step(folder) < step:
                time.sleep(0.001)
            if chance.random() < 0.5:
                time.sleep(chance.uniform(0, 0.01))
            else:
                last = min(step + 20, EPOCHS * args.steps)
                while child.poll() is None and saved_step(folder) < last and not is_writing(folder):
                    time.sleep(0.0001)
        child.kill()
    if child.returncode != -signal.SIGKILL:
        sys.exit(f"The run ended with status {child.returncode} before it could be killed.")
    inside = ", inside a write" if is_writing(folder) else ""
    print(f"killed with step {saved_step(folder)} of {EPOCHS * args.steps} saved{inside}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="auto")
parser.add_argument("--kills", type=int, default=20)
parser.add_argument("--steps", type=int, default=187, help="in an epoch, at most 187")
parser.add_argument("--seed", type=int, default=0, help="for the moments")
parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
args = parser.parse_args()

if args.child:
    train(args, args.child, checkpoint_seconds=0.0003)
    time.sleep(60)  # on a fast device the last kill may come after the run's end
    sys.exit(1)

with tempfile.TemporaryDirectory() as root:
    whole, broken, chance = Path(root, "whole"), Path(root, "broken"), random.Random(args.seed)
    train(args, whole, checkpoint_seconds=600)
    for step in sorted(chance.sample(range(EPOCHS * args.steps), args.kills)):
        kill_once(broken, step, chance)
    train(args, broken, checkpoint_seconds=600)
    if outcome(broken) != outcome(whole):
        sys.exit(f"After {args.kills} kills the run differs from an unbroken one.")
    print(f"After {args.kills} kills, the models, history and last checkpoint match an unbroken run's in every bit.")
