"""Converts MatConvNet's layers to a `Graph` for inference: in test mode, without the losses."""

import graphlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....core.dtypes import FLOAT32
from ....core.messages import quote
from ....core.names import NameDeduplicator
from ....core.tensor_info import Shape, TensorSpec
from ....errors import Error, FormatError, InternalError
from ....graph.builder import GraphBuilder
from ....graph.ir import Graph
from ...base import TensorProvider
from .layers import BIAS_INDEX, MOMENTS_INDEX, WEIGHT_INDEX, Layer

_MATLAB_DIM_TO_AXIS = {1: 2, 2: 3, 3: 1, 4: 0}  # MATLAB's order is height, width, channels, batch.
_PARAMETER_COUNTS = {"conv": 2, "convt": 2, "bnorm": 3, "scale": 2}
# None is any number of inputs. Every other layer type has one.
_INPUT_COUNTS = {"sum": None, "concat": None, "scale": None, "crop": 2}
_IMAGE_CHANNEL_COUNTS = (1, 3)
_MAX_INT_OPTION = (1 << 20) - 1
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_SLICE_END = 1 << 62
_BUG_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class _UnsupportedLayerError(Exception):
    """A layer is valid, but cannot be converted. The message is a noun phrase."""


class _InvalidLayerError(Exception):
    """A layer's options or parameters are not what its type requires."""


def connect_chain(layers: Sequence[Layer]) -> list[Layer]:
    """Return a SimpleNN's `layers` with a DagNN's inputs and outputs, without trailing losses."""
    names = [layer.name for layer in layers]
    input_name = next(name for name in ("data", "input", "//input") if name not in names)
    while layers and layers[-1].is_loss:
        layers = layers[:-1]
    return [
        replace(layer, inputs=[previous_name], outputs=[layer.name])
        for layer, previous_name in zip(layers, [input_name, *names], strict=False)
    ]


def import_graph(
    source_name: str, layers: Sequence[Layer], tensors: TensorProvider, input_channels: int | None
) -> Graph:
    """Convert a network. A layer of a custom type becomes an unsupported node.

    Args:
        source_name: The file's name in error messages.
        layers: The layers in any order, with their inputs and outputs.
        tensors: The file's weights.
        input_channels: The input's channel count according to the metadata, if it has one.

    Returns:
        The graph. Its outputs are the variables that no layer reads.

    Raises:
        FormatError: The layers form a cycle, or one has an invalid option or parameter.
    """
    # A loss whose output another layer reads must stay, and is then reported as unsupported.
    consumed = {name for layer in layers if not layer.is_loss for name in layer.inputs}
    layers = [x for x in layers if not x.is_loss or consumed.intersection(x.outputs)]
    if not layers:
        raise FormatError(f"{source_name}: the network has no layers other than losses")
    for layer in layers:
        if not (layer.inputs and layer.outputs):
            raise FormatError(
                f"{source_name}: layer {quote(layer.name)} has {len(layer.inputs)} inputs and "
                f"{len(layer.outputs)} outputs, expected at least one of each"
            )
    producers = {name: index for index, layer in enumerate(layers) for name in layer.outputs}
    inputs = list(dict.fromkeys(x for layer in layers for x in layer.inputs if x not in producers))
    importer = MatConvNetImporter(
        tensors, [*inputs, *producers], inputs, input_channels if len(inputs) == 1 else None
    )
    for layer in _sort_topologically(source_name, layers, producers):
        location = f"{source_name}: layer {quote(layer.name)}"
        try:
            importer.add_layer(layer)
        except _InvalidLayerError as error:
            raise FormatError(f"{location}: {error}") from None
        except Error:
            raise
        except _BUG_ERRORS as error:
            raise InternalError.from_exception(location, error) from error
    return Graph(
        inputs=tuple(importer.input_specs.values()),
        nodes=tuple(importer.nodes),
        outputs=tuple(importer.value_names[name] for name in producers if name not in consumed),
        constants=importer.constants,
        layers=tuple(importer.layers),
    )


