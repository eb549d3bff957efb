"""Writes PNG and TIFF variants that Pillow cannot, from the formats' specifications."""

import struct
import zlib

import numpy as np

GRAY, RGB, GRAY_ALPHA, RGBA = 0, 2, 4, 6  # PNG color types


def encode_16_bit_png(samples, color_type, transparent_value=None):
    def encode_chunk(chunk_type, body):
        checksum = zlib.crc32(chunk_type + body)
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", checksum)

    height, width = samples.shape[:2]
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0))]
    if transparent_value is not None:
        chunks.append((b"tRNS", struct.pack(">H", transparent_value)))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)


def encode_tiff(samples, bit_depth, *, photometric=1, sample_format=1, order="<", deflate=False):
    """Encode one strip. `photometric=None` omits that tag."""
    height, width, channel_count = np.atleast_3d(samples).shape
    if bit_depth % 8:
        bits = (samples.reshape(height, -1, 1) >> np.arange(bit_depth)[::-1]) & 1
        strip = np.packbits(bits.reshape(height, -1).astype("u1"), axis=1).tobytes()
    else:
        strip = samples.astype(f"{order}u{bit_depth // 8}").tobytes()
    strip = zlib.compress(strip) if deflate else strip
    tags = {
        256: width,
        257: height,
        258: bit_depth,
        259: 8 if deflate else 1,
        262: photometric,
        273: 8,  # StripOffsets
        277: channel_count,
        278: height,  # RowsPerStrip
        279: len(strip),
        339: sample_format,
    }
    entries = [
        struct.pack(f"{order}HHIHxx", tag, 3, 1, value)
        for tag, value in tags.items()
        if value is not None
    ]
    strip += bytes(len(strip) % 2)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return header + strip + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)
