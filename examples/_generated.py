"""What the examples that make images share."""

import argparse

import numpy as np


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a short run on the sample that ships with the package")
    parser.add_argument("--out", help="an npy file for 1,000 generated images")
    return parser.parse_args()


def distance(a, b):
    """How far apart two sets of images lie: the mean gap between their sorted shadows on 200 random lines."""
    lines = np.random.default_rng(1).normal(0, 1 / 28, (28 * 28, 200))
    shadows = [np.sort(images.reshape(len(images), -1) @ lines, axis=0) for images in (a, b)]
    return np.abs(shadows[0] - shadows[1]).mean()


def judge(make, code, train, test, out):
    """Prints how near to real images those are that `make` gives for random codes, and gives that as a share."""
    made, held_out = make(np.random.default_rng(0).standard_normal((1000, code))), test.x[:1000] / 255
    if out:
        np.save(out, made)
    mean_image = np.broadcast_to(train.x.mean(0) / 255, made.shape)
    found, baseline, floor = (distance(images, held_out) for images in (made, mean_image, train.x[:1000] / 255))
    print(f"Distance from test images {found:.3f}; the mean image is at {baseline:.3f}, and real ones at {floor:.3f}.")
    return found / baseline
