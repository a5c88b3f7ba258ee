"""Random changes to each training sample, for a Trainer's `augment`. One of your own subclasses `Augmentation`."""

from .augmentation import Augmentation, Context
from .geometry import Affine, Crop, Flip, ResizedCrop
from .mixing import CutMix, Mixup
from .pixels import ColorJitter, Cutout, Noise

__all__ = [
    "Affine",
    "Augmentation",
    "ColorJitter",
    "Context",
    "Crop",
    "CutMix",
    "Cutout",
    "Flip",
    "Mixup",
    "Noise",
    "ResizedCrop",
]
