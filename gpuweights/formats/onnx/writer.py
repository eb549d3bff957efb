"""Serializes a graph of ONNX operators as an ONNX model."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from ...core.array_types import HostArray
from ...core.messages import quote
from ...core.tensor_info import TensorSpec
from ...errors import UnsupportedError
from ...graph.ir import ONNX_DOMAIN, Graph, Node
from ...io.output import OutputStream, open_atomic

OPSET_VERSION = 21
IR_VERSION = 10
MAX_EMBEDDED_BYTES = 2_000_000_000
"""A protobuf message is limited to 2 GiB, so weights above this size go to an external file."""
_MIN_EXTERNAL_BYTES = 1024  # ONNX's shape inference cannot read external tensors.
_EXTERNAL_ALIGNMENT = 4096
_IMAGE_AXIS_NAMES = ("batch", "channels", "height", "width")


def import_onnx() -> Any:
    """Return the `onnx` module.

    Raises:
        UnsupportedError: it is not installed.
    """
    try:
        import onnx
    except ImportError:
        raise UnsupportedError(
            "writing ONNX needs gpuweights installed with the onnx extra"
        ) from None
    return onnx


def get_external_data_path(model_path: str | os.PathLike[str]) -> str:
    """Return the path of the external data file of the model at `model_path`."""
    return f"{os.fsdecode(model_path)}.data"


def write_model(
    graph: Graph,
    outputs: Sequence[TensorSpec],
    initializers: Iterable[tuple[str, HostArray]],
    nbytes: int,
    target: Any,
) -> None:
    """Write `graph` as an ONNX model.

    Args:
        graph: nodes of ONNX's domain.
        outputs: a spec for each output of `graph`.
        initializers: the name and array of each weight and constant.
        nbytes: their total size, which selects whether they go to an external data file.
        target: a path, which is replaced atomically, or a binary file object.

    Raises:
        UnsupportedError: `onnx` is not installed, or a node is of another domain.
        ValueError: the model needs an external data file, and `target` is not a path.
    """
    onnx = import_onnx()
    is_path = isinstance(target, str | os.PathLike)
    has_external_data = nbytes > MAX_EMBEDDED_BYTES
    if has_external_data and not is_path:
        raise ValueError(
            f"the weights have {nbytes:,} bytes, and ONNX stores over {MAX_EMBEDDED_BYTES:,} in a "
            "second file, so the target must be a path"
        )
    model = onnx.helper.make_model(
        onnx.helper.make_graph(
            [_make_node(onnx, node) for node in graph.nodes],
            "network",
            [_make_value_info(onnx, spec, _name_dynamic_axes(spec)) for spec in graph.inputs],
            [_make_value_info(onnx, spec, spec.shape) for spec in outputs],
        ),
        producer_name="gpuweights",
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid(ONNX_DOMAIN, OPSET_VERSION)],
    )
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_atomic(target)) if is_path else target
        data_path = get_external_data_path(target) if has_external_data else ""
        data_file = stack.enter_context(open_atomic(data_path)) if has_external_data else None
        for name, array in initializers:
            tensor = model.graph.initializer.add(name=name, dims=array.shape)
            tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            if data_file and array.nbytes >= _MIN_EXTERNAL_BYTES:
                _write_external_tensor(onnx, tensor, array, data_file, os.path.basename(data_path))
            else:
                tensor.raw_data = array.tobytes()
        OutputStream(file).write(model.SerializeToString())
        if data_file:
            file.flush()  # A full disk must be detected before either file is renamed.


def _make_node(onnx: Any, node: Node) -> Any:
    if node.domain != ONNX_DOMAIN:
        raise UnsupportedError(f"layer {quote(node.layer)}: ONNX has no {node.qualified_type}")
    attributes = {
        name: onnx.helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
        for name, value in node.attributes.items()
    }
    return onnx.helper.make_node(node.op_type, node.inputs, node.outputs, node.output, **attributes)


def _name_dynamic_axes(spec: TensorSpec) -> list[int | str]:
    def get_axis_name(axis: int) -> str:
        # Axes with one name must have one size, which is certain only for the batch.
        if axis == 0:
            return "batch"
        return f"{spec.name}_{_IMAGE_AXIS_NAMES[axis] if len(spec.shape) == 4 else axis}"

    return [get_axis_name(axis) if size is None else size for axis, size in enumerate(spec.shape)]


def _make_value_info(onnx: Any, spec: TensorSpec, shape: Sequence[int | str | None]) -> Any:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(spec.dtype)
    return onnx.helper.make_tensor_value_info(spec.name, element_type, list(shape))


def _write_external_tensor(
    onnx: Any, tensor: Any, array: HostArray, data_file: IO[bytes], location: str
) -> None:
    data_file.write(bytes(-data_file.tell() % _EXTERNAL_ALIGNMENT))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    entries = {"location": location, "offset": data_file.tell(), "length": array.nbytes}
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    OutputStream(data_file).write_arrays([array.ravel()])
