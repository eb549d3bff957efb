"""ONNX export of nodes that ONNX or ONNX Runtime lacks."""

import io

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.core.progress import ProgressReporter
from gpuweights.formats.onnx import writer
from gpuweights.runner.model_source import ModelSource
from gpuweights.tools.export import export_onnx
from tests.support.assertions import assert_close
from tests.support.environment import import_or_skip
from tests.support.graphs import build_graph, create_model, run_onnx
from tests.support.inputs import make_random_array
from tests.support.mat_files import encode_mat, make_cell


def export_graph(graph):
    source, output = ModelSource(graph, {}, {}, {}, "test"), io.BytesIO()
    export_onnx(source, output, None, gw.Limits(), ProgressReporter(None))
    return output.getvalue()


@pytest.mark.parametrize(("size", "alpha", "beta"), [(4, 0.1, 0.75), (3, 0.1, -0.5), (1, -0.01, 2)])
def test_lrn_that_onnxruntime_rejects_is_exported_decomposed(size, alpha, beta):
    import_or_skip("onnx")
    data = encode_mat(
        {"layers": make_cell([{"type": "lrn", "param": [size, 2, alpha, beta]}])}, "v5"
    )
    x = make_random_array(2, 7, 3, 5)
    energies = [
        (x[:, max(channel - (size - 1) // 2, 0) : channel + size // 2 + 1] ** 2).sum(1)
        for channel in range(7)
    ]
    expected = x * (2 + alpha * np.stack(energies, 1)) ** -beta
    gw.convert(data, output := io.BytesIO(), format="onnx")
    assert_close(run_onnx(output.getvalue(), x)[0], expected, 1e-5)
    assert_close(gw.load_model(data)(x), expected, 1e-5)


def test_write_model_private_operator_raises_unsupported_error():
    import_or_skip("onnx")
    graph = build_graph(lambda add, x: add("MatrixTranspose", x, output="y"), np.ones((2, 3), "f4"))
    with pytest.raises(gw.UnsupportedError, match=r"'y': ONNX has no gpuweights\.MatrixTranspose"):
        writer.write_model(graph, [], [], 0, io.BytesIO())


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {"strides": (3, 1)}),
        ("MaxPool", {"strides": (3, 2), "auto_pad": "VALID"}),
        ("AveragePool", {"strides": (2, 3), "pads": (1, 1, 1, 1)}),
        ("AveragePool", {"strides": (2, 3), "pads": (1, 1, 1, 1), "count_include_pad": 1}),
    ],
)
@pytest.mark.parametrize("image_size", [(9, 5), (8, 6), (7, 7)])
def test_ceil_mode_pooling_is_exported_valid_and_equal(op_type, attributes, image_size):
    import_or_skip("onnx")
    x = make_random_array(2, 3, *image_size)
    attributes = {"kernel_shape": (2, 3), "ceil_mode": 1, **attributes}
    graph = build_graph(lambda add, x: add(op_type, x, **attributes), x)
    assert_close(run_onnx(export_graph(graph), x)[0], create_model(graph)(x), 1e-5)


@pytest.mark.parametrize("axis", [1, -2])
def test_rms_normalization_is_exported_decomposed(axis):
    import_or_skip("onnx")
    x, scale = make_random_array(2, 3, 4), make_random_array(3, 4)
    graph = build_graph(lambda add, x: add("RMSNormalization", x, scale, axis=axis, epsilon=0.5), x)
    expected = x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 0.5) * scale
    assert_close(run_onnx(export_graph(graph), x)[0], expected, 1e-5)
