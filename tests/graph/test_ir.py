"""The graph IR: its builder, use-def index, validation and text form."""

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.core.tensor_info import TensorSpec
from gpuweights.graph.builder import GraphBuilder
from gpuweights.graph.decompositions import decompose_gemm
from gpuweights.graph.ir import Graph, Node, UseDefIndex, format_graph
from gpuweights.graph.validation import validate_graph

INPUTS = (TensorSpec("x", (None, 4)),)


def test_builder_records_layer_and_domain_as_fields():
    builder = GraphBuilder()
    builder.scope = "block//1"
    transposed = builder.add("MatrixTranspose", "x")
    builder.name_value(builder.add("Relu", transposed), "block//1")
    builder.add_unsupported("a custom layer", "block//1", output="custom")
    assert [(node.domain, node.op_type, node.layer) for node in builder.nodes] == [
        ("gpuweights", "MatrixTranspose", "block//1"),
        ("", "Relu", "block//1"),
        ("gpuweights", "Unsupported", "custom"),
    ]
    graph = Graph(INPUTS, tuple(builder.nodes), ("custom",))
    assert graph.list_layers() == ("block//1", "custom")


def test_name_value_of_named_value_adds_identity():
    builder = GraphBuilder()
    builder.scope = "first"
    builder.name_value(builder.add("Relu", "x", output="first"), "second")
    assert [(node.op_type, node.outputs) for node in builder.nodes] == [
        ("Relu", ("first",)),
        ("Identity", ("second",)),
    ]


def test_decomposition_avoids_existing_names():
    existing = "fc//MatMul:1"
    nodes = (Node("Relu", ("x",), (existing,)), Node("Gemm", (existing, "w", "b"), ("fc",)))
    graph = decompose_gemm(Graph(INPUTS, nodes, ("fc",)))
    assert [node.output for node in graph.nodes] == [existing, f"{existing}_", "fc"]


def test_use_def_index_counts_repeated_uses_and_graph_outputs():
    split = Node("Split", ("x",), ("a", "b", "c", "unused"))
    square, product = Node("Mul", ("a", "a"), ("d",)), Node("Mul", ("b", "c"), ("e",))
    index = UseDefIndex(Graph(INPUTS, (split, square, product), ("c", "d", "e")))
    assert (index.get_producer("c"), index.get_producer("x")) == (split, None)
    assert [index.get_sole_consumer(name) for name in "abcd"] == [None, product, None, None]
    assert [index.is_used(name) for name in ("a", "d", "unused")] == [True, True, False]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (("y",), ("y",), "uses the undefined value 'y'"),
        (("x",), ("z",), "uses the undefined value 'y'"),
        (("x",), ("y", "y"), "has two values named 'y'"),
        (("x",), ("y", "weight"), "has two values named 'weight'"),
        (("x",), ("", "y"), "has a value with no name"),
    ],
)
def test_validate_graph_invalid_structure_raises_format_error(inputs, outputs, message):
    graph = Graph(INPUTS, (Node("Split", inputs, outputs),), ("y",))
    with pytest.raises(gw.FormatError, match=f"net: the graph {message}"):
        validate_graph(graph, {"weight"}, "net")


def test_format_graph_shows_outputs_constants_domains_and_layers():
    nodes = (
        Node("Split", ("x", "sizes"), ("a", "", "b"), {"axis": 1}, layer="head"),
        Node("FusedMatMul", ("b", "table", "", ""), ("y",), domain="gpuweights"),
    )
    constants = {"sizes": np.array([1, 1, 2]), "table": np.zeros((2, 8), "f4")}
    assert format_graph(Graph(INPUTS, nodes, ("a", "y"), constants)).splitlines() == [
        "input x (any, 4): float32",
        "a, _, b = Split(x, [1, 1, 2], axis=1)  # head",
        "y = gpuweights.FusedMatMul(b, float32[2, 8], None, None)",
        "return a, y",
    ]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((5, 4, 9, 7), True),
        ((None, 12, None, 7), True),
        ((5, 6, 9, 7), False),
        ((5, 0, 9, 7), False),
        ((5, None, 9, 7), False),
        ((5, 4, 9, 14), False),
        ((5, 4, 9), False),
    ],
)
def test_accepts_shape_applies_size_multiples(shape, expected):
    spec = TensorSpec("x", (None, 4, 32, 7), size_multiples=(None, 4, 1, None))
    assert spec.accepts_shape(shape) is expected
