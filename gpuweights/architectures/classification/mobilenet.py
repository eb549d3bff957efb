"""torchvision's MobileNetV2."""

import itertools

from ..builder import NetworkBuilder, Value
from .torchvision import add_global_average_pool, define_classifier

# The expansion ratio, output channels, block count and first stride of each stage.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _add_mobilenet_v2(net: NetworkBuilder, class_count: int) -> Value:
    names = (f"features.{index}" for index in itertools.count())
    x = _add_conv_relu6(net, next(names), net.input, 32, 3, stride=2)
    for expansion, out_channels, block_count, first_stride in _STAGES:
        for index in range(block_count):
            stride = first_stride if index == 0 else 1
            x = _add_inverted_residual(net, next(names), x, out_channels, stride, expansion)
    x = _add_conv_relu6(net, next(names), x, 1280, 1)
    return net.linear("classifier.1", add_global_average_pool(net, x), class_count)


def _add_inverted_residual(
    net: NetworkBuilder, block: str, x: Value, out_channels: int, stride: int, expansion: int
) -> Value:
    names = (f"{block}.conv.{index}" for index in itertools.count())
    y = x if expansion == 1 else _add_conv_relu6(net, next(names), x, expansion * x.channels, 1)
    y = _add_conv_relu6(net, next(names), y, y.channels, 3, stride=stride, groups=y.channels)
    y = net.conv_batch_norm(next(names), next(names), y, out_channels, 1)
    if x.channels == out_channels:
        return net.add_node("Add", block, y, x)
    return net.add_node("Identity", block, y)


def _add_conv_relu6(
    net: NetworkBuilder,
    name: str,
    x: Value,
    out_channels: int,
    kernel_size: int,
    **conv_options: int,
) -> Value:
    x = net.conv_batch_norm(f"{name}.0", f"{name}.1", x, out_channels, kernel_size, **conv_options)
    return net.relu6(name, x)


ARCHITECTURES = (define_classifier("mobilenet_v2", "classifier.1.bias", _add_mobilenet_v2),)
