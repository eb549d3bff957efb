"""The Toom-Cook matrices of Winograd's F(2x2, 3x3) and F(4x4, 3x3), and code that applies them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ....core.array_types import HostArray
from ....jit.simd import Vector

# The interpolation points for each tile size, besides infinity. They give far smaller rounding
# errors than the usual 0, 1, -1, 2 and -2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


class TransformMatrices(NamedTuple):
    """In Lavin and Gray's notation, these are B^T, G and A^T."""

    input: HostArray
    filter: HostArray
    output: HostArray


def create_matrices(tile_size: int) -> TransformMatrices:
    points = np.array(_POINTS[tile_size])
    other_points = [np.delete(points, index) for index in range(len(points))]
    input_rows = [[*np.poly(roots)[::-1], 0] for roots in other_points] + [np.poly(points)[::-1]]
    scales = [np.prod(point - others) for point, others in zip(points, other_points, strict=True)]
    filter_rows = [*(np.vander(points, 3, increasing=True) / np.c_[scales]), [0, 0, 1]]
    output_columns = [*np.vander(points, tile_size, increasing=True), np.eye(tile_size)[-1]]
    return TransformMatrices(
        input=np.array(input_rows),
        filter=np.array(filter_rows),
        output=np.transpose(output_columns),
    )


def _emit_dot_product(coefficients: HostArray, values: list[Vector]) -> Vector:
    # A term whose coefficient is 1 goes first, where it needs no multiplication.
    terms = sorted(zip(map(float, coefficients), values, strict=True), key=lambda t: t[0] != 1)
    (coefficient, total), *remaining_terms = [term for term in terms if term[0]]
    total = total * coefficient
    for coefficient, value in remaining_terms:
        total = value.fma(coefficient, total)
    return total


def _apply_transform_1d(matrix: HostArray, values: list[Vector]) -> list[Vector]:
    """Return `matrix @ values`. The rows of opposite points share their even and odd terms."""
    signs = (-1) ** np.arange(len(values))
    results: list[Vector] = []
    while (index := len(results)) < len(matrix):
        row = matrix[index]
        mirrored_row = row * signs
        if index + 1 < len(matrix) and any(
            np.allclose(mirrored_row * sign, matrix[index + 1]) for sign in (1, -1)
        ):
            even, odd = (
                _emit_dot_product(np.where(signs == sign, row, 0), values) for sign in (1, -1)
            )
            is_mirrored = np.allclose(mirrored_row, matrix[index + 1])
            results += [even + odd, even - odd if is_mirrored else odd - even]
        else:
            results.append(_emit_dot_product(row, values))
    return results


def apply_transform_2d(
    matrix: HostArray, load_element: Callable[[int], Vector]
) -> Iterator[Vector]:
    """Yield the elements of `matrix @ square @ matrix.T`, in row-major order.

    `load_element(index)` emits the load of one element of `square`, by its row-major index. Each
    row of the result is emitted on demand, which keeps few values in registers.
    """
    result_size, size = matrix.shape
    columns = [
        _apply_transform_1d(matrix, [load_element(row * size + column) for row in range(size)])
        for column in range(size)
    ]
    for row in range(result_size):
        yield from _apply_transform_1d(matrix, [column[row] for column in columns])
