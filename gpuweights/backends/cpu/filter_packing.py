"""Packs constant filters into panels on the CPU, when a model is loaded."""

import ctypes

import numpy as np

from ...core.arithmetic import ceil_div
from ...core.structs import fill_struct
from ...jit.loader import get_kernel
from ...jit.target import get_target
from ...plan.addresses import make_address_resolver
from ...plan.opcodes import Op
from ...plan.panels import iter_panel_copies
from ...plan.primitives import Elementwise, Instruction, PackFilters
from ...plan.views import Storage, View
from .scheduling import KernelCall, schedule_primitive
from .structs import PACKING, PACKING_CHUNK_SIZE
from .thread_pool import KernelSequence

_COST_PER_ELEMENT = 64
_get_address = make_address_resolver({}, 0)


def pack_filters(primitive: PackFilters, thread_count: int) -> None:
    """Run `primitive`, whose views are float32 constants and whose `x` has all outputs of `y`."""
    x, y, scale = primitive.x, primitive.y, primitive.scale
    group_count, out_channels, _, _, channels = x.shape
    panel_width = primitive.layout.panel_width
    if out_channels % panel_width:
        _zero_last_panels(y)
    sources = [x, scale.as_strided(x.shape, (out_channels, 1, 0, 0, 0))] if scale else [x]
    copies = list(iter_panel_copies(y, *sources))
    is_oihw = x.transpose((0, 1, 4, 2, 3)).is_contiguous
    # Depthwise filters have one channel, and a panel width that need not be whole vectors.
    if is_oihw and group_count == 1 and channels > 1 and out_channels >= panel_width:
        _pack_full_panels(primitive, thread_count)
        del copies[0]
    calls = [
        schedule_primitive(
            Elementwise(
                source,
                target,
                tuple(Instruction(Op.MUL, factor) for factor in factors),
                Storage.FLOAT32,
            ),
            _get_address,
            thread_count,
            int,
        )
        for target, source, *factors in copies
    ]
    if calls:
        KernelSequence(calls, thread_count, primitive).run()


def _zero_last_panels(packed: View) -> None:
    group_count, panel_count, depth, panel_width = packed.shape
    last_panels = packed.slice_axis(1, panel_count - 1, 1)
    nbytes = depth * panel_width * packed.storage.itemsize
    for group in range(group_count):
        ctypes.memset(_get_address(last_panels.slice_axis(0, group, 1)), 0, nbytes)


def _pack_full_panels(primitive: PackFilters, thread_count: int) -> None:
    """Use the transposing kernel, which needs contiguous (output, channel, H, W) weights."""
    _, out_channels, height, width, channels = primitive.x.shape
    panel_width = primitive.layout.panel_width
    ones = np.ones(out_channels, np.float32)
    arguments = fill_struct(
        PACKING,
        x=_get_address(primitive.x),
        y=_get_address(primitive.y),
        scale=_get_address(primitive.scale) or ones.ctypes.data,
        taps=height * width,
        channels=channels,
        panel_width=panel_width,
    )
    chunks_per_panel = ceil_div(channels * height * width, PACKING_CHUNK_SIZE)
    call = KernelCall(
        get_kernel("packing.pack_panels", get_target().lanes).address,
        arguments,
        task_count=out_channels // panel_width * chunks_per_panel,
        task_cost=_COST_PER_ELEMENT * PACKING_CHUNK_SIZE * panel_width,
    )
    KernelSequence([call], thread_count).run()
