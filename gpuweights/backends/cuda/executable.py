"""Runs a plan on a GPU, as one CUDA graph."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...core.array_types import Array, DeviceArray, HostArray
from ...core.dtypes import DType
from ...core.tensor_info import Shape
from ...errors import InputError
from ...plan.addresses import ERROR_FLAG, ERROR_MESSAGE, make_address_resolver
from ...plan.plan import Plan
from ...plan.primitives import Elementwise
from ...plan.views import DeviceConstant, Storage, View, get_storage_dtype
from ..inputs import check_integer_range
from ..workspace import Workspace
from . import runtime
from .launchers.dispatch import create_launches
from .launchers.elementwise import create_conversion_launch
from .launchers.launch import Launch, LaunchContext
from .runtime import DeviceSlab, Event, Gpu, KernelGraph, PinnedBuffer, Stream, load_kernel

_MAX_VECTOR_BYTES = 16
_PROBE_SHIFT = 256  # Moving a buffer by this many bytes changes no alignment.
_ARRAY_STORAGES = {x.name.lower(): x for x in Storage if x is not Storage.TFLOAT32}


class ForeignInput(NamedTuple):
    """A device array of another library, which must not change it until the model has read it."""

    array: DeviceArray
    """A CuPy view of it."""
    stream: int | None
    """The handle of that library's current stream, if it is known."""

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> DType:
        return self.array.dtype


def launch_all(gpu: Gpu, launches: Sequence[Launch], stream: Stream) -> None:
    """Enqueue `launches` on `stream`, without a graph."""
    for spec, block_count, arguments in launches:
        load_kernel(gpu, spec).launch((block_count,), arguments, stream)


def create_graph(gpu: Gpu, launches: Sequence[Launch]) -> KernelGraph:
    """Compile the kernels of `launches`, and return a graph that runs them in order."""
    runtime.load_kernels(gpu, (launch.spec for launch in launches))
    return KernelGraph(
        gpu, [(load_kernel(gpu, x.spec), x.block_count, x.arguments) for x in launches]
    )


def allocate_zeros(nbytes: int) -> DeviceSlab:
    slab, stream = DeviceSlab(nbytes), Stream()
    stream.clear(slab.address, nbytes)
    stream.synchronize()
    return slab


def _create_view(array: DeviceArray) -> View:
    storage = _ARRAY_STORAGES.get(array.dtype.name)
    if storage is None:
        raise TypeError(
            f"an input on the GPU must be one of {', '.join(_ARRAY_STORAGES)}, not {array.dtype}"
        )
    if any(n % array.itemsize for n in (array.data.ptr, *array.strides)):
        raise TypeError(
            f"an input on the GPU must be aligned to its {array.itemsize}-byte elements"
        )
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(
        DeviceConstant(array.data.ptr, array, storage), array.shape, strides, 0, array.dtype
    )


class _Pointer(NamedTuple):
    """An address within the arguments of a launch."""

    launch_index: int
    words: HostArray
    """The arguments, as 64-bit words."""
    word_index: int


class _Relocation:
    """The kernel arguments that point into one input or output buffer, at its current address."""

    def __init__(self, address: int, pointers: list[_Pointer]) -> None:
        self.arena_address = self.address = address
        self._pointers = pointers
        self._launch_indices = {pointer.launch_index for pointer in pointers}

    def move(self, address: int, graph: KernelGraph) -> None:
        if shift := address - self.address:
            for _, words, word_index in self._pointers:
                words[word_index] += shift
            self.address = address
            for index in self._launch_indices:
                graph.update_arguments(index)


