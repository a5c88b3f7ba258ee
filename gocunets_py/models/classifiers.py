"""Small image classifiers."""

from collections.abc import Sequence

from .. import layers as L
from ..backends.handler import Handler
from ..network.network import Network
from ..nn.node import Input, Node
from .parts import Classes, conv_norm, conv_norm_relu, count, finish, over_space


def fashion_cnn(input_shape: Sequence[int], classes: Classes, *, handler: Handler | None = None) -> Network:
    """Two convolutions with pooling, and two dense layers.

    >>> gn.models.fashion_cnn((1, 28, 28), 10)
    Network((1, 28, 28) to (10,), ...)
    """
    y: Node = (x := Input(input_shape))
    for channels in (32, 64):
        y = L.MaxPool(2)(conv_norm_relu(y, channels))
    y = L.ReLU()(L.Dense(128)(L.Flatten()(y)))
    return finish(x, L.Dense(count(classes))(y), classes, handler)


def resnet20(input_shape: Sequence[int], classes: Classes, *, handler: Handler | None = None) -> Network:
    """He et al.'s residual network for 32x32 images: three stages of three blocks, with projected shortcuts.

    >>> gn.models.resnet20((3, 32, 32), ["cat", "dog"])
    Network((3, 32, 32) to (2,), ...)
    """
    x = Input(input_shape)
    y = conv_norm_relu(x, 16)
    for channels in (16, 32, 64):
        for _ in range(3):
            stride = channels // y.shape[0]
            body = conv_norm(conv_norm_relu(y, channels, stride=stride), channels)
            y = L.ReLU()(L.Add()([body, y if stride == 1 else conv_norm(y, channels, 1, stride)]))
    return finish(x, L.Dense(count(classes))(over_space(y, "avg")), classes, handler)


def inception_mini(input_shape: Sequence[int], classes: Classes, *, handler: Handler | None = None) -> Network:
    """Three modules that each join 1x1, 3x3 and 5x5 branches.

    >>> gn.models.inception_mini((3, 32, 32), 10)
    Network((3, 32, 32) to (10,), ...)
    """

    def mix(y: Node, width: int) -> Node:
        point = conv_norm_relu(y, width, 1)
        near = conv_norm_relu(conv_norm_relu(y, width, 1), 2 * width)
        far = conv_norm_relu(conv_norm_relu(y, width // 2, 1), width, 5)
        return L.Concat()([point, near, far])

    x = Input(input_shape)
    y = mix(conv_norm_relu(x, 32), 16)
    for width in (32, 64):
        y = mix(L.MaxPool(2)(y), width)
    return finish(x, L.Dense(count(classes))(over_space(y, "avg")), classes, handler)


def resnet9(input_shape: Sequence[int], classes: Classes, *, handler: Handler | None = None) -> Network:
    """A shallow, wide residual network. Its last pool takes the maximum of all that is left: 4x4 of a 32x32 image.

    >>> gn.models.resnet9((3, 32, 32), 10)
    Network((3, 32, 32) to (10,), ...)
    """

    def down(y: Node, channels: int) -> Node:
        return L.MaxPool(2)(conv_norm_relu(y, channels))

    def residual(y: Node) -> Node:
        return L.Add()([y, conv_norm_relu(conv_norm_relu(y, y.shape[0]), y.shape[0])])

    x = Input(input_shape)
    y = residual(down(conv_norm_relu(x, 64), 128))
    y = residual(down(down(y, 256), 512))
    return finish(x, L.Dense(count(classes))(L.Flatten()(L.MaxPool(y.shape[1:])(y))), classes, handler)
