"""Casts, fusion and memory reuse respect the storage type and the item size of each buffer."""

import math

import numpy as np
import pytest

from gpuweights.compiler.pipeline import OPTIMIZATION_PASSES
from gpuweights.compiler.plan_passes.alias_concat import alias_concat
from gpuweights.plan.primitives import Convolution, Elementwise, Window
from gpuweights.plan.views import Buffer, Storage, View, get_storage
from tests.support.cuda import make_integers
from tests.support.graphs import build_graph, create_model, to_numpy_list


def cast(add, x, dtype):
    return add("Cast", x, to=np.dtype(dtype))


def assert_results(device, build, inputs, expected_outputs):
    """Compare the results exactly, with and without the optimization passes."""
    for disabled_passes in ((), OPTIMIZATION_PASSES):
        model = create_model(build_graph(build, *inputs), device, disabled_passes=disabled_passes)
        for actual, expected in zip(to_numpy_list(model(*inputs)), expected_outputs, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "int64"])
def test_cast_to_float32_converts_values_for_float_only_primitives(dtype, device):
    def build(add, x):
        return (values := cast(add, x, "float32")), add("MatMul", values, make_integers(8, 3))

    x = make_integers(5, 8).astype(dtype)
    assert_results(device, build, [x], [x.astype("f4"), x.astype("f4") @ make_integers(8, 3)])


def test_fuse_elementwise_keeps_conversion_between_types(device):
    def build(add, x, large):
        truncated = cast(add, cast(add, add("Mul", x, 0.75), "int32"), "float32")
        wrapped = add("Div", cast(add, add("Mul", large, large), "int8"), np.int8(3))
        halved = add("Mul", cast(add, add("Sub", large, 2**40), "float32"), 0.5)
        return add("Add", truncated, 0.5), wrapped, halved

    x = make_integers(40, bound=50)
    large = 2**40 + np.arange(40)
    expected = [
        np.trunc(x * 0.75) + 0.5,
        np.trunc((large * large).astype("int8") / 3).astype("int8"),
        np.arange(40, dtype="f4") / 2,
    ]
    assert_results(device, build, (x, large), expected)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "int64", "float16"])
def test_fuse_epilogues_does_not_write_floats_into_buffer_of_another_type(dtype, device):
    def build(add, x):
        y = add("Relu", add("MatMul", x, make_integers(8, 16)))
        parts = [cast(add, add("MatMul", x, make_integers(8, size)), dtype) for size in (4, 12)]
        return cast(add, y, dtype), add("Concat", *parts, axis=1)

    x = make_integers(5, 8)
    concatenated = np.hstack([x @ make_integers(8, size) for size in (4, 12)])
    expected = np.maximum(x @ make_integers(8, 16), 0), concatenated
    assert_results(device, build, [x], [values.astype(dtype) for values in expected])


@pytest.mark.parametrize("dtype", ["bool", "int32"])
def test_fuse_epilogues_does_not_read_integers_as_residual(dtype, device):
    def build(add, x, addend):
        return add("Add", add("MatMul", x, make_integers(8, 16)), addend)

    x, addend = make_integers(5, 8), make_integers(5, 16).astype(dtype)
    assert_results(device, build, (x, addend), [x @ make_integers(8, 16) + addend.astype("f4")])


@pytest.mark.parametrize("dtypes", [("int8", "int64"), ("bool", "float32"), ("float32", "int64")])
def test_memory_planning_does_not_widen_in_place(dtypes, device):
    source, target = dtypes
    x = make_integers(5000).astype(source)
    assert_results(device, lambda add, x: cast(add, x, target), [x], [x.astype(target)])


@pytest.mark.parametrize(
    ("source", "target", "is_in_place"),
    [("int32", "float32", True), ("int64", "float32", False), ("int16", "int32", False)],
)
def test_memory_planning_reuses_operand_only_for_equal_item_size(source, target, is_in_place):
    """Narrowing in place would be a race between threads, which a result need not show."""
    x = np.zeros(5000, source)
    plan = create_model(build_graph(lambda add, x: cast(add, x, target), x)).get_plan((x.shape,))
    offsets = [plan.offsets[view.buffer] for view in (*plan.inputs, *plan.outputs)]
    assert (offsets[0] == offsets[1]) == is_in_place


@pytest.mark.parametrize(("dtype", "step_count"), [("float32", 1), ("int32", 2)])
def test_alias_concat_redirects_convolution_only_into_floats(dtype, step_count):
    def create_view(shape, dtype):
        buffer = Buffer(math.prod(shape), get_storage(np.dtype(dtype)))
        return View.contiguous(buffer, shape, np.dtype(dtype))

    x, y = create_view((1, 5, 1, 1, 8), "float32"), create_view((1, 5, 4), "float32")
    concatenated = create_view((1, 5, 16), dtype)
    convolution = Convolution(x, y, Window(), filters=create_view((1, 1, 8, 4), "float32"))
    copy = Elementwise(y, concatenated.slice_axis(2, 12, 4), (), Storage.FLOAT32)
    assert len(alias_concat([("a", convolution), ("b", copy)], [concatenated])) == step_count


@pytest.mark.gpu
def test_float32_mask_added_to_fp16_product_stays_finite():
    x, weights = np.ones((4, 16), "f4"), np.ones((16, 16), "f4")
    mask = np.full((4, 16), -1e9, "f4")

    def build(add, x, mask):
        return add("ReduceMin", add("Add", add("MatMul", x, weights), mask), [1])

    model = create_model(build_graph(build, x, mask), "cuda", precision="fp16")
    np.testing.assert_array_equal(model(x, mask).get(), np.full((4, 1), -1e9, "f4"))
