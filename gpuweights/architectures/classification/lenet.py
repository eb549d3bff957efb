"""LeNet-5, as in tensorrtx's tutorial."""

from functools import partial

from ..builder import NetworkBuilder
from ..shape_check import TensorInfos, get_element_count
from ..spec import Architecture


def _build_lenet5(pooling_op_type: str, tensors: TensorInfos) -> NetworkBuilder:
    net = NetworkBuilder(1, 32, 32)
    x = net.input
    for number, out_channels in ((1, 6), (2, 16)):
        x = net.relu(f"relu{number}", net.conv(f"conv{number}", x, out_channels, 5))
        x = net.pool(pooling_op_type, f"pool{number}", x, 2, stride=2)
    x = net.relu("relu3", net.linear("fc1", net.flatten(x, 5 * 5), 120))
    x = net.relu("relu4", net.linear("fc2", x, 84))
    x = net.linear("fc3", x, get_element_count(tensors, "fc3.bias", default=10))
    net.add_node("Softmax", "prob", x, axis=1)
    return net


# tensorrtx's two versions differ only in pooling, so their tensors do not distinguish them.
ARCHITECTURES = tuple(
    Architecture(
        name=name,
        family="lenet5",
        classifier_bias="fc3.bias",
        build_network=partial(_build_lenet5, pooling_op_type),
    )
    for name, pooling_op_type in (("lenet5-avg", "AveragePool"), ("lenet5-max", "MaxPool"))
)
