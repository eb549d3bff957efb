"""`Model.outputs` gives a size only if it is the same for all valid inputs."""

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.compiler import shape_inference
from gpuweights.compiler.dynamic_axes import AXIS_RULES
from gpuweights.compiler.lowering.operators import OPERATORS
from gpuweights.core.tensor_info import TensorSpec
from tests.support.graphs import build_graph, create_model

SPEC = TensorSpec("x", (None, 4, None))
SAMPLE_SHAPES = [(3, 4, 40), (2, 4, 1200), (30, 4, 6)]


def ones(*shape):
    return np.ones(shape, "f4")


def get_size(add, x, axis):
    return add("Gather", add("Shape", x), [axis])


def concat(add, *values):
    return add("Concat", *values, axis=0)


def build_head_split(add, x):
    """Merge the two dynamic axes and restore them, as exported attention layers do."""
    tokens = add("Reshape", add("Transpose", x, perm=[0, 2, 1]), [-1, 4])
    shape = concat(add, get_size(add, x, 0), get_size(add, x, 2), [2], [-1])
    return add("Reshape", add("MatMul", tokens, ones(4, 6)), shape)


def build_attention(add, x):
    keys = add("Transpose", x, perm=[0, 2, 1])
    return add("FusedAttention", x, keys, add("Slice", x, [0], [1], [0]))


# In these, a size is the same for two large samples, but not for all inputs.
CLAMPED_CASES = {
    "slice": (lambda add, x: add("Slice", x, [0], [100], [2]), (None, 4, None)),
    "slice_from_end": (lambda add, x: add("Slice", x, [-20], [2**62], [2]), (None, 4, None)),
    "slice_past_samples": (lambda add, x: add("Slice", x, [999], [2**62], [2]), (None, 4, None)),
    "slice_batch_step": (lambda add, x: add("Slice", x, [0], [2**62], [0], [2]), (None, 4, None)),
    "pool_large_stride": (
        lambda add, x: add("MaxPool", x, kernel_shape=[1], strides=[1000]),
        (None, 4, None),
    ),
    "minimum_of_size": (
        lambda add, x: add("Expand", 1.0, add("Min", get_size(add, x, 2), [50])),
        (None,),
    ),
    "quotient_of_size": (
        lambda add, x: add("Tile", ones(3), add("Div", get_size(add, x, 2), [1000])),
        (None,),
    ),
    "padding_from_batch_size": (
        lambda add, x: add("Pad", ones(3), concat(add, [0], add("Div", get_size(add, x, 0), [11]))),
        (None,),
    ),
    "sliced_constant": (
        lambda add, x: add("Slice", ones(10, 3), [0], get_size(add, x, 2)),
        (None, 3),
    ),
    "element_of_sliced_constant": (
        lambda add, x: add(
            "Expand",
            1.0,
            add("Gather", add("Slice", np.arange(10), [0], get_size(add, x, 2)), [-1]),
        ),
        (None,),
    ),
}
# In these, a size is static although the operator's input has dynamic axes.
STATIC_CASES = {
    "static_slice": (lambda add, x: add("Slice", x, [1], [100], [1]), (None, 3, None)),
    "conv": (lambda add, x: add("Conv", x, ones(5, 4, 3)), (None, 5, None)),
    "global_pool": (lambda add, x: add("GlobalMaxPool", x), (None, 4, 1)),
    "reduce": (lambda add, x: add("ReduceSum", x, [0, -1], keepdims=0), (4,)),
    "arg_max": (lambda add, x: add("ArgMax", x, axis=2), (None, 4, 1)),
    "broadcast": (lambda add, x: add("Add", x, ones(2, 1, 1, 1)), (2, None, 4, None)),
    "gram_matrix": (lambda add, x: add("MatMul", x, add("MatrixTranspose", x)), (None, 4, 4)),
    "vector_product": (lambda add, x: add("MatMul", ones(4), x), (None, None)),
    "attention": (build_attention, (None, 4, None)),
    "flatten": (lambda add, x: add("Flatten", add("ReduceMax", x, [2])), (None, 4)),
    "reshape_copy": (lambda add, x: add("Reshape", add("ReduceMax", x, [2]), [0, -1]), (None, 4)),
    "reshape_cancel": (build_head_split, (None, None, 2, 3)),
    "reshape_product": (
        lambda add, x: add(
            "Reshape", x, concat(add, add("Mul", get_size(add, x, 0), get_size(add, x, 2)), [-1])
        ),
        (None, 4),
    ),
    "static_size": (lambda add, x: add("Expand", 1.0, add("Mul", get_size(add, x, 1), [2])), (8,)),
    "shape": (lambda add, x: add("Shape", x), (3,)),
    "unsqueeze": (lambda add, x: add("Unsqueeze", x, [1, -1]), (None, 1, 4, None, 1)),
    "squeeze": (lambda add, x: add("Squeeze", add("ReduceMin", x, [0]), [0]), (4, None)),
    "concat": (lambda add, x: add("Concat", x, x, axis=1), (None, 8, None)),
    "gather": (lambda add, x: add("Gather", x, [[0, 1]], axis=2), (None, 4, 1, 2)),
    "pad": (lambda add, x: add("Pad", x, [0, 1, 2, 0, 1, 0]), (None, 6, None)),
    "tile": (lambda add, x: add("Tile", x, [1, 2, 3]), (None, 8, None)),
    "split": (lambda add, x: add("Split", x, [1, 3], axis=1, outputs="ab")[1], (None, 3, None)),
    "resize": (
        lambda add, x: add("Resize", x, "", "", concat(add, get_size(add, x, 0), [4, 9])),
        (None, 4, 9),
    ),
}
CASES = CLAMPED_CASES | STATIC_CASES


