"""What training lowers. A loss of your own subclasses `Loss`."""

from .catalogue import L1, MSE, BinaryCrossEntropy, CrossEntropy, Huber, Loss

__all__ = ["L1", "MSE", "BinaryCrossEntropy", "CrossEntropy", "Huber", "Loss"]
