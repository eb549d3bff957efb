"""Lists the kernel variants that `devices(warm=True)` compiles in advance."""

from collections.abc import Iterator

from ...plan.views import Storage
from .backend import get_operand_types
from .launchers.elementwise import create_elementwise_spec
from .launchers.launch import DeviceProperties
from .launchers.packing import create_packing_spec, create_repack_spec
from .launchers.simt import list_simt_specs
from .launchers.tensor_core import create_gemm_spec
from .sources import KERNEL_DIRECTORY, KernelSpec, list_kernel_names, read_source
from .tile_table import list_tiles


def iter_kernel_specs(device: DeviceProperties) -> Iterator[KernelSpec]:
    """Yield the kernels of loading, and those of running that do not depend on a layer's sizes."""
    for path in sorted(KERNEL_DIRECTORY.glob("decode/*.cu")):
        file = f"decode/{path.name}"
        yield KernelSpec(file, list_kernel_names(read_source(file))[0])
    yield from list_simt_specs()
    yield create_elementwise_spec(1, Storage.FLOAT32, narrow_type=Storage.FLOAT32)
    yield create_elementwise_spec(1, Storage.FLOAT32, narrow_type=None)
    yield create_elementwise_spec(1, Storage.INT64, narrow_type=None)
    yield create_packing_spec(Storage.FLOAT32, Storage.FLOAT32, is_tiled=False)
    for operand in get_operand_types(device).values():
        yield create_elementwise_spec(1, Storage.FLOAT32, narrow_type=operand)
        yield create_packing_spec(Storage.FLOAT32, operand, is_tiled=True)
        yield create_repack_spec(Storage.FLOAT32, operand)
        yield from (create_gemm_spec(operand, tile) for tile in list_tiles(operand, device))