@pytest.mark.parametrize("name", CASES)
def test_output_axis_is_static_exactly_if_all_inputs_agree(name):
    build, expected = CASES[name]
    model = create_model(build_graph(build, SPEC))
    assert model.outputs[0].shape == expected
    actual_shapes = [model.get_plan([shape]).outputs[0].shape for shape in SAMPLE_SHAPES]
    sizes_by_axis = map(set, zip(*actual_shapes, strict=True))
    assert tuple(sizes.pop() if len(sizes) == 1 else None for sizes in sizes_by_axis) == expected


def test_outputs_for_static_inputs_gives_all_sizes():
    model = create_model(build_graph(CLAMPED_CASES["slice"][0], SPEC))
    for size, expected in ((40, 40), (120, 100)):
        (spec,) = model.outputs_for([TensorSpec("x", (2, 4, size))])
        assert spec.shape == (2, 4, expected)


def test_every_operator_has_an_axis_rule():
    assert AXIS_RULES.keys() == OPERATORS.keys()


@pytest.fixture
def lowered_shapes(monkeypatch):
    """The input shapes of each lowering that shape inference performs."""
    calls, lower_graph = [], shape_inference.lower_graph

    def record_call(builder, graph, shapes):
        calls.append(shapes)
        return lower_graph(builder, graph, shapes)

    monkeypatch.setattr(shape_inference, "lower_graph", record_call)
    return calls


def test_outputs_and_repr_lower_the_graph_once(lowered_shapes):
    model = create_model(build_graph(lambda add, x: add("Relu", x, output="y"), SPEC))
    assert repr(model) == "<Model on cpu: x0 (any, 4, any) -> y (any, 4, any)>"
    assert model.outputs[0].dtype == np.float32
    assert len(lowered_shapes) == 1


def test_rejected_sample_is_replaced_by_a_smaller_one(lowered_shapes):
    def build(add, x):
        positions = add("Slice", ones(4, 77), [0], get_size(add, x, 2), [1])
        return add("Add", x, positions)

    assert create_model(build_graph(build, SPEC)).outputs[0].shape == (None, 4, None)
    assert len(lowered_shapes) == 2


def test_outputs_for_invalid_shape_raises_mismatch_error():
    model = create_model(build_graph(lambda add, x: add("Conv", x, ones(5, 4, 3)), SPEC))
    with pytest.raises(gw.MismatchError, match="smaller than the window"):
        model.outputs_for([TensorSpec("x", (None, 4, 2))])


def test_reshape_to_dynamic_size_times_zero_claims_no_size():
    def build(add, x):
        return add("Reshape", x, concat(add, add("Mul", get_size(add, x, 1), [0]), [-1]))

    model = create_model(build_graph(build, TensorSpec("x", (2, None))))
    assert model(ones(2, 8)).shape == (2, 8)
    assert model.outputs[0].shape[1] is None


def test_outputs_tries_sample_that_divides_by_three():
    graph = build_graph(lambda add, x: add("Reshape", x, [-1, 3]), TensorSpec("x", (1, None)))
    assert create_model(graph).outputs[0].shape == (None, 3)


def test_repr_names_outputs_if_every_sample_is_rejected():
    graph = build_graph(lambda add, x: add("Reshape", x, [-1, 11]), TensorSpec("x", (1, None)))
    model = create_model(graph)
    assert repr(model).endswith(f"-> {model.output_names[0]}>")
