"""Fills the code cache with every CPU kernel that this machine could need."""

import errno
import os

from ...core.dtypes import FLOAT8_NAMES, FLOAT_LAYOUTS
from ...jit import cache
from ...jit.loader import get_kernel
from ...jit.target import get_target
from ...plan.opcodes import PoolingMode
from .scheduling import get_max_panel_vectors, list_operator_kernel_specs

type KernelSpec = tuple[str, tuple[object, ...]]


def _list_transfer_kernel_specs() -> list[KernelSpec]:
    return [
        ("segments.decode_segments", ()),
        ("hex.decode_fixed", ()),
        ("hex.encode_fixed", ()),
        ("hex.count_tokens", ()),
        ("hex.split_lines", ()),
        *(("hex.decode_tokens", (itemsize,)) for itemsize in (1, 2, 4)),
        *(("scatter.scatter", (itemsize,)) for itemsize in (1, 2, 4, 8, 16)),
        *(
            ("cast.cast", (source, target))
            for source in (*FLOAT_LAYOUTS, *FLOAT8_NAMES)
            for target in FLOAT_LAYOUTS
            if source != target
        ),
    ]


def _list_window_kernel_specs() -> list[KernelSpec]:
    lanes = get_target().lanes
    return [
        ("packing.pack_panels", (lanes,)),
        *(("gemm.multiply_panel", (lanes, n)) for n in range(1, get_max_panel_vectors() + 1)),
        ("convolution.convolve_direct", ()),
        ("winograd.convolve_tiles", ()),
        ("winograd.transform_shared_inputs", ()),
        *(
            (f"winograd_transforms.{name}", (lanes, tile_size))
            for name in ("transform_filters", "transform_input", "transform_output")
            for tile_size in (2, 4)
        ),
        *(
            ("pooling.pool_rows", (lanes, int(mode), window_size))
            for mode in PoolingMode
            for window_size in ((0,) if mode == PoolingMode.DEPTHWISE else (0, 2, 3))
        ),
        *(("depthwise.convolve_3x3", (lanes, stride)) for stride in (1, 2)),
    ]


def list_kernel_specs() -> list[KernelSpec]:
    """Return the name and the parameters of each kernel."""
    return [
        ("executor.execute_calls", ()),
        *_list_transfer_kernel_specs(),
        *_list_window_kernel_specs(),
        *list_operator_kernel_specs(),
    ]


def precompile_kernels() -> None:
    """Compile every kernel into the cache.

    Raises:
        OSError: There is no cache directory, or it cannot be written.
    """
    if (directory := cache.get_cache_directory()) is None:
        raise FileNotFoundError(
            "there is no home directory for the code cache; set GPUWEIGHTS_CACHE_DIR"
        )
    cache.create_directory(directory)
    if not os.access(directory, os.W_OK):
        raise PermissionError(errno.EACCES, "the code cache is read-only", str(directory))
    for name, parameters in list_kernel_specs():
        get_kernel(name, *parameters)
