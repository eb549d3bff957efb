"""`verify` on well-formed files whose values or names are suspicious."""

import io

import numpy as np
import pytest
from safetensors.numpy import save
from scipy.io import savemat

import gpuweights as gw
from tests.support import wts_text
from tests.support.environment import get_shared_path, list_shared_names
from tests.support.mat_files import make_cell


@pytest.mark.parametrize(
    "name",
    [
        "bn1.running_var",
        "running_var",
        "stage1_bn_moving_var",
        "conv1/BatchNorm/moving_variance:0",
        "backbone.bn.moving_variance",
        "bn._variance",
        "conv1_bn_variance",
        "batch_norm2d_3.w_2",
    ],
)
def test_verify_with_negative_variance_fails(name):
    result = gw.verify(wts_text.encode_wts({name: [1, -1e-9, 0, -0.0, -3]}))
    assert (result.ok, result.negative_variance) == (False, {name: 2})


@pytest.mark.parametrize("name", ["bn.running_mean", "log_variance", "running_var.weight"])
def test_verify_with_negative_values_outside_variances_passes(name):
    assert gw.verify(wts_text.encode_wts({name: [-1]})).ok


def test_verify_finds_negative_variance_in_float16_and_repeated_name():
    assert not gw.verify(save({"bn.running_var": np.array([-1], "f2")})).ok
    result = gw.verify(b"2\nbn.running_var 1 3f800000\nbn.running_var 1 bf800000\n")
    assert result.negative_variance == {"bn.running_var#2": 1}


@pytest.mark.parametrize(("sigma", "expected"), [(2.0, {}), (-2.0, {"bn.moments": 1})])
def test_verify_checks_matconvnet_standard_deviation(sigma, expected):
    weights = make_cell([np.ones(3), np.zeros(3), np.array([[-1, 1], [-1, sigma], [-1, 1]])])
    layer = {"name": "bn", "type": "bnorm", "weights": weights}
    savemat(file := io.BytesIO(), {"layers": make_cell([layer])})
    assert gw.verify(file.getvalue()).negative_variance == expected


@pytest.mark.parametrize("tokens", [b"3c00 c000 0", b"00003c00 0000c000 00000000"])
def test_verify_with_untyped_float16_hex_fails(tokens):
    result = gw.verify(b"1\nw 3 %s\n" % tokens)
    assert (result.ok, result.float16_bits) == (False, {"w": 3})


@pytest.mark.parametrize(
    "line",
    [
        b"zeros 2 00000000 00000000",
        b"decayed.running_var 2 00000004 00000004",
        b"pruned 2 00003c00 80003c00",
        b"mixed 2 00003c00 3f800000",
        b"typed 1 2 3c00 c000",
        b"empty 0",
    ],
)
def test_verify_with_zeros_denormals_or_typed_float16_passes(line):
    assert gw.verify(b"1\n%s\n" % line).ok


def test_verify_reports_repeated_names_and_passes():
    result = gw.verify(
        b"5\n" + b"".join(b"%s 1 3f800000\n" % name for name in b"w b w w c#2".split())
    )
    assert (result.ok, result.repeated_names) == (True, {"w": 3})


@pytest.mark.parametrize(
    "path", [*list_shared_names("mat/models/*.mat"), *list_shared_names("wts/public/*.wts")]
)
def test_verify_of_published_file_finds_no_invalid_values(path):
    result = gw.verify(get_shared_path(path))
    assert result.tensor_count
    assert (result.negative_variance, result.float16_bits) == ({}, {})
