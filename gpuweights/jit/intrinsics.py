"""Pointers, stack allocation, atomics and libc calls for Numba code."""

from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ..core.dtypes import DType
from .simd import U8, U32, U64, Vector, emit_call, simd_function

jit_function = register_jitable(error_model="numpy", boundscheck=False, _nrt=False)
"""Decorates a scalar function that kernels call."""


def _make_address_cast(numba_type: Any) -> Any:
    def typer(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(numba_type))

        return numba_type(types.int64), generate

    return intrinsic(typer)


def make_struct_cast(layout: DType) -> Any:
    """Return a Numba function that casts an address to a struct of type `layout`."""
    return _make_address_cast(from_dtype(layout))


def make_uint_pointer_cast(bits: int) -> Any:
    """Return a Numba function that casts an address to a pointer to unsigned integers."""
    return _make_address_cast(types.CPointer(types.Integer(f"uint{bits}")))


as_uint8_pointer = make_uint_pointer_cast(8)
as_uint16_pointer = make_uint_pointer_cast(16)
as_int64_pointer = _make_address_cast(types.CPointer(types.int64))
as_float32_pointer = _make_address_cast(types.CPointer(types.float32))


def make_stack_allocator(nbytes: int) -> Any:
    """Return a Numba function that reserves `nbytes` on its caller's stack, like `alloca`."""

    def typer(typing_context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            slot = cgutils.alloca_once(builder, U8, size=nbytes)
            slot.align = 64
            return builder.ptrtoint(slot, U64)

        return types.int64(), generate

    return intrinsic(typer)


@simd_function
def call_kernel(kernel: Vector, *arguments: Vector) -> Vector:
    """Call another kernel by its address."""
    pointer = kernel.builder.inttoptr(kernel.value, ir.FunctionType(U64, [U64] * 4).as_pointer())
    return kernel.wrap(kernel.builder.call(pointer, [argument.value for argument in arguments]))


@simd_function
def pread(fd: Vector, address: Vector, count: Vector, offset: Vector) -> Vector:
    buffer = fd.builder.inttoptr(address.value, U8.as_pointer())
    arguments = fd.to_integer_width(U32).value, buffer, count.value, offset.value
    return fd.wrap(emit_call(fd.builder, "pread", U64, arguments))


@simd_function
def memcpy(destination: Vector, source: Vector, count: Vector) -> None:
    builder = destination.builder
    pointers = (
        builder.inttoptr(address.value, U8.as_pointer()) for address in (destination, source)
    )
    cgutils.raw_memcpy(builder, *pointers, count.value, 1)


@simd_function
def fetch_add(address: Vector, amount: Vector) -> Vector:
    pointer = address.builder.inttoptr(address.value, U64.as_pointer())
    return address.wrap(address.builder.atomic_rmw("add", pointer, amount.value, "acq_rel"))


@simd_function
def load_acquire(address: Vector) -> Vector:
    pointer = address.builder.inttoptr(address.value, U64.as_pointer())
    return address.wrap(address.builder.load_atomic(pointer, "acquire", 8))


sched_yield = types.ExternalFunction("sched_yield", types.int32())
