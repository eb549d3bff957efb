"""Infers a YOLO model's version, size and task from its tensors, and its tensorrtx settings."""

import itertools
from typing import NamedTuple

from ...core.names import is_step_counter
from ...core.tensor_info import Shape
from ..network_info import NetworkInfo
from ..shape_check import TensorInfos, matches_shapes
from . import heads
from .versions import FAMILIES, SIZES, Body

_TENSORRTX_PROGRAM_SUFFIXES = {"detect": "det", "segment": "seg", "classify": "cls", "pose": "pose"}
_TENSORRTX_CLASS_CONSTANTS = {"classify": "kClsNumClass", "pose": "kPoseNumClass"}
_VALUES_PER_KEYPOINT = 3  # x, y and visibility


class YoloConfig(NamedTuple):
    family: str
    size: str
    is_p6: bool
    body: Body
    head: heads.HeadConfig


def infer_config(tensors: TensorInfos) -> YoloConfig | None:
    """Return the configuration of the YOLO model that `tensors` belong to, or None.

    Every tensor outside the head has to match, so a related or modified model gives None.
    """
    if "model.0.bn.bias" not in tensors:
        return None
    for family, size, variant in itertools.product(FAMILIES, SIZES, ("p5", "p6", "classify")):
        is_p6, is_classifier = variant == "p6", variant == "classify"
        if is_p6 and family == "yolo11":
            continue
        body = Body(family, size, is_p6=is_p6, is_classifier=is_classifier)
        body_tensors = {
            name: info for name, info in tensors.items() if not name.startswith(body.head_prefix)
        }
        if not matches_shapes(body.shapes, body_tensors):
            continue
        head_tensors = _select_head_tensors(body, tensors)
        if is_classifier:
            head = heads.infer_classify_head(head_tensors)
        elif family == "yolov5":
            head = heads.infer_anchor_head(head_tensors, _get_level_count(is_p6))
        else:
            head = heads.infer_anchor_free_head(head_tensors, _get_level_count(is_p6))
        if head and head.class_count > 0:
            return YoloConfig(family=family, size=size, is_p6=is_p6, body=body, head=head)
    return None


def infer_shapes(config: YoloConfig, tensors: TensorInfos) -> dict[str, Shape] | None:
    """Return the shape of each of `tensors`, or None if the sizes in the head are inconsistent."""
    body = config.body
    head_shapes = heads.infer_head_shapes(
        _select_head_tensors(body, tensors), _get_level_count(config.is_p6)
    )
    if head_shapes is None:
        return None
    shapes = {
        name: () if info.size == 1 else info.shape
        for name, info in tensors.items()
        if is_step_counter(name)
    }
    shapes.update(body.shapes)
    shapes.update({body.head_prefix + name: shape for name, shape in head_shapes.items()})
    return shapes


def describe_network(config: YoloConfig, tensors: TensorInfos) -> NetworkInfo:
    """Return `config` with the tensorrtx command and `config.h` constants that build the model."""
    head = config.head
    constants = {_TENSORRTX_CLASS_CONSTANTS.get(head.task, "kNumClass"): head.class_count}
    notes = []
    if head.keypoint_channels % _VALUES_PER_KEYPOINT:
        notes.append("its keypoints have no visibility value, and tensorrtx expects one")
    elif head.keypoint_channels:
        constants["kNumberOfPoints"] = head.keypoint_channels // _VALUES_PER_KEYPOINT
    needs_strides = config.family == "yolov5" and head.task != "classify"
    if needs_strides and f"{config.body.head_prefix}strides" not in tensors:
        notes.append("it has no strides tensor; export it with tensorrtx's current gen_wts.py")
    program = f"{config.family}_{_TENSORRTX_PROGRAM_SUFFIXES[head.task]}"
    size_argument = f"{config.size}6" if config.is_p6 else config.size
    return NetworkInfo(
        family=config.family,
        size=config.size,
        task=head.task,
        p6=config.is_p6,
        classes=head.class_count,
        build=f"{program} -s model.wts model.engine {size_argument}",
        config=constants,
        notes=tuple(notes),
    )


def _get_level_count(is_p6: bool) -> int:
    return 4 if is_p6 else 3


def _select_head_tensors(body: Body, tensors: TensorInfos) -> TensorInfos:
    return {
        name.removeprefix(body.head_prefix): info
        for name, info in tensors.items()
        if name.startswith(body.head_prefix)
    }
