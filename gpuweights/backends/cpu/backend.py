"""The CPU back end of the runner: what it supports, its filter layout and its constants."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from ...core import interop
from ...core.arithmetic import round_up
from ...core.array_types import HostArray
from ...core.host_memory import ALIGNMENT, HostSlab
from ...core.tensor_info import Shape
from ...jit.target import get_target
from ...plan.backend import OptionalPrimitive, PlanPass
from ...plan.plan import Plan
from ...plan.primitives import FilterLayout, PackFilters
from ...plan.views import DeviceConstant, Storage, get_storage
from .batch_splitting import split_batches
from .executable import CpuExecutable
from .filter_packing import pack_filters
from .scheduling import get_max_panel_vectors
from .winograd import WinogradScheduler

# The time per output of a panel of 1, 2, 3 or 4 vectors: a narrow one is bound by its loads.
_PANEL_COSTS = (1.5, 1.08, 1.02, 1)


class CpuBackend:
    """The CPU's `ExecutionBackend`."""

    device = "cpu"
    precision = "fp32"
    merges_matmuls = False
    bias_alignment = 1
    plan_passes: Mapping[str, PlanPass] = MappingProxyType({"split_batches": split_batches})
    operand_storage: Storage | None = None

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._winograd = WinogradScheduler(thread_count)

    def supports(self, primitive: OptionalPrimitive) -> bool:
        return False

    def select_filter_layout(self, shape: Shape) -> FilterLayout:
        lanes, out_channels = get_target().lanes, shape[1]
        widths = [lanes * vectors for vectors in range(1, get_max_panel_vectors() + 1)]
        width = min(widths, key=lambda w: round_up(out_channels, w) * _PANEL_COSTS[w // lanes - 1])
        return FilterLayout(width, padded_channels=shape[4])

    def upload_constant(self, values: HostArray) -> DeviceConstant:
        if values.ctypes.data % ALIGNMENT:
            aligned = HostSlab(values.nbytes).create_array(0, values.shape, values.dtype)
            aligned[...] = values
            values = aligned
        return DeviceConstant(values.ctypes.data, values, get_storage(values.dtype))

    def allocate(self, nbytes: int) -> DeviceConstant:
        slab = HostSlab(nbytes)
        return DeviceConstant(slab.address, slab, Storage.UINT8)

    def execute_once(self, primitives: Sequence[PackFilters]) -> None:
        for primitive in primitives:
            pack_filters(primitive, self._thread_count)

    def import_array(self, array: object) -> HostArray:
        return array if type(array) is np.ndarray else interop.to_numpy(array)

    def create_executable(self, plan: Plan) -> CpuExecutable:
        return CpuExecutable(plan, self._thread_count, self._winograd)
