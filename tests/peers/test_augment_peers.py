"""Augmentations with nothing left to chance, against torchvision."""

import numpy as np
import pytest

import gocunets_py as gn
from tests.support.spies import seen

torch = pytest.importorskip("torch")
F = pytest.importorskip("torchvision.transforms.v2.functional")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gn.augment.ColorJitter(brightness=(1.3, 1.3)), lambda x: F.adjust_brightness(x, 1.3)),
        (gn.augment.ColorJitter(contrast=(1.6, 1.6)), lambda x: F.adjust_contrast(x, 1.6)),
        (gn.augment.ColorJitter(saturation=(0.2, 0.2)), lambda x: F.adjust_saturation(x, 0.2)),
        (gn.augment.ColorJitter(hue=(0.2, 0.2)), lambda x: F.adjust_hue(x, 0.2)),
        (gn.augment.Affine(degrees=(25, 25), scale=(0.8, 0.8)), lambda x: F.affine(x, 25, [0, 0], 0.8, [0, 0], 2)),
    ],
    ids=["brightness", "contrast", "saturation", "hue", "affine"],
)
def test_against_torchvision(handler, ours, theirs):
    x = np.random.default_rng(0).random((3, 7, 10), "float32")
    np.testing.assert_allclose(
        seen(handler, [ours], x, 0)[0][0], theirs(torch.tensor(x)), atol=2e-4
    )  # its grey is 0.9999
