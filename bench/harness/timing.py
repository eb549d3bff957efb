"""Checks the results of functions, and then times the functions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuweights.core import interop
from gpuweights.core.array_types import Array, HostArray
from gpuweights.tools.bench import measure_best_times


class WrongResultError(Exception):
    """A function under benchmark returned a wrong result."""


def check_bits(
    implementation: str, actual: Mapping[str, Array], expected: Mapping[str, HostArray]
) -> None:
    """Raise `WrongResultError` unless the tensors have the same names, dtypes and bytes."""
    if actual.keys() != expected.keys():
        raise WrongResultError(f"{implementation} returned different tensor names")
    for name, expected_array in expected.items():
        actual_array = interop.to_numpy(actual[name])
        if actual_array.dtype != expected_array.dtype or not np.array_equal(
            actual_array.ravel().view("u1"), expected_array.ravel().view("u1")
        ):
            raise WrongResultError(f"{implementation} returned different values for {name}")


def check_close(implementation: str, actual: Array, expected: Array, rtol: float = 2e-4) -> float:
    """Require `abs(actual - expected) <= atol + rtol * abs(expected)` for every element.

    A network's rounding error follows the typical magnitude of its output, so `atol` is `rtol`
    times the median magnitude, which a few large values cannot raise.

    Returns:
        The largest error, as a fraction of the largest expected magnitude.

    Raises:
        WrongResultError: the shapes differ, an element is out of tolerance, or one is not finite.
    """
    actual, expected = (interop.to_numpy(array).astype(np.float64) for array in (actual, expected))
    if actual.shape != expected.shape:
        raise WrongResultError(
            f"{implementation} returned shape {actual.shape}, expected {expected.shape}"
        )
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        raise WrongResultError(
            f"the output of {implementation}, or the expected one, has NaN or infinity"
        )
    magnitudes, errors = abs(expected), abs(actual - expected)
    peak = magnitudes.max()
    # The lower bound is for outputs that are mostly zero, such as probabilities.
    atol = rtol * max(np.quantile(magnitudes, 0.5, method="lower"), min(peak, 1))
    excess = errors - (atol + rtol * magnitudes)
    if excess.flat[index := excess.argmax()] > 0:
        raise WrongResultError(
            f"{implementation} returned {actual.flat[index]:g} at flat index {index}, "
            f"expected {expected.flat[index]:g} (rtol={rtol:g}, atol={atol:g})"
        )
    return float(errors.max() / (peak or 1))


def compare_timings(
    loaders: Mapping[str, Callable[[], Any]], expected: Mapping[str, HostArray], rounds: int = 5
) -> dict[str, float]:
    """Check that each loader returns exactly `expected`, then return the best time of each."""
    for name, load in loaders.items():
        check_bits(name, load(), expected)
    return measure_best_times(loaders, rounds)
