"""The pass pipeline: what each pass does, and that none changes a model's results."""

import re
from dataclasses import replace

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.compiler import pipeline
from gpuweights.compiler.pipeline import OPTIMIZATION_PASSES
from gpuweights.core.tensor_info import TensorSpec
from gpuweights.graph.ir import Graph, Node
from gpuweights.plan.plan import format_plan
from tests.support.assertions import assert_close
from tests.support.graphs import (
    assert_matches_onnxruntime,
    build_graph,
    create_model,
    to_numpy_list,
)
from tests.support.inputs import make_random_array

IMAGE = make_random_array(2, 16, 5, 7)
TOKENS = make_random_array(2, 5, 16)


def make_weights(*shape, seed=0):
    return make_random_array(*shape, seed=seed) / 4


def build_residual_block(add, x):
    """Conv, batch norm, a residual and Relu; a concatenated Conv; and an elementwise chain."""
    statistics = [make_weights(16, seed=seed) + 2 for seed in range(4)]
    y = add("Conv", x, make_weights(16, 16, 1, 1), make_weights(16), output="conv")
    y = add("BatchNormalization", y, *statistics, output="norm")
    shortcut = add("Conv", x, make_weights(16, 16, 1, 1, seed=1), output="shortcut")
    y = add("Relu", add("Add", y, shortcut, output="sum"), output="relu")
    branch = add("Conv", y, make_weights(8, 16, 1, 1), output="branch")
    y = add("Concat", y, branch, axis=1, output="concat")
    return add("Abs", add("Sub", y, 0.5, output="shift"), output="abs")


def build_attention(add, x):
    q, k, v = (
        add("MatMul", x, make_weights(16, 16, seed=seed), output=name)
        for seed, name in enumerate("qkv")
    )
    q = add("Add", q, make_weights(16), output="biased")
    scores = add("MatMul", q, add("Transpose", k, perm=[0, 2, 1], output="kt"), output="scores")
    probabilities = add("Softmax", add("Mul", scores, 0.25, output="scaled"), output="softmax")
    return add("MatMul", probabilities, v, output="context")


def dump_stages(build, x, device="cpu", **options):
    """Return the text of each stage for the model of `build`, by stage name."""
    stages = {}
    create_model(build_graph(build, x), device, dump=stages.__setitem__, **options)
    return stages


def list_operations(text):
    """Return each operator or primitive in a dump, with its layer if the line names one."""
    matches = re.findall(r"^(?!constant).*? = ([\w.]+)\(.*?(?:  # (.*))?$", text, re.MULTILINE)
    return [" ".join(match).strip() for match in matches]


@pytest.mark.parametrize(
    "disabled_passes",
    [(), *([name] for name in sorted(OPTIMIZATION_PASSES)), OPTIMIZATION_PASSES],
    ids=["none", *sorted(OPTIMIZATION_PASSES), "all"],
)
def test_model_with_disabled_passes_matches_onnxruntime(disabled_passes, device):
    assert_matches_onnxruntime(
        device,
        lambda add, image, tokens: (build_residual_block(add, image), build_attention(add, tokens)),
        IMAGE,
        TOKENS,
        disabled_passes=disabled_passes,
    )


@pytest.mark.parametrize(("build", "x"), [(build_residual_block, IMAGE), (build_attention, TOKENS)])
def test_fused_model_matches_unfused_with_fewer_primitives(build, x, device):
    fused, unfused = (
        create_model(build_graph(build, x), device, precision="fp16", disabled_passes=names)
        for names in ((), OPTIMIZATION_PASSES)
    )
    tolerance = 1e-2 if fused.precision == "fp16" else 1e-5
    (actual,), (expected,) = to_numpy_list(fused(x)), to_numpy_list(unfused(x))
    assert_close(actual, expected, tolerance, atol=tolerance)
    assert len(fused.get_plan([x.shape]).primitives) < len(unfused.get_plan([x.shape]).primitives)


def test_dump_receives_each_stage_in_order_except_disabled_ones():
    stages = dump_stages(build_residual_block, IMAGE, disabled_passes=["split_batches"])
    assert list(stages) == [
        *("input", "eliminate_dead_nodes", "decompose_gemm", "check_support", "fold_constants"),
        *("fuse_normalization", "fuse_gelu", "fold_batch_norm"),
        *("lowering", "fuse_epilogues", "alias_concat", "fuse_elementwise"),
    ]


@pytest.mark.parametrize("name", ["fuse_everything", "check_support"])
def test_disabling_unknown_or_required_pass_raises_value_error(name):
    with pytest.raises(ValueError, match=rf"disabled_passes has \['{name}'\].*fold_batch_norm"):
        dump_stages(build_attention, TOKENS, disabled_passes=[name])


