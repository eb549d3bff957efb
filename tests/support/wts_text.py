"""A reference encoder and a strict decoder of `.wts` text, independent of gpuweights."""

import re
import struct

import numpy as np

TOKEN_FORMATS = {
    "one-space": "{:08x}",
    "two-space": "{:08x}",
    "prefixed": "{:#x}",
    "unpadded": "{:x}",
}


def encode_wts(tensors, dialect="one-space"):
    lines = [str(len(tensors))]
    for name, values in tensors.items():
        words = np.asarray(values, "f4").ravel().view("u4").tolist()
        count = f"{len(words)} " if dialect == "two-space" else str(len(words))
        lines.append(" ".join([name, count, *map(TOKEN_FORMATS[dialect].format, words)]))
    return "".join(f"{line}\n" for line in lines).encode()


def decode_wts(data):
    """Return (name, values) pairs for untyped text with a final newline; None if it is invalid."""
    lines = [re.findall(rb"[^ \t\r]+", line) for line in data.split(b"\n")]
    header, *lines = [fields for fields in lines if fields] or [[]]
    if len(header) != 1 or not header[0].isdigit() or int(header[0]) != len(lines):
        return None
    tensors = []
    for name, *fields in lines:
        if not fields or not fields[0].isdigit() or int(fields[0]) != len(fields) - 1:
            return None
        if not all(re.fullmatch(rb"(0[xX])?[0-9a-fA-F]{1,8}", token) for token in fields[1:]):
            return None
        if b"\0" in name or name.decode(errors="ignore").encode() != name:
            return None
        packed = b"".join(struct.pack("<I", int(token, 16)) for token in fields[1:])
        tensors.append((name.decode(), np.frombuffer(packed, "<f4")))
    return tensors
