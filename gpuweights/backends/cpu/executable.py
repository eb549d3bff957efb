"""Runs a plan on the CPU. A warm call is one native call, whatever the number of layers."""

import time
from collections.abc import Sequence

import numpy as np

from ...core.array_types import HostArray
from ...core.host_memory import HostSlab
from ...errors import InputError
from ...plan.addresses import ERROR_FLAG, ERROR_MESSAGE, make_address_resolver
from ...plan.plan import Plan
from ...plan.primitives import Convolution
from ...plan.views import View, get_storage_dtype
from ..inputs import check_integer_range
from ..workspace import Workspace
from .scheduling import schedule_primitive
from .thread_pool import KernelSequence
from .winograd import WinogradScheduler


def _allocate_zeros(nbytes: int) -> HostSlab:
    slab = HostSlab(nbytes)
    slab.create_array(0, (nbytes,), np.dtype("uint8")).fill(0)
    return slab


class CpuExecutable:
    """See `plan.backend.Executable`."""

    def __init__(self, plan: Plan, thread_count: int, winograd: WinogradScheduler) -> None:
        arena = HostSlab(plan.arena_bytes)
        zeros, scratch = Workspace(_allocate_zeros), Workspace(HostSlab)
        resolve_address = make_address_resolver(plan.offsets, arena.address)

        def create_array(view: View) -> HostArray:
            offset = resolve_address(view) - arena.address
            return arena.create_array(offset, view.shape, get_storage_dtype(view.dtype))

        self._inputs = [create_array(view) for view in plan.inputs]
        self._integer_inputs = [n for n, view in enumerate(plan.inputs) if view.dtype.kind in "iu"]
        self._outputs = [(create_array(view), view.dtype) for view in plan.outputs]
        self._error_flag = create_array(ERROR_FLAG) if plan.has_runtime_checks else None
        # The layers with the most pixels gain the most from Winograd's memory, so they go first.
        convolutions = [(n, x) for n, x in enumerate(plan.primitives) if isinstance(x, Convolution)]
        winograd_calls = {
            index: winograd.schedule(convolution, resolve_address, zeros.reserve, scratch.reserve)
            for index, convolution in sorted(convolutions, key=lambda item: -item[1].y.shape[1])
        }
        self._calls_by_primitive = [
            winograd_calls.get(index)
            or [schedule_primitive(primitive, resolve_address, thread_count, zeros.reserve)]
            for index, primitive in enumerate(plan.primitives)
        ]
        self._thread_count = thread_count
        self._owner = plan, arena, zeros, scratch, winograd
        all_calls = [call for calls in self._calls_by_primitive for call in calls]
        self._sequence = KernelSequence(all_calls, thread_count, self._owner)
        self.nbytes = plan.arena_bytes + scratch.nbytes + self._sequence.nbytes

    def run(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        self._copy_inputs(inputs)
        self._sequence.run()
        if self._error_flag:
            raise InputError(ERROR_MESSAGE)
        return [array.astype(dtype) for array, dtype in self._outputs]

    def _copy_inputs(self, inputs: Sequence[HostArray]) -> None:
        for index in self._integer_inputs:
            check_integer_range(inputs[index], self._inputs[index].dtype, index)
        for buffer, array in zip(self._inputs, inputs, strict=True):
            buffer[...] = array
        if self._error_flag:
            self._error_flag[...] = 0

    def profile(self, inputs: Sequence[HostArray]) -> list[float]:
        sequences = [
            KernelSequence(calls, self._thread_count, self._owner)
            for calls in self._calls_by_primitive
        ]
        for _ in range(2):  # The first round faults in the scratch memory of each sequence.
            self._copy_inputs(inputs)
            durations = []
            for sequence in sequences:
                start = time.perf_counter()
                sequence.run()
                durations.append(time.perf_counter() - start)
        return durations
