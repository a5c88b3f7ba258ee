"""Label each pixel of noisy scenes as ground, disc or square with a U-Net. Only its outline tells the two apart."""

import argparse

import numpy as np

import gocunets_py as gn

SIDE, CLASSES = 32, ["ground", "disc", "square"]


def scenes(count, random):
    labels, (rows, columns) = np.zeros((count, SIDE, SIDE), np.uint8), np.ogrid[:SIDE, :SIDE]
    for scene in labels:
        for corner in np.ndindex(2, 2):  # one shape, or none, in each quarter
            row, column = 16 * np.array(corner) + random.integers(6, 10, 2)
            kind, radius = random.integers(3), random.uniform(3, 6)
            distance = np.hypot if kind == 1 else np.maximum
            scene[distance(abs(rows - row), abs(columns - column)) <= radius] = kind
    images = (labels > 0) * random.uniform(0.5, 1, (count, 1, 1)) + random.normal(0, 0.1, labels.shape)
    return images[:, None].astype(np.float32), labels


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="fewer scenes and epochs")
parser.add_argument("--out", help="a run folder, whose report.html shows the worst scenes")
args = parser.parse_args()

random = np.random.default_rng(0)
train, test = scenes(480 if args.quick else 4000, random), scenes(160, random)
trainer = gn.Trainer(
    gn.models.unet((1, SIDE, SIDE), CLASSES),
    gn.losses.CrossEntropy(),
    gn.optimizers.AdamW(gn.schedules.OneCycle(1e-2)),
    batch_size=16,
    augment=[gn.augment.Flip(), gn.augment.Crop(3)],  # the labels move with their pixels
    metrics=["iou", "accuracy"],
    run_dir=args.out,
)
iou = trainer.fit(train, epochs=3 if args.quick else 5, validation=test)["val_iou"][-1]

guesses, labels = 2 * (test[0][:, 0] > 0.35), test[1]
baseline = np.mean([np.sum((guesses == k) & (labels == k)) / np.sum((guesses == k) | (labels == k)) for k in range(3)])
print(f"Mean IoU {iou:.3f}; calling every bright pixel a square gets {baseline:.3f}.")
assert iou > baseline + 0.2
