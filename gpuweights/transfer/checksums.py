"""Verifies the CRC-32 of tensors in their destination, so that the source is read only once."""

import ctypes
from collections.abc import Sequence

from ..core.array_types import HostArray
from ..io.compression import import_zlib
from .records import DecodeError


def supports_checksums() -> bool:
    """Return whether the CRCs of a tensor's segments can be combined, which ISA-L provides."""
    return hasattr(import_zlib(), "crc32_combine")


class ChecksumVerifier:
    """Verifies each tensor on the thread that decodes the last of its segments.

    Args:
        checksums: the `TensorTable.checksums`.
        byte_counts: the size of each tensor.
    """

    def __init__(self, checksums: Sequence[tuple[int, int]], byte_counts: Sequence[int]) -> None:
        self._checksums = checksums
        self._byte_counts = byte_counts
        self._parts: dict[int, list[tuple[int, int, int]]] = {}

    def verify_segments(self, segments: HostArray, base: int) -> None:
        """Account for the decoded RAW `segments`, each of which is at `base` plus its `target`.

        Raises:
            DecodeError: they complete a tensor whose CRC is wrong.
        """
        zlib = import_zlib()
        rows = segments[["nbytes", "target", "first", "origin"]].tolist()
        (_, start, _, _), (last_nbytes, last_target, _, _) = rows[0], rows[-1]
        buffer_type = ctypes.c_char * (last_target + last_nbytes - start)
        memory = memoryview(buffer_type.from_address(base + start))
        for nbytes, target, first, origin in rows:
            crc, expected = self._checksums[origin]
            data = memory[target - start : target - start + nbytes]
            if nbytes == self._byte_counts[origin]:
                crc = zlib.crc32(data, crc)
            else:
                parts = self._parts.setdefault(origin, [])
                parts.append((first, nbytes, zlib.crc32(data)))
                parts = sorted(parts.copy())  # Other threads append to the list.
                if sum(part[1] for part in parts) < self._byte_counts[origin]:
                    continue
                for _, part_bytes, part_crc in parts:
                    crc = zlib.crc32_combine(crc, part_crc, part_bytes)
            if crc != expected:
                raise DecodeError
