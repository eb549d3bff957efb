"""Counts the values of a tensor that indicate a faulty export or a failed training run."""

import re
from collections import Counter

import numpy as np

from ..core import dtypes, interop
from ..core.array_types import HostArray
from ..core.names import is_step_counter
from ..core.progress import ProgressReporter

_CHUNK_LENGTH = 1 << 17
# float16's largest value is 65504, and from halfway to the next step it rounds to infinity.
_FLOAT16_LIMIT = 65520.0
_FLOAT16_EXPONENT_MASK = 0x7C00
# Batch norm's variance in PyTorch, MXNet, TensorFlow, MindSpore, Darknet, Paddle and Keras.
_VARIANCE_PATTERN = re.compile(
    r"(?:(?:^|[./_])(?:running|moving|rolling)_var(?:iance)?|(?:^|[./]|bn\w*)_variance"
    r"|batch_norm\w*\.w_2)(?::\d+)?(?:#\d+)?$"
)
# MatConvNet stores a mean and a standard deviation per channel: `bn1.moments`, or `bn1m`.
_MOMENTS_PATTERN = re.compile(r"(?:moments|m)(?:#\d+)?$")


def count_suspicious_values(
    name: str, array: HostArray, format: str, reporter: ProgressReporter
) -> Counter[str]:
    """Count the values of tensor `name`, from a file of `format`, that each check reports.

    Returns:
        The nonzero counts among "nan", "inf", "float16_overflow", "negative_variance" and
        "float16_bits".
    """
    counts: Counter[str] = Counter()
    if array.dtype.kind != "c" and not dtypes.is_floating(array.dtype):
        reporter.advance(array.nbytes)
        return counts
    is_variance = bool(_VARIANCE_PATTERN.search(name))
    for chunk in interop.iter_flat_chunks(array, _CHUNK_LENGTH):
        reporter.advance(chunk.nbytes)
        with np.errstate(invalid="ignore"):  # A signaling NaN raises the flag.
            values = (
                chunk.astype(np.float32) if chunk.itemsize < 4 else chunk.view(chunk.real.dtype)
            )
            if is_variance:
                counts["negative_variance"] += int(np.count_nonzero(values < 0))
            if values.min() > -_FLOAT16_LIMIT and values.max() < _FLOAT16_LIMIT:
                continue
            counts["nan"] += int(np.isnan(values).sum())
            counts["inf"] += int(np.isinf(values).sum())
            counts["float16_overflow"] += int((abs(values) >= _FLOAT16_LIMIT).sum())
    counts["float16_overflow"] -= counts["inf"]
    if format == "mat" and array.shape[1:] == (2,) and _MOMENTS_PATTERN.search(name):
        counts["negative_variance"] = int(np.count_nonzero(array[:, 1].real < 0))
    if is_step_counter(name):
        del counts["float16_overflow"]
    elif _holds_float16_bits(array):
        counts["float16_bits"] = array.size
    return +counts


def _holds_float16_bits(array: HostArray) -> bool:
    """Return whether a float32 `array` consists of 16-bit patterns, zero-extended to 32 bits.

    Trained weights can decay to denormals too. Those are mixed with other values or have both
    signs, and a decayed variance stops at a few units in the last place, which is a float16
    denormal as well. At least one pattern therefore has to be a normal float16.
    """
    if array.dtype != np.float32:
        return False
    has_normal_float16 = False
    for chunk in interop.iter_flat_chunks(array, _CHUNK_LENGTH):
        combined_bits = int(np.bitwise_or.reduce(chunk.view(np.uint32)))
        if combined_bits >> 16:
            return False
        has_normal_float16 |= bool(combined_bits & _FLOAT16_EXPONENT_MASK)
    return has_normal_float16
