"""The table of architectures, and lookup by name or by a file's tensors."""

from collections.abc import Mapping

from ..core.messages import format_suggestions, quote
from ..errors import MismatchError
from .classification import alexnet, lenet, mlp, mobilenet, resnet, squeezenet, vgg
from .shape_check import (
    PrefixMismatchError,
    ShapeSchema,
    TensorInfos,
    UserShapeSchema,
    list_common_prefixes,
    remove_prefix,
)
from .spec import Architecture

ARCHITECTURES: dict[str, Architecture] = {
    architecture.name: architecture
    for family in (lenet, mlp, alexnet, vgg, resnet, mobilenet, squeezenet)
    for architecture in family.ARCHITECTURES
}


def get_architecture(name: str) -> Architecture:
    """Return the architecture called `name`, or raise `ValueError` if there is none."""
    if name not in ARCHITECTURES:
        hint = (
            format_suggestions(name, ARCHITECTURES) or f"; choose from {', '.join(ARCHITECTURES)}"
        )
        raise ValueError(f"unknown architecture {quote(name)}{hint}")
    return ARCHITECTURES[name]


def resolve_shape_schema(arch: object) -> ShapeSchema:
    """Convert the public `arch=` argument, a name or a mapping of shapes, to a schema.

    Raises:
        TypeError: `arch`, or one of its values, has another type.
        ValueError: the name is unknown, or a shape has a negative dimension.
    """
    if isinstance(arch, str):
        return get_architecture(arch)
    if isinstance(arch, Mapping):
        return UserShapeSchema(arch)
    raise TypeError(f"arch must be a name or a mapping of shapes, not {type(arch).__name__}")


def find_matching_architectures(tensors: TensorInfos) -> list[Architecture]:
    """List every architecture whose tensor names and sizes are those of `tensors`."""
    return [
        architecture for architecture in ARCHITECTURES.values() if architecture.matches(tensors)
    ]


def infer_architecture(source_name: str, tensors: TensorInfos) -> Architecture:
    """Return the only architecture that matches `tensors`.

    Raises:
        MismatchError: no architecture matches, or several do.
    """
    matches = find_matching_architectures(tensors)
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = " and ".join(match.name for match in matches)
        raise MismatchError(f"{source_name}: the tensors match {names}; select one with arch")
    for prefix in list_common_prefixes(tensors):
        if matches := find_matching_architectures(remove_prefix(tensors, prefix)):
            names = " or ".join(match.name for match in matches)
            raise PrefixMismatchError.from_cause(
                f"{source_name}: the tensors match {names} only without the prefix {quote(prefix)}"
            )
    raise MismatchError(
        f"{source_name}: the tensors match no known architecture; "
        "specify arch to list the differences from one"
    )
