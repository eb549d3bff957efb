"""Lowers resizing to `Resize`, gathers or matrix products, whose tables follow from the shapes."""

import typing
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...core.array_types import HostArray
from ...core.dtypes import FLOAT32, INT64, is_floating
from ...graph.decompositions import create_averaging_matrix
from ...plan.opcodes import Op
from ...plan.primitives import Resize
from ...plan.views import View, get_contiguous_strides
from .arguments import get_integers, normalize_axes, require_floating, require_length
from .matmul import lower_matmul
from .plan_builder import PlanBuilder
from .registry import OPERATORS, register_operator

_MAX_SCALE = 1 << 32
# The bytes of temporary host arrays, for each output coordinate and each element of a matrix.
_COORDINATE_BYTES = 32
_MATRIX_ELEMENT_BYTES = 16
# The input coordinates of the output indices `i`, for an axis resized from `source` to `target`.
_COORDINATE_TRANSFORMS: dict[str, Callable[[HostArray, int, int, float], HostArray]] = {
    "half_pixel": lambda i, source, target, scale: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, source, target, scale: (
        (i + 0.5) / scale - 0.5 if target > 1 else np.zeros(i.shape)
    ),
    "align_corners": lambda i, source, target, scale: i * (source - 1) / max(target - 1, 1),
    "asymmetric": lambda i, source, target, scale: i / scale,
}
_ROUNDING_MODES: dict[str, Callable[[HostArray], HostArray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _get_scaled_sizes(
    input_sizes: Sequence[int], scales: View | None, sizes: View | None
) -> Sequence[float]:
    """Return the output sizes, before they are rounded down."""
    if sizes:
        require_length("sizes", sizes, len(input_sizes))
        return get_integers(sizes)
    if not scales:
        raise ValueError("neither scales nor sizes are given")
    require_length("scales", scales, len(input_sizes))
    if not is_floating(scales.dtype):
        raise ValueError(f"scales must be floating-point, not {scales.dtype}")
    factors = scales.to_numpy().ravel().tolist()
    if not all(0 < factor < _MAX_SCALE for factor in factors):
        raise ValueError(f"scales={factors} must be positive and below {_MAX_SCALE}")
    return [size * factor for size, factor in zip(input_sizes, factors, strict=True)]


@register_operator(
    "Resize",
    static=[2, 3],
    mode=("nearest", "linear"),
    coordinate_transformation_mode=_COORDINATE_TRANSFORMS,
    nearest_mode=_ROUNDING_MODES,
    antialias=[0],
    exclude_outside=[0],
    keep_aspect_ratio_policy=["stretch"],
)
def lower_resize(
    builder: PlanBuilder,
    x: View,
    roi: View | None = None,
    scales: View | None = None,
    sizes: View | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] | None = None,
) -> View:
    resized_axes = normalize_axes(axes, x.rank) if axes else range(x.rank)
    if mode == "linear":
        require_floating("linear Resize", x)
    scaled_sizes = _get_scaled_sizes([x.shape[axis] for axis in resized_axes], scales, sizes)
    transform = _COORDINATE_TRANSFORMS[coordinate_transformation_mode]
    coordinates_by_axis: dict[int, HostArray] = {}
    for axis, scaled_size in zip(resized_axes, scaled_sizes, strict=True):
        input_size, output_size = x.shape[axis], int(scaled_size)
        if scaled_size == input_size:
            continue
        if not input_size:
            raise ValueError(f"cannot resize the empty axis {axis} of {x.shape} to {scaled_size}")
        builder.check_shape_limit((output_size,), _COORDINATE_BYTES)
        scale = scaled_size / input_size
        coordinates = transform(np.arange(output_size), input_size, output_size, scale)
        # Rounding keeps a tie from depending on the last bit of a quotient.
        coordinates = coordinates.round(9).clip(0, input_size - 1)
        if mode == "nearest":
            coordinates = _ROUNDING_MODES[nearest_mode](coordinates)
        coordinates_by_axis[axis] = coordinates
    if y := _emit_image_resize(builder, x, coordinates_by_axis, is_linear=mode == "linear"):
        return y

    def gather(source: View, indices: HostArray, axis: int) -> View:
        return builder.emit_gather(source, View.from_array(indices.astype(INT64)), axis)

    for axis, coordinates in coordinates_by_axis.items():
        if mode == "nearest":
            x = gather(x, coordinates, axis)
            continue
        low, high = gather(x, np.floor(coordinates), axis), gather(x, np.ceil(coordinates), axis)
        weights = (coordinates % 1).astype(FLOAT32).reshape(-1, *[1] * (x.rank - 1 - axis))
        x = builder.emit_elementwise(
            high, (Op.SUB, low), (Op.MUL, View.from_array(weights)), (Op.ADD, low)
        )
    return x


def _emit_image_resize(
    builder: PlanBuilder, x: View, coordinates_by_axis: Mapping[int, HostArray], *, is_linear: bool
) -> View | None:
    """Emit one `Resize`, or return None if it cannot resize these axes on this back end."""
    if x.rank != 4 or not x.size or not x.storage.is_floating or not coordinates_by_axis:
        return None
    if coordinates_by_axis.keys() <= {2, 3}:
        order = (0, 2, 3, 1)
    elif coordinates_by_axis.keys() <= {1, 2}:
        order = (0, 1, 2, 3)
    else:
        return None
    image = x.transpose(order)
    is_planar = image.shape[3] > 1 and image.strides[3] != 1
    if is_planar:  # Each channel is then an image of its own.
        if order[3] != 1 or not (
            planes := x.try_reshape((x.shape[0] * x.shape[1], *x.shape[2:], 1))
        ):
            return None
        image = planes
    if not builder.backend.supports(Resize(image, image, indices=image)):
        return None
    rows, columns = (coordinates_by_axis.get(axis, np.arange(x.shape[axis])) for axis in order[1:3])
    shape = list(x.shape)
    shape[order[1]], shape[order[2]] = len(rows), len(columns)
    y = builder.create_tensor(tuple(shape), None if is_planar else order, dtype=x.dtype)
    target_shape = image.shape[0], len(rows), len(columns), image.shape[3]
    coordinates = np.concatenate([rows, columns])
    indices = np.stack([np.floor(coordinates), np.ceil(coordinates)], axis=1).astype(INT64)
    weights = View.from_array((coordinates % 1).astype(FLOAT32))
    builder.emit(
        Resize(
            x=builder.to_device(image),
            y=y.as_strided(target_shape, get_contiguous_strides(target_shape)),
            indices=builder.to_device(View.from_array(indices)),
            weights=builder.to_device(weights) if is_linear else None,
        )
    )
    return y


@register_operator("AdaptiveAveragePool")
def lower_adaptive_average_pool(
    builder: PlanBuilder, x: View, *, size: Sequence[int] = (1, 1)
) -> View:
    """Lower PyTorch's operator, which ONNX lacks."""
    if x.rank != 4 or not all(x.shape[2:]):
        raise ValueError(f"expected a non-empty NCHW image, found shape {x.shape}")
    if len(size) != 2 or min(size) < 1:
        raise ValueError(f"size={list(size)} must be a positive height and width")
    if x.shape[2:] == tuple(size):
        return x
    require_floating("AdaptiveAveragePool", x)
    kernel_shape, remainders = zip(*map(divmod, x.shape[2:], size), strict=True)
    if not any(remainders):
        pool = OPERATORS["AveragePool"]
        y = pool.lower(builder, x, kernel_shape=kernel_shape, strides=kernel_shape)
        return typing.cast(View, y)
    for output_size in reversed(size):
        builder.check_shape_limit((x.shape[3], output_size), _MATRIX_ELEMENT_BYTES)
        matrix = View.from_array(create_averaging_matrix(x.shape[3], output_size))
        x = lower_matmul(builder, x, matrix).transpose((0, 1, 3, 2))
    return x
