"""The comparisons of the tests and of the benchmarks reject wrong values."""

import numpy as np
import pytest

from bench.harness.timing import WrongResultError, check_close
from tests.support.assertions import assert_close

BOXES_AND_SCORES = [640, 512, 300, 480, *[0.5] * 80]


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([5, 123], [np.inf, 0]),
        ([-np.inf, 0], [np.inf, 0]),
        ([1000, 0.1], [1000, -0.05]),
        ([*BOXES_AND_SCORES[:-1], 0.501], BOXES_AND_SCORES),
        ([0, 0], [1e-8, 2e-8]),
        ([np.nan, 1], [np.nan, 1]),
        ([1], [1, 1]),
    ],
)
def test_comparisons_reject_wrong_element(actual, expected):
    actual, expected = np.array(actual, "f4"), np.array(expected, "f4")
    with pytest.raises(AssertionError):
        assert_close(actual, expected)
    with pytest.raises(WrongResultError):
        check_close("ours", actual, expected)


def test_comparisons_accept_rounding_error():
    actual, expected = np.array([1000.1, 1e-5], "f4"), np.array([1000, 0], "f4")
    assert_close(actual, expected)
    assert check_close("ours", actual, expected) == pytest.approx(1e-4, rel=1e-2)


def test_assert_close_tolerance_follows_dtype():
    assert_close(np.float16(1.001), 1)
    for actual, expected in ((np.float32(1.001), 1), (np.int64(100_001), 100_000)):
        with pytest.raises(AssertionError):
            assert_close(actual, expected)
