"""`PlanBuilder`, through which lowering functions create tensors and emit primitives."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from ...core.array_types import HostArray
from ...core.dtypes import FLOAT32, INT64, DType
from ...core.limits import Limits
from ...core.tensor_info import Shape
from ...plan.backend import Backend
from ...plan.opcodes import Op
from ...plan.primitives import (
    Attention,
    Elementwise,
    Gather,
    Instruction,
    Primitive,
    Reduction,
    Step,
)
from ...plan.views import Buffer, HostConstant, Storage, View, get_storage, get_storage_dtype
from .arguments import MAX_RANK

type InstructionFields = tuple[Op] | tuple[Op, View | Storage | float] | tuple[Op, View, View]
"""The fields of an `Instruction`, with views that are not yet uploaded or broadcast."""

BOOL = np.dtype("bool")


def check_dtype(dtype: DType) -> None:
    """Raise `NotImplementedError` unless the back ends can compute with `dtype`."""
    if dtype.kind not in "biu" and dtype.type.__name__ not in ("float16", "bfloat16", "float32"):
        raise NotImplementedError(f"arithmetic in {dtype}")


def to_float32(values: HostArray) -> HostArray:
    """Return an operand of a floating-point operation as float32, after `check_dtype`."""
    check_dtype(values.dtype)
    return values.astype(FLOAT32, copy=False)


def _select_compute_type(inputs: Sequence[View], y: View) -> Storage:
    """Return float32 unless integers are read. It holds bool exactly, so masks fuse with floats."""
    storages = {view.storage for view in inputs}
    if storages == {Storage.BOOL} or any(x.is_floating for x in (y.storage, *storages)):
        return Storage.FLOAT32
    return Storage.UINT64 if Storage.UINT64 in storages else Storage.INT64


class PlanBuilder:
    """Collects the primitives of one plan.

    Views always have the logical axis order (NCHW); only their strides show the memory order.

    Attributes:
        steps: the primitives so far, in execution order.
        layer: the name that is recorded with the next primitives.
    """

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.steps: list[Step] = []
        self.layer = ""
        self._limits = limits
        self._contiguous_copies: dict[object, View] = {}

    def check_shape_limit(self, shape: Shape, itemsize: int = FLOAT32.itemsize) -> Shape:
        """Return `shape`, that of an array about to be allocated on the host or in the arena.

        Raises:
            ValueError: a size is negative, or there are too many axes.
            LimitError: the array would exceed `Limits.plan_bytes`.
        """
        if min(shape, default=0) < 0 or len(shape) > MAX_RANK:
            raise ValueError(f"the result would have the shape {shape}")
        nbytes = itemsize * operator.index(math.prod(filter(None, shape)))
        self._limits.check_usage("plan_bytes", nbytes, f"bytes for an array of shape {shape}")
        return shape

    def create_tensor(
        self, shape: Shape, order: Sequence[int] | None = None, *, dtype: DType
    ) -> View:
        """Return a view of a new buffer, whose axes are stored outermost first in `order`."""
        check_dtype(dtype)
        storage = get_storage(dtype)
        self.check_shape_limit(shape, storage.itemsize)
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = stride
            stride *= shape[axis] or 1
        return View(Buffer(math.prod(shape), storage), shape, tuple(strides), 0, dtype)

    def emit(self, primitive: Primitive) -> View:
        """Append `primitive` unless its result is empty, and return that result.

        Raises:
            NotImplementedError: a floating-point primitive was given integers or bool.
        """
        if not isinstance(primitive, Elementwise | Reduction | Gather | Attention):
            for view in (*primitive.reads, primitive.y):
                if not view.storage.is_floating:
                    raise NotImplementedError(f"{type(primitive).__name__} of {view.dtype}")
        if primitive.y.size:
            self.steps.append((self.layer, primitive))
        return primitive.y

    def to_device(self, x: View) -> View:
        """Return `x` in device memory. A host constant is uploaded once, in its storage type."""
        if not isinstance(host := x.buffer, HostConstant):
            return x
        if host.uploaded is None:
            check_dtype(x.dtype)
            values = host.array.astype(get_storage_dtype(x.dtype), copy=False)
            host.uploaded = self.backend.upload_constant(values)
        return x._replace(buffer=host.uploaded)

    def to_floating(self, x: View) -> View:
        """Return `x` if it is floating-point, and otherwise its values as float32."""
        if x.storage.is_floating:
            return x
        if x.is_host_constant:
            self.check_shape_limit(x.shape)
            return View.from_array(to_float32(x.to_numpy()))
        return self.emit_elementwise(x, dtype=FLOAT32)

    def emit_copy(self, x: View, y: View) -> View:
        """Copy `x`, broadcast and converted, into `y`. Return `y`."""
        source = self.to_device(x).broadcast_to(y.shape)
        return self.emit(Elementwise(source, y, (), _select_compute_type([x], y)))

    def make_contiguous(self, x: View, order: Sequence[int] | None = None) -> View:
        """Return `x` on the device and contiguous in `order`, copying it if necessary."""
        if (x.transpose(order) if order else x).is_contiguous:
            return self.to_device(x)
        key = x, order and tuple(order)
        if key not in self._contiguous_copies:
            y = self.create_tensor(x.shape, order, dtype=x.dtype)
            self._contiguous_copies[key] = self.emit_copy(x, y)
        return self._contiguous_copies[key]

    def reshape(self, x: View, shape: Shape) -> View:
        """Return `x` with `shape`, copying it if necessary. A host constant remains one."""
        if math.prod(self.check_shape_limit(shape, x.storage.itemsize)) != x.size:
            raise ValueError(f"cannot reshape {x.shape} to {shape}")
        if view := x.try_reshape(shape):
            return view
        copy = View.from_array(x.to_numpy()) if x.is_host_constant else self.make_contiguous(x)
        return _reinterpret(copy, *shape)

    def emit_elementwise(
        self, x: View, *instructions: InstructionFields, dtype: DType | None = None
    ) -> View:
        """Apply `instructions` to `x`, and return a new tensor of `dtype`, by default that of `x`.

        All views broadcast against each other. If one of them or the result is floating-point, so
        is the arithmetic. Integers are computed in 64 bits, and wrap to `dtype` only at the end.
        """
        views = [x, *(v for fields in instructions for v in fields if isinstance(v, View))]
        shapes = {view.shape for view in views}
        shape = x.shape if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        reference = next((v for v in views if v.shape == shape and not v.is_host_constant), None)
        order = reference.memory_order if reference else None
        y = self.create_tensor(shape, order, dtype=x.dtype if dtype is None else dtype)
        compute_type = _select_compute_type(views, y)

        def create_instruction(
            opcode: Op, operand: View | Storage | float = 0, condition: View | None = None
        ) -> Instruction:
            if isinstance(operand, View):
                if operand.is_host_constant and operand.size == 1:
                    values = operand.to_numpy()
                    operand = (to_float32(values) if compute_type.is_floating else values).item()
                else:
                    operand = self.to_device(operand).broadcast_to(shape)
            if not isinstance(operand, View | Storage):
                operand = float(operand) if compute_type.is_floating else int(operand)
            if condition:
                condition = self.to_device(condition).broadcast_to(shape)
            return Instruction(opcode, operand, condition)

        program = tuple([create_instruction(*fields) for fields in instructions])
        source = self.to_device(x).broadcast_to(shape)
        return self.emit(Elementwise(source, y, program, compute_type))

    def emit_padding(
        self, x: View, before: Shape, after: Shape, value: View, order: Sequence[int]
    ) -> View:
        """Return `x`, padded on each axis with the scalar `value`, and stored in `order`."""
        shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
        y = interior = self.create_tensor(shape, order, dtype=x.dtype)
        for axis in order:
            self.emit_copy(value, interior.slice_axis(axis, 0, before[axis]))
            self.emit_copy(value, interior.slice_axis(axis, shape[axis] - after[axis], after[axis]))
            interior = interior.slice_axis(axis, before[axis], x.shape[axis])
        self.emit_copy(x, interior)
        return y

    def emit_reduction(
        self, x: View, axes: Sequence[int], opcode: Op, *, mean: bool = False
    ) -> View:
        """Reduce `axes`, which are kept with a size of 1. `mean` requires floating-point values."""
        if not axes:
            return x
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if not x.storage.is_floating and not x.size:
            identity = View.from_array(get_integer_identity(opcode, x.dtype))
            return self.emit_copy(identity, self.create_tensor(shape, dtype=x.dtype))
        if not x.storage.is_floating and x.storage not in (Storage.INT64, Storage.UINT64):
            wide = self.emit_reduction(self.emit_elementwise(x, dtype=INT64), axes, opcode)
            return self.emit_elementwise(wide, dtype=x.dtype)
        source, order = self._collapse_axes(x, axes)
        length, scale = source.shape[1], 1.0
        if mean:
            scale = 1 / length if length else math.nan
        y = self.create_tensor(shape, order, dtype=x.dtype)
        return self.emit(Reduction(source, y, opcode, scale))

    def emit_gather(self, x: View, indices: View, axis: int) -> View:
        """Select the flattened `indices` along `axis`. The caller validates constant indices."""
        if indices.is_host_constant and not indices.is_contiguous:
            # After a copy on the device, they would be validated again at run time.
            indices = View.from_array(indices.to_numpy())
        source, order = self._collapse_axes(x, [axis])
        shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
        y = self.create_tensor(shape, order, dtype=x.dtype)
        target = _reinterpret(y, source.shape[0], indices.size, source.shape[2])
        self.emit(Gather(source, target, self.make_contiguous(indices)))
        return y

    def _collapse_axes(self, x: View, axes: Sequence[int]) -> tuple[View, list[int]]:
        """Return `x` as three contiguous axes with `axes` in the middle, and its memory order."""
        order = x.memory_order
        positions = [order.index(axis) for axis in axes]
        start, stop = min(positions), max(positions) + 1
        if stop - start > len(axes):
            order.sort(key=lambda axis: axis in axes)
            start, stop = len(order) - len(axes), len(order)
        sizes = [x.shape[axis] for axis in order]
        groups = sizes[:start], sizes[start:stop], sizes[stop:]
        return _reinterpret(self.make_contiguous(x, order), *map(math.prod, groups)), order


def get_integer_identity(opcode: Op, dtype: DType) -> HostArray:
    """Return the result of reducing no values of an integer or bool `dtype` by `opcode`."""
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array({Op.ADD: 0, Op.MUL: 1, Op.MAXIMUM: low, Op.MINIMUM: high}[opcode], dtype)


def _reinterpret(view: View, *shape: int) -> View:
    """Return the memory of `view`, which is contiguous in some axis order, with `shape`."""
    return View.contiguous(view.buffer, shape, view.dtype)._replace(offset=view.offset)
