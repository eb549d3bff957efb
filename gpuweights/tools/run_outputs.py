"""Saves the outputs of a model as arrays or as an image."""

import os
import stat
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..formats.registry import WRITABLE_FORMATS
from ..io.opening import get_source_name
from ..io.output import find_descriptor
from ..loading.saving import infer_output_format, save
from ..vision.image_writer import FORMATS_BY_SUFFIX, get_image_format, write_image
from .overwrite import stat_file
from .run import Outputs
from .run_inputs import InputFile


def select_array_format(target: Any) -> str:
    """Return the format for the suffix of `target`, or "npz" for a pipe or device without one.

    Raises:
        ValueError: `target` is a regular file whose suffix is not that of an array format.
    """
    if (format := infer_output_format(target, None)) in WRITABLE_FORMATS:
        return format
    status = stat_file(target)
    is_descriptor = not isinstance(target, str | os.PathLike) or find_descriptor(target) is not None
    if is_descriptor or (status and not stat.S_ISREG(status.st_mode)):
        return "npz"
    raise ValueError(
        f"{get_source_name(target)}: the suffix must be one of {', '.join(WRITABLE_FORMATS)}, or "
        f"for a single output image one of {', '.join(FORMATS_BY_SUFFIX)}"
    )


def save_arrays(results: Sequence[Outputs], target: Any) -> list[str]:
    """Write the outputs of all input files to `target`, and describe how they were combined."""
    first, conversions = results[0], []
    if len(results) == 1:
        tensors = first
    elif all(
        outputs[name].ndim and outputs[name].shape[1:] == first[name].shape[1:]
        for outputs in results
        for name in first
    ):
        tensors = {name: np.concatenate([outputs[name] for outputs in results]) for name in first}
        conversions.append("concatenate the outputs along the batch axis")
    else:
        tensors = {
            f"{index}/{name}": array
            for index, outputs in enumerate(results)
            for name, array in outputs.items()
        }
        conversions.append("prefix each name with the index of its input")
    save(tensors, target, format=select_array_format(target))
    return conversions


def save_outputs(
    input_files: Sequence[InputFile],
    results: Sequence[Outputs],
    target: Any,
    bit_depth: int | None = None,
) -> list[str]:
    """Write `results` to `target`, as an image or as arrays, and describe each conversion.

    An image has `bit_depth` bits per sample; by default, enough for the input image's precision.
    """
    if not get_image_format(target):
        return save_arrays(results, target)
    input_file, outputs = input_files[0], list(results[0].values())
    if input_file.preprocessing is None or len(results) > 1 or len(outputs) > 1:
        raise ValueError(
            f"{target}: writing an image needs one input, which is an image, and one output"
        )
    pixels, conversions = input_file.preprocessing.restore_pixels(outputs[0])
    return conversions + write_image(pixels, target, bit_depth or input_file.bit_depth)
