"""Kernels, tiles and fusions on irregular shapes, against ONNX Runtime."""

import math
import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpuweights.backends.cpu import winograd
from tests.support.assertions import to_numpy
from tests.support.graphs import assert_matches_onnxruntime, build_graph, create_model
from tests.support.inputs import make_random_array

# The input is copied to channels-last order, and the result back from it.
TWO_CONVOLUTIONS = ["Elementwise", "Convolution", "Convolution", "Elementwise"]


def list_primitive_types(model):
    plan = model.get_plan(tuple(spec.shape for spec in model.inputs))
    return [type(primitive).__name__ for primitive in plan.primitives]


def make_pair_strategy(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 20), st.integers(1, 70), st.integers(1, 3)),
    image=make_pair_strategy(5, 12),
    kernel=make_pair_strategy(1, 3),
    strides=make_pair_strategy(1, 3),
    dilations=make_pair_strategy(1, 2),
    pads=st.tuples(*[st.integers(0, 3)] * 4),
    transposed=st.booleans(),
)
def test_convolution_with_random_window_matches_onnxruntime(
    device, guard_pages, sizes, image, kernel, strides, dilations, pads, transposed
):
    batch, channels, out_channels, groups = sizes
    if transposed:
        out_channels, pads = out_channels % 7 + 1, [pad % 3 for pad in pads]
    shape = (groups * channels, out_channels) if transposed else (groups * out_channels, channels)
    weights = make_random_array(*shape, *kernel), make_random_array(groups * out_channels)
    options = {"strides": strides, "dilations": dilations, "pads": pads, "group": groups}
    op_type = "ConvTranspose" if transposed else "Conv"
    x = make_random_array(batch, groups * channels, *image)
    assert_matches_onnxruntime(device, lambda add, x: add(op_type, x, *weights, **options), x)


@given(
    op_type=st.sampled_from(["MaxPool", "AveragePool", "Conv"]),
    channels=st.sampled_from([1, 3, 16, 20, 67]),
    image=make_pair_strategy(5, 14),
    kernel=make_pair_strategy(1, 4) | st.sampled_from([(2, 2), (3, 3)]),
    strides=make_pair_strategy(1, 3),
    pads=st.tuples(*[st.integers(0, 2)] * 4),
    ceil_mode=st.integers(0, 1),
    dilation=st.integers(1, 2),
)
def test_pooling_and_depthwise_with_random_window_match_onnxruntime(
    device, guard_pages, op_type, channels, image, kernel, strides, pads, ceil_mode, dilation
):
    pads = [pad % size for pad, size in zip(pads, kernel * 2, strict=True)]
    assume(dilation == 1 or max(kernel) < 4)
    options = {
        "strides": strides,
        "pads": pads,
        "kernel_shape": kernel,
        "dilations": (dilation, dilation),
    }
    if op_type == "Conv":
        options["group"] = channels
    # With a stride above the kernel size, ONNX's shape inference disagrees with ONNX Runtime.
    elif dilation == 1 and not any(pads) and all(map(operator.ge, kernel, strides)):
        options["ceil_mode"] = ceil_mode
    weights = (
        [make_random_array(channels, 1, *kernel), make_random_array(channels)]
        if op_type == "Conv"
        else []
    )
    x = make_random_array(2, channels, *image)
    assert_matches_onnxruntime(
        device, lambda add, x: add("Clip", add(op_type, x, *weights, **options), -1.0, 1.5), x
    )


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("shape", "out_channels", "pads"),
    [
        ((1, 64, 45, 67), 64, (1, 1, 1, 1)),
        ((2, 32, 23, 30), 80, (0, 2, 1, 0)),
        ((1, 256, 14, 13), 208, (1, 1, 1, 1)),
        ((1, 144, 8, 8), 128, (1, 1, 1, 1)),
        ((1, 1100, 3, 4), 1100, (1, 1, 1, 1)),
    ],
)
def test_residual_block_fuses_into_two_convolutions(
    shape, out_channels, pads, threads, guard_pages
):
    def build(add, x):
        y = add("Conv", x, make_random_array(out_channels, shape[1], 3, 3), pads=pads)
        statistics = [make_random_array(out_channels, seed=n) for n in range(3)]
        y = add(
            "Relu",
            add("BatchNormalization", y, *statistics, 1 + make_random_array(out_channels) ** 2),
        )
        z = add(
            "Conv",
            y,
            make_random_array(out_channels, out_channels, 3, 3) / 30,
            make_random_array(out_channels),
            pads=(1,) * 4,
        )
        return add("Relu", add("Add", y, z))

    model = assert_matches_onnxruntime(
        "cpu", build, make_random_array(*shape), atol=1e-3, threads=threads
    )
    assert list_primitive_types(model) == TWO_CONVOLUTIONS


