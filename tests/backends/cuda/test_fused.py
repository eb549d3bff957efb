"""Attention, normalization, pooling and 16-bit storage on CUDA, against ONNX Runtime."""

import numpy as np
import pytest

from gpuweights.backends.cuda import runtime
from gpuweights.plan.views import Storage
from tests.support.assertions import assert_close, to_numpy
from tests.support.cuda import get_plan, list_kernel_names, make_integers
from tests.support.graphs import assert_matches_onnxruntime, build_graph, create_model
from tests.support.inputs import make_random_array

pytestmark = pytest.mark.gpu
FLOAT_MIN = np.finfo("f4").min


def build_attention(add, q, k, v, mask=None, scale=0.2):
    q, k, v = (add("Transpose", x, perm=(0, 2, 1, 3)) for x in (q, k, v))
    scores = add("Mul", add("MatMul", q, add("Transpose", k, perm=(0, 1, 3, 2))), scale)
    scores = add("Add", scores, mask) if mask else scores
    result = add("MatMul", add("Softmax", scores, axis=-1), v)
    return add("Transpose", result, perm=(0, 2, 1, 3))


def make_attention_inputs(head_size, query_count=70, key_count=77):
    counts = query_count, key_count, key_count
    return [make_integers(2, n, 2, head_size, seed=seed) / 2 for seed, n in enumerate(counts)]


@pytest.mark.parametrize(
    ("head_size", "precision", "atol"),
    [(40, "fp16", 2e-3), (64, "bf16", 1e-2), (160, "fp16", 2e-3)],
)
def test_attention_is_one_kernel(head_size, precision, atol):
    inputs = make_attention_inputs(head_size)
    model = assert_matches_onnxruntime(
        "cuda", build_attention, *inputs, atol=atol, precision=precision
    )
    if runtime.select_gpu(None).capability in (80, 90):
        assert list_kernel_names(model) == [*["repack"] * 3, "attend"]


@pytest.mark.parametrize("kind", ["padding", "causal", "reverse-causal", "whole-row"])
def test_attention_with_mask_matches_onnxruntime(kind):
    queries, keys = np.arange(70)[:, None], np.arange(77)
    mask = {
        "padding": np.where(keys < [[[[50]]], [[[70]]]], 0, -10_000),
        "causal": np.where(keys <= queries, 0, -np.inf),
        "reverse-causal": np.where(keys >= queries, 0, -np.inf),
        "whole-row": np.where((queries == 5) | (keys % 3 == 0), FLOAT_MIN, 0),
    }[kind].astype("f4")
    inputs = *make_attention_inputs(32), mask
    model = assert_matches_onnxruntime(
        "cuda", build_attention, *inputs, atol=2e-3, precision="fp16"
    )
    assert "attend" in list_kernel_names(model)


def test_attention_keeps_nan_in_its_row():
    q, k, v = make_attention_inputs(32)
    q[1, 3, 0, 7] = np.nan
    model = create_model(build_graph(build_attention, q, k, v), "cuda", precision="fp16")
    expected = np.zeros(q.shape, bool)
    expected[1, 3, 0] = True
    np.testing.assert_array_equal(np.isnan(to_numpy(model(q, k, v))), expected)


@pytest.mark.parametrize(("head_size", "scale"), [(12, 0.2), (32, -0.2)])
def test_unsupported_attention_is_decomposed(head_size, scale):
    def build(add, q, k, v):
        return build_attention(add, q, k, v, scale=scale)

    inputs = make_attention_inputs(head_size, 5, 9)
    model = assert_matches_onnxruntime("cuda", build, *inputs, atol=2e-3, precision="fp16")
    assert "attend" not in list_kernel_names(model)


def test_attention_with_returned_weights_is_not_fused():
    def build(add, q, k, v):
        weights = add("Softmax", add("MatMul", q, k))
        return add("MatMul", weights, v), weights

    inputs = make_integers(5, 8), make_integers(8, 9), make_integers(9, 8)
    assert_matches_onnxruntime("cuda", build, *inputs, atol=5e-3, precision="fp16")


def test_matmuls_of_one_input_are_one_launch():
    def build(add, x):
        q, k, v = (
            add("Add", add("MatMul", x, make_integers(16, 64, seed=n) / 8), make_integers(64) / n)
            for n in (1, 2, 4)
        )
        return build_attention(add, *(add("Reshape", y, [1, 9, 2, 32]) for y in (q, k, v)))

    model = assert_matches_onnxruntime(
        "cuda", build, make_integers(1, 9, 16), atol=1e-2, precision="fp16"
    )
    assert list_kernel_names(model) == ["repack", "multiply", "attend"]


@pytest.mark.parametrize("length", [8, 264, 768, 30])
def test_layer_norm_of_16_bit_rows_matches_onnxruntime(length):
    def build(add, x):
        y = add("Add", add("MatMul", x, make_integers(8, length)), np.full(length, 900, "f4"))
        return add(
            "LayerNormalization", y, make_random_array(length), make_random_array(length, seed=1)
        )

    model = assert_matches_onnxruntime(
        "cuda", build, make_integers(7, 8), atol=2e-4, precision="fp16"
    )
    assert get_plan(model).primitives[-1].x.storage is Storage.FLOAT16


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("channels", "groups"), [(40, 4), (24, 8), (32, 2)])
def test_group_norm_with_silu_is_one_kernel(channels, groups, precision):
    def build(add, x):
        y = add("Conv", x, make_integers(channels, 8, 1, 1), np.full(channels, 50, "f4"))
        affine = make_random_array(channels), make_random_array(channels, seed=1)
        y = add("GroupNormalization", y, *affine, num_groups=groups)
        return add("Transpose", add("Mul", y, add("Sigmoid", y)), perm=(0, 2, 3, 1))

    model = assert_matches_onnxruntime(
        "cuda", build, make_integers(2, 8, 5, 7), atol=2e-4, precision=precision
    )
    assert list_kernel_names(model)[-2:] == ["multiply", "normalize_groups"]


