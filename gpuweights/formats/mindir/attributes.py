"""Decodes MindIR attributes, in the typed encoding or the older one that tags `ref_attr_name`."""

import re
from dataclasses import dataclass
from typing import Any

from ...core.dtypes import DType, get_dtype
from ..containers.protobuf import Message
from .schema import DTYPE_NAMES, AttributeType, DataType, decode_text

_TENSOR_TYPES = (AttributeType.TENSOR, AttributeType.TENSORS)
_SEQUENCE_TYPES = (AttributeType.TUPLE, AttributeType.LIST)
_NONE_TYPES = (AttributeType.UMONAD, AttributeType.IOMONAD, AttributeType.NONE)
_MAX_TAG_LENGTH = 100_000
_MAX_TAG_DEPTH = 32


@dataclass(frozen=True)
class UnknownValue:
    """A value that no converter accepts, such as a closure."""

    type: int


def get_tensor_dtype(tensor: Message) -> DType | None:
    """Return the dtype of the Tensor message `tensor`, or None if it is not numeric."""
    return get_dtype(name) if (name := DTYPE_NAMES.get(tensor.data_type)) else None


def _get_first_tensor(attribute: Message) -> Message:
    return attribute.tensors[0] if attribute.tensors else attribute.t


def get_tensor(attribute: Message) -> Message | None:
    """Return the Tensor message that is the value of `attribute`, or None if there is none.

    A Tensor message without data declares a dtype or a shape, and is not returned.
    """
    is_declaration = attribute.ref_attr_name.startswith((b"type", b"shape"))
    if attribute.type not in _TENSOR_TYPES or is_declaration:
        return None
    tensor = _get_first_tensor(attribute)
    return tensor if tensor.HasField("raw_data") or tensor.HasField("payload_offset") else None


def decode_attribute(attribute: Message, *, is_member: bool = False) -> Any:
    """Return the value of `attribute`.

    Args:
        attribute: An Attribute message.
        is_member: Whether it is inside a tuple, where a scalar is stored as a list of one.

    Returns:
        None, a number, a string, a dtype, a Tensor message, an `UnknownValue`, or a tuple of those.
    """
    type_code, tag = attribute.type, attribute.ref_attr_name
    if type_code in _NONE_TYPES or tag.startswith((b"none", b"Monad")):
        return None
    if type_code in _TENSOR_TYPES:
        tensor = get_tensor(attribute)
        return get_tensor_dtype(_get_first_tensor(attribute)) if tensor is None else tensor
    scalars = [*attribute.ints, *attribute.floats, *attribute.doubles]
    scalars += map(decode_text, attribute.strings)
    if tag.startswith((b"scalar:Tuple[", b"scalar:List[")) and not attribute.values:
        return _parse_nested_tuple(decode_text(tag), scalars)
    if type_code in _SEQUENCE_TYPES:
        return tuple(decode_attribute(member, is_member=True) for member in attribute.values)
    if type_code == DataType.STRING:
        return scalars[0] if is_member and scalars else decode_text(attribute.s)
    if type_code not in DTYPE_NAMES:
        return UnknownValue(type_code)
    if is_member and scalars:
        number = scalars[0]
    elif "float" in DTYPE_NAMES[type_code]:
        number = attribute.f or attribute.d
    else:
        number = attribute.i
    return bool(number) if type_code == DataType.BOOL else number


def _parse_nested_tuple(tag: str, scalars: list[Any]) -> Any:
    """Parse `scalar:Tuple[value1,Tuple[value2,],],`, taking each value from `scalars` in order."""
    remaining_scalars = iter(scalars)
    unknown = UnknownValue(AttributeType.TUPLE.value)
    stack: list[list[Any]] = [[]]
    for token in re.findall(r"\[|]|value", tag[:_MAX_TAG_LENGTH]):
        if token == "[" and len(stack) < _MAX_TAG_DEPTH:
            stack.append([])
        elif token == "]" and len(stack) > 1:
            members = tuple(stack.pop())
            stack[-1].append(members)
        else:
            stack[-1].append(next(remaining_scalars, unknown))
    return stack[0][0] if stack[0] else unknown


def is_shape_attribute(attribute: Message) -> bool:
    """Return whether `attribute` declares a node's results, and is not an operator option."""
    return bool(attribute.name == b"shape" or attribute.ref_attr_name.startswith(b"shape"))


def is_lite_model(model: Message) -> bool:
    """Return whether MindSpore Lite's converter wrote `model`."""
    return any(attribute.name == b"isOptimized" for attribute in model.graph.attribute)
