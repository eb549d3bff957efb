"""Extracts the mean, image size and classes from any generation of MatConvNet file."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from ....core.array_types import HostArray
from ..tree import Inventory, ValuePath, format_path
from ..values import (
    CellArray,
    LimitTracker,
    NumericArray,
    OpaqueValue,
    StructArray,
    Value,
    accept_any_field,
)
from .fields import TRAINING_STATE, is_checkpoint_state, is_setting

METADATA_FIELDS = ("meta", "normalization", "classes", "imageMean", "averageImage")
"""The siblings of `layers` that hold metadata."""
_IMAGE_SIZE_LIMIT = 1 << 20
_STATISTICS_FIELDS = frozenset({"averageImage", "imageMean", "imageStd"})
_GEOMETRY_FIELDS = frozenset({"imageSize", "inputSize", "size", "border", "cropSize", "keepAspect"})


class MetadataReader:
    """Separates the settings in `METADATA_FIELDS` from the other arrays, which are tensors."""

    def __init__(self, tracker: LimitTracker, inventory: Inventory, read_values: bool) -> None:
        """If `read_values` is false, the settings are skipped and only tensors are yielded."""
        self._tracker = tracker
        self._inventory = inventory
        self._read_values = read_values
        self._fields: dict[str, Any] = {}
        self._settings: dict[str, HostArray] = {}

    @property
    def has_beta_layout(self) -> bool:
        names = self._fields.keys()
        return "meta" not in names and not names.isdisjoint({"normalization", "classes"})

    def read_field(self, path: ValuePath, value: Value) -> Iterator[tuple[ValuePath, NumericArray]]:
        """Read one of `METADATA_FIELDS`, and yield the arrays in it that are not settings."""
        name = path[-1].removeprefix(".")
        self._fields[name] = yield from self._read_value(path, name, value)

    def _read_value(
        self, path: ValuePath, field_name: str, value: Value
    ) -> Generator[tuple[ValuePath, NumericArray], None, Any]:
        """Return `value` as dicts, lists, strings and arrays, with None for each tensor."""
        if is_checkpoint_state(field_name):
            self._inventory.add_skipped(format_path(path), TRAINING_STATE)
        elif isinstance(value, CellArray):
            items = []
            for number, item in enumerate(value.iter_items(), 1):
                items.append(
                    (yield from self._read_value((*path, f"{{{number}}}"), field_name, item))
                )
            return items
        elif isinstance(value, StructArray):
            elements: list[dict[str, Any]] = []
            for number, fields in enumerate(value.iter_elements(accept_any_field), 1):
                base = (*path, f"({number})") if value.size > 1 else path
                elements.append(element := {})
                for name, field in fields:
                    element[name] = yield from self._read_value((*base, f".{name}"), name, field)
            return elements[0] if len(elements) == 1 else elements
        elif isinstance(value, OpaqueValue):
            self._inventory.add_skipped(format_path(path), value.class_name)
        elif not isinstance(value, NumericArray):
            return value
        elif (
            field_name in _STATISTICS_FIELDS or field_name in _GEOMETRY_FIELDS or is_setting(value)
        ):
            if self._read_values and value.size:
                array = self._settings[format_path(path)] = self._tracker.read_as_python(value)
                return array
        elif value.size:
            yield path, value
        return None

    def build_metadata(self) -> dict[str, Any]:
        """Return the documented metadata keys, and add the other settings to the inventory."""
        meta = {**self._fields, **_as_struct(self._fields.get("meta"))}
        meta.update(_as_struct(meta.get("normalization")))
        mean = _find_real_array(meta.get("averageImage"), meta.get("imageMean"))
        mean = mean if mean is not None and mean.ndim <= 3 else None
        for name, array in self._settings.items():
            if array is not mean:
                self._inventory.add_setting(name, array)
        return _extract_image_metadata(meta, mean) | _extract_class_metadata(meta)


def _find_real_array(*candidates: Any) -> HostArray | None:
    """Return the first of `candidates` that is a non-empty array of finite real numbers."""
    arrays = (x for x in candidates if isinstance(x, np.ndarray) and x.dtype.kind in "fiu")
    return next((x for x in arrays if x.size and np.isfinite(x).all()), None)


def _as_struct(value: Any) -> dict[str, Any]:
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, dict) else {}


def _as_strings(value: Any) -> list[str]:
    return value if isinstance(value, list) and all(isinstance(x, str) for x in value) else []


def _extract_image_metadata(meta: dict[str, Any], mean: HostArray | None) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    size = _find_real_array(
        meta.get("imageSize"), meta.get("inputSize"), _as_struct(meta.get("inputs")).get("size")
    )
    sizes = [] if size is None else size.flat[:3].tolist()
    is_valid = [1 <= length < _IMAGE_SIZE_LIMIT for length in sizes]
    if len(sizes) >= 2 and all(is_valid[:2]):
        metadata["image_size"] = int(sizes[0]), int(sizes[1])
        if len(sizes) == 3 and is_valid[2]:
            metadata["channels"] = int(sizes[2])
    if mean is not None:
        if mean.size == max(mean.shape):
            metadata["mean"] = mean.astype(np.float32).ravel()
        else:
            image = np.atleast_3d(mean).transpose(2, 0, 1)
            metadata["mean"] = image.mean((1, 2), np.float64).astype(np.float32)
            metadata["mean_image"] = np.ascontiguousarray(image, np.float32)
        # A mean above 1 implies pixels from 0 to 255. A smaller mean implies nothing.
        if metadata["mean"].min() > 1:
            metadata["pixel_max"] = 255.0
    if (std := _find_real_array(meta.get("imageStd"))) is not None and std.size == max(std.shape):
        metadata["std"] = std.astype(np.float32).ravel()
        if "mean" in metadata:
            metadata.setdefault("pixel_max", 1.0)
    return metadata


def _extract_class_metadata(meta: dict[str, Any]) -> dict[str, Any]:
    classes = _as_struct(meta.get("classes"))
    names = _as_strings(classes.get("name")) or _as_strings(meta.get("classes"))
    descriptions = _as_strings(classes.get("description")) or _as_strings(classes.get("words"))
    if names and len(descriptions) == len(names):
        return {"classes": descriptions, "class_ids": names}
    # A description of another length describes the data set, and not each class.
    return {"classes": names or descriptions} if names or descriptions else {}
