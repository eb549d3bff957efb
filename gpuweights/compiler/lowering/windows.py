"""The geometry of sliding windows, which convolution and pooling share."""

from collections.abc import Sequence

from ...core.arithmetic import ceil_div
from ...core.tensor_info import Shape
from ...plan.primitives import Window
from ...plan.views import View
from .arguments import make_scalar
from .plan_builder import PlanBuilder

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
Sizes = Sequence[int] | None  # Not a `type` alias: the registry compares annotations.
_MAX_ATTRIBUTE_VALUE = 1 << 20  # The product of two such values cannot overflow in a kernel.


def to_nhwc(builder: PlanBuilder, x: View, *, allow_strided: bool = False) -> View:
    """Return NCHW or NCW `x` as NHWC on the device, with adjacent channels unless `allow_strided`.

    Raises:
        ValueError: `x` has no spatial axis.
        NotImplementedError: it has more than two.
    """
    if x.rank > 4:
        raise NotImplementedError(f"a window over {x.rank - 2} spatial axes")
    if x.rank < 3:
        raise ValueError(f"expected an NCHW image, found shape {x.shape}")
    if x.rank == 3:
        x = builder.reshape(x, (*x.shape[:2], 1, x.shape[2]))
    x = x.transpose((0, 2, 3, 1))
    needs_copy = not allow_strided and x.shape[3] != 1 and x.strides[3] != 1
    return builder.make_contiguous(x) if needs_copy else builder.to_device(x)


def from_nhwc(y: View, rank: int) -> View:
    """Return NHWC `y` as NCHW if `rank` is 4, and otherwise as NCW."""
    return y.transpose((0, 3, 1, 2) if rank == 4 else (0, 3, 2))


def expand_to_2d(name: str, values: Sizes, default: int, spatial_rank: int) -> Shape:
    """Return the attribute `name`, which has a value for each spatial axis, for height and width.

    Raises:
        ValueError: the count of `values` is not `spatial_rank`, or one is below `default` or is
            too large.
    """
    if values is None:
        return default, default
    is_in_range = all(default <= value <= _MAX_ATTRIBUTE_VALUE for value in values)
    if len(values) != spatial_rank or not is_in_range:
        raise ValueError(
            f"{name} has the values {list(values)}, expected {spatial_rank} from {default} to "
            f"{_MAX_ATTRIBUTE_VALUE:,}"
        )
    return (*[default] * (2 - spatial_rank), *map(int, values))


def split_pads(pads: Sizes, spatial_rank: int) -> tuple[Shape, Shape]:
    """Return ONNX's `pads` as (top, left) and (bottom, right)."""
    return (
        expand_to_2d("the first half of pads", pads and pads[:spatial_rank], 0, spatial_rank),
        expand_to_2d("the second half of pads", pads and pads[spatial_rank:], 0, spatial_rank),
    )


def compute_window(
    x: View,
    kernel_shape: Sizes,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil_mode: int = 0,
) -> tuple[Window, Shape]:
    """Return the window that ONNX's attributes describe over NCHW or NCW `x`.

    Returns:
        The window, and the padding at the bottom and on the right.

    Raises:
        ValueError: an attribute is invalid, or the padded image is smaller than the kernel.
    """
    spatial_rank = x.rank - 2
    kernel_size = expand_to_2d("kernel_shape", kernel_shape, 1, spatial_rank)
    strides = expand_to_2d("strides", strides, 1, spatial_rank)
    dilations = expand_to_2d("dilations", dilations, 1, spatial_rank)
    padding_before, padding_after = map(list, split_pads(pads, spatial_rank))
    output_size = []
    for axis, size in enumerate((1, *x.shape[2:])[-2:]):
        stride = strides[axis]
        effective_kernel_size = (kernel_size[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            total = max((ceil_div(size, stride) - 1) * stride + effective_kernel_size - size, 0)
            padding_before[axis] = ceil_div(total, 2) if auto_pad == "SAME_LOWER" else total // 2
            padding_after[axis] = total - padding_before[axis]
        last_start = padding_before[axis] + size + padding_after[axis] - effective_kernel_size
        count = (ceil_div(last_start, stride) if ceil_mode else last_start // stride) + 1
        if ceil_mode and (count - 1) * stride >= padding_before[axis] + size:
            count -= 1  # The last window would contain only padding.
        if count < 1 or not size:
            raise ValueError(f"an image of {x.shape[2:]} is smaller than the window {kernel_size}")
        output_size.append(count)
    window = Window(
        kernel_size=kernel_size,
        strides=strides,
        dilations=dilations,
        padding_before=tuple(padding_before),
        output_size=tuple(output_size),
    )
    return window, tuple(padding_after)


def materialize_padding(
    builder: PlanBuilder, image: View, window: Window, padding_after: Shape
) -> tuple[View, Window]:
    """Return NHWC `image` as a contiguous, zero-padded tensor, and `window` adjusted to that."""
    if any((*window.padding_before, *padding_after)):
        before, after = (0, *window.padding_before, 0), (0, *padding_after, 0)
        image = builder.emit_padding(image, before, after, make_scalar(0), range(4))
    return builder.make_contiguous(image), window._replace(padding_before=(0, 0))
