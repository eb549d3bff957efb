"""Recognition of the node sequences that exporters write, and of near misses.

The sequences are those of PyTorch's TorchScript and dynamo exporters, and of MindSpore's importer.
"""

import math

import numpy as np
import pytest

from gpuweights.plan.opcodes import Activation
from tests.support.assertions import to_numpy
from tests.support.cuda import get_plan, make_integers
from tests.support.graphs import assert_matches_onnxruntime, build_graph, create_model
from tests.support.inputs import make_random_array

FLOAT32 = np.dtype("float32")
TOKENS = make_random_array(2, 24, 24) + 1
SCALE, BIAS = make_random_array(24, seed=1), make_random_array(24, seed=2)


def list_primitives(model):
    return [type(primitive).__name__ for primitive in get_plan(model).primitives]


def build_layer_norm(
    add, x, *, mean_axes=(-1,), axes=(-1,), exponent=2.0, repeats_sub=False, returned=None
):
    values = {"mean": add("ReduceMean", x, mean_axes)}
    centered = values["centered"] = add("Sub", x, values["mean"])
    values["variance"] = add("ReduceMean", add("Pow", centered, exponent), axes)
    values["root"] = add("Sqrt", add("Add", values["variance"], 0.01))
    numerator = add("Sub", x, values["mean"]) if repeats_sub else centered
    y = add("Add", add("Mul", add("Div", numerator, values["root"]), SCALE), BIAS)
    return (y, values[returned]) if returned else y


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repeats_sub": True},
        {"mean_axes": [2], "axes": [2]},
        {"mean_axes": [1, 2], "axes": [2, 1]},
    ],
    ids=str,
)
def test_decomposed_layer_norm_is_one_primitive(options, device):
    model = assert_matches_onnxruntime(
        device, lambda add, x: build_layer_norm(add, x, **options), TOKENS
    )
    assert list_primitives(model) == ["Normalization"]


@pytest.mark.parametrize(
    "options",
    [
        {"mean_axes": [1], "axes": [1]},
        {"axes": [1]},
        {"mean_axes": [1]},
        {"exponent": 4.0},
        *({"returned": name} for name in ("mean", "centered", "variance", "root")),
    ],
    ids=str,
)
def test_near_miss_of_layer_norm_keeps_its_mean_and_result(options):
    model = assert_matches_onnxruntime(
        "cpu", lambda add, x: build_layer_norm(add, x, **options), TOKENS
    )
    assert "Reduction" in list_primitives(model)


@pytest.mark.parametrize("form", ["torchscript", "dynamo", "mindspore", "power"])
def test_decomposed_rms_norm_is_one_primitive(form, device):
    def build(add, x):
        x = add("Cast", x, to=FLOAT32)
        square = add("Mul", x, x) if form == "mindspore" else add("Pow", x, 2.0)
        total = add("Add", add("ReduceMean", square, [2 if form == "dynamo" else -1]), 0.01)
        if form == "torchscript":
            y = add("Mul", x, add("Div", 1.0, add("Sqrt", total)))
            return add("Mul", SCALE, add("Cast", y, to=FLOAT32))
        factor = (
            add("Pow", total, -0.5) if form == "power" else add("Reciprocal", add("Sqrt", total))
        )
        return add("Mul", add("Mul", x, factor), SCALE.reshape(1, 1, -1))

    assert list_primitives(assert_matches_onnxruntime(device, build, TOKENS)) == ["Normalization"]


@pytest.mark.parametrize("keepdims", [0, 1])
def test_division_by_rms_of_another_value_or_without_keepdims_is_not_fused(keepdims):
    def build(add, x):
        mean_square = add("ReduceMean", add("Mul", x, x), [-1], keepdims=keepdims)
        numerator = add("Neg", x) if keepdims else x
        return add("Div", numerator, add("Sqrt", add("Add", mean_square, 0.01)))

    model = assert_matches_onnxruntime("cpu", build, TOKENS[0])
    assert "Normalization" not in list_primitives(model)


