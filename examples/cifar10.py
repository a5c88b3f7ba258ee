"""Train resnet9 on CIFAR-10. Download and unpack its binary version first; the Python version is made of pickles.

We have not had the real data, so we claim no accuracy on it. --quick writes a few coloured images in the same format,
and trains on those.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import gocunets_py as gn

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])


def read(folder, pattern):
    files = sorted(Path(folder).glob(pattern))
    if not files or any(file.stat().st_size % RECORD.itemsize for file in files):
        raise SystemExit(f"'{folder}' needs files {pattern}, made of whole records of {RECORD.itemsize} bytes.")
    records = np.concatenate([np.fromfile(file, RECORD) for file in files])
    return gn.data.Dataset(records["image"], records["label"], CLASSES)


def write_stand_in(file, count):
    """A record is its label's byte, then 1,024 each of red, green and blue. Here the label names the bright colour."""
    random = np.random.default_rng(count)
    with file.open("wb") as stream:
        for label in np.arange(count) % 3:
            stream.write(bytes([label]))
            for colour in range(3):
                stream.write(bytes((random.integers(100, size=1024) + 150 * (colour == label)).tolist()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?", help="cifar-10-batches-bin")
    source.add_argument("--quick", action="store_true")
    parser.add_argument("--out", help="a run folder; a run that is already there is resumed")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as stand_in:
        if args.quick:
            write_stand_in(Path(stand_in, "data_batch_1.bin"), 96)
            write_stand_in(Path(stand_in, "test_batch.bin"), 24)
        train, test = (read(args.folder or stand_in, name) for name in ("data_batch_*.bin", "test_batch.bin"))

    net = gn.models.resnet9((3, 32, 32), CLASSES)
    net.preprocess = gn.Preprocess(mean=0.5, std=0.25)
    trainer = gn.Trainer(
        net,
        gn.losses.CrossEntropy(label_smoothing=0.1),
        gn.optimizers.AdamW(gn.schedules.OneCycle(2e-3), weight_decay=0.05),
        batch_size=8 if args.quick else 512,
        augment=[gn.augment.Crop(4), gn.augment.Flip(), gn.augment.Cutout(8)],
        run_dir=args.out,
    )
    history = trainer.fit(train, epochs=3 if args.quick else 24, validation=test, resume=bool(args.out))

    accuracy, baseline = history["val_accuracy"][-1], np.mean(test.y == np.bincount(train.y).argmax())
    data = "the stand-in, which is not CIFAR-10" if args.quick else "CIFAR-10"
    print(f"Test accuracy {accuracy:.1%} on {data}; always answering the commonest class gets {baseline:.1%}.")
    assert accuracy > 2 * baseline


if __name__ == "__main__":
    main()
