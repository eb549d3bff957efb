"""Runs consecutive large layers on one micro-batch at a time, so activations stay in the cache."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from ...core.arithmetic import ceil_div
from ...plan.primitives import Convolution, Pooling, Primitive
from ...plan.views import Buffer, View

type _WindowPrimitive = Convolution | Pooling

# Each micro-batch reads the filters again, which an image with this many pixels amortizes.
_MIN_IMAGE_PIXELS = 2048
_MAX_MICRO_BATCHES = 16


def split_batches(
    primitives: Sequence[tuple[str, Primitive]], outputs: Sequence[View]
) -> list[tuple[str, Primitive]]:
    """Repeat each run of large convolutions and poolings once per micro-batch.

    Args:
        primitives: The plan's primitives, each with the name of its layer.
        outputs: The plan's outputs.

    Returns:
        Primitives that compute the same outputs.
    """
    use_counts = _count_uses(primitives) + Counter(view.buffer for view in outputs)
    result: list[tuple[str, Primitive]] = []
    for batch_size, group in itertools.groupby(primitives, lambda p: _get_splittable_size(p[1])):
        run = cast("list[tuple[str, _WindowPrimitive]]", list(group))
        if batch_size > 1 and len(run) > 1 and _are_images_independent(run, batch_size):
            result += _split_run(run, batch_size, use_counts)
        else:
            result += run
    return result


def _count_uses(primitives: Iterable[tuple[str, Primitive]]) -> Counter[object]:
    return Counter(view.buffer for _, p in primitives for view in (*p.reads, p.y))


def _get_splittable_size(primitive: Primitive) -> int:
    """Return the batch size of `primitive`, or 1 if splitting it gains nothing."""
    if not isinstance(primitive, Convolution | Pooling):
        return 1
    batch_size, height, width, _ = primitive.x.shape[-4:]
    pixel_count = max(math.prod(primitive.window.output_size), height * width // 2)
    return batch_size if pixel_count >= _MIN_IMAGE_PIXELS else 1


def _get_batched_views(primitive: _WindowPrimitive) -> tuple[dict[str, View], int]:
    """Return the views that span the batch, by field name, and the axis along which they do."""
    views = {"x": primitive.x, "y": primitive.y}
    if isinstance(primitive, Pooling):
        return views, 0
    if primitive.residual:
        views["residual"] = primitive.residual
    return views, 1


def _are_images_independent(run: Sequence[tuple[str, _WindowPrimitive]], batch_size: int) -> bool:
    """Return whether every access to a buffer that `run` writes stays in its own image's part.

    Any other view mixes images, so the buffer's writer has to finish the whole batch first.
    """
    per_image_counts: Counter[object] = Counter()
    for _, primitive in run:
        views, axis = _get_batched_views(primitive)
        for view in views.values():
            image_stride = view.shape[axis] // batch_size * view.strides[axis]
            if (
                isinstance(view.buffer, Buffer)
                and image_stride * batch_size == view.buffer.size
                and view.offset < image_stride
            ):
                per_image_counts[view.buffer] += 1
    use_counts = _count_uses(run)
    return all(per_image_counts[p.y.buffer] == use_counts[p.y.buffer] for _, p in run)


def _split_run(
    run: Sequence[tuple[str, _WindowPrimitive]], batch_size: int, use_counts: Counter[object]
) -> list[tuple[str, Primitive]]:
    run_use_counts = _count_uses(run)
    # A buffer that only this run uses shrinks to one micro-batch.
    local_buffers = {
        buffer
        for _, primitive in run
        if isinstance(buffer := primitive.y.buffer, Buffer)
        and run_use_counts[buffer] == use_counts[buffer]
    }
    result: list[tuple[str, Primitive]] = []
    micro_batch_size = ceil_div(batch_size, _MAX_MICRO_BATCHES)
    for start in range(0, batch_size, micro_batch_size):
        images = range(start, min(start + micro_batch_size, batch_size))
        replacements: dict[object, Buffer] = {
            buffer: Buffer(buffer.size // batch_size * len(images), buffer.storage)
            for buffer in local_buffers
        }
        result += [(layer, _slice_batch(p, batch_size, images, replacements)) for layer, p in run]
    return result


def _slice_batch(
    primitive: _WindowPrimitive,
    batch_size: int,
    images: range,
    replacements: Mapping[object, Buffer],
) -> _WindowPrimitive:
    """Restrict `primitive` to `images`. A buffer in `replacements` holds only those images."""
    views, axis = _get_batched_views(primitive)
    for name, view in views.items():
        image_length = view.shape[axis] // batch_size
        length = len(images) * image_length
        if buffer := replacements.get(view.buffer):
            views[name] = view.slice_axis(axis, 0, length)._replace(buffer=buffer)
        else:
            views[name] = view.slice_axis(axis, images.start * image_length, length)
    return primitive._replace(**views)  # type: ignore[arg-type]
