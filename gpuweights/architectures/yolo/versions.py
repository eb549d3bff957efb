"""The backbone and neck of each YOLO version, scaled to each model size."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from .blocks import BlockShapes

type _Block = Callable[[str, int, int, int], None]
"""A method of `BlockShapes`: `(name, in_channels, out_channels, repeats)`."""


class _Scale(NamedTuple):
    depth_multiple: float
    width_multiple: float
    max_channels: int = 1024


_SCALES = {
    "yolov5": {
        "n": _Scale(0.33, 0.25),
        "s": _Scale(0.33, 0.5),
        "m": _Scale(0.67, 0.75),
        "l": _Scale(1, 1),
        "x": _Scale(1.33, 1.25),
    },
    "yolov8": {
        "n": _Scale(0.33, 0.25),
        "s": _Scale(0.33, 0.5),
        "m": _Scale(0.67, 0.75, max_channels=768),
        "l": _Scale(1, 1, max_channels=512),
        "x": _Scale(1, 1.25, max_channels=512),
    },
    "yolo11": {
        "n": _Scale(0.5, 0.25),
        "s": _Scale(0.5, 0.5),
        "m": _Scale(0.5, 1, max_channels=512),
        "l": _Scale(1, 1, max_channels=512),
        "x": _Scale(1, 1.5, max_channels=512),
    },
}
FAMILIES = tuple(_SCALES)
SIZES = ("n", "s", "m", "l", "x")
# The nominal width of each backbone stage, from P2 up.
_P5_WIDTHS = (128, 256, 512, 1024)
_P6_WIDTHS = (128, 256, 512, 768, 1024)
_CHANNEL_DIVISOR = 8


class Body:
    """The weight shapes of a model's backbone and neck.

    Modules are named `model.INDEX`, and those without weights have an index too. A `width` is a
    nominal channel count of the upstream YAML file, before it is scaled to the model size.

    Attributes:
        shapes: the shape of every weight outside the head.
        head_prefix: the prefix of the head's tensors, such as `model.24.`.
    """

    def __init__(self, family: str, size: str, *, is_p6: bool, is_classifier: bool) -> None:
        self._scale = _SCALES[family][size]
        if is_classifier and family == "yolov8":
            self._scale = self._scale._replace(max_channels=1024)
        self._size = size
        self._is_p6 = is_p6
        self._is_classifier = is_classifier
        self._widths = _P6_WIDTHS if is_p6 else _P5_WIDTHS
        self._blocks = BlockShapes()
        self._module_count = 0
        self._channels = 3
        {"yolov5": self._add_v5, "yolov8": self._add_v8, "yolo11": self._add_v11}[family]()
        self.shapes = self._blocks.shapes
        self.head_prefix = f"model.{self._module_count}."

    def _add_v5(self) -> None:
        self._add_conv(64, 6)
        stage_channels = [
            self._add_stage(width, self._blocks.c3, width, repeats)
            for width, repeats in zip(self._widths, (3, 6, 9, 3, 3), strict=False)
        ]
        if not self._is_classifier:
            self._add_block(self._blocks.sppf, 1024)
            self._add_neck(stage_channels, self._blocks.c3, 3, has_lateral_convs=True)

    def _add_v8(self) -> None:
        self._add_conv(64, 3)
        stage_channels = [
            self._add_stage(width, self._blocks.c2f, width, repeats)
            for width, repeats in zip(self._widths, (3, 6, 6, 3, 3), strict=False)
        ]
        if not self._is_classifier:
            self._add_block(self._blocks.sppf, 1024)
            self._add_neck(stage_channels, self._blocks.c2 if self._is_p6 else self._blocks.c2f, 3)

    def _add_v11(self) -> None:
        c3k2 = partial(self._blocks.c3k2, use_c3k=self._size in ("m", "l", "x"))
        narrow_c3k2, nested_c3k2 = partial(c3k2, expansion=0.25), partial(c3k2, use_c3k=True)
        self._add_conv(64, 3)
        stage_channels = [
            *(self._add_stage(width, narrow_c3k2, 2 * width, 2) for width in self._widths[:2]),
            *(self._add_stage(width, nested_c3k2, width, 2) for width in self._widths[2:]),
        ]
        if not self._is_classifier:
            self._add_block(self._blocks.sppf, 1024)
        self._add_block(self._blocks.c2psa, 1024, 2)
        if not self._is_classifier:
            self._add_neck(stage_channels, c3k2, 2, last_block=nested_c3k2)

    def _add_neck(
        self,
        stage_channels: Sequence[int],
        block: _Block,
        repeats: int,
        *,
        last_block: _Block | None = None,
        has_lateral_convs: bool = False,
    ) -> None:
        """Add a PANet: a top-down path to P3, then a bottom-up path back to the last level."""
        last_level = len(self._widths) - 1
        lateral_channels = []
        for level in range(last_level - 1, 0, -1):
            if has_lateral_convs:
                self._add_conv(self._widths[level], 1)
            lateral_channels.append(self._channels)
            self._add_upsample()
            self._add_concat(stage_channels[level])
            self._add_block(block, self._widths[level], repeats)
        for level in range(2, last_level + 1):
            self._add_conv(self._widths[level - 1], 3)
            self._add_concat(lateral_channels.pop())
            level_block = last_block if last_block and level == last_level else block
            self._add_block(level_block, self._widths[level], repeats)

    def _add_stage(self, downsample_width: int, block: _Block, width: int, repeats: int) -> int:
        """Add a strided convolution and `block`, and return the stage's output channels."""
        self._add_conv(downsample_width, 3)
        self._add_block(block, width, repeats)
        return self._channels

    def _add_conv(self, width: int, kernel_size: int) -> None:
        out_channels = self._scale_width(width)
        self._blocks.conv(self._allocate_name(), self._channels, out_channels, kernel_size)
        self._channels = out_channels

    def _add_block(self, block: _Block, width: int, repeats: int = 1) -> None:
        out_channels = self._scale_width(width)
        scaled_repeats = max(round(repeats * self._scale.depth_multiple), 1)
        block(self._allocate_name(), self._channels, out_channels, scaled_repeats)
        self._channels = out_channels

    def _add_upsample(self) -> None:
        self._allocate_name()

    def _add_concat(self, other_channels: int) -> None:
        self._allocate_name()
        self._channels += other_channels

    def _allocate_name(self) -> str:
        self._module_count += 1
        return f"model.{self._module_count - 1}"

    def _scale_width(self, width: int) -> int:
        channels = min(width, self._scale.max_channels) * self._scale.width_multiple
        return _CHANNEL_DIVISOR * math.ceil(channels / _CHANNEL_DIVISOR)
