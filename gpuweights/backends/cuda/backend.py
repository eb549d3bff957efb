"""The CUDA back end of the runner: what it supports, its filter layouts and its constants."""

import sys
import threading
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import cast

from ...core import interop
from ...core.arithmetic import round_up
from ...core.array_types import Array, DeviceArray, ForeignArray, HostArray
from ...core.tensor_info import Shape
from ...errors import DeviceError
from ...plan.addresses import make_address_resolver
from ...plan.backend import OptionalPrimitive, PlanPass
from ...plan.plan import Plan
from ...plan.primitives import FilterLayout, GroupNorm, PackFilters, Pooling, Primitive, Resize
from ...plan.views import DeviceConstant, Storage, get_storage
from . import runtime
from .concat_aliasing import alias_shared_concat
from .executable import CudaExecutable, ForeignInput, launch_all
from .launchers.attention import get_attention_shared_bytes
from .launchers.dispatch import create_launches
from .launchers.launch import DeviceProperties, LaunchContext
from .launchers.normalization import GROUP_NORM_THREADS
from .runtime import ALIGNMENT, DeviceSlab, Gpu, Stream
from .structs import K_TILE_BYTES, MAX_KERNEL_SIZE, PANEL_WIDTH

# For each precision: the type that tensor cores read, and the first architecture that has it.
_OPERANDS = {
    "fp16": (Storage.FLOAT16, 75),
    "bf16": (Storage.BFLOAT16, 80),
    "tf32": (Storage.TFLOAT32, 80),
}
# Elsewhere TF32 is at most twice as fast as float32, so three TF32 products would be slower.
_TF32X3_CAPABILITIES = (80, 90)
_MAX_TILE_CHANNELS = 256
_MAX_HEAD_SIZE = 160
# One block normalizes a group. With few groups above this size, most of the GPU would be idle.
_MAX_GROUP_ELEMENTS = 1 << 17
_CONSTANT_POOL_BYTES = 256 << 10


def get_operand_types(device: DeviceProperties) -> dict[str, Storage]:
    """Return the type that tensor cores read, for each precision that uses them on `device`."""
    operands = {
        precision: operand
        for precision, (operand, min_capability) in _OPERANDS.items()
        if device.capability >= min_capability
    }
    if device.capability in _TF32X3_CAPABILITIES:
        operands["fp32"] = Storage.FLOAT32
    return operands


class CudaBackend:
    """A GPU's `ExecutionBackend`."""

    merges_matmuls = True
    bias_alignment = 8  # The epilogue of tensor cores loads the bias in vectors.
    plan_passes: Mapping[str, PlanPass] = MappingProxyType(
        {"alias_shared_concat": alias_shared_concat}
    )

    def __init__(self, gpu: Gpu, precision: str) -> None:
        self._gpu = gpu
        self.device = f"cuda:{gpu.index}"
        operands = get_operand_types(gpu)
        self.precision = precision if precision in operands else "fp32"
        self.operand_storage = operands.get(self.precision)
        with gpu.make_current():
            self._stream = Stream()
        self._pool: DeviceSlab | None = None
        self._pool_used = 0
        self._pool_lock = threading.Lock()

    def select_filter_layout(self, shape: Shape) -> FilterLayout:
        _, out_channels, height, width, channels = shape
        storage = self.operand_storage
        if storage is None or max(height, width) > MAX_KERNEL_SIZE:
            return FilterLayout(PANEL_WIDTH, channels)
        vector_width, tile_depth = 16 // storage.itemsize, K_TILE_BYTES // storage.itemsize
        return FilterLayout(
            panel_width=out_channels,
            padded_channels=round_up(channels, vector_width),
            tile_depth=tile_depth,
            storage=storage,
            overrun=_MAX_TILE_CHANNELS * tile_depth,
        )

    def supports(self, primitive: OptionalPrimitive) -> bool:
        if isinstance(primitive, PackFilters | Pooling | Resize):
            return True
        if isinstance(primitive, GroupNorm):
            images, pixels, groups, group_channels = primitive.x.shape
            fills_device = images * groups >= self._gpu.processor_count and pixels < 1 << 30
            is_small = pixels * group_channels <= _MAX_GROUP_ELEMENTS
            return group_channels <= GROUP_NORM_THREADS and (fills_device or is_small)
        head_size = primitive.q.shape[3]
        return (
            self.operand_storage in (Storage.FLOAT16, Storage.BFLOAT16)
            and not head_size % 8
            and head_size <= _MAX_HEAD_SIZE
            and get_attention_shared_bytes(head_size) <= self._gpu.shared_memory_bytes
        )

    def allocate(self, nbytes: int) -> DeviceConstant:
        """Return device memory. Small requests share an allocation, to save driver calls."""
        with self._gpu.make_current(), self._pool_lock:
            if nbytes > _CONSTANT_POOL_BYTES // 8:
                slab = DeviceSlab(nbytes)
                return DeviceConstant(slab.address, slab, Storage.UINT8)
            if self._pool is None or self._pool_used + nbytes > _CONSTANT_POOL_BYTES:
                self._pool, self._pool_used = DeviceSlab(_CONSTANT_POOL_BYTES), 0
            address = self._pool.address + self._pool_used
            self._pool_used += round_up(nbytes, ALIGNMENT)
            return DeviceConstant(address, self._pool, Storage.UINT8)

    def upload_constant(self, values: HostArray) -> DeviceConstant:
        """The driver stages `values` before it returns. `create_executable` waits for the copy."""
        constant = self.allocate(values.nbytes)
        constant.storage = get_storage(values.dtype)
        with self._gpu.make_current():
            self._stream.upload(constant.address, values.ctypes.data, values.nbytes)
        return constant

    def execute_once(self, primitives: Sequence[Primitive]) -> None:
        context = LaunchContext(self._gpu, make_address_resolver({}, 0), int, int)
        launches = [
            launch for primitive in primitives for launch in create_launches(primitive, context)
        ]
        with self._gpu.make_current():
            launch_all(self._gpu, launches, self._stream)
            self._stream.synchronize()

    def import_array(self, array: ForeignArray) -> Array | ForeignInput:
        if not interop.is_on_gpu(array):
            return interop.to_numpy(array)
        index = array.__dlpack_device__()[1]
        if index != self._gpu.index:
            raise DeviceError(
                f"an input is on cuda:{index}, but the model is on cuda:{self._gpu.index}"
            )
        with self._gpu.make_current():
            view: DeviceArray = runtime.from_dlpack(interop.detach_tensor(array))
        if view is array:
            return cast(DeviceArray, view)
        torch = sys.modules.get("torch")
        if torch and isinstance(array, torch.Tensor):
            return ForeignInput(view, torch.cuda.current_stream(index).cuda_stream)
        return ForeignInput(view, None)

    def create_executable(self, plan: Plan) -> CudaExecutable:
        with self._gpu.make_current():
            self._stream.synchronize()
            return CudaExecutable(self._gpu, plan)
