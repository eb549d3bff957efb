"""torchvision's VGG networks, with and without batch normalization."""

import itertools
from functools import partial

from ..builder import NetworkBuilder, Value
from .torchvision import add_mlp_head, define_classifier

_STAGE_CHANNELS = (64, 128, 256, 512, 512)
# The number of convolutions in each stage.
_STAGE_DEPTHS = {
    "vgg11": (1, 1, 2, 2, 2),
    "vgg13": (2, 2, 2, 2, 2),
    "vgg16": (2, 2, 3, 3, 3),
    "vgg19": (2, 2, 4, 4, 4),
}


def _add_vgg(
    net: NetworkBuilder, class_count: int, *, depths: tuple[int, ...], has_batch_norm: bool
) -> Value:
    names = (f"features.{index}" for index in itertools.count())
    x = net.input
    for depth, out_channels in zip(depths, _STAGE_CHANNELS, strict=True):
        for _ in range(depth):
            x = net.conv(next(names), x, out_channels, 3, pad=1)
            if has_batch_norm:
                x = net.batch_norm(next(names), x)
            x = net.relu(next(names), x)
        x = net.pool("MaxPool", next(names), x, 2, stride=2)
    return add_mlp_head(net, x, pooled_size=7, out_features={0: 4096, 3: 4096, 6: class_count})


ARCHITECTURES = tuple(
    define_classifier(
        f"{name}_bn" if has_batch_norm else name,
        "classifier.6.bias",
        partial(_add_vgg, depths=depths, has_batch_norm=has_batch_norm),
    )
    for name, depths in _STAGE_DEPTHS.items()
    for has_batch_norm in (False, True)
)
