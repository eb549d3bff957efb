"""Identifies a network, and the shapes of its tensors, from their names and element counts."""

from typing import NamedTuple

from ..core.tensor_info import Shape
from .network_info import NetworkInfo
from .registry import find_matching_architectures
from .shape_check import TensorInfos, list_common_prefixes, remove_prefix
from .yolo import config as yolo


class InferredShapes(NamedTuple):
    network: str
    """The family, with the size of a YOLO model: `resnet18`, `yolov8n`."""
    shapes: dict[str, Shape]


def detect_architecture(tensors: TensorInfos) -> NetworkInfo | None:
    """Describe the network that `tensors` belong to, or return None if it is unknown."""
    matches = find_matching_architectures(tensors)
    if not matches:
        config = yolo.infer_config(tensors)
        return yolo.describe_network(config, tensors) if config else None
    family, names = matches[0].family, tuple(match.name for match in matches)
    if family == "mlp":
        return NetworkInfo(family=family, architectures=names)
    class_count = tensors[matches[0].classifier_bias].size
    return NetworkInfo(family=family, task="classify", classes=class_count, architectures=names)


def infer_shapes(tensors: TensorInfos) -> InferredShapes | None:
    """Return the shape of each tensor, in order, or None if the shapes are unknown or ambiguous.

    The names may have a common prefix, such as `module.`.
    """
    for prefix in ("", *list_common_prefixes(tensors)):
        unprefixed = remove_prefix(tensors, prefix)
        if inferred := _infer_unprefixed_shapes(unprefixed):
            shapes = {prefix + name: inferred.shapes[name] for name in unprefixed}
            return InferredShapes(inferred.network, shapes)
    return None


def _infer_unprefixed_shapes(tensors: TensorInfos) -> InferredShapes | None:
    if matches := find_matching_architectures(tensors):
        first, *others = (match.resolve_shapes(match.name, tensors) for match in matches)
        is_unambiguous = all(other == first for other in others)
        return InferredShapes(matches[0].family, first) if is_unambiguous else None
    if (config := yolo.infer_config(tensors)) and (shapes := yolo.infer_shapes(config, tensors)):
        return InferredShapes(config.family + config.size, shapes)
    return None
