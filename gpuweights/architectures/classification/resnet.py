"""torchvision's ResNet, ResNeXt and Wide ResNet."""

from functools import partial

from ..builder import NetworkBuilder, Value
from .torchvision import add_global_average_pool, define_classifier

_BOTTLENECK_EXPANSION = 4


def _add_resnet(
    net: NetworkBuilder,
    class_count: int,
    *,
    depths: tuple[int, ...],
    bottleneck_channels: int | None = None,
    groups: int = 1,
) -> Value:
    """`bottleneck_channels` is the inner width in the first stage; None selects basic blocks."""
    x = net.relu("relu", net.conv_batch_norm("conv1", "bn1", net.input, 64, 7, stride=2))
    x = net.pool("MaxPool", "maxpool", x, 3, stride=2, pad=1)
    for stage, depth in enumerate(depths):
        channels = 64 << stage
        for index in range(depth):
            block = f"layer{stage + 1}.{index}"
            stride = 2 if stage > 0 and index == 0 else 1
            if bottleneck_channels is None:
                y = _add_conv_relu(net, block, 1, x, channels, 3, stride=stride)
                y = net.conv_batch_norm(f"{block}.conv2", f"{block}.bn2", y, channels, 3)
            else:
                width, out_channels = bottleneck_channels << stage, _BOTTLENECK_EXPANSION * channels
                y = _add_conv_relu(net, block, 1, x, width, 1)
                y = _add_conv_relu(net, block, 2, y, width, 3, stride=stride, groups=groups)
                y = net.conv_batch_norm(f"{block}.conv3", f"{block}.bn3", y, out_channels, 1)
            if x.channels != y.channels:
                x = net.conv_batch_norm(
                    f"{block}.downsample.0",
                    f"{block}.downsample.1",
                    x,
                    y.channels,
                    1,
                    stride=stride,
                )
            x = net.relu(block, net.add_node("Add", f"{block}.add", y, x))
    return net.linear("fc", add_global_average_pool(net, x), class_count)


def _add_conv_relu(
    net: NetworkBuilder,
    block: str,
    number: int,
    x: Value,
    out_channels: int,
    kernel_size: int,
    **conv_options: int,
) -> Value:
    x = net.conv_batch_norm(
        f"{block}.conv{number}", f"{block}.bn{number}", x, out_channels, kernel_size, **conv_options
    )
    return net.relu(f"{block}.relu{number}", x)


_VARIANTS = {
    "resnet18": partial(_add_resnet, depths=(2, 2, 2, 2)),
    "resnet34": partial(_add_resnet, depths=(3, 4, 6, 3)),
    "resnet50": partial(_add_resnet, depths=(3, 4, 6, 3), bottleneck_channels=64),
    "resnet101": partial(_add_resnet, depths=(3, 4, 23, 3), bottleneck_channels=64),
    "resnet152": partial(_add_resnet, depths=(3, 8, 36, 3), bottleneck_channels=64),
    "resnext50_32x4d": partial(
        _add_resnet, depths=(3, 4, 6, 3), bottleneck_channels=128, groups=32
    ),
    "wide_resnet50_2": partial(_add_resnet, depths=(3, 4, 6, 3), bottleneck_channels=128),
}
ARCHITECTURES = tuple(
    define_classifier(name, "fc.bias", add_layers) for name, add_layers in _VARIANTS.items()
)
