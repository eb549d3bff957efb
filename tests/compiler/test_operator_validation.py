"""An invalid node raises a validation error. The fuzzer fails on any other error."""

import inspect
import random

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.compiler.lowering.operators import OPERATORS
from gpuweights.compiler.lowering.plan_builder import PlanBuilder
from gpuweights.core.tensor_info import TensorSpec
from gpuweights.graph.ir import Graph, Node, get_domain
from tests.support import fuzzing
from tests.support.graphs import build_graph, create_model
from tests.support.inputs import make_random_array

CASES_PER_OPERATOR = 300
OTHER_DTYPES = ["int64", "uint64", "int8", "uint8", "bool", "float16", "complex64"]
INTEGERS = [-(2**63), -5, -2, -1, 0, 0, 1, 1, 1, 2, 2, 3, 4, 2**40]
FLOATS = [-1.0, 0.0, 0.5, 1.0, 2.0, 1e30, np.inf, np.nan]


def make_array(rng, is_static):
    """Return a random operand. A static one is usually a short integer vector."""
    shape = [rng.choice([0, 1, 1, 2, 2, 2, 3, 4]) for _ in range(rng.choice([0, 1, 2, 3, 4, 4, 5]))]
    dtype = rng.choice(["float32"] * 8 + OTHER_DTYPES)
    if is_static and rng.random() < 0.9:
        shape, dtype = [rng.randrange(5)], rng.choice(["int64"] * 4 + ["float32"])
    values = rng.choices(FLOATS if dtype == "float32" else INTEGERS, k=int(np.prod(shape)))
    with np.errstate(all="ignore"):
        return np.array(values).astype(dtype).reshape(shape)


def make_attribute(rng, annotation):
    """Return a random value, usually of the annotated type."""
    values = {
        "Sequence": rng.choices(INTEGERS, k=rng.choice([0, 1, 2, 2, 2, 4])),
        "dtype": np.dtype(rng.choice(["float16", "int8", "bool", "float64", "complex64"])),
        "int": rng.choice(INTEGERS),
        "float": rng.choice(FLOATS),
    }
    if rng.random() < 0.05:
        return rng.choice([*values.values(), None, "text"])
    return next((value for name, value in values.items() if name in str(annotation)), 1)


def make_graph(rng, op_type):
    """Return a random graph of one `op_type` node, and its inputs."""
    operator = OPERATORS[op_type]
    parameters = inspect.signature(operator.function).parameters
    attributes = {}
    for name, choices in operator.attributes.items():
        if rng.random() < 0.4:
            annotation = (
                parameters[name].annotation
                if name in parameters
                else rng.choice(["int", "Sequence"])
            )
            attributes[name] = rng.choice(choices) if choices else make_attribute(rng, annotation)
    inputs, constants, names = {}, {}, []
    for index in range(rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 6])):
        names.append(name := f"x{index}" if rng.random() < 0.95 else "")
        is_static = index in operator.static_inputs and op_type != "ConvTranspose"
        if name:
            is_constant = is_static or rng.random() < (0.7 if index else 0.2)
            (constants if is_constant else inputs)[name] = make_array(rng, is_static)
    specs = tuple(TensorSpec(name, x.shape, x.dtype) for name, x in inputs.items())
    node = Node(op_type, tuple(names), ("y",), attributes, get_domain(op_type))
    return Graph(specs, (node,), ("y",), constants), inputs


@pytest.mark.filterwarnings("ignore:.* encountered in cast")  # An output may overflow its dtype.
@pytest.mark.parametrize("op_type", OPERATORS)
def test_random_node_raises_no_internal_error(op_type, guard_pages):
    rng = random.Random(op_type)
    for _ in range(CASES_PER_OPERATOR):
        graph, inputs = make_graph(rng, op_type)
        with fuzzing.suppress_expected_errors():
            create_model(graph, limits=fuzzing.LIMITS)(*inputs.values())


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (lambda x: x.shaep, "internal error.*AttributeError"),
        (lambda x: x.shape[9], "internal error.*IndexError"),
        (lambda x: x.shape + 1, "internal error.*TypeError"),
        (lambda x: x.size // 0, "internal error.*ZeroDivisionError"),
        (lambda x: list(zip(x.shape, range(9), strict=True)), "zip"),
    ],
)
def test_fuzzer_fails_on_bug_in_lowering(bug, message, monkeypatch):
    def run_seeds():
        for data in fuzzing.get_seeds("run"):
            fuzzing.fuzz_inference(data)

    monkeypatch.setattr(
        PlanBuilder, "emit_elementwise", lambda self, x, *instructions, **options: bug(x)
    )
    with pytest.raises(gw.Error, match=message):
        run_seeds()


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([], {}, r"Flatten lacks its required input 0 \(x\)"),
        ([1.0, 2.0], {}, "Flatten has 2 inputs, but takes at most 1"),
        ([1.0], {"axis": 1.5}, "attribute axis of Flatten must be an integer, not '1.5'"),
    ],
)
def test_invalid_node_error_names_layer_and_cause(inputs, attributes, message):
    graph = build_graph(
        lambda add, x: add("Flatten", *inputs, output="y", **attributes), make_random_array(2)
    )
    with pytest.raises(gw.MismatchError, match=f"layer 'y': {message}"):
        create_model(graph)
