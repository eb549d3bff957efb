"""The single linear layer that tensorrtx's tutorial calls an MLP."""

from ..builder import NetworkBuilder
from ..shape_check import TensorInfos, get_element_count
from ..spec import Architecture


def _build_mlp(tensors: TensorInfos) -> NetworkBuilder:
    out_features = get_element_count(tensors, "linear.bias", default=1)
    in_features = max(1, get_element_count(tensors, "linear.weight", default=1) // out_features)
    net = NetworkBuilder(in_features)
    net.linear("linear", net.input, out_features)
    return net


ARCHITECTURES = (
    Architecture(name="mlp", family="mlp", classifier_bias="linear.bias", build_network=_build_mlp),
)