def build_group_norm(add, x, *, grouped=(0, 4, -1), shape=None, gain=1, affine_shape=(8, 1, 1)):
    x = add("Conv", x, make_integers(8, 8, 1, 1))
    ones, zeros = np.full(grouped[1], gain, "f4"), np.zeros(grouped[1], "f4")
    y = add("InstanceNormalization", add("Reshape", x, grouped), ones, zeros, epsilon=0.5)
    y = add("Reshape", y, shape or add("Shape", x))
    y = add("Add", add("Mul", y, SCALE[:8].reshape(affine_shape)), BIAS[:8].reshape(affine_shape))
    return add("Transpose", add("Mul", y, add("Sigmoid", y)), perm=(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("options", "last_primitive"),
    [
        ({}, "GroupNorm"),
        ({"shape": (2, 8, 3, 8)}, "GroupNorm"),
        ({"affine_shape": (8,)}, "Elementwise"),
        ({"gain": 2}, "Elementwise"),
        ({"grouped": (0, 3, -1)}, "Elementwise"),
        ({"grouped": (1, 4, -1)}, "Elementwise"),
        ({"shape": (2, 8, 8, 3)}, "Elementwise"),
    ],
    ids=str,
)
def test_decomposed_group_norm_is_fused_only_if_it_is_one(options, last_primitive, device):
    model = assert_matches_onnxruntime(
        device, lambda add, x: build_group_norm(add, x, **options), make_integers(2, 8, 3, 8)
    )
    if device != "cpu":
        assert list_primitives(model)[-1] == last_primitive


def build_gelu(add, x, *, function, order, half=0.5):
    if function == "erf":
        y = add("Erf", add("Div", x, math.sqrt(2)))
    else:
        cube = add("Pow", x, 3.0) if function == "tanh-pow" else add("Mul", x, add("Mul", x, x))
        polynomial = add("Add", x, add("Mul", 0.044715, cube))
        y = add("Tanh", add("Mul", math.sqrt(2 / math.pi), polynomial))
    factors = {"x": x, "h": half, "f": add("Add", y, 1.0)}
    first, second, third = (factors[name] for name in order)
    return add("Mul", third, add("Mul", first, second))


@pytest.mark.parametrize("order", ["xfh", "hfx", "xhf"])
@pytest.mark.parametrize("function", ["erf", "tanh-pow", "tanh-mul"])
@pytest.mark.parametrize("half", [0.5, 0.51])
def test_decomposed_gelu_is_one_instruction_only_with_exact_constants(function, order, half):
    model = assert_matches_onnxruntime(
        "cpu", lambda add, x: build_gelu(add, x, function=function, order=order, half=half), TOKENS
    )
    instruction_counts = [len(x.instructions) for x in get_plan(model).primitives]
    assert (instruction_counts == [1]) == (half == 0.5)


def build_hardswish(add, x):
    return add("Div", add("Mul", x, add("Clip", add("Add", x, 3.0), 0.0, 6.0)), 6.0)


ACTIVATIONS = {
    Activation.LEAKY_RELU: lambda add, x: add("LeakyRelu", x, alpha=0.2),
    Activation.SILU: lambda add, x: add("Mul", x, add("Sigmoid", x)),
    Activation.GELU_ERF: lambda add, x: build_gelu(add, x, function="erf", order="xhf"),
    Activation.GELU_APPROXIMATE: lambda add, x: build_gelu(
        add, x, function="tanh-pow", order="xhf"
    ),
    Activation.HARDSWISH: build_hardswish,
}


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)
def test_decomposed_activation_is_fused_into_matmul(activation):
    def build(add, x):
        return ACTIVATIONS[activation](add, add("MatMul", x, make_integers(8, 16) / 4))

    model = assert_matches_onnxruntime("cuda", build, make_integers(5, 8), precision="fp16")
    assert get_plan(model).primitives[-1].activation == activation