def test_graph_validation_names_the_faulty_pass(monkeypatch):
    def drop_first_node(graph, constants):
        return replace(graph, nodes=graph.nodes[1:])

    monkeypatch.setattr(pipeline, "fold_batch_norm", drop_first_node)
    with pytest.raises(gw.FormatError, match=r"after the pass fold_batch_norm: .* value 'q'"):
        dump_stages(build_attention, TOKENS)


def test_graph_passes_reduce_linear_layer_to_one_node():
    def build(add, x):
        add("Einsum", x, output="dead")
        weights = np.array([[1, 2], [3, 4], [5, 6]], "f4")
        y = add("Gemm", x, weights, np.array([1, 2, 3], "f4"), transB=1, alpha=2.0, output="fc")
        return add("Mul", y, np.array([1, 10, 100], "f4"), output="scaled")

    text = dump_stages(build, make_random_array(4, 2))["fold_batch_norm"]
    assert re.sub(r"fc//MatrixTranspose:\d+", "t", text).splitlines() == [
        "input x0 (4, 2): float32",
        "constant t = gpuweights.MatrixTranspose([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])  # fc",
        "scaled = gpuweights.FusedMatMul(x0, t, [1.0, 20.0, 300.0], [2.0, 20.0, 200.0])  # fc",
        "return scaled",
    ]


def test_fold_batch_norm_keeps_value_that_has_another_use():
    def build(add, x):
        y = add("Conv", x, make_weights(16, 16, 1, 1), output="conv")
        return y, add("Mul", y, 3.0, output="scaled")

    assert list_operations(dump_stages(build, IMAGE)["fold_batch_norm"]) == ["Conv", "Mul"]


def test_cuda_graph_passes_fuse_attention_and_merge_projections(simulator):
    stages = dump_stages(build_attention, TOKENS, "cuda", precision="fp16")
    assert list_operations(stages["merge_matmuls"]) == [
        "gpuweights.FusedMatMul q",
        "Split q",
        "Transpose",
        "gpuweights.FusedAttention",
    ]


def test_format_plan_shows_fused_residual_block():
    model = create_model(build_graph(build_residual_block, IMAGE))
    convolution = "window=Window(output_size=[5, 7]), filters=constant"
    copy = "instructions=[], compute_type=FLOAT32"
    lines = format_plan(model.get_plan([IMAGE.shape])).splitlines()
    assert lines[:6] == [
        "input %0: float32[2, 16, 5, 7]",
        f"%1: float32[2, 5, 7, 16] = Elementwise(x=%0, {copy})  # conv",
        f"%2: float32[1, 70, 16] = Convolution(x=%1, {convolution}, bias=constant)  # conv",
        f"%3: float32[1, 70, 16] = Convolution(x=%1, {convolution}, residual=%2, clamp=[0, inf])"
        "  # shortcut",
        f"%4: float32[2, 16, 5, 7] = Elementwise(x=%3, {copy})  # concat",
        f"%4+16: float32[1, 70, 8] = Convolution(x=%3, {convolution})  # branch",
    ]


def test_unsupported_features_are_listed_in_one_error():
    def build(add, x):
        resized = add("Resize", x, "", [1.0, 1.0, 2.0, 2.0], mode="cubic", output="up")
        shape = add("Einsum", x, output="first")
        return (
            add("Reshape", add("Einsum", resized, output="second"), shape, output="reshape"),
            add("Unsupported", x, description="a custom\nlayer", output="custom"),
        )

    with pytest.raises(gw.UnsupportedError) as error:
        dump_stages(build, IMAGE)
    assert str(error.value) == (
        "test: unsupported operators: Resize with mode=cubic (layer 'up'); Einsum (layer 'first'); "
        "Reshape with input 1 computed at run time (layer 'reshape'); "
        r"a custom\nlayer (layer 'custom')"
    )


@pytest.mark.parametrize(("op_type", "domain"), [("Relu", "com.example"), ("MatrixTranspose", "")])
def test_operator_of_another_domain_is_unsupported(op_type, domain):
    graph = Graph((TensorSpec("x", (2, 2)),), (Node(op_type, ("x",), ("y",), {}, domain),), ("y",))
    with pytest.raises(gw.UnsupportedError, match=f"{op_type} of the domain '{domain}'"):
        create_model(graph)


def test_profile_and_layers_use_layer_field_and_not_value_names():
    def build(add, x):
        y = add("Gemm", x, make_weights(16, 3), make_weights(5, 3), output="a//b")
        return add("Softmax", y, output="a//c")

    model = create_model(build_graph(build, TOKENS[0]), disabled_passes=OPTIMIZATION_PASSES)
    assert list(model.profile(TOKENS[0])) == list(model.layers) == ["a//b", "a//c"]
