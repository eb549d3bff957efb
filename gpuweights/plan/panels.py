"""Expresses the packing of filters into panels as strided copies."""

from collections.abc import Iterator

from .views import View, get_contiguous_strides


def iter_panel_copies(packed: View, *sources: View) -> Iterator[tuple[View, ...]]:
    """Yield corresponding parts of `packed` and `sources`: the full panels, then a partial one.

    Args:
        packed: contiguous filters of `FilterLayout.get_packed_shape`, for a layout that has
            neither tiles nor padded channels.
        sources: views of one shape, (group, output, H, W, channel).

    Yields:
        A view of `packed` and one of each source, all (group, panel, H, W, channel, output).
    """
    group_count, panel_count, _, panel_width = packed.shape
    _, out_channels, *window_shape = sources[0].shape
    shape = (group_count, panel_count, *window_shape, panel_width)
    panels = packed.as_strided(shape, get_contiguous_strides(shape))
    full_count, remainder = divmod(out_channels, panel_width)
    for first_panel, count, width in ((0, full_count, panel_width), (full_count, 1, remainder)):
        if not count or not width:
            continue
        target = panels.slice_axis(1, first_panel, count).slice_axis(5, 0, width)
        parts = []
        for source in sources:
            group_stride, output_stride, *window_strides = source.strides
            strides = (group_stride, output_stride * panel_width, *window_strides, output_stride)
            start = source.slice_axis(1, first_panel * panel_width, 1)
            parts.append(start.as_strided(target.shape, strides))
        yield target, *parts
