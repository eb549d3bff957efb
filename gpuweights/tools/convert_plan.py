"""Determines the name and the shape that `convert` writes for each tensor."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ..architectures.detection import infer_shapes
from ..architectures.shape_check import ShapeSchema, TensorInfos
from ..core.messages import quote
from ..core.tensor_info import Shape, TensorInfo
from ..errors import MismatchError
from ..loading.weight_file import WeightFile


class ConversionPlan(NamedTuple):
    tensors: TensorInfos
    """By output name. Each entry has the tensor's name in the source, and its output shape."""
    inferred_arch: str | None = None
    shapes_unknown: bool = False


def plan_conversion(
    file: WeightFile,
    output_format: str,
    schema: ShapeSchema | None,
    *,
    strip_prefix: str,
    add_prefix: str,
) -> ConversionPlan:
    """Rename the tensors of `file`, and take their shapes from `schema` or infer them.

    Raises:
        MismatchError: the tensors do not match `schema`, or `strip_prefix` matches no name or makes
            two names equal.
    """
    stripped = _strip_prefix(file.source_name, file.info, strip_prefix)
    renamed = {add_prefix + name: info for name, info in stripped.items()}
    if schema is not None:
        # A template may use the added prefix; an architecture does not.
        uses_added_prefix = not renamed.keys().isdisjoint(schema.get_shapes(renamed))
        shapes = schema.resolve_shapes(file.source_name, renamed if uses_added_prefix else stripped)
        return ConversionPlan(_assign_shapes(renamed, shapes.values()))
    is_flat = file.format == "wts" and file.dialect != "binary"
    if not is_flat or output_format == "wts":
        return ConversionPlan(renamed)
    if inferred := infer_shapes(stripped):
        tensors = _assign_shapes(renamed, inferred.shapes.values())
        return ConversionPlan(tensors, inferred_arch=inferred.network)
    return ConversionPlan(renamed, shapes_unknown=True)


def _assign_shapes(tensors: TensorInfos, shapes: Iterable[Shape]) -> TensorInfos:
    pairs = zip(tensors.items(), shapes, strict=True)
    return {name: replace(info, shape=shape) for (name, info), shape in pairs}


def _strip_prefix(source_name: str, tensors: TensorInfos, prefix: str) -> TensorInfos:
    if prefix and not any(name.startswith(prefix) for name in tensors):
        raise MismatchError(f"{source_name}: no name starts with strip_prefix={quote(prefix)}")
    stripped: dict[str, TensorInfo] = {}
    for name, info in tensors.items():
        first = stripped.setdefault(name.removeprefix(prefix), info)
        if first is not info:
            raise MismatchError(
                f"{source_name}: without the prefix {quote(prefix)}, {quote(first.name)} and "
                f"{quote(name)} would have the same name"
            )
    return stripped
