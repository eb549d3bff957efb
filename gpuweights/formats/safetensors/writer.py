"""Writes safetensors files."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.arithmetic import round_up
from ...core.array_types import HostArray
from ...core.dtypes import FLOAT32, DType, get_dtype, needs_widening
from ...core.messages import quote
from ...core.tensor_info import TensorInfo
from ...errors import FormatError
from ..base import TensorDataProvider, Writer
from .header import DTYPE_NAMES, LENGTH_BYTES, METADATA_KEY, get_bit_count

_DATA_ALIGNMENT = 8
# The bit order of the 6-bit types is not implemented, so those are widened.
_DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items() if not code.startswith("F6_")}


class SafetensorsWriter(Writer):
    def get_stored_dtype(self, dtype: DType) -> DType:
        if dtype.name in _DTYPE_CODES:
            return dtype
        if needs_widening(dtype):
            return FLOAT32
        return get_dtype("complex64" if dtype.kind == "c" else "float64")

    def write_tensors(
        self,
        tensors: Sequence[TensorInfo],
        get_data: TensorDataProvider,
        metadata: Mapping[str, str],
    ) -> None:
        header: dict[str, Any] = {METADATA_KEY: dict(metadata)} if metadata else {}
        for info in tensors:
            if info.name == METADATA_KEY:
                raise FormatError(f"safetensors reserves the name {METADATA_KEY}")
            if info.size * get_bit_count(info.dtype) % 8:
                raise FormatError(
                    f"tensor {quote(info.name)} has {info.size} values of {info.dtype}, but "
                    "safetensors packs them in pairs; pass a dtype to cast to"
                )
            header[info.name] = {"dtype": _DTYPE_CODES[info.dtype.name], "shape": info.shape}
        # With the widest dtypes first, every tensor is aligned for readers that map the file.
        storage_order = sorted(tensors, key=lambda info: -info.dtype.itemsize)
        offset = 0
        for info in storage_order:
            end = offset + info.size * get_bit_count(info.dtype) // 8
            header[info.name]["data_offsets"] = offset, end
            offset = end
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text = text.ljust(round_up(len(text), _DATA_ALIGNMENT))
        self.output.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for info, chunks in get_data(storage_order):
            is_packed = get_bit_count(info.dtype) == 4
            self.output.write_arrays(_pack_nibbles(chunks) if is_packed else chunks)


def _pack_nibbles(chunks: Iterable[HostArray]) -> Iterator[HostArray]:
    """Pack one-byte elements in pairs, low nibble first. A chunk may have an odd size."""
    remainder: HostArray = np.empty(0, np.uint8)
    for chunk in chunks:
        nibbles = np.concatenate([remainder, chunk.view(np.uint8) & 0x0F])
        paired_count = nibbles.size // 2 * 2
        remainder = nibbles[paired_count:]
        yield nibbles[0:paired_count:2] | nibbles[1:paired_count:2] << 4
