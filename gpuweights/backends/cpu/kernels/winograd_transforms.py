"""Winograd's filter, input and output transforms, with the checks that bound their error.

The rounding errors of a directly computed output are relative to its magnitude sum
`S = sum(|w| * |x|) + |bias|`, over its receptive field. The transforms mix all pixels of a tile's
input patch and all taps of a 3x3 kernel, so in Winograd's algorithm filter `k` instead gets, from
each channel `c`, errors relative to `norm1(w[k, c]) * norm2(patch[c])`.

The host factors the kernel norms as `norm1(w[k, c]) <= filter_scale[k] * channel_scale[c]`. The
root sum of squares of those terms is therefore at most the error scale

    E = filter_scale[k] * patch_norm,  where  patch_norm = norm2(channel_scale * patch).

For any filters and input, `transform_output` keeps an output only if `E / S` is within the
host's limit, and otherwise computes it directly. It needs just a lower bound on `S`. The first is
`|sum(w * x)| + |bias|`, which it already has. Where that sum cancels, it adds up terms of `S` until
they suffice; if they never do, the same loop has computed the direct sum.

`transform_input` has a stricter check for the common case, a pixel that is an outlier for the layer
as a whole. It flags a tile unless the patch's energy, `patch_norm ** 2`, is finite and within
`_MAX_ENERGY_RATIO` of that of each of four reference pixels. Every receptive field has one of them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ....jit.intrinsics import make_stack_allocator, make_struct_cast
from ....jit.simd import (
    F32,
    U32,
    U64,
    Variable,
    Vector,
    emit_if,
    emit_loop,
    emit_while,
    load,
    load_struct,
    simd_function,
    splat,
    store,
)
from ....plan.structs import CONVOLUTION
from ..structs import (
    WINOGRAD_FILTER_TRANSFORM,
    WINOGRAD_INPUT_TRANSFORM,
    WINOGRAD_OUTPUT_TRANSFORM,
    WINOGRAD_OVERFLOW_MARGIN,
    WINOGRAD_REFERENCE_COUNT,
)
from .winograd_matrices import apply_transform_2d, create_matrices

# Once an output of a tile has been recomputed, the others are checked against a limit that is this
# many times lower. That check is too slow for every tile, since most outputs then need terms of S.
_RECHECK_STRICTNESS = 64
# Along an axis of F(4x4), sum(|A| * |G| * |B|) for one tap and pixel is at most 6.2 for the outer
# outputs, and 2.1 for the inner ones. Their lower limit halves the tiles that need terms of S.
_INNER_ERROR_GAIN = 0.34
_MAX_ENERGY_RATIO = 4096  # A uniform 6x6 patch has a ratio of 36.
# Sums of squares start at this value, because arithmetic on subnormal numbers is slow.
_INITIAL_ENERGY = 2.0**-110
_MIN_ENERGY = 2.0**-80  # Below this, underflow makes an energy too inexact to compare.
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
_TAP_COUNT = 9
_CENTER_TAP = 4

_as_filter_transform = make_struct_cast(WINOGRAD_FILTER_TRANSFORM)


def transform_filters(lanes: int, tile_size: int) -> Callable[..., int]:
    """Return the kernel for a WINOGRAD_FILTER_TRANSFORM. A task is one channel of one panel."""
    matrix = create_matrices(tile_size).filter
    point_count = len(matrix) ** 2

    @simd_function
    def transform_channel(
        source: Vector, destination: Vector, norms: Vector, stride: Vector, row_bytes: Vector
    ) -> None:
        with emit_loop(row_bytes.coerce(0), row_bytes, 4 * lanes) as offset:
            weights = [
                load(source + stride * tap + offset, F32, lanes) for tap in range(_TAP_COUNT)
            ]
            norm = functools.reduce(operator.add, map(abs, weights))
            # Subnormal weights have the absolute rounding error of the smallest normal number.
            store(norms + offset, norm.equals(0).select(0, norm.maximum(_SMALLEST_NORMAL)))
            for point, value in enumerate(apply_transform_2d(matrix, weights.__getitem__)):
                store(destination + stride * point + offset, value)

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        transform = _as_filter_transform(arguments)
        row_bytes = 4 * transform.panel_width
        stride = transform.channel_count * row_bytes
        for task in range(start, stop):
            panel, channel = divmod(task, transform.channel_count)
            source = transform.source + _TAP_COUNT * panel * stride + channel * row_bytes
            destination = transform.destination + point_count * panel * stride + channel * row_bytes
            norms = transform.norms + task * row_bytes
            transform_channel(source, destination, norms, stride, row_bytes)
        return 0

    return kernel


def transform_input(lanes: int, tile_size: int) -> Callable[..., int]:
    """Return the kernel `(transform, 0, 0, 0)`, for a WINOGRAD_INPUT_TRANSFORM.

    It stores `patch_norm`, and returns nonzero if the patch has an outlier or almost no energy.
    """
    matrix = create_matrices(tile_size).input
    patch_size = len(matrix)

    @simd_function
    def transform_patch(arguments: Vector) -> Vector:
        patch = load_struct(arguments, WINOGRAD_INPUT_TRANSFORM)
        initial = splat(arguments, _INITIAL_ENERGY, lanes)
        energy = Variable(initial)
        with emit_loop(arguments.coerce(0), patch.channel_count * 4, 4 * lanes) as offset:
            column_sums = [initial] * patch_size  # Separate sums shorten the dependency chain.

            def load_pixel(index: int) -> Vector:
                value = load(load(patch.pixels + 8 * index, U64) + offset, F32, lanes)
                row, column = divmod(index, patch_size)
                column_sums[column] = value.fma(value, column_sums[column])
                if row == patch_size - 1:
                    weight = load(patch.channel_weights + offset, F32, lanes)
                    energy.value = column_sums[column].fma(weight, energy.value)
                return value

            for point, value in enumerate(apply_transform_2d(matrix, load_pixel)):
                store(patch.destination + patch.point_stride * point + offset, value)

        # This is a second loop because the first has no free registers.
        indices = range(WINOGRAD_REFERENCE_COUNT)
        references = [load(patch.reference_pixels + 8 * index, U64) for index in indices]
        accumulators = [Variable(initial) for _ in references]
        with emit_loop(arguments.coerce(0), patch.channel_count * 4, 4 * lanes) as offset:
            weight = load(patch.channel_weights + offset, F32, lanes)
            for pixel, accumulator in zip(references, accumulators, strict=True):
                value = load(pixel + offset, F32, lanes)
                accumulator.value = value.fma(value, initial).fma(weight, accumulator.value)
        reference_energies = _reduce_each([accumulator.value for accumulator in accumulators])
        patch_energy = energy.value.reduce_lanes(operator.add)
        store(patch.patch_norm, patch_energy.extract_lane(0).call_intrinsic("sqrt"))
        threshold = (patch_energy * (1 / _MAX_ENERGY_RATIO)).maximum(_MIN_ENERGY)
        # NaN and infinity fail the comparison.
        return (~(threshold < reference_energies)).to_bitmask()

    def kernel(arguments: int, unused_1: int, unused_2: int, unused_3: int) -> int:
        return int(transform_patch(arguments))

    return kernel


def _reduce_each(vectors: list[Vector]) -> Vector:
    """Sum the lanes of each of 2**n `vectors`. Each lane of the result has one of the sums."""
    lanes = vectors[0].lanes
    distance = lanes // 2
    while distance:
        if len(vectors) == 1:
            vectors = vectors * 2
        # Lanes in which the bit `distance` is set take the pair's second vector.
        indices = [lane + (lanes if lane & distance else 0) for lane in range(lanes)]
        partner_indices = [index ^ distance for index in indices]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(indices, b) + a.shuffle(partner_indices, b) for a, b in pairs]
        distance //= 2
    return vectors[0]


def transform_output(lanes: int, tile_size: int) -> Callable[..., int]:
    """Return the kernel `(transform, 0, 0, 0)`, for a WINOGRAD_OUTPUT_TRANSFORM.

    It also checks the outputs' accuracy, and applies the epilogue: bias, residual and clamp.
    """
    matrix = create_matrices(tile_size).output
    allocate_buffer = make_stack_allocator(4 * lanes * tile_size**2)

    @simd_function
    def transform_tile(arguments: Vector, buffer: Vector) -> None:
        tile = load_struct(arguments, WINOGRAD_OUTPUT_TRANSFORM)
        conv = load_struct(tile.convolution, CONVOLUTION)
        low, high = conv.low.broadcast(lanes), conv.high.broadcast(lanes)
        with emit_loop(arguments.coerce(0), tile.output_count * 4, 4 * lanes) as offset:

            def load_product(point: int) -> Vector:
                return load(tile.products + tile.point_stride * point + offset, F32, lanes)

            sums = list(apply_transform_2d(matrix, load_product))
            bias = load(tile.bias + offset, F32, lanes)
            sums = _verify_tile(tile, offset, sums, bias, buffer, tile_size)

            def emit_epilogue(has_residual: bool) -> None:
                for index, value in enumerate(sums):
                    row, column = divmod(index, tile_size)
                    y_offset = (conv.out_w * row + column) * conv.y_pixel * 4 + offset
                    with emit_if((tile.pixel_mask & (1 << index)) > 0):
                        if has_residual:
                            value += load(tile.residual + y_offset, F32, lanes) + bias
                        else:
                            value += bias
                        store(tile.y + y_offset, value.maximum(low).minimum(high))

            with emit_if(tile.residual > 0):
                emit_epilogue(has_residual=True)
            with emit_if(tile.residual.equals(0)):
                emit_epilogue(has_residual=False)

    def kernel(arguments: int, unused_1: int, unused_2: int, unused_3: int) -> int:
        return int(transform_tile(arguments, allocate_buffer()))

    return kernel


def _verify_tile(
    tile: Any, offset: Vector, sums: list[Vector], bias: Vector, buffer: Vector, tile_size: int
) -> list[Vector]:
    """Return `sums`, with the direct sum in place of each that may be inaccurate.

    `sums` has a vector for each pixel of the tile, for the filters from the byte `offset` on.
    """
    lanes = bias.lanes
    filter_scales = load(tile.filter_scales + offset, F32, lanes)
    error_scale: Vector = filter_scales * tile.patch_norm.broadcast(lanes)

    def compute_threshold(strictness: float) -> Vector:
        threshold = error_scale.fma(strictness / WINOGRAD_OVERFLOW_MARGIN, -abs(bias))
        # An infinite scale gives NaN, which fails every comparison, even with an infinite sum.
        return error_scale.fma(0, threshold)

    gains = _list_error_gains(tile_size)
    thresholds = {gain: compute_threshold(gain) for gain in dict.fromkeys(gains)}
    is_verified = []
    for gain, threshold in thresholds.items():
        magnitudes = [abs(x) for x, other in zip(sums, gains, strict=True) if other == gain]
        while len(magnitudes) > 1:
            magnitudes = list(map(Vector.minimum, magnitudes[::2], magnitudes[1::2]))
        is_verified.append(magnitudes[0] >= threshold)
    results = [Variable(value) for value in sums]
    with emit_if((~functools.reduce(operator.and_, is_verified)).to_bitmask() > 0, likely=False):
        for index, value in enumerate(sums):
            store(buffer + 4 * lanes * index, value)
        unverified = _find_unverified_pixels(sums, [thresholds[gain] for gain in gains])
        pending = Variable(unverified & tile.pixel_mask)
        current_threshold, recomputed = Variable(thresholds[1]), Variable(offset.coerce(0))
        with emit_while(lambda: pending.value > 0, offset):
            pixel = pending.value.count_trailing_zeros()
            pixel_bit = offset.coerce(1) << pixel
            pending.value ^= pixel_bit
            row, column = _emit_divmod(pixel, tile_size)
            address = buffer + pixel * (4 * lanes)
            is_inaccurate, direct_sum = _verify_pixel(
                tile, row, column, offset, load(address, F32, lanes), current_threshold.value
            )
            with emit_if(is_inaccurate):
                store(address, direct_sum)
                with emit_if(recomputed.value.equals(0)):
                    current_threshold.value = compute_threshold(_RECHECK_STRICTNESS)
                    pending.value = tile.pixel_mask ^ pixel_bit
                recomputed.value |= pixel_bit
        for index, result in enumerate(results):
            result.value = load(buffer + 4 * lanes * index, F32, lanes)
    return [result.value for result in results]


def _list_error_gains(tile_size: int) -> list[float]:
    """Return how much the transforms amplify errors at each pixel, relative to a corner."""
    axis_gains = [1, *[_INNER_ERROR_GAIN] * (tile_size - 2), 1]
    return [row_gain * column_gain for row_gain in axis_gains for column_gain in axis_gains]


def _find_unverified_pixels(sums: list[Vector], thresholds: list[Vector]) -> Vector:
    """Return a mask with a bit for each of `sums` that is below its threshold in some lane."""
    lane_masks = thresholds[0].bitcast(U32).coerce(0)
    for index, (value, threshold) in enumerate(zip(sums, thresholds, strict=True)):
        # With `abs`, the fast path would have to keep its magnitudes in registers.
        is_verified = (value >= threshold) | (value <= -threshold)
        lane_masks = is_verified.select(lane_masks, lane_masks | (1 << index))
    return lane_masks.reduce_lanes(operator.or_).extract_lane(0).to_integer_width(U64)


def _verify_pixel(
    tile: Any, row: Vector, column: Vector, offset: Vector, value: Vector, threshold: Vector
) -> tuple[Vector, Vector]:
    """Add up `|w * x|` until it reaches `threshold`, in the lanes where `|value|` does not.

    Returns whether it never did and, in that case, `sum(w * x)`.
    """
    lanes, conv = value.lanes, load_struct(tile.convolution, CONVOLUTION)
    unroll_count = min(lanes, 8)  # This divides the number of channels.
    threshold = (abs(value) >= threshold).select(0, threshold)
    total, magnitude = Variable(value.coerce(0)), Variable(value.coerce(0))

    def is_unverified() -> Vector:
        return _is_any_below(magnitude.value, threshold)

    # The center tap goes first: it is the least likely to be padding or to be pruned.
    tap_index = Variable(offset.coerce(_CENTER_TAP))
    with emit_while(lambda: (tap_index.value < _CENTER_TAP + _TAP_COUNT) & is_unverified(), offset):
        _, tap = _emit_divmod(tap_index.value, _TAP_COUNT)
        tap_index.value += 1
        tap_row, tap_column = _emit_divmod(tap, 3)
        input_row = tile.top + row + tap_row - conv.pad_top
        input_column = tile.left + column + tap_column - conv.pad_left
        x_offset = tile.image * conv.x_image + input_row * conv.x_row + input_column * conv.x_column
        # The comparisons are unsigned, so a negative coordinate is outside too.
        is_inside = (input_row < conv.in_h) & (input_column < conv.in_w)
        pixel = is_inside.select(conv.x + x_offset * 4, tile.zeros)
        row_bytes = tile.panel_width * 4
        filters = tile.filters + tap * conv.channels * row_bytes + offset
        channel = Variable(offset.coerce(0))
        with emit_while(lambda: (channel.value < conv.channels) & is_unverified(), offset):
            products = [
                load(pixel + (channel.value + index) * 4, F32).broadcast(lanes)
                * load(filters + (channel.value + index) * row_bytes, F32, lanes)
                for index in range(unroll_count)
            ]
            total.value += functools.reduce(operator.add, products)
            magnitude.value += functools.reduce(operator.add, map(abs, products))
            channel.value += unroll_count
    return is_unverified(), total.value


def _is_any_below(values: Vector, threshold: Vector) -> Vector:
    """Return whether any lane is less than its `threshold`, or either of the two is NaN."""
    is_below: Vector = (~(values >= threshold)).to_bitmask() > 0
    return is_below


def _emit_divmod(dividend: Vector, divisor: int) -> tuple[Vector, Vector]:
    quotient = dividend / divisor
    return quotient, dividend - quotient * divisor
