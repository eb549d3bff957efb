"""Validation rejects every invalid argument of a MindIR node; none reaches a catch-all."""

import inspect
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.core.tensor_info import TensorSpec
from gpuweights.errors import InternalError
from gpuweights.formats.mindir import attributes
from gpuweights.formats.mindir.converters.arguments import call_converter
from gpuweights.formats.mindir.converters.context import ConversionContext, Tensor
from gpuweights.formats.mindir.converters.registry import CONVERTERS
from gpuweights.graph.ir import Graph
from tests.support.assertions import assert_close
from tests.support.environment import DATA, import_or_skip
from tests.support.graphs import create_model
from tests.support.inputs import make_random_array

import_or_skip("google.protobuf")
from gpuweights.formats.mindir import schema  # noqa: E402

MODEL = (DATA / "mindir/dynamic/dynamic.mindir").read_bytes()
SHAPES = {"image": (2, 4, 6, 6), "volume": (2, 4, 1, 6, 6), "scalar": (), "dynamic": (-1, 0)}
CONSTANTS = {"one": np.array(1), "pair": np.array([1, 2]), "real": np.array([0.5, np.nan])}
TENSORS = [*map(Tensor, (*SHAPES, *CONSTANTS, "undeclared"))]
VALUES = [
    *TENSORS,
    *(0, 1, 2, -1, -9, True, 2**63 - 1, -(2**63), 0.0, 0.5, 1e300, float("nan")),
    *(None, "", "pad", "NCHW", np.dtype("f4"), attributes.UnknownValue(99)),
    *((1,) * length for length in range(7)),
    *((0, 0, 0), (0,) * 6, (2**63 - 1,) * 2, (1.5, 2.0), (1, (2, 3)), (None, "x"), (TENSORS[0], 1)),
]


def make_context(rng):
    context = ConversionContext(type("Weights", (dict,), {"info": {}})())
    context.constants.update(CONSTANTS)
    context.shapes.update(SHAPES, **{name: array.shape for name, array in CONSTANTS.items()})
    context.dtypes.update(dict.fromkeys(SHAPES, np.dtype("f4")))
    context.result_dtype = context.first_result_dtype = rng.choice([None, *map(np.dtype, "fi?")])
    return context


def is_accepted(converter, arguments, rng):
    parameters = inspect.signature(converter).parameters
    positional, keywords = [], {}
    for name, value in arguments.items():
        if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY:
            keywords[name] = value
        else:
            positional.append(value)
    try:
        call_converter(converter, make_context(rng), positional, keywords)
    except NotImplementedError:
        return False
    return True


def find_accepted_arguments(converter, parameters, rng):
    """Search for arguments that convert, so that changing one reaches the converter's body."""
    plausible = [*TENSORS[:2], 0, 1, None, (1, 1), (0, 0, 0), (1,) * 4, (0,) * 6, np.dtype("f4")]
    by_annotation = {Tensor: TENSORS[:2], int: [0, 1], bool: [False], float: [0.5]}
    for attempt in range(3000):
        arguments = {
            p.name: p.default
            if p.default is not p.empty and (attempt == 0 or rng.random() < 0.8)
            else rng.choice(by_annotation.get(p.annotation, plausible))
            for p in parameters
        }
        if is_accepted(converter, arguments, rng):
            return arguments
    pytest.fail("no accepted arguments were found")


@pytest.mark.parametrize(
    "op_type", {converter: op_type for op_type, converter in CONVERTERS.items()}.values()
)
def test_converter_validates_every_argument(op_type):
    converter, rng = CONVERTERS[op_type], random.Random(op_type)
    _, *parameters = inspect.signature(converter).parameters.values()
    accepted = find_accepted_arguments(converter, parameters, rng)
    for name, value in itertools.product(accepted, VALUES):
        is_accepted(converter, {**accepted, name: value}, rng)
    for _ in range(200):
        changes = {name: rng.choice(VALUES) for name in accepted if rng.random() < 0.4}
        is_accepted(converter, accepted | changes, rng)


def edit_model(change):
    change(model := schema.parse_message("Model", MODEL))
    return model.SerializeToString()


def find_convolution(model):
    primitive = next(entry for entry in model.primitives if entry.op_type == b"Conv2D")
    node = next(node for node in model.graph.node if node.op_type == b"REF::" + primitive.name)
    return SimpleNamespace(primitive=primitive, node=node)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda conv: conv.node.output.append(b"y"), gw.FormatError, "2 outputs, expected 1"),
        (lambda conv: conv.node.input.append(b"y"), gw.FormatError, "'y', which is not defined"),
        (lambda conv: conv.node.input.pop(), gw.UnsupportedError, "Conv2D with 1 arguments"),
        (
            lambda conv: conv.primitive.attribute.add(name=b"group", type=8, s=b"two"),
            gw.UnsupportedError,
            r"Conv2D with group=two \(expected int",
        ),
    ],
)
def test_invalid_node_error_names_its_cause(change, error, message):
    with pytest.raises(error, match=message):
        gw.load_model(edit_model(lambda model: change(find_convolution(model))))


@pytest.mark.parametrize(
    "bug", [lambda context, x: x.missing, lambda context, x: x + 1, lambda context, x: {}[x]]
)
def test_bug_in_converter_is_internal_error(bug, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "ReLU", bug)
    with pytest.raises(InternalError):
        gw.load_model(MODEL)


def test_rms_norm_normalizes_as_many_axes_as_gamma_has():
    context, x, gamma = (
        make_context(random.Random(0)),
        make_random_array(2, 4, 6, 6),
        make_random_array(6, 6),
    )
    context.constants["gamma"], context.shapes["gamma"] = gamma, gamma.shape
    arguments = [Tensor("image"), Tensor("gamma"), 0.5]
    y, *_ = call_converter(CONVERTERS["RmsNorm"], context, arguments, {})
    graph = Graph((TensorSpec("image", x.shape),), tuple(context.nodes), (y,), context.constants)
    expected = x / np.sqrt(np.mean(x**2, (2, 3), keepdims=True) + 0.5) * gamma
    assert_close(create_model(graph)(x), expected)