class CudaExecutable:
    """See `plan.backend.Executable`. A call runs on the caller's current stream, as CuPy's own do.

    The graph reads and writes the caller's arrays directly if they are contiguous and have the
    plan's storage type. A call waits for the GPU only to read the error flag, to check the range
    of an input that is narrowed to another integer type, or for an input whose stream is unknown.
    """

    def __init__(self, gpu: Gpu, plan: Plan) -> None:
        self._gpu = gpu
        self._plan = plan
        self._arena = DeviceSlab(plan.arena_bytes)
        self._partials, self._counters = Workspace(DeviceSlab), Workspace(allocate_zeros)
        self._resolve_address = make_address_resolver(plan.offsets, self._arena.address)
        self._input_dtypes = [get_storage_dtype(view.dtype) for view in plan.inputs]
        self._integer_inputs = [n for n, view in enumerate(plan.inputs) if view.dtype.kind in "iu"]
        self._staging: dict[int, PinnedBuffer] = {}
        flag_bytes = ERROR_FLAG.dtype.itemsize
        self._host_error_flag = PinnedBuffer(flag_bytes) if plan.has_runtime_checks else None
        self._uploaded = Event()
        self._finished = Event()
        context = LaunchContext(
            gpu, self._resolve_address, self._partials.reserve, self._counters.reserve
        )
        self._launches_by_primitive = [create_launches(x, context) for x in plan.primitives]
        self.nbytes = plan.arena_bytes + self._partials.nbytes
        self._graph = create_graph(gpu, list(itertools.chain(*self._launches_by_primitive)))
        views = (*plan.inputs, *plan.outputs)
        self._relocations = {view.buffer: self._find_pointers(view, context) for view in views}
        # An output that is also an input, or that is returned twice, is copied.
        buffers = [view.buffer for view in views]
        self._writes_directly = [
            view.dtype == get_storage_dtype(view.dtype) and buffers.count(view.buffer) == 1
            for view in plan.outputs
        ]

    def _find_pointers(self, view: View, context: LaunchContext) -> _Relocation:
        """Find the arguments that change when the buffer of `view` moves."""

        def resolve_moved_address(other: View | None) -> int:
            is_moved = other is not None and other.buffer is view.buffer
            return self._resolve_address(other) + (_PROBE_SHIFT if is_moved else 0)

        context = context._replace(
            resolve_address=resolve_moved_address,
            get_partials=lambda _: 0,
            get_counters=lambda _: 0,
        )
        pointers, first_index = [], 0
        for primitive, launches in zip(
            self._plan.primitives, self._launches_by_primitive, strict=True
        ):
            if any(other.buffer is view.buffer for other in (primitive.y, *primitive.reads)):
                for index, moved in enumerate(create_launches(primitive, context)):
                    words = launches[index].arguments.view(np.int64)
                    changed = np.flatnonzero(moved.arguments.view(np.int64) - words == _PROBE_SHIFT)
                    pointers += [_Pointer(first_index + index, words, int(n)) for n in changed]
            first_index += len(launches)
        return _Relocation(self._resolve_address(view), pointers)

    def run(self, inputs: Sequence[Array | ForeignInput]) -> list[DeviceArray]:
        with self._gpu.make_current():
            return self._run(inputs, self._graph.launch)

    def profile(self, inputs: Sequence[Array | ForeignInput]) -> list[float]:
        with self._gpu.make_current():
            self.run(inputs)
            events = [Event(timed=True) for _ in range(len(self._launches_by_primitive) + 1)]

            def launch_with_events(stream: Stream) -> None:
                for event, launches in zip(events, [[], *self._launches_by_primitive], strict=True):
                    launch_all(self._gpu, launches, stream)
                    stream.record_event(event)

            self._run(inputs, launch_with_events)
            events[-1].synchronize()
            return [end.get_seconds_since(start) for start, end in itertools.pairwise(events)]

    def _run(
        self, inputs: Sequence[Array | ForeignInput], launch: Callable[[Stream], None]
    ) -> list[DeviceArray]:
        stream, error_flag = Stream.get_current(), self._host_error_flag
        stream.wait_event(self._finished)  # The last call may have been on another stream.
        self._bind_inputs(inputs, stream)
        results = [runtime.allocate_array(view.shape, view.dtype) for view in self._plan.outputs]
        outputs = list(zip(results, self._plan.outputs, self._writes_directly, strict=True))
        for result, view, is_direct in outputs:
            if is_direct:
                self._relocations[view.buffer].move(result.data.ptr, self._graph)
        if error_flag:
            stream.clear(self._resolve_address(ERROR_FLAG), error_flag.nbytes)
        launch(stream)
        for result, view, is_direct in outputs:
            if not is_direct:
                source = DeviceConstant(self._relocations[view.buffer].address, None, view.storage)
                self._convert(view._replace(buffer=source), _create_view(result), stream)
        if error_flag:
            stream.download(
                error_flag.address, self._resolve_address(ERROR_FLAG), error_flag.nbytes
            )
        stream.record_event(self._finished)
        for array in inputs:
            if isinstance(array, ForeignInput):
                self._finished.block_foreign_stream(array.stream)
        if error_flag:
            self._finished.synchronize()
            if error_flag.create_array(0, (), ERROR_FLAG.dtype):
                raise InputError(ERROR_MESSAGE)
        return results

    def _bind_inputs(self, inputs: Sequence[Array | ForeignInput], stream: Stream) -> None:
        for index in self._integer_inputs:
            array, dtype = inputs[index], self._input_dtypes[index]
            if isinstance(array, np.ndarray):
                check_integer_range(array, dtype, index)
            elif array.dtype != dtype and not np.can_cast(array.dtype, dtype):
                array = array.array if isinstance(array, ForeignInput) else array
                check_integer_range(self._download(array, stream), dtype, index)
        has_host_input = any(isinstance(array, np.ndarray) for array in inputs)
        if has_host_input:
            self._uploaded.synchronize()
        for index, (array, view) in enumerate(zip(inputs, self._plan.inputs, strict=True)):
            if not view.size:
                continue
            array = array.array if isinstance(array, ForeignInput) else array
            relocation, dtype = self._relocations[view.buffer], self._input_dtypes[index]
            address = relocation.arena_address
            if isinstance(array, np.ndarray):
                if not (staging := self._staging.get(index)):
                    staging = self._staging[index] = PinnedBuffer(view.size * dtype.itemsize)
                staging.create_array(0, view.shape, dtype)[...] = array
                stream.upload(address, staging.address, staging.nbytes)
            elif (
                array.dtype == dtype
                and array.flags.c_contiguous
                and not array.data.ptr % _MAX_VECTOR_BYTES
            ):
                address = array.data.ptr
            else:
                self._convert(_create_view(array), view, stream)
            relocation.move(address, self._graph)
        if has_host_input:
            stream.record_event(self._uploaded)

    def _download(self, array: DeviceArray, stream: Stream) -> HostArray:
        """Return a host copy of the integers in `array`, after waiting for `stream`."""
        result = np.empty(array.shape, array.dtype)
        if result.size:
            contiguous = runtime.allocate_array(array.shape, array.dtype)
            self._convert(_create_view(array), _create_view(contiguous), stream)
            stream.download(result.ctypes.data, contiguous.data.ptr, result.nbytes)
            stream.synchronize()
        return result

    def _convert(self, x: View, y: View, stream: Stream) -> None:
        compute_type = Storage.FLOAT32 if y.storage.is_floating else Storage.INT64
        copy = Elementwise(x, y, (), compute_type)
        launch_all(self._gpu, [create_conversion_launch(copy, self._resolve_address)], stream)
