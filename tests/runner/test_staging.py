"""The device memory and the CUDA calls that `load_model` needs to stage weights."""

import gc
from collections import Counter

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.runner import weights as runner_weights
from tests.support.assertions import to_numpy
from tests.support.cuda import make_integers
from tests.support.graphs import assert_matches_onnxruntime
from tests.support.mat_files import encode_mat, make_cell, to_matlab_filters
from tests.support.wts_text import encode_wts

STAGING_BYTES = 64 << 10
TENSORS = {"linear.weight": make_integers(601, 512), "linear.bias": make_integers(601)}


@pytest.mark.parametrize("file_format", ["safetensors", "two-space", "unpadded", "mat", "npz"])
def test_peak_device_memory_is_within_bound(file_format, simulator, monkeypatch, tmp_path):
    path = tmp_path / "mlp"
    if file_format in ("two-space", "unpadded"):
        path.write_bytes(encode_wts(TENSORS, file_format))
    else:
        gw.save(TENSORS, path, format=file_format)
    monkeypatch.setattr(runner_weights, "_STAGING_BYTES", STAGING_BYTES)
    options = {"arch": "mlp", "device": "cuda", "precision": "fp16"}
    gw.load_model(path, **options)  # Allocates the staging slots, which later loads reuse.
    gc.collect()
    simulator.peak_bytes = bytes_before = simulator.get_allocated_bytes(0)
    model = gw.load_model(path, **options)
    retained_bytes = simulator.get_allocated_bytes(0) - bytes_before
    assert simulator.peak_bytes - bytes_before <= 1.25 * retained_bytes + STAGING_BYTES
    x = make_integers(3, 512)
    expected = x @ TENSORS["linear.weight"].T + TENSORS["linear.bias"]
    np.testing.assert_array_equal(to_numpy(model(x)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("group_count", [1, 2, 16])
def test_filters_staged_in_parts_keep_their_batch_norm(group_count, monkeypatch):
    monkeypatch.setattr(runner_weights, "_STAGING_BYTES", 1)
    filters, scale = make_integers(16, 16 // group_count, 3, 3), make_integers(16)
    zeros, ones = np.zeros(16, "f4"), np.ones(16, "f4")

    def build(add, x):
        y = add("Conv", x, filters, group=group_count)
        return add("BatchNormalization", y, scale, ones, zeros, ones)

    assert_matches_onnxruntime("cuda", build, make_integers(1, 16, 5, 6))


def test_read_range_returns_elements_and_rejects_invalid_range():
    with gw.open(encode_wts(TENSORS)) as file:
        actual = file.read_range("linear.weight", 500, 1500, "cpu")
        np.testing.assert_array_equal(actual, TENSORS["linear.weight"].ravel()[500:1500])
        with pytest.raises(IndexError, match="600:602"):
            file.read_range("linear.bias", 600, 602, "cpu")


def test_load_model_neither_allocates_nor_synchronizes_per_tensor(simulator, monkeypatch):
    def count_calls(layer_count):
        weights = make_cell([to_matlab_filters(make_integers(24, 24, 3, 3)), make_integers(24)])
        layers = [{"name": f"c{n}", "type": "conv", "weights": weights} for n in range(layer_count)]
        data = encode_mat({"layers": make_cell(layers)}, "v5")
        gw.load_model(data, device="cuda", threads=1)
        gc.collect()
        calls.clear()
        model = gw.load_model(data, device="cuda", threads=1)
        assert len(model.layers) == layer_count
        return calls.copy()

    def wrap(name, method):
        return lambda *arguments: calls.update([name]) or method(*arguments)

    calls = Counter()
    for name in ("malloc", "hostAlloc", "streamSynchronize", "eventSynchronize"):
        monkeypatch.setattr(simulator, name, wrap(name, getattr(simulator, name)))
    few_layers, many_layers = count_calls(3), count_calls(24)
    assert few_layers["malloc"]
    assert many_layers == few_layers
