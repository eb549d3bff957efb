"""Infers the task and the tensor shapes of a YOLO head from tensor names and element counts.

Tensor names are relative to the head module.
"""

import math
import re
from typing import NamedTuple

from ...core.tensor_info import Shape
from ..shape_check import TensorInfos, get_element_count

# The submodules and buffers that each head may have. Any other one indicates another model type.
_ANCHOR_HEAD_MEMBERS = {"m", "anchors", "anchor_grid", "strides", "proto"}
_ANCHOR_FREE_HEAD_MEMBERS = {
    "cv2",
    "cv3",
    "cv4",
    "dfl",
    "anchors",
    "anchor_grid",
    "strides",
    "proto",
}
_DEFAULT_ANCHOR_COUNT = 3
_BOX_AND_OBJECTNESS_CHANNELS = 5
_DFL_CHANNELS = 4 * 16  # Four box sides, with `reg_max` bins each.
# Every other convolution of a head is 1x1.
_KERNEL_SIZES = {
    r"cv[234]\.\d\.[01]\.conv": 3,
    r"cv3\.\d\.[01]\.0\.conv": 3,  # YOLO11's depthwise convolutions
    r"proto\.cv[12]\.conv": 3,
    r"proto\.upsample": 2,
}


class HeadConfig(NamedTuple):
    task: str
    class_count: int
    keypoint_channels: int = 0
    """The number of keypoints times the values of each."""


def infer_classify_head(head: TensorInfos) -> HeadConfig | None:
    """Return the configuration of a `Classify` head, or None if `head` is not one."""
    if _get_member_names(head) != {"conv", "linear"}:
        return None
    return HeadConfig("classify", get_element_count(head, "linear.bias", default=0))


def infer_anchor_head(head: TensorInfos, level_count: int) -> HeadConfig | None:
    """Return the configuration of YOLOv5's `Detect` or `Segment`, or None if `head` is neither."""
    members = _get_member_names(head)
    anchor_count = get_element_count(head, "anchors", default=0) // (2 * level_count)
    channels_per_anchor, remainder = divmod(
        _get_level_size(head, "m.{}.bias", level_count), anchor_count or _DEFAULT_ANCHOR_COUNT
    )
    mask_count = get_element_count(head, "proto.cv3.bn.bias", default=0)
    if remainder or not members <= _ANCHOR_HEAD_MEMBERS or ("proto" in members) != (mask_count > 0):
        return None
    class_count = channels_per_anchor - _BOX_AND_OBJECTNESS_CHANNELS - mask_count
    return HeadConfig("segment" if mask_count else "detect", class_count)


def infer_anchor_free_head(head: TensorInfos, level_count: int) -> HeadConfig | None:
    """Return the configuration of `Detect`, `Segment` or `Pose`, or None for any other head."""
    members = _get_member_names(head)
    box_channels = _get_level_size(head, "cv2.{}.2.bias", level_count)
    if not members <= _ANCHOR_FREE_HEAD_MEMBERS or box_channels != _DFL_CHANNELS:
        return None
    class_count = _get_level_size(head, "cv3.{}.2.bias", level_count)
    task_channels = _get_level_size(head, "cv4.{}.2.bias", level_count)
    if "proto" in members:
        return HeadConfig("segment", class_count) if task_channels else None
    if "cv4" in members:  # A single channel is the angle of an oriented box, not a keypoint.
        return HeadConfig("pose", class_count, task_channels) if task_channels > 1 else None
    return HeadConfig("detect", class_count)


def infer_head_shapes(head: TensorInfos, level_count: int) -> dict[str, Shape] | None:
    """Return the shape of each tensor in `head`, or None if an element count is inconsistent."""
    shapes = {name: _infer_shape(name, head, level_count) for name in head}
    is_consistent = all(math.prod(shapes[name]) == info.size for name, info in head.items())
    return shapes if is_consistent else None


def _get_member_names(head: TensorInfos) -> set[str]:
    return {name.partition(".")[0] for name in head}


def _get_level_size(head: TensorInfos, name_format: str, level_count: int) -> int:
    """Return the size of a per-level tensor; 0 if it differs by level, or there are more levels."""
    sizes = {
        get_element_count(head, name_format.format(level), default=0)
        for level in range(level_count)
    }
    return sizes.pop() if len(sizes) == 1 and name_format.format(level_count) not in head else 0


def _infer_shape(name: str, head: TensorInfos, level_count: int) -> Shape:
    size = head[name].size
    layer, _, parameter = name.rpartition(".")
    if name in ("anchors", "anchor_grid"):
        return level_count, size // (2 * level_count), 2
    if parameter == "num_batches_tracked":
        return ()
    if parameter != "weight" or layer.endswith(".bn"):
        return (size,)
    # The bias of the layer, or of its batch norm, has a value per output channel. DFL has neither,
    # and one output channel.
    norm_channels = get_element_count(head, f"{layer.removesuffix('conv')}bn.bias", default=1)
    out_channels = get_element_count(head, f"{layer}.bias", default=norm_channels)
    if layer == "linear":
        return out_channels, size // out_channels
    kernel_size = next(
        (value for pattern, value in _KERNEL_SIZES.items() if re.fullmatch(pattern, layer)), 1
    )
    return out_channels, size // (out_channels * kernel_size**2), kernel_size, kernel_size
