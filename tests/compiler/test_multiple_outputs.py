"""Nodes with several outputs."""

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.compiler.graph_passes.eliminate_dead_nodes import select_outputs
from tests.support.graphs import (
    assert_matches_onnxruntime,
    build_graph,
    create_model,
    to_numpy_list,
)
from tests.support.inputs import make_random_array

X = make_random_array(2, 7, 5)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([], {"axis": 1, "num_outputs": 3}),
        ([[1, 0, 4]], {"axis": -1}),
        ([[2, 4, 1]], {"axis": 1}),
    ],
)
def test_split_matches_onnxruntime(inputs, attributes, device):
    def build(add, x):
        first, second, third = add("Split", x, *inputs, outputs=[None] * 3, **attributes)
        return third, add("Relu", first), second

    assert_matches_onnxruntime(device, build, X)


def test_split_of_weights_is_folded_for_each_consumer(device):
    def build(add, x):
        parts = add("Split", make_random_array(5, 1200), [300, 900], outputs=[None] * 2, axis=1)
        return [add("MatMul", x, weights) for weights in parts]

    stages = {}
    assert_matches_onnxruntime(device, build, X, dump=stages.__setitem__)
    assert stages["fold_constants"].count("\nconstant ") == 1


def test_select_outputs_finds_later_output_of_node():
    graph = build_graph(lambda add, x: add("Split", x, outputs=["head", "tail"])[0], X)
    model = create_model(select_outputs(graph, ["t*"]))
    assert (model.output_names, model.layers) == (("tail",), ("head", "tail"))
    np.testing.assert_array_equal(model(X), X[1:])


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([[3, 3]], {}, r"cannot split axis 1 of shape \(2, 7, 5\) into the sizes \[3, 3\]"),
        ([[8, -1]], {}, r"cannot split axis 1 .* \[8, -1\]"),
        ([[2, 2, 3]], {}, "split has 3 elements, expected 2"),
        ([[3.0, 4.0]], {}, "split must hold integers, not float32"),
        ([], {"num_outputs": 2**40}, "num_outputs=1099511627776, but the node has 2"),
    ],
)
def test_split_invalid_sizes_raise_mismatch_error(inputs, attributes, message):
    graph = build_graph(
        lambda add, x: add("Split", x, *inputs, outputs=["a", "b"], axis=1, **attributes), X
    )
    with pytest.raises(gw.MismatchError, match=f"layer 'a': {message}"):
        create_model(graph)


def build_layer_norm(output_index):
    scale, outputs = np.ones(5, "f4"), ["y", "mean", "inverse"]
    return build_graph(
        lambda add, x: add("LayerNormalization", x, scale, outputs=outputs)[output_index], X
    )


@pytest.mark.parametrize(("index", "name"), [(1, "Mean"), (2, "InvStdDev")])
def test_layer_norm_used_statistics_are_unsupported_by_name(index, name):
    message = rf"operators: LayerNormalization with the output {name} \(layer 'y'\)$"
    with pytest.raises(gw.UnsupportedError, match=message):
        create_model(build_layer_norm(index))


def test_layer_norm_unused_statistics_are_ignored():
    model = create_model(build_layer_norm(0))
    expected = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(to_numpy_list(model(X))[0], expected, atol=1e-5)