def _sort_topologically(
    source_name: str, layers: Sequence[Layer], producers: dict[str, int]
) -> Sequence[Layer]:
    """Return `layers` in an executable order; the stored order if that is one."""
    dependencies = {
        index: [producers[name] for name in layer.inputs if name in producers]
        for index, layer in enumerate(layers)
    }
    if all(other < index for index, others in dependencies.items() for other in others):
        return layers
    try:
        return [layers[index] for index in graphlib.TopologicalSorter(dependencies).static_order()]
    except graphlib.CycleError as error:
        name = quote(layers[error.args[1][0]].name)
        raise FormatError(f"{source_name}: the layers form a cycle through {name}") from None


class MatConvNetImporter(GraphBuilder):
    """Converts each layer with the method `_convert_<canonical type>`.

    Files do not store a convolution's group count, so channel counts are propagated from the
    inputs to infer it.

    Args:
        tensors: The file's weights.
        variables: The names of all the network's variables.
        inputs: Those that no layer produces.
        input_channels: The channel count of the only input, if the metadata declares it.
    """

    def __init__(
        self,
        tensors: TensorProvider,
        variables: list[str],
        inputs: list[str],
        input_channels: int | None,
    ) -> None:
        super().__init__()
        self._tensors = tensors
        # Variables and parameters have separate namespaces in MatConvNet, but not in a graph.
        deduplicator = NameDeduplicator()
        for name in tensors:
            deduplicator.make_unique(name)
        self.value_names = {name: deduplicator.make_unique(name) for name in variables}
        self.layers: list[str] = []
        input_names = [self.value_names[name] for name in inputs]
        self.input_specs = {name: TensorSpec(name, (None,) * 4) for name in input_names}
        self._declared_channels = input_channels
        self._channels: dict[str, int | str | None] = {name: name for name in input_names}
        """For each value: its channel count, the name of an input with the same count, or None."""
        self._layer = Layer()
        self._output_channels: int | str | None = None

    def add_layer(self, layer: Layer) -> None:
        """Convert `layer`, whose inputs must already be defined."""
        self._layer = layer
        self.scope = layer.name
        inputs = [self.value_names[name] for name in layer.inputs]
        outputs = [self.value_names[name] for name in layer.outputs]
        self._output_channels = self._channels[inputs[0]]
        node_count = len(self.nodes)
        try:
            _check_supported(layer)
            convert = getattr(self, f"_convert_{layer.canonical_type}")
            self.name_value(convert(*inputs), outputs[0])
        except _UnsupportedLayerError as error:
            del self.nodes[node_count:]
            self._output_channels = None
            for output in outputs:
                self.add_unsupported(str(error), *inputs, output=output)
        self._channels.update(dict.fromkeys(outputs, self._output_channels))
        if layer.name in self.value_names or layer.name in self._tensors:
            self.layers.append(outputs[0])
        else:  # The result of a DagNN layer can be requested by the layer's name too.
            self.layers.append(self.add("Identity", outputs[0], output=layer.name))

    def _get_option(self, name: str, *default: float) -> list[float]:
        """Return an option with as many values as `default`. A scalar is repeated."""
        values = np.ravel(self._layer.options.get(name, ()))
        if values.dtype.kind not in "biuf":
            raise _InvalidLayerError(f"{name} must hold real numbers, not {values.dtype.name}")
        if values.size not in (0, 1, len(default)):
            raise _InvalidLayerError(
                f"{name} must have 1 or {len(default)} values, not {values.size}"
            )
        numbers = values.tolist() or list(default)
        if not all(abs(number) <= _MAX_FLOAT32 for number in numbers):
            raise _InvalidLayerError(f"{name} must be finite in float32, but is {numbers}")
        return list(numbers * (len(default) // len(numbers)))

    def _get_int_option(self, name: str, *default: int) -> list[int]:
        """As `_get_option`, for integers whose minimum is the default."""
        numbers, minimum = self._get_option(name, *default), min(default)
        if not all(n == int(n) and minimum <= n <= _MAX_INT_OPTION for n in numbers):
            raise _InvalidLayerError(
                f"{name} must hold integers from {minimum} to {_MAX_INT_OPTION}, but is {numbers}"
            )
        return list(map(int, numbers))

    def _get_pads(self, name: str) -> list[int]:
        top, bottom, left, right = self._get_int_option(name, 0, 0, 0, 0)
        return [top, left, bottom, right]

    def _get_parameter(self, index: int) -> str:
        """Return the parameter at `index` as a float32 value; "" if the layer has none."""
        name = self._layer.weights.get(index, "")
        if name and self._tensors.info[name].dtype != FLOAT32:
            return self.add("Cast", name, to=FLOAT32)
        return name

    def _get_parameter_shape(self, index: int, rank: int) -> Shape:
        if index not in self._layer.weights:
            raise _InvalidLayerError(f"its parameter {index + 1} is missing")
        shape = self._tensors.info[self._layer.weights[index]].shape
        if len(shape) != rank:
            raise _InvalidLayerError(
                f"its parameter {index + 1} has the shape {shape}, expected rank {rank}"
            )
        return shape

    def _get_bias(self) -> list[str]:
        """Return the bias in a list, which is empty if the layer has none."""
        if BIAS_INDEX in self._layer.weights and self._get_option("hasBias", 1)[0]:
            return [self._get_parameter(BIAS_INDEX)]
        return []

    def _infer_channels(self, x: str, group_channels: int, *, allow_groups: bool) -> int | None:
        """Return the channel count of `x`, which a layer reads in groups of `group_channels`.

        The first such layer fixes the count of the graph input that `x` derives from. The result is
        None if only the shape in a call determines the count.
        """
        channels = self._channels[x]
        if not isinstance(channels, str):
            return channels
        spec = self.input_specs[channels]
        if spec.shape[1] is None:
            spec = replace(spec, shape=(None, group_channels, None, None))
            declared_channels = self._declared_channels
            if allow_groups and declared_channels and declared_channels % group_channels == 0:
                spec = replace(spec, shape=(None, declared_channels, None, None))
            elif allow_groups and group_channels not in _IMAGE_CHANNEL_COUNTS:
                spec = replace(spec, size_multiples=(None, group_channels, None, None))
            self.input_specs[channels] = spec
        return None if spec.size_multiples else spec.shape[1]

    def _reshape_per_channel(self, vector: str) -> str:
        return self.add("Reshape", vector, [-1, 1, 1])

    def _convert_conv(self, x: str) -> str:
        strides, pads = self._get_int_option("stride", 1, 1), self._get_pads("pad")
        if WEIGHT_INDEX not in self._layer.weights:  # Without filters, the layer subsamples.
            x = self.add("Pad", x, [0, 0, *pads[:2], 0, 0, *pads[2:]])
            x = self.add("Slice", x, [0, 0], [_SLICE_END] * 2, [2, 3], strides)
            return self.add("Sum", x, *map(self._reshape_per_channel, self._get_bias()))
        self._output_channels, group_channels, *_ = self._get_parameter_shape(WEIGHT_INDEX, 4)
        channels = self._infer_channels(x, group_channels, allow_groups=True)
        if channels and channels % group_channels:
            raise _UnsupportedLayerError(
                f"filters of {group_channels} channels on an input of {channels} channels"
            )
        return self.add(
            "Conv",
            x,
            self._get_parameter(WEIGHT_INDEX),
            *self._get_bias(),
            group=channels // group_channels if channels else 0,  # 0 is inferred for each call.
            strides=strides,
            pads=pads,
            dilations=self._get_int_option("dilate", 1, 1),
        )

    def _convert_convt(self, x: str) -> str:
        input_channels, group_output_channels, *_ = self._get_parameter_shape(WEIGHT_INDEX, 4)
        (group_count,) = self._get_int_option("numGroups", 1)
        self._infer_channels(x, input_channels, allow_groups=False)
        self._output_channels = group_output_channels * group_count
        return self.add(
            "ConvTranspose",
            x,
            self._get_parameter(WEIGHT_INDEX),
            *self._get_bias(),
            group=group_count,
            strides=self._get_int_option("upsample", 1, 1),
            pads=self._get_pads("crop"),
        )

    def _convert_pool(self, x: str) -> str:
        options = self._layer.options
        method = options.get("method", "")
        if not isinstance(method, str) and method.size:
            raise _InvalidLayerError(
                f"method must be 'max' or 'avg', not an array of {method.dtype}"
            )
        method = method if isinstance(method, str) and method else "max"
        if method not in ("max", "avg"):
            raise _UnsupportedLayerError(
                f"pooling with method={quote(method)} (expected 'max' or 'avg')"
            )
        if (dilations := self._get_int_option("dilate", 1, 1)) != [1, 1]:
            raise _UnsupportedLayerError(f"pooling with dilate={dilations} (expected 1)")
        return self.add(
            "MaxPool" if method == "max" else "AveragePool",
            x,
            kernel_shape=self._get_int_option(
                "poolSize" if "poolSize" in options else "pool", 1, 1
            ),
            strides=self._get_int_option("stride", 1, 1),
            pads=self._get_pads("pad"),
        )

    def _convert_relu(self, x: str) -> str:
        (leak,) = self._get_option("leak", 0)
        return self.add("LeakyRelu", x, alpha=float(leak)) if leak else self.add("Relu", x)

    def _convert_sigmoid(self, x: str) -> str:
        return self.add("Sigmoid", x)

    def _convert_softmax(self, x: str) -> str:
        return self.add("Softmax", x, axis=1)

    def _convert_dropout(self, x: str) -> str:
        return x

    def _convert_lrn(self, x: str) -> str:
        window, kappa, alpha, beta = map(float, self._get_option("param", 5, 1, 2e-5, 0.75))
        (size,) = _validate_window(window)
        return self.add("LRN", x, size=size, bias=kappa, alpha=alpha * size, beta=beta)

    def _convert_spnorm(self, x: str) -> str:
        height, width, alpha, beta = map(float, self._get_option("param", 2, 2, 10, 2))
        kernel_shape = _validate_window(height, width)
        pads = [(size - 1) // 2 for size in kernel_shape] + [size // 2 for size in kernel_shape]
        squares = self.add("Mul", x, x)
        energy = self.add("AveragePool", squares, kernel_shape=kernel_shape, pads=pads)
        base = self.add("Add", self.add("Mul", energy, alpha), 1.0)
        return self.add("Mul", x, self.add("Pow", base, -beta))

    def _convert_noffset(self, x: str) -> str:
        factor, power = map(float, self._get_option("param", 1, 0.5))
        energy = self.add("Max", self.add("ReduceSumSquare", x, [1]), 1e-8)
        return self.add("Sub", x, self.add("Mul", self.add("Pow", energy, power), factor))

    def _convert_bnorm(self, x: str) -> str:
        (channels,) = self._get_parameter_shape(WEIGHT_INDEX, 1)
        self._get_parameter_shape(BIAS_INDEX, 1)
        self._infer_channels(x, channels, allow_groups=False)
        scale, bias, moments = map(self._get_parameter, (WEIGHT_INDEX, BIAS_INDEX, MOMENTS_INDEX))
        # `vl_simplenn_tidy` fills the missing moments of an old file with zeros.
        if moments and self._tensors[self._layer.weights[MOMENTS_INDEX]].any():
            if (shape := self._get_parameter_shape(MOMENTS_INDEX, 2)) != (channels, 2):
                raise _InvalidLayerError(
                    f"its moments have the shape {shape}, expected {(channels, 2)}"
                )
            mean, sigma = (self.add("Gather", moments, column, axis=1) for column in (0, 1))
            variance = self.add("Mul", sigma, sigma)
            return self.add("BatchNormalization", x, scale, bias, mean, variance, epsilon=0.0)
        (epsilon,) = self._get_option("epsilon", 1e-5)
        centered = self.add("Sub", x, self.add("ReduceMean", x, [0, 2, 3]))
        variance = self.add("ReduceMean", self.add("Mul", centered, centered), [0, 2, 3])
        sigma = self.add("Sqrt", self.add("Add", variance, float(epsilon)))
        scaled = self.add("Mul", centered, self.add("Div", self._reshape_per_channel(scale), sigma))
        return self.add("Add", scaled, self._reshape_per_channel(bias))

    def _get_known_channel_counts(self, values: Sequence[str]) -> list[int]:
        return [count for value in values if isinstance(count := self._channels[value], int)]

    def _convert_sum(self, *inputs: str) -> str:
        if counts := self._get_known_channel_counts(inputs):
            self._output_channels = counts[0]
        return self.add("Add" if len(inputs) == 2 else "Sum", *inputs)

    def _convert_concat(self, *inputs: str) -> str:
        (dim,) = self._get_option("dim", 3)
        if dim not in _MATLAB_DIM_TO_AXIS:
            raise _InvalidLayerError(f"dim must be 1, 2, 3 or 4, not {dim}")
        axis = _MATLAB_DIM_TO_AXIS[int(dim)]
        if axis == 1:
            counts = self._get_known_channel_counts(inputs)
            self._output_channels = sum(counts) if len(counts) == len(inputs) else None
        return self.add("Concat", *inputs, axis=axis)

    def _convert_scale(self, *inputs: str) -> str:
        # Parameters load in OIHW order, where MATLAB's broadcasting equals NumPy's.
        arguments = [*inputs, *map(self._get_parameter, sorted(self._layer.weights))]
        if len(arguments) < 2:
            raise _InvalidLayerError("it needs a second input or a parameter to scale by")
        if len(arguments) > 3:
            raise _UnsupportedLayerError(
                f"a Scale layer with {len(arguments)} inputs and parameters (expected at most 3)"
            )
        x, scale, *bias = arguments
        if self._output_channels == 1:  # It may be broadcast to any count.
            self._output_channels = None
        y = self.add("Mul", x, scale)
        return self.add("Add", y, *bias) if bias and self._get_option("hasBias", 1)[0] else y

    def _convert_crop(self, x: str, reference: str) -> str:
        input_size = self.add("Shape", x, start=2)
        output_size = self.add("Shape", reference, start=2)
        margins = self.add("Sub", input_size, output_size)
        starts = self.add("Min", margins, self._get_int_option("crop", 0, 0))
        y = self.add("Slice", x, starts, self.add("Add", starts, output_size), [2, 3])
        # This Reshape is an assertion: it fails if `x` is smaller than `reference`.
        return self.add("Reshape", y, self.add("Concat", [0, 0], output_size, axis=0))


def _check_supported(layer: Layer) -> None:
    if not layer.canonical_type:
        raise _UnsupportedLayerError(f"layer type {quote(layer.type)}")
    parameter_count = _PARAMETER_COUNTS.get(layer.canonical_type, 0)
    extra_parameters = [name for index, name in layer.weights.items() if index >= parameter_count]
    if unused := layer.unused_arrays + extra_parameters:
        field_name = unused[0].partition("{")[0]
        raise _UnsupportedLayerError(
            f"a {layer.type} layer that also has the weights {quote(field_name)}"
        )
    input_count = _INPUT_COUNTS.get(layer.canonical_type, 1)
    if len(layer.outputs) != 1 or input_count not in (None, len(layer.inputs)):
        raise _UnsupportedLayerError(
            f"a {layer.type} layer with {len(layer.inputs)} inputs and {len(layer.outputs)} outputs"
        )


def _validate_window(*sizes: float) -> list[int]:
    """Return the window sizes from a normalization's `param`, truncated to integers."""
    if not all(1 <= int(size) <= _MAX_INT_OPTION for size in sizes):
        raise _InvalidLayerError(
            f"param has a window that is out of range: {list(sizes)}, expected 1 to "
            f"{_MAX_INT_OPTION}"
        )
    return list(map(int, sizes))
