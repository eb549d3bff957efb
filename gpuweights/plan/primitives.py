"""The operations that a back end implements, as plain data over strided views.

Each primitive writes `y`, and `reads` lists the other views that may be in the arena. Only
`Elementwise`, `Reduction` and `Gather` accept integers and bool, apart from the condition of
`Attention`.
"""

import math
from typing import NamedTuple

from ..core.arithmetic import ceil_div, round_up
from ..core.tensor_info import Shape
from .opcodes import Activation, Op, PoolingMode
from .structs import MAX_AXES
from .views import DeviceConstant, Storage, View, merge_axes

UNCLAMPED = (-math.inf, math.inf)


class Window(NamedTuple):
    """How a window slides over height and width. Positions outside the image are padding."""

    kernel_size: Shape = (1, 1)
    strides: Shape = (1, 1)
    dilations: Shape = (1, 1)
    padding_before: Shape = (0, 0)
    """The padding at the top and on the left."""
    output_size: Shape = (1, 1)


class FilterLayout(NamedTuple):
    """Packed filters are [group][panel][K tile][output in the panel][depth in the tile].

    The depth runs over filter rows, columns and then channels, and is padded with zeros.
    """

    panel_width: int
    padded_channels: int
    tile_depth: int = 1
    storage: Storage = Storage.FLOAT32
    overrun: int = 0
    """How many elements beyond the end a kernel may read, and ignore."""

    @property
    def is_tiled(self) -> bool:
        """Whether this is the layout of tensor cores."""
        return self.tile_depth > 1

    def get_packed_shape(self, shape: Shape) -> Shape:
        """Return (group, panel, padded depth, panel width) for (group, output, H, W, channel)."""
        groups, out_channels, height, width, _ = shape
        depth = height * width * self.padded_channels
        panels = ceil_div(out_channels, self.panel_width)
        return groups, panels, round_up(depth, self.tile_depth), self.panel_width


class PackFilters(NamedTuple):
    """Writes filters in `layout`, multiplying those of each output channel by its `scale`."""

    x: View
    """(group, output, H, W, channel)."""
    y: View
    layout: FilterLayout
    scale: View | None = None
    first_output: int = 0
    """Where the outputs of `x` start among those of `y`."""

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.x,)


class Repack(NamedTuple):
    """Copies five axes to a contiguous `y`, whose last axis is padded with zeros."""

    x: View
    y: View

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.x,)


class Convolution(NamedTuple):
    """Also any matrix product: its window is 1x1, and each matrix of a batch is a group."""

    x: View
    """(group, N, H, W, C). C is adjacent, or will be once `assign_storage` has repacked it."""
    y: View
    """(group, pixel, output), with the outputs adjacent."""
    window: Window
    filters: View
    """Of `FilterLayout.get_packed_shape`."""
    bias: View | None = None
    """(group, panel, the panel's outputs), contiguous."""
    residual: View | None = None
    """Has the strides of `y`. With tensor cores, its pixel stride may differ."""
    clamp: tuple[float, float] = UNCLAMPED
    uses_tensor_cores: bool = False
    """The filters are tiled. Only then may the fields below be set."""
    activation: Activation = Activation.IDENTITY
    """Applied after the clamp."""
    negative_slope: float = 0.0
    adds_residual_last: bool = False
    """The residual is added after the activation, and not before the clamp."""

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.x, self.filters, self.residual) if self.residual else (self.x, self.filters)


class Pooling(NamedTuple):
    """A window over each channel separately, which includes depthwise convolution."""

    x: View
    """NHWC, with C adjacent."""
    y: View
    """NHWC. It is contiguous, except that on CUDA its pixels may be further apart."""
    window: Window
    mode: PoolingMode
    filters: View | None = None
    bias: View | None = None
    clamp: tuple[float, float] = UNCLAMPED
    activation: Activation = Activation.IDENTITY
    """Applied after the clamp. It is set only for a back end that `supports` the result."""
    negative_slope: float = 0.0

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.x,)


class Resize(NamedTuple):
    """Nearest or linear resizing of height and width. `x` and `y` are as for `Pooling`."""

    x: View
    y: View
    indices: View
    """Constant int64: the two source indices of each output row, and then of each column."""
    weights: View | None = None
    """Constant: the weight of each second index. Without it, only the first indices are read."""

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.x,)


class Softmax(NamedTuple):
    """Softmax, or its logarithm, of each row of a contiguous matrix."""

    x: View
    y: View
    is_logarithmic: bool

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.x,)


