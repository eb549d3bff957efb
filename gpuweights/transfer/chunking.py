"""Splits a segment table into chunks of equal size, whatever the sizes of the tensors."""

import itertools
from bisect import bisect_left, bisect_right

import numpy as np

from ..core.array_types import HostArray
from .records import Encoding

# Splitting at multiples of this keeps each segment's text and target aligned for vector accesses.
_SPLIT_ELEMENTS = 16
# What a segment adds to a chunk of undecoded text: its row in the device's table, and padding.
_TEXT_OVERHEAD_BYTES = 128

type ChunkRange = tuple[int, int, int, int, int]
"""The first row, the row count, the destination's offset and size, and the size in the source."""


def get_target_range(segments: HostArray) -> tuple[int, int]:
    """Return the offsets at which the destination of `segments` starts and ends."""
    targets = segments["target"]
    last_bytes = segments["length"].item(-1) * segments["target_itemsize"].item(-1)
    return targets.item(0), targets.item(-1) + last_bytes


def split_segments(
    segments: HostArray,
    target_range: tuple[int, int],
    slab_starts: list[int],
    chunk_bytes: int,
    *,
    by_source: bool,
) -> tuple[HostArray, list[ChunkRange]]:
    """Return `segments` with rows split at the chunk boundaries, and the chunks.

    Args:
        segments: a SEGMENT array in ascending order of `target`.
        target_range: their `get_target_range`.
        slab_starts: the offset of each slab. No chunk crosses one.
        chunk_bytes: the nominal size of a chunk. A span of tokens cannot be split, so a chunk can
            exceed this by one such span.
        by_source: measure the chunks in the source, and not in the destination.
    """
    start, end = target_range
    inner_starts = slab_starts[bisect_right(slab_starts, start) : bisect_left(slab_starts, end)]
    if not (inner_starts or by_source) and end - start <= chunk_bytes:
        return segments, [(0, len(segments), start, end - start, sum(segments["nbytes"].tolist()))]

    if by_source:
        strides = segments["nbytes"] // segments["length"]
        extents = segments["nbytes"] + _TEXT_OVERHEAD_BYTES
        positions = extents.cumsum() - extents
    else:
        strides, positions = segments["target_itemsize"], segments["target"]
        extents = segments["length"] * strides
    slab_rows = np.array(sorted({0, *segments["target"].searchsorted(inner_starts).tolist()}))
    slab_ends = (positions + extents)[_get_stops(slab_rows, len(segments)) - 1]
    ranges = map(
        range, positions[slab_rows].tolist(), slab_ends.tolist(), itertools.repeat(chunk_bytes)
    )
    boundaries = np.fromiter(itertools.chain.from_iterable(ranges), np.int64)
    first_rows = slab_rows
    if len(boundaries) > len(slab_rows):
        rows = positions.searchsorted(boundaries, "right") - 1
        elements = (boundaries - positions[rows]) // strides[rows] & -_SPLIT_ELEMENTS
        segments, first_rows = _split_rows(segments, rows, elements)

    stops = _get_stops(first_rows, len(segments))
    targets = segments["target"]
    ends = (targets + segments["length"] * segments["target_itemsize"])[stops - 1]
    offsets = targets[first_rows]
    source_bytes = np.add.reduceat(segments["nbytes"], first_rows)
    columns = first_rows, stops - first_rows, offsets, ends - offsets, source_bytes
    return segments, list(zip(*(column.tolist() for column in columns), strict=True))


def _get_stops(starts: HostArray, end: int) -> HostArray:
    return np.concatenate([starts[1:], [end]])


def _split_rows(
    segments: HostArray, rows: HostArray, elements: HostArray
) -> tuple[HostArray, HostArray]:
    """Split each of `rows` before its element in `elements`. Also return the boundary rows."""
    lengths = segments["length"]
    # A point is an element index in the concatenation of all the rows.
    row_ends = lengths.cumsum()
    row_starts, total = row_ends - lengths, row_ends[-1]
    elements[segments["encoding"][rows] == int(Encoding.HEX_TOKENS)] = 0
    boundaries = _drop_duplicates(row_starts[rows] + np.minimum(elements, lengths[rows]), total)
    points = _drop_duplicates(
        np.sort(np.concatenate([row_starts, boundaries]), kind="stable"), total
    )
    parents = row_starts.searchsorted(points, "right") - 1
    skipped = points - row_starts[parents]

    result = segments.take(parents)
    new_lengths = _get_stops(points, total) - points
    strides = result["nbytes"] // result["length"]
    result["position"] += skipped * strides
    result["nbytes"] -= (result["length"] - new_lengths) * strides
    result["length"] = new_lengths
    result["target"] += skipped * result["target_itemsize"]
    result["first"] += skipped
    return result, points.searchsorted(boundaries)


def _drop_duplicates(points: HostArray, end: int) -> HostArray:
    """Return the distinct sorted `points` below `end`. `np.unique` would import `numpy.ma`."""
    return points[points < _get_stops(points, end)]