@pytest.mark.parametrize(
    ("operator", "size", "stride"),
    [("MaxPool", 3, 2), ("AveragePool", 4, 1), ("Conv", 3, 1), ("Conv", 3, 2), ("Conv", 5, 1)],
)
def test_pooling_of_16_bit_channels_matches_onnxruntime(operator, size, stride, monkeypatch):
    monkeypatch.setattr(runtime.select_gpu(None), "processor_count", 1)  # So that rows are shared.

    def build(add, x):
        y = add("Conv", x, make_integers(24, 8, 1, 1, bound=1))
        window = {"strides": (stride, 1), "pads": (1, 0, 1, 1), "kernel_shape": (size, size)}
        if operator == "Conv":
            y = add("Conv", y, make_integers(24, 1, size, size), group=24, **window)
        else:
            y = add(operator, y, **window)
        return add("Neg", y)

    tolerance = 1e-3 if operator == "AveragePool" else 0
    assert_matches_onnxruntime(
        "cuda", build, make_integers(4, 8, 33, 19), tolerance=tolerance, precision="fp16"
    )


def test_squares_masks_and_integers_are_not_stored_in_16_bits():
    def build(add, x, ids):
        y = add("MatMul", x, make_integers(8, 16) * 100)
        squares = add("ReduceSum", add("Mul", y, y), [1])
        return squares, add("Add", ids, 4097), add("Softmax", add("Add", y, -1e9))

    assert_matches_onnxruntime("cuda", build, make_integers(5, 8), np.arange(5), precision="fp16")


def test_integer_input_cast_to_float_is_converted_for_tensor_cores():
    def build(add, ids):
        values = add("Cast", add("Add", ids, 1), to=np.dtype("f4"))
        return add("MatMul", values, make_integers(8, 3))

    assert_matches_onnxruntime(
        "cuda", build, np.arange(16).reshape(2, 8), tolerance=0, precision="fp16"
    )


def test_in_place_primitive_does_not_overwrite_narrower_input():
    def build(add, x):
        y = add("Relu", add("MatMul", x, make_integers(8, 640)))
        return add("Neg", add("Gather", add("Neg", y), [2, 0, 1, 1]))

    assert_matches_onnxruntime("cuda", build, make_integers(4, 8), tolerance=0, precision="fp16")


def test_reduction_and_resize_of_16_bit_values_are_exact():
    def build(add, x):
        y = add("Conv", x, make_integers(16, 8, 1, 1))
        return add("GlobalMaxPool", y), add("Resize", y, "", [1.0, 1.0, 2.0, 2.0])

    model = assert_matches_onnxruntime(
        "cuda", build, make_integers(2, 8, 3, 5), tolerance=0, precision="fp16"
    )
    assert not get_plan(model).has_runtime_checks


def test_fp16_overflow_gives_infinity():
    x, w = np.full((1, 8), 200, "f4"), np.full((8, 8), 200, "f4")
    graph = build_graph(lambda add, x: add("MatMul", add("MatMul", x, w), w), x)
    assert_close(create_model(graph, "cuda", precision="fp16")(x), np.full((1, 8), np.inf))
    assert_close(create_model(graph, "cuda", precision="bf16")(x), x @ w @ w, 1e-2)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_embedding_table_is_stored_in_16_bits_if_only_gather_reads_it(precision):
    def build(add, indices):
        embedding, returned = add("Transpose", table.T.copy()), add("Identity", table)
        row = add("Gather", embedding, add("Shape", indices))
        normalized = add("LayerNormalization", np.tile(np.float32([1, -1]), 20), row, epsilon=0.0)
        gathered = add("Gather", embedding, indices), add("Gather", returned, indices)
        return *gathered, normalized, returned

    # In 16 bits, each value rounds to the integer below it.
    integers = abs(make_integers(130, 40, bound=50)) + 1
    table, indices = integers + np.float32(2**-13), np.array([129, 0, -7])
    rounded = table if precision == "fp32" else integers
    model = create_model(build_graph(build, indices), "cuda", precision=precision)
    expected = rounded[indices], table[indices], rounded[3:4] * np.tile([1, -1], 20), table
    for actual, values in zip(model(indices), expected, strict=True):
        assert_close(actual, values, 0)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_where_and_cast_read_and_write_operands_of_tensor_cores(precision):
    def build(add, x, mask):
        y = add("MatMul", x, make_integers(8, 16))
        masked = add("MatMul", add("Where", mask, y, 2.0), make_integers(16, 8, bound=1))
        return masked, add("Cast", add("Neg", y), to=np.dtype("int16")), add("Less", y, 1.0)

    x, mask = make_integers(5, 8), make_integers(5, 16) > 0
    assert_matches_onnxruntime("cuda", build, x, mask, tolerance=0, precision=precision)
