"""Ready networks, built from public layers. Each takes one sample's shape, and a count or a list of classes."""

from .backbones import backbone, pretrained, resnet18
from .classifiers import fashion_cnn, inception_mini, resnet9, resnet20
from .segmentation import unet

__all__ = ["backbone", "fashion_cnn", "inception_mini", "pretrained", "resnet9", "resnet18", "resnet20", "unet"]
