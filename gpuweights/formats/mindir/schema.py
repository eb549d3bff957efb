"""The fields of MindSpore's `mind_ir.proto` and `checkpoint.proto` that gpuweights reads."""

from enum import IntEnum

from ..containers.protobuf import PAYLOAD, PAYLOAD_RANGE_FIELDS, FieldFilter, FieldRule, Schema

# Strings are declared as bytes, since they may not be valid UTF-8.
_MESSAGES = {
    "Model": "1 bytes ir_version, 2 bytes producer_name, 5 bytes model_version, 7 Graph graph, "
    "8 *Graph functions, 10 bool little_endian, 12 *Primitive primitives, 13 int64 mind_ir_version",
    "Graph": "1 *Node node, 2 bytes name, 3 *Tensor parameter, 5 *ValueInfo input, "
    "6 *ValueInfo output, 8 *Attribute attribute, 10 *Unparsed map_parameter",
    "Node": "1 *bytes input, 2 *bytes output, 4 bytes op_type, 5 *Attribute attribute",
    "Primitive": "1 bytes name, 2 bytes op_type, 3 *Attribute attribute",
    "Attribute": "1 bytes name, 2 float f, 3 int64 i, 4 double d, 5 bytes s, 6 Tensor t, "
    "8 *float floats, 9 *double doubles, 10 *int64 ints, 11 *bytes strings, 12 *Tensor tensors, "
    "15 bytes ref_attr_name, 16 int32 type, 17 *Attribute values",
    "Tensor": "1 *int64 dims, 2 int32 data_type, 7 bytes name, 9 bytes raw_data, "
    "12 ExternalData external_data, 16 int32 compression_type, 17 *Unparsed quant_params, "
    + PAYLOAD_RANGE_FIELDS,
    "ExternalData": "1 bytes location, 2 int64 offset, 3 int64 length",
    "ValueInfo": "1 bytes name, 2 *Tensor tensor",
    "Unparsed": "",
    "CheckpointEntry": "1 bytes tag, 2 CheckpointTensor tensor, 3 Unparsed maptensor",
    "CheckpointTensor": "1 *int64 dims, 2 bytes tensor_type, " + PAYLOAD_RANGE_FIELDS,
}
parse_message = Schema("mindir.proto", _MESSAGES).parse_message

_MODEL_GRAPH, _MODEL_FUNCTIONS = 7, 8
_GRAPH_NODE, _GRAPH_PARAMETER = 1, 3
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_T, _ATTRIBUTE_TENSORS = 6, 12
_TENSOR_RAW_DATA = 9
CHECKPOINT_ENTRY = 1
_ENTRY_TENSOR = 2
_ENTRY_TENSOR_CONTENT = 3

_TENSOR_FILTER = {_TENSOR_RAW_DATA: PAYLOAD}
# A node is scanned only if it is large enough to hold a weight.
_LARGE_TENSOR = FieldRule(_TENSOR_FILTER, min_bytes=1024)
_ATTRIBUTE_FILTER = {_ATTRIBUTE_T: _LARGE_TENSOR, _ATTRIBUTE_TENSORS: _LARGE_TENSOR}
_NODE_FILTER = {_NODE_ATTRIBUTE: FieldRule(_ATTRIBUTE_FILTER, min_bytes=1024)}
_GRAPH_FILTER = {
    _GRAPH_PARAMETER: FieldRule(_TENSOR_FILTER),
    _GRAPH_NODE: FieldRule(_NODE_FILTER, min_bytes=2048),
}
MODEL_FILTER: FieldFilter = dict.fromkeys(
    (_MODEL_GRAPH, _MODEL_FUNCTIONS), FieldRule(_GRAPH_FILTER)
)
CHECKPOINT_ENTRY_FILTER: FieldFilter = {_ENTRY_TENSOR: FieldRule({_ENTRY_TENSOR_CONTENT: PAYLOAD})}

PRIMITIVE_PREFIX = b"REF::"
"""Starts the `op_type` of a node that refers to an entry of `primitives`, or to a subgraph."""


class DataType(IntEnum):
    """A tensor's `data_type`. Up to BFLOAT16, an attribute's `type` has the same numbers."""

    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT64 = 17
    QINT4X2 = 18


class AttributeType(IntEnum):
    """The values of an attribute's `type` that are not in `DataType`."""

    TENSOR = 17
    TENSORS = 19
    TUPLE = 20
    LIST = 21
    UMONAD = 23
    IOMONAD = 24
    NONE = 25


DTYPE_NAMES: dict[int, str] = {
    code.value: "float64" if code is DataType.DOUBLE else code.name.lower()
    for code in DataType
    if code not in (DataType.STRING, DataType.QINT4X2)
}


def decode_text(data: bytes) -> str:
    """Decode a string field, escaping the bytes that are not UTF-8."""
    return data.decode("utf-8", "backslashreplace")


def get_short_name(name: bytes) -> str:
    """Return a value's `name` without the graph name, which precedes the first colon."""
    return decode_text(name).split(":", 1)[-1]