@pytest.mark.parametrize("batch", [3, 19])
def test_split_batch_matches_onnxruntime(batch):
    def build(add, x):
        y = add("Conv", x, make_random_array(16, 2, 3, 3), pads=(1,) * 4)
        z = add(
            "Conv",
            add("Conv", y, make_random_array(16, 1, 3, 3), pads=(1,) * 4, group=16),
            make_random_array(16, 8, 1, 1),
            group=2,
        )
        reversed_batch = add("Slice", z, [-1], [-99], [0], [-1])
        pooled = add("MaxPool", add("Add", z, y), kernel_shape=(2, 2))
        return y, pooled, add("Relu", add("Conv", reversed_batch, make_random_array(4, 16, 1, 1)))

    assert_matches_onnxruntime("cpu", build, make_random_array(batch, 2, 47, 50), atol=3e-4)
    assert_matches_onnxruntime(
        "cpu", lambda add, x: build(add, x)[:2], make_random_array(batch, 2, 47, 50), atol=3e-4
    )


def test_winograd_falls_back_to_direct_convolution_over_memory_limit(monkeypatch):
    monkeypatch.setattr(winograd, "MAX_FILTER_BYTES", 1000)
    model = assert_matches_onnxruntime(
        "cpu",
        lambda add, x: add("Conv", x, make_random_array(64, 64, 3, 3) / 24),
        make_random_array(1, 64, 30, 30),
    )
    assert not model._backend._winograd._filters


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 2100), (2100, 37)),
        ((3, 70), (70, 130)),
        ((250, 19), (19, 250)),
        ((9, 900), (900, 33)),
        ((2, 3, 17, 9), (2, 3, 9, 70)),
        ((2, 1, 5, 8), (3, 8, 4)),
        ((7,), (2, 7, 3)),
    ],
)
def test_matmul_with_computed_or_constant_operand_matches_onnxruntime(
    a_shape, b_shape, device, guard_pages
):
    def build(add, x, y):
        return add("MatMul", x, y), add(
            "Add", add("MatMul", x, make_random_array(*b_shape)), make_random_array(b_shape[-1])
        )

    assert_matches_onnxruntime(
        device,
        build,
        make_random_array(*a_shape),
        make_random_array(*b_shape, seed=1),
        atol=5e-6 * math.sqrt(b_shape[-2]),
    )


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 40, 3, 33), (2, 4, 70, 50)])
@pytest.mark.parametrize("axes", [[1], [2, 3], [0, 2], [3], [0, 1, 2, 3]])
def test_reductions_and_norms_in_either_memory_order_match_onnxruntime(
    shape, axes, device, guard_pages
):
    def build(add, x):
        results = []
        for y in (x, add("MaxPool", x, kernel_shape=(1, 1))):
            results += [
                add(op_type, y, axes, keepdims=0) for op_type in ("ReduceMax", "ReduceSumSquare")
            ]
            results += [
                add(op_type, y, axis=axes[0]) for op_type in ("Softmax", "LogSoftmax", "ArgMin")
            ]
            results.append(
                add(
                    "InstanceNormalization",
                    y,
                    make_random_array(shape[1]),
                    make_random_array(shape[1]),
                )
            )
            results.append(
                add("LayerNormalization", y, make_random_array(*shape[axes[0] :]), axis=axes[0])
            )
        return results

    assert_matches_onnxruntime(device, build, make_random_array(*shape) + 3)


