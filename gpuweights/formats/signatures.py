"""Identifies files that are not in a supported weight format, for the error message."""

import codecs
import re

from ..errors import FormatError, UnsupportedError

_PYTORCH_DESCRIPTION = (
    "a PyTorch checkpoint, which is a pickle; load it with torch.load and pass its state_dict "
    "to gpuweights.save"
)
_ENCODING_HINT = "; save it as plain ASCII or UTF-8"
_UNPACK_HINT = "; unpack it first"
_BINARY_CHECK_BYTES = 1024
# A count of tensors on a line of its own, or a name and a number if that header is missing.
_WTS_PREFIX = rb"(?:\xef\xbb\xbf)?\s*(?:\d+[ \t]*[\r\n]|[^\0- ]+[ \t]+\d+\s)"

# The first pattern that matches the beginning of the file is reported.
_SIGNATURES = (
    (
        rb"PK\x03\x04.{26}[^\0]{0,256}?(?:data\.pkl|\.format_version|byteorder)",
        _PYTORCH_DESCRIPTION,
    ),
    (rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", _PYTORCH_DESCRIPTION),
    (rb"\x80[\x02-\x05]", "a Python pickle, which gpuweights never runs"),
    (rb"PK\x03\x04", "a zip archive" + _UNPACK_HINT),
    (
        rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a",
        "a compressed archive" + _UNPACK_HINT,
    ),
    (rb"\x1f\x8b", "compressed with gzip twice" + _UNPACK_HINT),
    (rb".{256}\0ustar", "a tar archive" + _UNPACK_HINT),
    (rb"\xff\xfe\0\0|\0\0\xfe\xff", "UTF-32 text" + _ENCODING_HINT),
    (rb"\xff\xfe|\xfe\xff|\d\0[\d\r\n]\0|\0\d\0[\d\r\n]", "UTF-16 text" + _ENCODING_HINT),
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    ),
    (
        rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype|html|head|body|meta|script|\?xml|!--)",
        "a web page (HTML), not weights; the download probably needs a sign-in or a raw link",
    ),
    (rb"(?:\xef\xbb\xbf)?\s*STRING \d+\s", "a Warcraft III string table, which shares the suffix"),
    (rb"\0\0\0\0[\x01\x02]\0\0\0.\0\0\0", "binary Darknet weights, not a .wts file"),
    (rb"ftrt|ptrt", "a serialized TensorRT engine, not weights"),
    (rb"\x01\0{63}", "the data file of a separated MindIR model; open its graph file"),
    (rb".{4}MSL2", "a MindSpore Lite .ms model; convert it with --saveType=MINDIR"),
    (rb"GGUF", "a GGUF model, which gpuweights does not read"),
    (rb"\x93NUMPY", "a single .npy array, which has no names; use numpy.load"),
    (rb"# Created by Octave|Octave-1-", "an Octave file; save it with `save -v7`"),
    (rb"\x89HDF", "an HDF5 file, which gpuweights does not read"),
    (rb"\x08[\x03-\x0f][\x12\x3a]", "an ONNX model, which gpuweights does not read"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8|P[1-6]\s+[#\d]", "an image, not weights"),
    (rb"\0{64}", "zero bytes where its header should be, as an unfinished download leaves them"),
)


def reject_known_signature(source_name: str, prefix: bytes) -> None:
    """Return only if the file that starts with `prefix` may be `.wts` text.

    Raises:
        FormatError: the file is empty, has a known other signature, or is unknown binary data.
        UnsupportedError: the file is an encrypted MindSpore file.
    """
    if not prefix:
        raise FormatError(f"{source_name}: the file is empty")
    if re.match(rb"[\xd8-\xda]\x5e\x3a\x7f", prefix):
        raise UnsupportedError(
            f"{source_name}: this MindSpore file is encrypted; export it without a key"
        )
    for pattern, description in _SIGNATURES:
        if re.match(pattern, prefix, re.DOTALL):
            raise FormatError(f"{source_name}: this is {description}")
    if not re.match(_WTS_PREFIX, prefix) and _is_binary(prefix[:_BINARY_CHECK_BYTES]):
        raise FormatError(
            f"{source_name}: unknown binary format, starting with the bytes {prefix[:8].hex(' ')}; "
            "gpuweights reads .wts, .safetensors, .npz, .mat, .mindir and MindSpore's .ckpt"
        )


def _is_binary(prefix: bytes) -> bool:
    """Return whether `prefix` has a control character, or invalid UTF-8 before its end."""
    text = codecs.getincrementaldecoder("utf-8")(errors="replace").decode(prefix)
    return bool(re.search(r"[\0-\x08\x0e-\x1a\x1c-\x1f\ufffd]", text))
