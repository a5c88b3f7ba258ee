"""Ready networks, built from public layers. Each takes one sample's shape, and a count or a list of classes."""

from .classifiers import fashion_cnn, inception_mini, resnet9, resnet20
from .imagenet import resnet18
from .segmentation import unet

__all__ = ["fashion_cnn", "inception_mini", "resnet9", "resnet18", "resnet20", "unet"]
