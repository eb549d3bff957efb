"""torchvision's AlexNet."""

from ..builder import NetworkBuilder, Value
from .torchvision import add_mlp_head, define_classifier

# The index in `features`, the output channels and the kernel size of each convolution.
_CONVOLUTIONS = ((0, 64, 11), (3, 192, 5), (6, 384, 3), (8, 256, 3), (10, 256, 3))
_POOLED_CONVOLUTIONS = (0, 3, 10)


def _add_alexnet(net: NetworkBuilder, class_count: int) -> Value:
    x = net.input
    for index, out_channels, kernel_size in _CONVOLUTIONS:
        stride, pad = (4, 2) if index == 0 else (1, kernel_size // 2)
        x = net.conv(f"features.{index}", x, out_channels, kernel_size, stride=stride, pad=pad)
        x = net.relu(f"features.{index + 1}", x)
        if index in _POOLED_CONVOLUTIONS:
            x = net.pool("MaxPool", f"features.{index + 2}", x, 3, stride=2)
    return add_mlp_head(net, x, pooled_size=6, out_features={1: 4096, 4: 4096, 6: class_count})


ARCHITECTURES = (define_classifier("alexnet", "classifier.6.bias", _add_alexnet),)
