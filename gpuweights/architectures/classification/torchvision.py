"""The preprocessing and the final layers that torchvision's classifiers share."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from ..builder import NetworkBuilder, Value
from ..shape_check import TensorInfos, get_element_count
from ..spec import Architecture

# The preprocessing of torchvision's IMAGENET1K_V1 weights.
_IMAGENET_METADATA = {
    "image_size": (224, 224),
    "short_side": 256,
    "pixel_max": 1.0,
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
_IMAGENET_CLASS_COUNT = 1000


def define_classifier(
    name: str, classifier_bias: str, add_layers: Callable[[NetworkBuilder, int], Value]
) -> Architecture:
    """Return the registry row of a network that maps RGB images of any size to logits.

    Args:
        name: torchvision's name of the model.
        classifier_bias: the name of the tensor whose length is the class count.
        add_layers: called with an empty builder and the class count.
    """

    @lru_cache(maxsize=1)  # Detection, the shape check and the runner request the same network.
    def build_for_class_count(class_count: int) -> NetworkBuilder:
        net = NetworkBuilder(3, None, None)
        add_layers(net, class_count)
        return net

    def build_network(tensors: TensorInfos) -> NetworkBuilder:
        class_count = get_element_count(tensors, classifier_bias, default=_IMAGENET_CLASS_COUNT)
        return build_for_class_count(class_count)

    return Architecture(
        name=name,
        family=name,
        classifier_bias=classifier_bias,
        build_network=build_network,
        metadata=_IMAGENET_METADATA,
    )


def add_mlp_head(
    net: NetworkBuilder, x: Value, *, pooled_size: int, out_features: Mapping[int, int]
) -> Value:
    """Add adaptive pooling to a square of `pooled_size`, then linear layers separated by ReLUs.

    The keys of `out_features` are the indices of the linear layers in the `classifier` module.
    """
    x = net.add_node("AdaptiveAveragePool", "avgpool", x, size=(pooled_size, pooled_size))
    x = net.flatten(x, pooled_size * pooled_size)
    for index, feature_count in out_features.items():
        x = net.linear(f"classifier.{index}", x, feature_count)
        if index != max(out_features):
            x = net.relu(f"classifier.{index + 1}", x)
    return x


def add_global_average_pool(net: NetworkBuilder, x: Value) -> Value:
    return net.flatten(net.add_node("GlobalAveragePool", "avgpool", x), 1)
