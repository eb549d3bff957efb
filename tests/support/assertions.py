"""Exact and approximate comparisons of arrays."""

import numpy as np
import pytest

DEFAULT_RTOL = {"float64": 1e-7, "float32": 2e-4, "float16": 2e-3, "bfloat16": 1.6e-2}


def to_numpy(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_tensors_identical(actual, expected):
    """Assert equal names in the same order, with equal dtypes, shapes and bits."""
    assert list(actual) == list(expected)
    for name, expected_array in expected.items():
        actual_array, expected_array = to_numpy(actual[name]), np.asarray(expected_array)
        assert (name, actual_array.dtype, actual_array.shape) == (
            name,
            expected_array.dtype,
            expected_array.shape,
        )
        if actual_array.tobytes() != expected_array.tobytes():
            np.testing.assert_array_equal(actual_array, expected_array, err_msg=name)
            pytest.fail(f"{name} has equal values but other bits")


def assert_close(actual, expected, rtol=None, *, atol=None):
    """Assert `abs(actual - expected) <= atol + rtol * abs(expected)` for every element.

    `rtol` defaults by the dtype of `actual`, and is 0 for integers. `atol` defaults to `rtol`,
    scaled down if all expected values are below 1; it never grows with them. An infinity must be
    matched exactly, and a NaN fails.
    """
    actual, expected = to_numpy(actual), to_numpy(expected).astype("f8")
    assert actual.shape == expected.shape
    if rtol is None:
        rtol = 0 if actual.dtype.kind in "biu" else DEFAULT_RTOL[actual.dtype.name]
    if atol is None:
        atol = rtol * min(1, abs(expected).max(initial=0, where=np.isfinite(expected)))
    np.testing.assert_allclose(actual.astype("f8"), expected, rtol, atol, equal_nan=False)
