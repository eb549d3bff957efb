"""Reads a `.npy`, `.npz` or image file as the inputs of a model."""

import tokenize
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from ..core import dtypes
from ..core.array_types import HostArray
from ..core.limits import Limits
from ..core.messages import format_list, make_overflow_error, quote
from ..core.tensor_info import TensorSpec
from ..errors import FormatError, MismatchError
from ..io.opening import get_source_name
from ..loading import api
from ..runner.model import Model
from ..vision.preprocessing import ImageOptions, Preprocessing
from .spooling import open_seekable

_NPY_ERRORS = (ValueError, EOFError, SyntaxError, TypeError, OverflowError, tokenize.TokenError)


@dataclass
class InputFile:
    """The arrays of one file, ready for the model."""

    name: str
    arrays: dict[str, HostArray] = field(default_factory=dict)
    """One array for each input of the model, by the input's name."""
    conversions: list[str] = field(default_factory=list)
    """A description of each change that was made to the file's values."""
    preprocessing: Preprocessing | None = None
    """None unless the file is an image."""
    bit_depth: int = 8
    """The bits per sample that an output image needs to keep this image's precision."""


def read_input_file(
    source: Any, model: Model, options: ImageOptions, *, threads: int | None, limits: Limits
) -> InputFile:
    """Read `source`, a path, pipe or binary file object, as the inputs of `model`."""
    result, specs = InputFile(get_source_name(source)), model.inputs
    with open_seekable(source, limits) as file:
        signature = file.read(len(np.lib.format.MAGIC_PREFIX))
        file.seek(0)
        if signature.startswith(b"PK"):
            arrays = _select_arrays(result, api.load(file, threads=threads, limits=limits), specs)
        elif len(specs) != 1:
            raise MismatchError(
                f"{result.name}: the model has {len(specs)} inputs; name them in a .npz"
            )
        elif signature == np.lib.format.MAGIC_PREFIX:
            arrays = [_read_npy(result.name, file)]
        else:
            preprocessing = Preprocessing.from_model(result.name, specs[0], model.metadata, options)
            batch, result.bit_depth, result.conversions = preprocessing.prepare_image(
                result.name, file.read()
            )
            result.preprocessing, arrays = preprocessing, [batch]
    for spec, array in zip(specs, arrays, strict=True):
        subject = f" of {quote(spec.name)}" if len(specs) > 1 else ""
        if array.ndim == len(spec.shape) - 1:
            array = array[None]
            result.conversions.append(f"add the batch axis{subject}")
        result.arrays[spec.name] = cast = _cast_array(result.name, array, spec)
        if cast.dtype.name != array.dtype.name:
            result.conversions.append(f"cast {array.dtype.name}{subject} to {cast.dtype.name}")
    return result


def _read_npy(source_name: str, file: IO[bytes]) -> HostArray:
    try:
        array: HostArray = np.load(file)
    except _NPY_ERRORS as error:
        raise FormatError(f"{source_name}: not a readable array: {quote(str(error))}") from error
    end = file.tell()
    if file.read(1):
        raise FormatError(f"{source_name}: more data follows the array, which ends at byte {end}")
    return array


def _select_arrays(
    result: InputFile, arrays: dict[str, HostArray], specs: tuple[TensorSpec, ...]
) -> list[HostArray]:
    """Return the member of a `.npz` for each of `specs`, and record the choice in `result`."""
    names = [spec.name for spec in specs]
    if arrays.keys() >= set(names):
        if unused := [quote(name) for name in arrays if name not in names]:
            result.conversions.append(f"ignore {format_list(unused)}")
        return [arrays[name] for name in names]
    positional_names = [f"arr_{index}" for index in range(len(names))]
    if len(arrays) == len(names) == 1 or list(arrays) == positional_names:
        pairs = zip(arrays, names, strict=True)
        result.conversions += [f"use {quote(member)} as {quote(name)}" for member, name in pairs]
        return list(arrays.values())
    expected, actual = (format_list(list(map(quote, keys))) for keys in (names, arrays))
    raise MismatchError(f"{result.name}: the model takes {expected}, but the file holds {actual}")


def _cast_array(source_name: str, array: HostArray, spec: TensorSpec) -> HostArray:
    """Cast `array` to the dtype of `spec`. Both must be floating-point, or both integer."""
    expects_floats = dtypes.is_floating(spec.dtype)
    if expects_floats:
        is_same_kind = dtypes.is_floating(array.dtype)
    else:
        is_same_kind = array.dtype.kind in ("b" if spec.dtype.kind == "b" else "biu")
    if not is_same_kind:
        is_unscaled = expects_floats and array.dtype.kind in "biu"
        hint = f"; scale it as in training, and save it as {spec.dtype}" if is_unscaled else ""
        raise MismatchError(
            f"{source_name}: input {quote(spec.name)} takes {spec.dtype}, but the array is "
            f"{array.dtype.name}{hint}"
        )
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(spec.dtype)
    overflows = np.isinf(cast) & np.isfinite(array) if expects_floats else cast != array
    if overflows.any():
        raise make_overflow_error(source_name, spec.name, spec.dtype)
    return cast
