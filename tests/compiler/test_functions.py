"""Elementwise functions keep their relative accuracy over the whole float32 range."""

import io

import numpy as np
import pytest
from scipy import special

import gpuweights as gw
from gpuweights.formats.mindir import schema
from tests.support.assertions import to_numpy
from tests.support.graphs import build_graph, create_model, run_onnx

MAGNITUDES = np.geomspace(1e-20, 1e4, 3000)
VALUES = np.array([*MAGNITUDES, *-MAGNITUDES, 0, -1, 88.7, 3e38, np.inf, -np.inf, np.nan], "f4")
# The CPU's exp flushes results below 2.5e-38 to zero.
UNDERFLOW = 1e-37


def compute_softplus(x):
    return np.logaddexp(0, x)


def compute_elu(x):
    return np.where(x < 0, np.expm1(x), x)


def assert_matches(actual, reference, values=VALUES, rtol=2e-6, atol=UNDERFLOW):
    """Compare with `reference` evaluated in float64."""
    with np.errstate(all="ignore"):
        expected = reference(values.astype("f8")).astype("f4")
    np.testing.assert_allclose(to_numpy(actual), expected, rtol=rtol, atol=atol)


def run_operator(op, values, device):
    return create_model(build_graph(lambda add, x: add(op, x), values), device)(values)


def build_mindir(op):
    """Serialize a MindIR model that applies `op` to an input like `VALUES`."""
    model = schema.parse_message("Model", b"")
    model.ir_version, model.producer_name = b"1.1", b"MindSpore"
    model.primitives.add(name=b"operator", op_type=op.encode())
    model.graph.input.add(name=b"graph:x").tensor.add(dims=VALUES.shape, data_type=1)
    model.graph.node.add(input=[b"graph:x"], output=[b"graph:y"], op_type=b"REF::operator")
    model.graph.output.add(name=b"graph:y")
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("Exp", np.exp),
        ("Tanh", np.tanh),
        ("Sigmoid", special.expit),
        ("Erf", special.erf),
        ("Relu", lambda x: np.maximum(x, 0)),
        ("Softplus", compute_softplus),
        ("Elu", compute_elu),
    ],
)
def test_operator_has_small_relative_error(op, reference, device):
    assert_matches(run_operator(op, VALUES, device), reference)


def test_sin_has_small_absolute_error(device):
    values = VALUES[np.float32(3e38) != VALUES]  # CUDA's range reduction is accurate up to 1e9.
    assert_matches(run_operator("Sin", values, device), np.sin, values, atol=2e-7)


def test_gelu_keeps_its_negative_tail(device):
    values = np.linspace(-12, 12, 2001, dtype="f4")
    # At -12, the condition number is 144.
    actual = run_operator("Gelu", values, device)
    assert_matches(actual, lambda x: x * special.ndtr(x), values, rtol=3e-5)


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("Log1p", np.log1p),
        ("Softplus", compute_softplus),
        ("Elu", compute_elu),
        ("CeLU", compute_elu),
    ],
)
def test_mindir_operator_has_small_relative_error(op, reference, device):
    assert_matches(gw.load_model(build_mindir(op), device=device)(VALUES), reference)


def test_exported_log1p_has_small_relative_error():
    gw.convert(build_mindir("Log1p"), output := io.BytesIO(), format="onnx")
    assert_matches(run_onnx(output.getvalue(), VALUES)[0], np.log1p)
