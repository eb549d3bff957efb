"""Writes the one-space dialect of `.wts`, byte for byte as tensorrtx's exporters do."""

from collections.abc import Mapping, Sequence

from ...core.dtypes import FLOAT32, DType
from ...core.messages import quote
from ...core.names import NameDeduplicator
from ...core.tensor_info import TensorInfo
from ...errors import FormatError
from ...transfer.encode import HexEncoder
from ..base import TensorDataProvider, Writer


class WtsWriter(Writer):
    def get_stored_dtype(self, dtype: DType) -> DType:
        return FLOAT32

    def write_tensors(
        self,
        tensors: Sequence[TensorInfo],
        get_data: TensorDataProvider,
        metadata: Mapping[str, str],
    ) -> None:
        for info in tensors:
            if info.name.split() != [info.name] or "\0" in info.name:
                raise FormatError(
                    f"{quote(info.name)} cannot be a name in a .wts: expected a non-empty name "
                    "without whitespace or NUL"
                )
        deduplicator, encoder = NameDeduplicator(), HexEncoder()
        self.output.write(b"%d\n" % len(tensors))
        for info, chunks in get_data(tensors):
            self.output.write(f"{deduplicator.make_stored_name(info.name)} {info.size}".encode())
            for chunk in chunks:
                encoder.write_values(chunk, self.output)
            self.output.write(b"\n")