def test_concat_of_convolutions_needs_no_copy(device):
    def build(add, x):
        parts = (
            add("Relu", add("Conv", x, make_random_array(n, 16, k, k), pads=(k // 2,) * 4))
            for n, k in ((5, 1), (16, 3))
        )
        return add("Concat", *parts, axis=1)

    model = assert_matches_onnxruntime(device, build, make_random_array(2, 16, 19, 17))
    input_copy = "Repack" if model._backend.operand_storage else "Elementwise"
    assert list_primitive_types(model) == [input_copy, *TWO_CONVOLUTIONS[1:]]


NODE_BUILDERS = [
    lambda add, x, y: add("Transpose", x, perm=(0, 2, 3, 1)),
    lambda add, x, y: add("Transpose", x, perm=(0, 1, 3, 2)),
    lambda add, x, y: add("Slice", x, [-1], [-99], [2], [-1]),
    lambda add, x, y: add("Reshape", add("Flatten", x), [2, 9, 9, 9]),
    lambda add, x, y: add("Slice", add("Concat", x, y, axis=1), [4], [13], [1]),
    lambda add, x, y: add("Pad", x, [0, 1, -1, 2, 0, -1, 1, -2]),
    lambda add, x, y: add("Expand", add("ReduceMean", x, [2]), add("Shape", y)),
    lambda add, x, y: add("Gather", x, [3, 1, 1, 0, -1, 8, 2, 2, 5], axis=3),
    lambda add, x, y: add("Conv", x, make_random_array(9, 9, 1, 1) / 3),
    lambda add, x, y: add(
        "AveragePool", x, kernel_shape=(3, 3), pads=(1,) * 4, count_include_pad=1
    ),
    lambda add, x, y: add("MatMul", add("Tanh", x), y),
    lambda add, x, y: add("Where", add("Less", x, 0.123), y, x),
    lambda add, x, y: add("Mul", x, make_random_array(9, 1, 1)),
    lambda add, x, y: add("Softmax", x, axis=1),
    *(
        lambda add, x, y, op_type=op_type: add(op_type, x)
        for op_type in ("Relu", "Sigmoid", "Gelu", "HardSwish")
    ),
    *(
        lambda add, x, y, op_type=op_type: add(op_type, x, y)
        for op_type in ("Add", "Add", "Sub", "Max")
    ),
]


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(NODE_BUILDERS), st.integers(1, 3), st.integers(1, 3)),
        min_size=2,
        max_size=9,
    )
)
def test_random_graph_with_fusion_and_memory_reuse_matches_onnxruntime(device, nodes):
    def build(add, x, y):
        values = [x, add("Neg", y), y]
        for add_node, first, second in nodes:
            values.append(add_node(add, values[-first], values[-second]))
        return values[-1], add("Add", values[-1], values[len(values) // 2])

    assert_matches_onnxruntime(
        device,
        build,
        make_random_array(2, 9, 9, 9),
        make_random_array(2, 9, 9, 9, seed=1),
        tolerance=2e-4,
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_reaches_only_its_own_output(value, device):
    def build(add, x):
        y = add("Relu", add("Conv", x, abs(make_random_array(16, 16, 3, 3)), pads=(1,) * 4))
        return add("ReduceMax", add("MaxPool", y, kernel_shape=(2, 2)), [1, 2, 3], keepdims=0)

    x = make_random_array(2, 16, 24, 24)
    x[1, 3, 5, 7] = value
    result = to_numpy(create_model(build_graph(build, x), device)(x))
    assert np.isfinite(result).tolist() == [True, False]
