"""torchvision's SqueezeNet 1.1."""

import itertools

from ..builder import NetworkBuilder, Value
from .torchvision import add_global_average_pool, define_classifier

# The squeeze channels of each Fire module, by stage. Each stage starts with max pooling.
_STAGES = ((16, 16), (32, 32), (48, 48, 64, 64))


def _add_squeezenet1_1(net: NetworkBuilder, class_count: int) -> Value:
    names = (f"features.{index}" for index in itertools.count())
    x = net.conv(next(names), net.input, 64, 3, stride=2)
    x = net.relu(next(names), x)
    for stage in _STAGES:
        x = net.pool("MaxPool", next(names), x, 3, stride=2, ceil_mode=True)
        for squeeze_channels in stage:
            x = _add_fire(net, next(names), x, squeeze_channels)
    x = net.relu("classifier.2", net.conv("classifier.1", x, class_count, 1))
    return add_global_average_pool(net, x)


def _add_fire(net: NetworkBuilder, name: str, x: Value, squeeze_channels: int) -> Value:
    x = _add_conv_relu(net, f"{name}.squeeze", x, squeeze_channels, 1)
    return net.concat(
        name,
        _add_conv_relu(net, f"{name}.expand1x1", x, 4 * squeeze_channels, 1),
        _add_conv_relu(net, f"{name}.expand3x3", x, 4 * squeeze_channels, 3),
    )


def _add_conv_relu(
    net: NetworkBuilder, name: str, x: Value, out_channels: int, kernel_size: int
) -> Value:
    x = net.conv(name, x, out_channels, kernel_size, pad=kernel_size // 2)
    return net.relu(f"{name}_activation", x)


ARCHITECTURES = (define_classifier("squeezenet1_1", "classifier.1.bias", _add_squeezenet1_1),)
