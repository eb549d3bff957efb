"""Gives the compiler views of a model's weights, and executes its `WeightPlan`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import cast

from ..compiler.constants import MAX_SMALL_CONSTANT_SIZE
from ..compiler.lowering.plan_builder import to_float32
from ..core.array_types import HostArray
from ..core.dtypes import FLOAT32
from ..core.tensor_info import Shape
from ..graph.ir import Graph, UseDefIndex
from ..loading.weight_file import WeightFile
from ..plan.backend import ExecutionBackend
from ..plan.plan import DeferredConstant, WeightPlan
from ..plan.primitives import PackFilters
from ..plan.views import DeviceConstant, HostConstant, Storage, View

# The dtypes that a GPU's packing kernel reads, so that they are transferred without conversion.
_STREAMED_TYPES = {
    "float32": Storage.FLOAT32,
    "float16": Storage.FLOAT16,
    "bfloat16": Storage.BFLOAT16,
}
# A GPU stages raw weights in groups of this size, or of a quarter of the packed size if larger.
_STAGING_BYTES = 256 << 20


class FileWeights(Mapping[str, HostArray]):
    """A file's tensors in the shapes that its graph expects. A large one is read on each access.

    The small tensors that `graph` uses are read at once, since a read costs more than their bytes.

    Args:
        file: must stay open while this object is used.
        shapes: the shape of each weight, which may differ from the stored one.
        graph: the graph that uses the weights.
    """

    def __init__(self, file: WeightFile, shapes: Mapping[str, Shape], graph: Graph) -> None:
        self._file = file
        self._shapes = shapes
        index = UseDefIndex(graph)
        self._small_tensors = file.read(
            name
            for name, info in file.info.items()
            if info.size <= MAX_SMALL_CONSTANT_SIZE and index.is_used(name)
        )

    def get_view(self, name: str) -> View:
        """Return the tensor `name` as a host view, without reading it if it is large."""
        info = self._file.info[name]
        if info.size <= MAX_SMALL_CONSTANT_SIZE:
            return View.from_array(self[name])
        buffer = DeferredConstant(lambda: self[name].ravel(), info.nbytes, name)
        return View.contiguous(buffer, tuple(self._shapes[name]), info.dtype)

    def read_to_device(self, names: Iterable[str], device: str) -> dict[str, DeviceConstant]:
        """Read tensors of `_STREAMED_TYPES` to the GPU `device`, in one transfer."""
        return {
            name: DeviceConstant(array.data.ptr, array, _STREAMED_TYPES[array.dtype.type.__name__])
            for name, array in self._file.read(dict.fromkeys(names), device=device).items()
        }

    def read_range_to_device(self, view: View, device: str) -> DeviceConstant | None:
        """Read only the elements of `view`. Return None unless they are one range of the file."""
        name = view.buffer.weight_name if isinstance(view.buffer, DeferredConstant) else None
        storage = _STREAMED_TYPES.get(view.dtype.type.__name__)
        if name is None or storage is None or not view.transpose(view.memory_order).is_contiguous:
            return None
        array = self._file.read_range(name, view.offset, view.offset + view.size, device)
        return None if array is None else DeviceConstant(array.data.ptr, array, storage)

    def __getitem__(self, name: str) -> HostArray:
        source = self._small_tensors if name in self._small_tensors else self._file
        return cast(HostArray, source[name].reshape(self._shapes[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class ModelWeights:
    """The compiler's `WeightViews` of `weights`, which are `FileWeights` or arrays in memory."""

    def __init__(self, weights: Mapping[str, HostArray]) -> None:
        self._weights = weights
        self._file = weights if isinstance(weights, FileWeights) else None

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def get_view(self, name: str) -> View:
        """Return the weight `name` as a host view."""
        if self._file is None:
            return View.from_array(self._weights[name])
        return self._file.get_view(name)

    def execute_plan(self, backend: ExecutionBackend, plan: WeightPlan) -> None:
        """Read the weights of `plan`, and prepare them on the device of `backend`.

        Raises:
            FormatError: a weight's data is corrupt.
            LimitError: there is not enough host memory.
            DeviceError: the GPU failed, or has not enough memory.
        """
        views = [view for view, _ in plan.uploads if view.dtype.type.__name__ == "float32"]
        streamed = self._stream_to_gpu(views, backend)
        for view, constant in plan.uploads:
            uploaded = streamed.get(view.buffer) or backend.upload_constant(_read_float32(view))
            constant.address, constant.owner = uploaded.address, uploaded.owner
        if not plan.packings:
            return
        memory = backend.allocate(plan.nbytes)
        for constant, offset in plan.offsets.items():
            constant.address, constant.owner = memory.address + offset, memory.owner
        # The CPU packs from the array that was read, so one at a time minimizes the peak memory.
        staging_bytes = 0 if backend.device == "cpu" else max(_STAGING_BYTES, plan.nbytes // 4)
        for packings in _iter_staging_groups(plan.packings, staging_bytes):
            if 0 < staging_bytes < _get_source_bytes(packings[0]):
                self._pack_in_parts(packings[0], backend, staging_bytes)
            else:
                self._pack_filters(packings, backend)

    def _pack_in_parts(
        self, packing: PackFilters, backend: ExecutionBackend, max_bytes: int
    ) -> None:
        """Stage a range of output channels at a time, of at most `max_bytes` or a single one."""
        x, scale = packing.x, packing.scale
        group_count, out_channels = x.shape[:2]
        part_channels = max(max_bytes * out_channels // (x.size * FLOAT32.itemsize), 1)
        read_buffer = cache(lambda: HostConstant(_read_float32(x)))

        def pack_part(start: int, channel_count: int) -> None:
            part, part_scale = x.slice_axis(1, start, channel_count), None
            if self._file and (constant := self._file.read_range_to_device(part, backend.device)):
                part = part._replace(buffer=constant, offset=0)
            else:
                part = part._replace(buffer=read_buffer(), dtype=FLOAT32)
                part = View.from_array(part.to_numpy())
            if scale:
                factors = scale.to_numpy().reshape(group_count, out_channels)
                part_scale = View.from_array(factors[:, start : start + channel_count])
            first_output = packing.first_output + start
            self._pack_filters(
                [packing._replace(x=part, scale=part_scale, first_output=first_output)], backend
            )

        for start in range(0, out_channels, part_channels):
            pack_part(start, min(part_channels, out_channels - start))

    def _stream_to_gpu(
        self, views: Iterable[View], backend: ExecutionBackend
    ) -> dict[object, DeviceConstant]:
        """Return device copies of those buffers of `views` that a GPU can read from the file."""
        if self._file is None or backend.device == "cpu":
            return {}
        names: dict[object, str] = {
            buffer: buffer.weight_name
            for view in views
            if isinstance(buffer := view.buffer, DeferredConstant)
            and buffer.weight_name is not None
            and view.dtype.type.__name__ in _STREAMED_TYPES
        }
        constants = self._file.read_to_device(names.values(), backend.device) if names else {}
        return {buffer: constants[name] for buffer, name in names.items()}

    def _pack_filters(self, packings: Sequence[PackFilters], backend: ExecutionBackend) -> None:
        streamed = self._stream_to_gpu([packing.x for packing in packings], backend)

        def stage_view(view: View) -> View:
            if not view.is_host_constant:
                return view
            if view.buffer in streamed:
                return view._replace(buffer=streamed[view.buffer])
            array = _read_float32(view)
            if backend.device == "cpu":  # Packing needs no alignment, so the array is not copied.
                constant = DeviceConstant(array.ctypes.data, array, Storage.FLOAT32)
            else:
                constant = backend.upload_constant(array)
            return view._replace(buffer=constant, dtype=array.dtype)

        backend.execute_once(
            [
                packing._replace(
                    x=stage_view(packing.x), scale=packing.scale and stage_view(packing.scale)
                )
                for packing in packings
            ]
        )


def _read_float32(view: View) -> HostArray:
    """Return the whole buffer of the host view `view`. A deferred one is not retained."""
    buffer = cast(HostConstant, view.buffer)
    array = buffer.read() if isinstance(buffer, DeferredConstant) else buffer.array
    return to_float32(array)


def _get_source_bytes(packing: PackFilters) -> int:
    buffer = cast(HostConstant, packing.x.buffer)
    return buffer.nbytes if isinstance(buffer, DeferredConstant) else buffer.array.nbytes


def _iter_staging_groups(
    packings: Sequence[PackFilters], max_bytes: int
) -> Iterator[list[PackFilters]]:
    """Yield consecutive `packings` whose sources total at most `max_bytes`, or a single one."""
    group: list[PackFilters] = []
    group_bytes = 0
    for packing in packings:
        nbytes = _get_source_bytes(packing)
        if group and group_bytes + nbytes > max_bytes:
            yield group
            group, group_bytes = [], 0
        group.append(packing)
        group_bytes += nbytes
    yield group
