"""Two simulated GPUs. The methods in camel case replace CuPy's bindings of the same names.

Work is queued on its stream and, unless `eager` is set, runs only when something waits for it. That
is the latest that CUDA allows, so a missing wait gives a wrong answer every time.
"""

import ctypes
import itertools
import math
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.simulated_gpu.kernels import Module
from tests.simulated_gpu.memory import Guarded

DEVICE_COUNT = 2
PROCESSOR_COUNT = 4  # So few that small problems reach the large tiles.
SHARED_MEMORY_BYTES = 227 << 10
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
PINNED, PAGEABLE = "pinned", "pageable"
_LEGACY_STREAM = 1
_NON_BLOCKING = 1
_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _INFERRED = 1, 2, 3, 4
_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_DEVICE, _NOT_READY = 1, 2, 101, 600
_CAPABILITY = {75: 9, 76: 0}  # cudaDevAttrComputeCapabilityMajor and Minor


class InvalidCallError(Exception):
    """A call that real CUDA would refuse, or that would corrupt memory."""


@dataclass(eq=False)
class Stream:
    device: int
    blocking: bool
    """It waits for the null stream, and the null stream for it."""
    queue: deque = field(default_factory=deque)
    enqueued_count: int = 0
    completed_count: int = 0


class Simulator:
    def __init__(self, runtime_error):
        self.lock = threading.RLock()
        self.eager = False
        self.warp_order = 2
        self.capacity = 8 << 30
        self.peak_bytes = 0
        """The most device memory that has been allocated at once. A test may reset it."""
        self.counts = Counter()
        self.contexts = set()
        self.sources = {}
        """The CUDA text of each compiled image."""
        self._error = runtime_error
        self._thread = threading.local()
        self._handles = {}
        self._handle_counter = itertools.count(16)
        self._null_streams = [Stream(device, blocking=True) for device in range(DEVICE_COUNT)]
        self._streams = list(self._null_streams)
        self._allocations = {}
        self._freed = []
        self._shared_limits = {}
        self._running = False

    def create_handle(self, value):
        self._handles[handle := next(self._handle_counter)] = value
        return handle

    # Devices

    def getDeviceCount(self):
        return DEVICE_COUNT

    def getDevice(self):
        return max(self.ctxGetCurrent() - 1, 0)

    def setDevice(self, device):
        if not 0 <= device < DEVICE_COUNT:
            raise self._error(_INVALID_DEVICE)
        self.contexts.add(device)
        self.ctxSetCurrent(device + 1)

    def ctxGetCurrent(self):
        return getattr(self._thread, "context", 0)

    def ctxSetCurrent(self, context):
        self._thread.context = context

    def getDeviceProperties(self, device):
        return {
            "name": b"Simulated GPU",
            "major": 9,
            "minor": 0,
            "totalGlobalMem": self.capacity,
            "multiProcessorCount": PROCESSOR_COUNT,
            "sharedMemPerBlockOptin": SHARED_MEMORY_BYTES,
        }

    def deviceGetAttribute(self, attribute, device):
        return _CAPABILITY[attribute]

    def driverGetVersion(self):
        return 13000

    def _ensure_context(self):
        """Any call that needs a context makes one for the current device."""
        self.setDevice(self.getDevice())

    # Streams and events

    def _get_stream(self, handle):
        if handle in (0, _LEGACY_STREAM):
            return self._null_streams[self.getDevice()]
        return self._handles[handle]

    def _enqueue(self, stream, action=None, dependencies=()):
        """Queue an action, and return the point in the stream that follows it."""
        null = self._null_streams[stream.device]
        if stream is null:
            predecessors = [
                s for s in tuple(self._streams) if s.blocking and s.device == stream.device
            ]
        else:
            predecessors = [null] if stream.blocking else []
        stream.queue.append(
            (action, [*dependencies, *((other, other.enqueued_count) for other in predecessors)])
        )
        stream.enqueued_count += 1
        if self.eager:
            self._wait(stream, stream.enqueued_count)
        return stream, stream.enqueued_count

    def _wait(self, stream, position):
        outer, self._running = self._running, True
        try:
            while stream.completed_count < position:
                action, dependencies = stream.queue[0]
                for point in dependencies:
                    self._wait(*point)
                stream.queue.popleft()
                stream.completed_count += 1
                if action:
                    action()
        finally:
            self._running = outer

    def streamCreateWithFlags(self, flags):
        self._ensure_context()
        self._streams.append(stream := Stream(self.getDevice(), not flags & _NON_BLOCKING))
        return self.create_handle(stream)

    def streamCreateWithPriority(self, flags, priority):
        return self.streamCreateWithFlags(flags)

    def streamSynchronize(self, handle):
        self.counts["waits"] += 1
        self._wait(*self._enqueue(self._get_stream(handle)))

    def deviceSynchronize(self):
        for stream in tuple(self._streams):
            self._wait(stream, stream.enqueued_count)

    def eventCreateWithFlags(self, flags):
        return self.create_handle((self._null_streams[self.getDevice()], 0))

    def eventRecord(self, event, handle):
        stream = self._get_stream(handle)
        if stream.device != self._handles[event][0].device:
            raise InvalidCallError("an event was recorded on another device's stream")
        self._handles[event] = self._enqueue(stream)

    def eventSynchronize(self, event):
        stream, position = self._handles[event]
        if stream.completed_count < position:
            self.counts["waits"] += 1
        self._wait(*self._handles[event])

    def eventQuery(self, event):
        stream, position = self._handles[event]
        return 0 if stream.completed_count >= position else _NOT_READY

    def eventElapsedTime(self, start, end):
        """No measurement: it only lets the logic of a benchmark run."""
        return 1.0

    def streamWaitEvent(self, handle, event):
        self._enqueue(self._get_stream(handle), dependencies=[self._handles[event]])

    def streamDestroy(self, handle):
        del self._handles[handle]

    eventDestroy = moduleUnload = streamDestroy

    # Memory

    def _allocate(self, nbytes, location):
        self._ensure_context()
        memory = Guarded(nbytes, alignment=256)
        self._allocations[memory.address] = memory, location
        return memory.address

    def get_allocated_bytes(self, location):
        """Return the bytes allocated at `location`: a device index, or PINNED."""
        return sum(m.nbytes for m, owner in tuple(self._allocations.values()) if owner == location)

    def _get_location(self, address, nbytes):
        for start, (memory, location) in tuple(self._allocations.items()):
            if start <= address < start + memory.nbytes:
                if address + nbytes > start + memory.nbytes:
                    raise InvalidCallError("a copy exceeds the end of its allocation")
                return location
        return PAGEABLE

    def malloc(self, nbytes):
        if nbytes > self.memGetInfo()[0]:
            raise self._error(_OUT_OF_MEMORY)
        device = self.getDevice()
        self.peak_bytes = max(self.peak_bytes, self.get_allocated_bytes(device) + nbytes)
        return self._allocate(nbytes, device)

    def hostAlloc(self, nbytes, flags):
        return self._allocate(nbytes, PINNED)

    def free(self, address):
        self._ensure_context()
        if not address:
            return
        # Freeing waits for the device. The collector may call this in the middle of a wait.
        self._freed.append(self._allocations.pop(address))
        if not self._running:
            self.deviceSynchronize()
            self._freed.clear()

    freeHost = free

    def memGetInfo(self):
        return self.capacity - self.get_allocated_bytes(self.getDevice()), self.capacity

    def pointerGetMemoryType(self, address):
        return {PAGEABLE: 0, PINNED: 1}.get(self._get_location(address, 1), 2)

    def memcpyAsync(self, target, source, nbytes, kind, handle):
        locations = self._get_location(source, nbytes), self._get_location(target, nbytes)
        on_device = tuple(isinstance(location, int) for location in locations)
        if kind != _INFERRED and on_device != (kind != _HOST_TO_DEVICE, kind != _DEVICE_TO_HOST):
            raise self._error(_INVALID_VALUE)
        if kind == _HOST_TO_DEVICE:
            self.counts.update(uploads=1, uploaded_bytes=nbytes)
        if locations[0] == PAGEABLE:  # The driver stages it before it returns.
            source = ctypes.string_at(source, nbytes)
        point = self._enqueue(
            self._get_stream(handle), lambda: ctypes.memmove(target, source, nbytes)
        )
        if locations[1] == PAGEABLE:
            self._wait(*point)

    def memcpy(self, target, source, nbytes, kind):
        self.memcpyAsync(target, source, nbytes, kind, 0)
        self.streamSynchronize(0)

    def memsetAsync(self, target, value, nbytes, handle):
        self._get_location(target, nbytes)
        self._enqueue(self._get_stream(handle), lambda: ctypes.memset(target, value, nbytes))

    # Kernels and graphs

    def moduleLoadData(self, image):
        if "cupy/carray.cuh" in self.sources[image]:
            raise NotImplementedError("CuPy's own generated kernels are not simulated")
        return self.create_handle((Module(self.sources[image]), self.getDevice()))

    def moduleGetFunction(self, module, name):
        return self.create_handle((*self._handles[module], name))

    def funcSetAttribute(self, function, attribute, value):
        if attribute != _MAX_DYNAMIC_SHARED or value > SHARED_MEMORY_BYTES:
            raise InvalidCallError(f"cannot set function attribute {attribute} to {value}")
        self._shared_limits[function] = value

    def prepare_launch(self, function, shape, shared_bytes, parameters):
        """Check a launch, and copy its argument. `shape` is the grid's sizes and the block's."""
        module, device, name = self._handles[function]
        (gx, gy, gz), block = shape[:3], shape[3:]
        if math.prod(block) > 1024 or max(gy, gz) > 65535 or gx >= 1 << 31 or not all(shape):
            raise InvalidCallError(f"invalid launch configuration {shape}")
        if shared_bytes > self._shared_limits.get(function, 48 << 10):
            raise InvalidCallError(
                f"{name} has not asked for {shared_bytes} bytes of shared memory"
            )
        pointer = ctypes.c_void_p.from_address(parameters).value
        argument = ctypes.string_at(pointer, module.get_argument_bytes(name))
        return module, device, name, (*shape, shared_bytes), argument

    def enqueue_launch(self, launch, handle, overlaps=False):
        module, device, name, shape, argument = launch
        stream = self._get_stream(handle)
        if not device == stream.device == self.getDevice():
            raise InvalidCallError("a kernel, its stream and the current device must agree")
        shape = (*shape, overlaps)
        self._enqueue(stream, lambda: module.launch(name, shape, argument, self.warp_order))

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared, handle, parameters, extra):
        launch = self.prepare_launch(function, (gx, gy, gz, bx, by, bz), shared, parameters)
        self.counts.update(["launches", launch[2]])
        self.enqueue_launch(launch, handle)

    def streamIsCapturing(self, handle):
        return 0
