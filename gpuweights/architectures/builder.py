"""Builds a network's graph and the shapes of its weights together, under PyTorch's names."""

from typing import Any, NamedTuple

from ..core.tensor_info import Shape, TensorSpec
from ..graph.builder import GraphBuilder
from ..graph.ir import Graph


class Value(NamedTuple):
    """A value of the graph, with the size of its channel axis."""

    name: str
    channels: int


class NetworkBuilder:
    """Collects layers. As in `torch.nn.functional`, a method is named for the layer that it adds.

    The output of a layer has the layer's `name`, and its weights are `name.weight` and so on.

    Args:
        input_shape: the shape of one sample, with None for a dynamic axis.

    Attributes:
        input: the network's input, "data".
        shapes: the shape of each weight, in the order of PyTorch's `state_dict`.
    """

    def __init__(self, *input_shape: int | None) -> None:
        self.input = Value("data", input_shape[0] or 0)
        self.shapes: dict[str, Shape] = {}
        self._input_spec = TensorSpec("data", (None, *input_shape))
        self._builder = GraphBuilder()

    def build_graph(self) -> Graph:
        """Return the graph of the layers added so far. The last layer is its output."""
        nodes = tuple(self._builder.nodes)
        return Graph(
            inputs=(self._input_spec,),
            nodes=nodes,
            outputs=(nodes[-1].output,),
            constants=self._builder.constants,
        )

    def add_node(self, op_type: str, name: str, *inputs: Value, **attributes: Any) -> Value:
        """Add an operator whose output has the channel count of its first input."""
        self._builder.add(op_type, *(x.name for x in inputs), output=name, **attributes)
        return Value(name, inputs[0].channels)

    def _declare_weights(self, layer: str, **shapes: Shape | None) -> list[Value]:
        declared = {f"{layer}.{key}": shape for key, shape in shapes.items() if shape is not None}
        self.shapes.update(declared)
        return [Value(name, 0) for name in declared]

    def conv(
        self,
        name: str,
        x: Value,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        pad: int = 0,
        groups: int = 1,
        bias: bool = True,
    ) -> Value:
        weights = self._declare_weights(
            name,
            weight=(out_channels, x.channels // groups, kernel_size, kernel_size),
            bias=(out_channels,) if bias else None,
        )
        self.add_node(
            "Conv", name, x, *weights, strides=(stride,) * 2, pads=(pad,) * 4, group=groups
        )
        return Value(name, out_channels)

    def batch_norm(self, name: str, x: Value) -> Value:
        shape = (x.channels,)
        weights = self._declare_weights(
            name, weight=shape, bias=shape, running_mean=shape, running_var=shape
        )
        self._declare_weights(name, num_batches_tracked=())
        return self.add_node("BatchNormalization", name, x, *weights, epsilon=1e-5)

    def conv_batch_norm(
        self,
        conv_name: str,
        norm_name: str,
        x: Value,
        out_channels: int,
        kernel_size: int,
        **conv_options: Any,
    ) -> Value:
        """Add a convolution with "same" padding and no bias, followed by batch normalization."""
        pad = kernel_size // 2
        x = self.conv(conv_name, x, out_channels, kernel_size, pad=pad, bias=False, **conv_options)
        return self.batch_norm(norm_name, x)

    def linear(self, name: str, x: Value, out_features: int) -> Value:
        weights = self._declare_weights(
            name, weight=(out_features, x.channels), bias=(out_features,)
        )
        self.add_node("Gemm", name, x, *weights, transB=1)
        return Value(name, out_features)

    def relu(self, name: str, x: Value) -> Value:
        return self.add_node("Relu", name, x)

    def relu6(self, name: str, x: Value) -> Value:
        return Value(self._builder.add("Clip", x.name, 0.0, 6.0, output=name), x.channels)

    def pool(
        self,
        op_type: str,
        name: str,
        x: Value,
        kernel_size: int,
        *,
        stride: int,
        pad: int = 0,
        ceil_mode: bool = False,
    ) -> Value:
        return self.add_node(
            op_type,
            name,
            x,
            kernel_shape=(kernel_size,) * 2,
            strides=(stride,) * 2,
            pads=(pad,) * 4,
            ceil_mode=int(ceil_mode),
        )

    def concat(self, name: str, *inputs: Value) -> Value:
        self.add_node("Concat", name, *inputs, axis=1)
        return Value(name, sum(x.channels for x in inputs))

    def flatten(self, x: Value, pixel_count: int) -> Value:
        """Flatten `x`, whose height times width is `pixel_count`."""
        return Value(self.add_node("Flatten", "flatten", x).name, x.channels * pixel_count)