class Normalization(NamedTuple):
    """Layer or RMS normalization of each row of a contiguous matrix."""

    x: View
    y: View
    scale: View
    """One contiguous row, as is `bias`."""
    bias: View
    epsilon: float
    subtracts_mean: bool = True
    """False for RMS normalization."""

    @property
    def reads(self) -> tuple[View, ...]:
        return self.x, self.scale, self.bias


class GroupNorm(NamedTuple):
    """Normalizes each group of each image, then applies `activation`."""

    x: View
    """(image, pixel, group, channel), contiguous except for its pixel stride. `y` is contiguous."""
    y: View
    scale: View
    bias: View
    epsilon: float
    activation: Activation = Activation.IDENTITY
    negative_slope: float = 0.0

    @property
    def reads(self) -> tuple[View, ...]:
        return self.x, self.scale, self.bias


class Attention(NamedTuple):
    """softmax(scale * q k^T + mask) v, over (image, head, token, channel)."""

    q: View
    k: View
    v: View
    y: View
    scale: float
    mask: View | None = None
    """(image, head, query, key), as is `condition`."""
    condition: View | None = None
    """Bool. Where it equals `fills_if`, `fill_value` replaces the scaled score, before `mask`."""
    fills_if: bool = True
    fill_value: float = 0.0
    zeroes_nan: bool = False
    """A row whose softmax is NaN, such as a fully masked one, has probabilities of 0."""

    @property
    def reads(self) -> tuple[View, ...]:
        return self.q, self.k, self.v, *filter(None, (self.mask, self.condition))


class Reduction(NamedTuple):
    """Reduces the middle one of three contiguous axes. Integers must be stored in 64 bits."""

    x: View
    y: View
    opcode: Op
    """One of `REDUCTION_OPCODES`."""
    scale: float
    """A factor for floating-point results."""

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.x,)


class Gather(NamedTuple):
    """Selects along the middle one of three contiguous axes. Negative indices count backward."""

    x: View
    y: View
    indices: View
    """Contiguous, and of any integer type."""

    @property
    def reads(self) -> tuple[View, ...]:
        return self.x, self.indices


class Instruction(NamedTuple):
    """One update of the accumulator of an `Elementwise`."""

    opcode: Op
    operand: View | Storage | float = 0.0
    """A scalar is an `int` if the compute type is an integer. Only CAST takes a `Storage`."""
    condition: View | None = None
    """The bool tensor of SELECT and RSELECT."""


class Elementwise(NamedTuple):
    """Applies `instructions` to `x`, over views of one shape. Without any, it is a copy or a cast.

    Every load converts to `compute_type`, and the store converts to the storage of `y`. A float
    becomes an integer by truncation to 64 bits, with saturation and with 0 for NaN. An integer is
    narrowed by wrapping, and any nonzero value becomes True.
    """

    x: View
    y: View
    instructions: tuple[Instruction, ...]
    compute_type: Storage
    """FLOAT32, INT64 or UINT64. With an integer type, no view is floating-point."""

    @property
    def reads(self) -> tuple[View, ...]:
        views = [self.x]
        for _, operand, condition in self.instructions:
            if isinstance(operand, View):
                views.append(operand)
            if condition:
                views.append(condition)
        return tuple(views)

    def get_merged_axes(self) -> list[list[int]]:
        """Return MAX_AXES axes, each as its size and then the strides of `y` and of `reads`.

        Raises:
            NotImplementedError: more than MAX_AXES axes remain after merging.
        """
        views = (self.y, *self.reads)
        axes = merge_axes(views)
        if len(axes) > MAX_AXES:
            raise NotImplementedError(
                f"an elementwise operation over {len(axes)} separate axes; the limit is {MAX_AXES}"
            )
        return [[1, *[0] * len(views)]] * (MAX_AXES - len(axes)) + axes


CudaPrimitive = PackFilters | Repack | GroupNorm | Attention | Resize
"""The primitives that a plan for the CPU never contains."""
Primitive = (
    Convolution
    | Pooling
    | Softmax
    | Normalization
    | Reduction
    | Gather
    | Elementwise
    | CudaPrimitive
)
type Step = tuple[str, Primitive]
"""A primitive, with the name of the layer that it computes."""


def can_set_error_flag(primitive: Primitive) -> bool:
    """Return whether `primitive` validates indices at run time. Lowering validates constants."""
    return isinstance(primitive, Gather) and not isinstance(
        primitive.indices.buffer, DeviceConstant
    )
