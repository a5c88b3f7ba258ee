"""What training lowers. A loss of your own subclasses `Loss`."""

from .classification import BinaryCrossEntropy, CrossEntropy, Dice, Focal, KLDivergence
from .loss import Loss
from .regression import L1, MSE, Huber

__all__ = ["L1", "MSE", "BinaryCrossEntropy", "CrossEntropy", "Dice", "Focal", "Huber", "KLDivergence", "Loss"]