def build_attention(add, q, k, v, keep, *, form):
    k = add("Transpose", k, perm=(0, 1, 3, 2))
    if form in ("torchscript", "dynamo"):
        factor = [32**-0.25]
        if form == "torchscript":
            head_size = add("Cast", add("Slice", add("Shape", q), [-1], [9]), to=FLOAT32)
            factor = add("Sqrt", add("Div", [1.0], add("Sqrt", head_size)))
        scores = add("MatMul", add("Mul", q, factor), add("Mul", k, factor))
        weights = add("Softmax", add("Add", scores, add("Where", keep, 0.0, -math.inf)))
        return add("MatMul", add("Where", add("IsNaN", weights), 0.0, weights), v)
    scores = add("Div", add("MatMul", q, k), add("Sqrt", 32.0))
    if form == "masked_fill":
        scores = add("Where", add("Not", keep), -4.0, scores)
    else:
        scores = add("Add", add("Where", keep, scores, -1e9), make_integers(9))
    weights = add("Softmax", add("Cast", scores, to=FLOAT32), axis=2 if form == "other_axis" else 3)
    return add("MatMul", add("Cast", weights, to=FLOAT32), v)


def make_attention_inputs(head_size):
    keep = make_integers(2, 1, 5, 9) >= 0
    keep[1, 0, 2] = False
    lengths = enumerate([5, 9, 9])
    return *(make_integers(2, 2, n, head_size, seed=seed) / 2 for seed, n in lengths), keep


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [32, 12])
@pytest.mark.parametrize("form", ["torchscript", "dynamo", "masked_fill", "gpt2", "other_axis"])
def test_exported_attention_is_fused_or_decomposed(form, head_size):
    model = assert_matches_onnxruntime(
        "cuda",
        lambda *arguments: build_attention(*arguments, form=form),
        *make_attention_inputs(head_size),
        atol=3e-3,
        precision="fp16",
    )
    names = list_primitives(model)
    if head_size == 32 and form != "other_axis":
        assert names[-5:] == [*["Repack"] * 3, "Attention", "Elementwise"]
        assert len(names) <= 6
    else:
        assert "Attention" not in names


@pytest.mark.gpu
def test_attention_with_nan_guard_zeroes_row_of_nan_query_and_keeps_nan_of_values():
    q, k, v, keep = make_attention_inputs(32)
    q[0, 0, 1, 0] = v[1, 1, 4, 7] = np.nan
    graph = build_graph(
        lambda *arguments: build_attention(*arguments, form="dynamo"), q, k, v, keep
    )
    actual = to_numpy(create_model(graph, "cuda", precision="fp16")(q, k, v, keep))
    assert not actual[0, 0, 1].any()
    assert np.isnan(actual[1, 1, :, 7]).all()
    np.testing.assert_allclose(actual, create_model(graph)(q, k, v, keep), atol=3e-3)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)
def test_activation_after_depthwise_convolution_is_fused_only_on_cuda(activation, device):
    def build(add, x):
        x = add("Transpose", x, perm=(0, 3, 1, 2))
        y = add("Conv", x, make_integers(8, 1, 3, 3) / 4, group=8, pads=(1, 1, 1, 1))
        return add("Transpose", ACTIVATIONS[activation](add, y), perm=(0, 2, 3, 1))

    model = assert_matches_onnxruntime(device, build, make_integers(2, 5, 6, 8))
    assert list_primitives(model) == (
        ["Pooling", "Elementwise"] if device == "cpu" else ["Pooling"]
    )


@pytest.mark.gpu
def test_clamp_after_activation_of_depthwise_convolution_is_applied_last():
    def build(add, x):
        y = add("LeakyRelu", add("Conv", x, make_integers(8, 1, 3, 3), group=8), alpha=0.5)
        return add("Max", y, -2.0)

    assert_matches_onnxruntime("cuda", build, make_integers(2, 8, 5, 6), tolerance=0)
