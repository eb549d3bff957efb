"""The plan pass that stores the inputs of a concatenation in its result, whatever else reads them.

The compiler's `alias_concat` redirects only a convolution that has no other reader. This pass
relies on CUDA's kernels, which read and write strided channels at full speed.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from ...plan.primitives import Convolution, Elementwise, GroupNorm, Pooling, Primitive, Resize, Step
from ...plan.structs import MAX_AXES
from ...plan.views import Buffer, Memory, View, covers_buffer, get_contiguous_strides, merge_axes

_VECTOR_WIDTHS = (4, 8)


class _Placement(NamedTuple):
    """Where the rows of a buffer, which is a matrix of `column_count` columns, are in `target`."""

    target: Memory
    offset: int
    column_count: int
    row_stride: int

    def map_view(self, view: View) -> View | None:
        """Return the same elements in `target`, or None if no strides describe them there."""
        row, column = divmod(view.offset, self.column_count)
        first = last = column
        strides = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            row_step, remainder = divmod(stride, self.column_count)
            if remainder or size == stride == 1:
                strides.append(stride)
                first += min((size - 1) * stride, 0)
                last += max((size - 1) * stride, 0)
            else:
                strides.append(row_step * self.row_stride)
        if first < 0 or last >= self.column_count:
            return None
        offset = self.offset + row * self.row_stride + column
        return view._replace(buffer=self.target, strides=tuple(strides), offset=offset)


def alias_shared_concat(steps: Sequence[Step], outputs: Sequence[View]) -> list[Step]:
    """Return `steps` without the copies into concatenations whose source can be stored there.

    Every element of a buffer is written once, so a copy and its source can share their memory.
    """
    copies_by_target: defaultdict[Memory, list[int]] = defaultdict(list)
    for index, (_, primitive) in enumerate(steps):
        if isinstance(primitive, Elementwise) and _is_copy_into_slice(primitive):
            copies_by_target[primitive.y.buffer].append(index)
    if not copies_by_target:
        return list(steps)
    rewriter = _Rewriter(steps, outputs)
    # The last concatenation is first, since it may contain the earlier ones, as in DenseNet.
    for indices in reversed(copies_by_target.values()):
        rewriter.remove_copies(indices)
    return [(steps[index][0], primitive) for index, primitive in rewriter.primitives.items()]


def _is_copy_into_slice(primitive: Elementwise) -> bool:
    x, y = primitive.x, primitive.y
    is_float_copy = not primitive.instructions and x.storage is y.storage and x.storage.is_floating
    return is_float_copy and isinstance(x.buffer, Buffer) and not covers_buffer(y)


class _Rewriter:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[View]) -> None:
        self.primitives = {index: primitive for index, (_, primitive) in enumerate(steps)}
        self._outputs = {view.buffer for view in outputs}
        self._movable = {primitive.y.buffer for _, primitive in steps} - self._outputs
        self._targets: set[Memory] = set()
        self._users: defaultdict[Memory, set[int]] = defaultdict(set)
        for index, primitive in self.primitives.items():
            for view in (primitive.y, *primitive.reads):
                self._users[view.buffer].add(index)

    def remove_copies(self, indices: Sequence[int]) -> None:
        """Remove as many as possible of the copies of one concatenation."""
        copies = {index: cast(Elementwise, self.primitives[index]) for index in indices}
        # If a later concatenation already has all inputs side by side, this one is a view of it.
        if all(copy.x.buffer in self._targets for copy in copies.values()):
            self._move_buffers((index, copy.y, copy.x) for index, copy in copies.items())
        self._move_buffers(
            (index, copy.x, copy.y)
            for index, copy in copies.items()
            if self.primitives.get(index) is copy
        )

    def _move_buffers(self, pairs: Iterable[tuple[int, View, View]]) -> None:
        """Move each buffer whose elements all have copies at one placement, if its users allow it.

        Args:
            pairs: the index of each copy, its view of the buffer to move, and its other view.
        """
        column_counts: defaultdict[tuple[Memory, _Placement], dict[int, int]] = defaultdict(dict)
        for index, source, target in pairs:
            if source.buffer in self._movable and (match := _match_placement(source, target)):
                placement, column_count = match
                column_counts[source.buffer, placement][index] = column_count
        placements = {
            buffer: placement
            for (buffer, placement), counts in column_counts.items()
            if sum(counts.values()) == placement.column_count
        }
        # Without tensor cores, a result and its residual can only move together, so this iterates.
        while placements:
            removed = {index for item in placements.items() for index in column_counts[item]}
            users = {index for buffer in placements for index in self._users[buffer]} - removed
            mapped = {
                index: self._map_primitive(self.primitives[index], placements)
                for index in users & self.primitives.keys()
            }
            if not (failed := {index for index, result in mapped.items() if result is None}):
                self.primitives.update(cast("dict[int, Primitive]", mapped))
                for index in removed:
                    del self.primitives[index]
                for buffer, placement in placements.items():
                    self._users[placement.target] |= self._users[buffer]
                    self._targets.add(placement.target)
                return
            placements = {b: p for b, p in placements.items() if failed.isdisjoint(self._users[b])}

    def _map_primitive(
        self, primitive: Primitive, placements: Mapping[Memory, _Placement]
    ) -> Primitive | None:
        """Return `primitive` on the moved buffers, or None if its kernel cannot use them."""
        views: dict[object, View] = {}
        for view in (primitive.y, *primitive.reads):
            if placement := placements.get(view.buffer):
                if not (mapped := placement.map_view(view)):
                    return None
                views[view] = mapped
        fields: dict[str, Any] = {
            name: views.get(value, value) for name, value in primitive._asdict().items()
        }
        if isinstance(primitive, Elementwise):
            fields["instructions"] = tuple(
                instruction._replace(operand=views.get(instruction.operand, instruction.operand))
                for instruction in primitive.instructions
            )
            return Elementwise(**fields) if primitive.y.rank <= MAX_AXES else None
        if not isinstance(primitive, Convolution | GroupNorm | Pooling | Resize):
            return None
        if not all(_keeps_vectors(cast(View, old), new) for old, new in views.items()):
            return None
        result = primitive._replace(**fields)
        y = result.y
        if isinstance(result, GroupNorm):
            is_only_input = views.keys() == {primitive.x}
            return result if is_only_input and _has_uniform_pixel_stride(result.x, 1) else None
        if not isinstance(result, Convolution):
            return result if _has_uniform_pixel_stride(y, 2) else None
        if residual := result.residual:
            pixel_stride = (residual if result.uses_tensor_cores else y).strides[1]
            if not residual.has_strides((y.strides[0], pixel_stride, 1)):
                return None
        # An output stays float32, so tensor cores would need a copy of it after all.
        reads_output = primitive.x in views and result.x.buffer in self._outputs
        if result.filters in views.values() or (reads_output and result.uses_tensor_cores):
            return None
        return result


def _match_placement(source: View, target: View) -> tuple[_Placement, int] | None:
    """Return the placement that maps `source` to `target`, and the column count of `source`."""
    size, offset = cast(Buffer, source.buffer).size, target.offset - source.offset
    if source.buffer is target.buffer:
        return None
    match merge_axes((source, target)):
        case [[length, 1, 1]]:
            return _Placement(target.buffer, offset, size, size), length
        case [[row_count, source_stride, target_stride], [length, 1, 1]] if (
            row_count * source_stride == size
            and source.offset + length <= source_stride <= target_stride
        ):
            return _Placement(target.buffer, offset, source_stride, target_stride), length
    return None


def _has_uniform_pixel_stride(view: View, axis: int) -> bool:
    """Return whether the axes up to `axis` merge into one, and those after it are contiguous."""
    outer = [view.strides[axis] * x for x in get_contiguous_strides(view.shape[: axis + 1])]
    return view.has_strides((*outer, *get_contiguous_strides(view.shape[axis + 1 :])))


def _keeps_vectors(old: View, new: View) -> bool:
    """Return whether the last axis of `new` is as contiguous and as aligned as that of `old`."""
    is_aligned = all(new.is_aligned(width) for width in _VECTOR_WIDTHS if old.is_aligned(width))
    return is_aligned and new.strides[-1] == old.strides[-1]
