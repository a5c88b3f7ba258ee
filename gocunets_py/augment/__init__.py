"""Random changes to each training sample, for a Trainer's `augment`."""

from .catalogue import Crop, Cutout, Flip, Noise

__all__ = ["Crop", "Cutout", "Flip", "Noise"]
