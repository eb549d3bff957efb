"""Formats a library error for the command line, with the option that resolves it."""

from ..architectures.shape_check import PrefixMismatchError
from ..errors import LimitError
from ..vision.errors import BitDepthError, ImageSizeError, MissingPixelScaleError, TransparencyError

# Each hint continues the library's message, which names only Python parameters.
_HINTS: dict[type[Exception], str] = {
    PrefixMismatchError: ", or `gpuweights convert --strip-prefix PREFIX`",
    MissingPixelScaleError: "; give --pixel-max 1 or --pixel-max 255, as in training",
    ImageSizeError: "; use --fit resize or --fit crop, or --fit pad for a smaller image",
    TransparencyError: "; give --background white, black or #RRGGBB",
    BitDepthError: "; write a .npz, or give --bit-depth 8",
}


def format_error(error: Exception) -> str:
    """Return the message of `error`, followed by a hint if an option can resolve it."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return str(error) or "out of memory"
    if isinstance(error, KeyError) and error.args:  # `str` would add quotes.
        return str(error.args[0])
    if isinstance(error, LimitError) and error.limit:
        return f"{error}, or --limit {error.limit}=N"
    return f"{error}{_HINTS.get(type(error), '')}"
