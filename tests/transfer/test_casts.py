"""The casts of `load`, compared with those of NumPy and ml_dtypes."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save

import gpuweights as gw
from tests.support import wts_text
from tests.support.assertions import assert_tensors_identical, to_numpy
from tests.support.inputs import make_random_bits

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def make_samples(dtype):
    """Return all values of a 1- or 2-byte type, or else random bits and rounding ties."""
    itemsize = np.dtype(dtype).itemsize
    if itemsize <= 2:
        return np.arange(256**itemsize, dtype=f"u{itemsize}").view(dtype)
    float16_values = np.arange(0x7BFF, dtype="u2").view("f2").astype(dtype)
    ties = (float16_values[:-1] + float16_values[1:]) / 2
    neighbors = [np.nextafter(ties, dtype(limit)) for limit in (0, 1e6)]
    bfloat16_ties = (np.arange(0, 0x7F00, 5, dtype="u4") << 16 | 0x8000).view("f4").astype(dtype)
    return np.concatenate([make_random_bits(40_000).view(dtype), ties, *neighbors, -bfloat16_ties])


def assert_cast_matches_numpy(values, target, load):
    with np.errstate(all="ignore"):
        expected = values.astype(target)
        is_in_range = np.isfinite(expected) | ~np.isfinite(values)
        is_nan = np.isnan(expected[is_in_range])
        actual = to_numpy(load(values[is_in_range])["w"])
        assert np.isnan(actual[is_nan]).all()
    assert_tensors_identical({"w": actual[~is_nan]}, {"w": expected[is_in_range][~is_nan]})


@pytest.mark.parametrize(("stored", "target"), list(itertools.permutations(FLOATS, 2)))
def test_cast_of_binary_floats_matches_numpy(stored, target, device):
    values = make_samples(stored)
    if (stored, target) == (np.float64, ml_dtypes.bfloat16):
        with np.errstate(all="ignore"):  # ml_dtypes rounds twice, by way of float32.
            values = values.astype("f4").astype("f8")
    assert_cast_matches_numpy(
        values, target, lambda w: gw.load(save({"w": w}), dtype=target, device=device)
    )


@pytest.mark.parametrize("stored", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_cast_of_float8_matches_ml_dtypes(stored):
    assert_cast_matches_numpy(
        make_samples(stored), np.float16, lambda w: gw.load(save({"w": w}), dtype="float16")
    )


@pytest.mark.parametrize("dialect", ["one-space", "unpadded"])
@pytest.mark.parametrize("target", FLOATS)
def test_cast_of_float32_text_matches_numpy(target, dialect, route):
    def load(values):
        text = wts_text.encode_wts({"w": values}, dialect)
        actual = gw.load(text, dtype=target, **route)
        assert_tensors_identical(actual, gw.load(text, dtype=target))  # NaN payloads too.
        return actual

    assert_cast_matches_numpy(make_samples(np.float32), target, load)


@pytest.mark.parametrize("target", FLOATS)
def test_cast_of_float16_text_matches_numpy(target, route):
    def load(values):
        tokens = " ".join(f"{bits:x}" for bits in values.view("u2"))
        return gw.load(f"1\nw 1 {values.size} {tokens}\n".encode(), dtype=target, **route)

    assert_cast_matches_numpy(make_samples(np.float16), target, load)


@pytest.mark.parametrize("dialect", ["one-space", "prefixed"])
@pytest.mark.parametrize(("value", "target"), [(65520, "float16"), (-3.4e38, "bfloat16")])
def test_cast_overflow_error_names_tensor(value, target, dialect, route):
    text = wts_text.encode_wts({"valid": [65519, np.inf], "big": [0] * 70 + [value]}, dialect)
    with pytest.raises(gw.CastError, match=f"'big'.*{target}"):
        gw.load(text, dtype=target, **route)
