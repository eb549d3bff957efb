"""Portable SIMD operations, which LLVM lowers to AVX-512, AVX2 or NEON.

A function under `@simd_function` runs once, at compile time, and each operation on a `Vector` emits
an instruction. Python loops and lists therefore unroll into registers. Integers compare and
shift as unsigned, and floats keep IEEE rules for NaN and infinity.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

U1, U8, U16, U32, U64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


def get_uint_type(bits: int) -> Any:
    return ir.IntType(bits)


def _get_bit_width(element_type: Any) -> int:
    return 32 if element_type == F32 else 64 if element_type == F64 else int(element_type.width)


def _make_binary_operator(
    integer_name: str, float_name: str = ""
) -> Callable[["Vector", Any], "Vector"]:
    def operate(self: "Vector", other: Any) -> "Vector":
        emit = getattr(self.builder, float_name if self.is_float else integer_name)
        return self.wrap(emit(self.value, self.coerce(other).value))

    return operate


def _make_comparison(operator: str) -> Callable[["Vector", Any], "Vector"]:
    def compare(self: "Vector", other: Any) -> "Vector":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_unsigned
        return self.wrap(emit(operator, self.value, self.coerce(other).value))

    return compare


class Vector:
    """An LLVM value in the function being compiled: a vector, or a scalar if `lanes` is 0."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value
        self.element_type = getattr(value.type, "element", value.type)
        self.lanes: int = getattr(value.type, "count", 0)
        self.is_float = self.element_type in (F32, F64)

    __add__ = _make_binary_operator("add", "fadd")
    __sub__ = _make_binary_operator("sub", "fsub")
    __mul__ = _make_binary_operator("mul", "fmul")
    __truediv__ = _make_binary_operator("udiv", "fdiv")
    __and__ = _make_binary_operator("and_")
    __or__ = _make_binary_operator("or_")
    __xor__ = _make_binary_operator("xor")
    __lshift__ = _make_binary_operator("shl")
    __rshift__ = _make_binary_operator("lshr")
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    equals = _make_comparison("==")

    def __invert__(self) -> "Vector":
        return self.wrap(self.builder.not_(self.value))

    def __neg__(self) -> "Vector":
        return self.wrap(self.builder.fneg(self.value))

    def __abs__(self) -> "Vector":
        return self.call_intrinsic("fabs")

    def wrap(self, value: Any) -> "Vector":
        return Vector(self.builder, value)

    def coerce(self, other: Any) -> "Vector":
        """Convert a Python number to a constant of this type. A `Vector` is returned as is."""
        if isinstance(other, Vector):
            return other
        return self.wrap(
            ir.Constant(self.value.type, [other] * self.lanes if self.lanes else other)
        )

    def select(self, if_true: Any, if_false: Any) -> "Vector":
        """Choose per lane by this mask. One of the choices may be a Python number."""
        reference = if_true if isinstance(if_true, Vector) else if_false
        choices = reference.coerce(if_true).value, reference.coerce(if_false).value
        return self.wrap(self.builder.select(self.value, *choices))

    def minimum(self, other: Any) -> "Vector":
        """Like `maximum`, this propagates a NaN in `self`, but not one in `other`."""
        is_replaced: Vector = self > other
        return is_replaced.select(other, self)

    def maximum(self, other: Any) -> "Vector":
        is_replaced: Vector = self < other
        return is_replaced.select(other, self)

    def reduce_lanes(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """Combine all lanes pairwise, and return the result in every lane."""
        total, distance = self, self.lanes
        while distance := distance // 2:
            total = combine(total, total.shuffle(lane ^ distance for lane in range(self.lanes)))
        return total

    def shuffle(self, indices: Iterable[int], second: "Vector | None" = None) -> "Vector":
        """Select lanes by index from the concatenation of this vector and `second`."""
        lanes = list(indices)
        mask = ir.Constant(ir.VectorType(U32, len(lanes)), lanes)
        return self.wrap(self.builder.shuffle_vector(self.value, (second or self).value, mask))

    def extract_lane(self, index: int) -> "Vector":
        return self.wrap(self.builder.extract_element(self.value, U32(index)))

    def broadcast(self, lanes: int) -> "Vector":
        """Copy this scalar to every lane of a vector."""
        empty = ir.Constant(ir.VectorType(self.element_type, lanes), None)
        first_lane = self.wrap(self.builder.insert_element(empty, self.value, U32(0)))
        return first_lane.shuffle([0] * lanes)

    def bitcast(self, element_type: Any) -> "Vector":
        """Reinterpret this vector as lanes of `element_type`."""
        lanes = self.lanes * _get_bit_width(self.element_type) // _get_bit_width(element_type)
        return self.wrap(self.builder.bitcast(self.value, ir.VectorType(element_type, lanes)))

    def to_integer_width(self, element_type: Any) -> "Vector":
        """Truncate or zero-extend each integer to `element_type`."""
        emit = (
            self.builder.trunc
            if element_type.width < self.element_type.width
            else self.builder.zext
        )
        return self.wrap(
            emit(
                self.value, ir.VectorType(element_type, self.lanes) if self.lanes else element_type
            )
        )

    def to_float(self, element_type: Any) -> "Vector":
        """Convert each float or unsigned integer to `element_type`."""
        builder = self.builder
        emit = builder.fpext if element_type == F64 else builder.fptrunc
        result_type = ir.VectorType(element_type, self.lanes) if self.lanes else element_type
        return self.wrap((emit if self.is_float else builder.uitofp)(self.value, result_type))

    def to_bitmask(self) -> "Vector":
        """Pack this mask into a 64-bit integer, with lane 0 in bit 0."""
        bits = self.wrap(self.builder.bitcast(self.value, get_uint_type(self.lanes)))
        return bits.to_integer_width(U64)

    def count_leading_zeros(self) -> "Vector":
        return self._call("llvm.ctlz", self.value, U1(0))

    def count_trailing_zeros(self) -> "Vector":
        return self._call("llvm.cttz", self.value, U1(0))

    def count_ones(self) -> "Vector":
        return self._call("llvm.ctpop", self.value)

    def fma(self, factor: Any, addend: Any) -> "Vector":
        return self.call_intrinsic("fmuladd", factor, addend)

    def is_nan(self) -> "Vector":
        return ~self.equals(self)

    def call_intrinsic(self, function: str, *others: Any) -> "Vector":
        """Call one of LLVM's floating-point intrinsics, such as `sqrt` or `floor`."""
        return self._call(f"llvm.{function}", self.value, *(self.coerce(x).value for x in others))

    def _call(self, name: str, *arguments: Any) -> "Vector":
        suffix = (f"v{self.lanes}" if self.lanes else "") + self.element_type.intrinsic_name
        return self.wrap(emit_call(self.builder, f"{name}.{suffix}", self.value.type, arguments))


def emit_call(builder: Any, name: str, result_type: Any, arguments: Any) -> Any:
    """Call the intrinsic or libc function `name` with raw LLVM values."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def concatenate(vectors: list[Vector]) -> Vector:
    """Concatenate `vectors`, which have one type and whose count is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [left.shuffle(range(2 * left.lanes), right) for left, right in pairs]
    return vectors[0]


def transpose(rows: list[Vector]) -> list[Vector]:
    """Transpose a square matrix, by interleaving its halves log2(size) times."""
    size = len(rows)
    interleaved = [lane + other for lane in range(size) for other in (0, size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [
            a.shuffle(interleaved[part : part + size], b) for a, b in pairs for part in (0, size)
        ]
    return rows


class Variable:
    """A mutable value, for use across loops and branches. LLVM promotes it to a register."""

    def __init__(self, initial: Vector) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once_value(self._builder, initial.value)

    @property
    def value(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Vector) -> None:
        self._builder.store(value.value, self._slot)


def _to_pointer(address: Vector, pointee: Any) -> Any:
    return address.builder.inttoptr(address.value, pointee.as_pointer())


def load(address: Vector, element_type: Any, lanes: int = 0) -> Vector:
    """Load a vector, or a scalar if `lanes` is 0. `address` need not be aligned."""
    pointee = ir.VectorType(element_type, lanes) if lanes else element_type
    return address.wrap(address.builder.load(_to_pointer(address, pointee), align=1))


def load_struct(address: Vector, layout: Any) -> Any:
    """Load the struct at `address`, whose fields are all scalars, as a namespace."""
    loaded = {
        name: load(address + offset, F32 if dtype.kind == "f" else U64)
        for name, (dtype, offset) in layout.fields.items()
    }
    return SimpleNamespace(**loaded)


def splat(reference: Vector, value: float, lanes: int) -> Vector:
    """Return a constant float32 vector, in the function that `reference` belongs to."""
    return reference.wrap(ir.Constant(ir.VectorType(F32, lanes), [value] * lanes))


def prefetch(address: Vector) -> None:
    """Prefetch a cache line into L2. An invalid `address` does not fault."""
    arguments = _to_pointer(address, U8), U32(0), U32(2), U32(1)
    emit_call(address.builder, "llvm.prefetch.p0", ir.VoidType(), arguments)


def store(address: Vector, vector: Vector) -> None:
    address.builder.store(vector.value, _to_pointer(address, vector.value.type), align=1)


def make_lane_indices(reference: Vector, lanes: int) -> Vector:
    """Return 0, 1, 2 and so on, as integers of the type of `reference`."""
    return reference.wrap(
        ir.Constant(ir.VectorType(reference.element_type, lanes), list(range(lanes)))
    )


def make_prefix_mask(count: Vector, lanes: int) -> Vector:
    """Return a mask that is true in the first `count` lanes."""
    end = count.minimum(lanes).to_integer_width(U32)
    mask: Vector = make_lane_indices(end, lanes) < end.broadcast(lanes)
    return mask


def masked_load(address: Vector, element_type: Any, lanes: int, count: Vector) -> Vector:
    """Load the first `count` lanes and zero the others, whose memory is not accessed."""
    vector = ir.VectorType(element_type, lanes)
    arguments = (
        _to_pointer(address, vector),
        U32(1),
        make_prefix_mask(count, lanes).value,
        vector(None),
    )
    name = f"llvm.masked.load.v{lanes}{element_type.intrinsic_name}.p0"
    return address.wrap(emit_call(address.builder, name, vector, arguments))


def masked_store(address: Vector, vector: Vector, count: Vector) -> None:
    """Store at most `count` lanes. Masked stores are slow on some processors, hence the branch."""
    builder, lanes = address.builder, vector.lanes
    with builder.if_else((count >= lanes).value, likely=True) as (full, partial):
        with full:
            store(address, vector)
        with partial:
            pointer = _to_pointer(address, vector.value.type)
            name = f"llvm.masked.store.v{lanes}{vector.element_type.intrinsic_name}.p0"
            arguments = vector.value, pointer, U32(1), make_prefix_mask(count, lanes).value
            emit_call(builder, name, ir.VoidType(), arguments)


class FloatAccessor:
    """Loads and stores float32 vectors: all lanes, or only the first `count`."""

    def __init__(self, lanes: int, count: Vector | None = None) -> None:
        self._lanes = lanes
        self._count = count

    def load(self, address: Vector) -> Vector:
        if self._count is None:
            return load(address, F32, self._lanes)
        return masked_load(address, F32, self._lanes, self._count)

    def store(self, address: Vector, vector: Vector) -> None:
        if self._count is None:
            store(address, vector)
        else:
            masked_store(address, vector, self._count)

    def fill_inactive_lanes(self, vector: Vector, fill_value: float) -> Vector:
        """Return `vector` with `fill_value` in the lanes from `count` on."""
        if self._count is None:
            return vector
        return make_prefix_mask(self._count, self._lanes).select(vector, fill_value)


@contextlib.contextmanager
def emit_loop(start: Vector, stop: Vector | None = None, step: int = 1) -> Iterator[Vector]:
    """Emit a loop over the same values as `range`, and yield its index."""
    begin, end = (start.coerce(0), start) if stop is None else (start, stop)
    with cgutils.for_range_slice(start.builder, begin.value, end.value, U64(step)) as (index, _):
        yield start.wrap(index)


def emit_vector_loop(length: Vector, lanes: int) -> Iterator[tuple[Vector, FloatAccessor]]:
    """Emit a loop over `length` floats, and yield the byte offset and an accessor.

    It yields twice, so that a `for` body is emitted for full vectors and then for the remainder.
    """
    aligned_length = length & -lanes
    with emit_loop(length.coerce(0), aligned_length * 4, 4 * lanes) as offset:
        yield offset, FloatAccessor(lanes)
    with emit_if(aligned_length < length):
        yield aligned_length * 4, FloatAccessor(lanes, length - aligned_length)


@contextlib.contextmanager
def emit_while(condition: Callable[[], Vector], reference: Vector) -> Iterator[None]:
    """Emit a loop that tests `condition()` first, in the function that `reference` belongs to."""
    builder = reference.builder
    header, body, end = map(builder.append_basic_block, ("while", "while.body", "while.end"))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch(condition().value, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(header)
    builder.position_at_end(end)


def emit_if(condition: Vector, *, likely: bool | None = None) -> Any:
    """Return a context whose body is emitted under `condition`."""
    return condition.builder.if_then(condition.value, likely=likely)


def simd_function(function: Callable[..., Vector | None]) -> Any:
    """Make `function` callable from Numba, with integer arguments and an integer result."""

    def typer(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            integers = [
                Vector(builder, context.cast(builder, value, numba_type, types.int64))
                for value, numba_type in zip(
                    cgutils.unpack_tuple(builder, values[0]), arguments, strict=True
                )
            ]
            result = function(*integers)
            return U64(0) if result is None else result.value

        return types.int64(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(typer)
