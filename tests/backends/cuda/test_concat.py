"""Concatenation without copies, and resizing in one launch, against ONNX Runtime."""

from random import Random

import numpy as np
import pytest

from tests.support.assertions import assert_close
from tests.support.cuda import get_plan, list_kernel_names, list_launches, make_integers
from tests.support.graphs import assert_matches_onnxruntime, build_graph, create_model

pytestmark = pytest.mark.gpu
IMAGE = make_integers(2, 8, 4, 6, bound=1)


def add_conv(add, x, channels, out_channels, seed=0):
    """Add a 3x3 convolution whose results are small integers, which every precision holds."""
    weights = make_integers(out_channels, channels, 3, 3, seed=seed, bound=1)
    return add("Clip", add("Conv", x, weights, pads=(1, 1, 1, 1)), -2.0, 2.0)


def add_max_pool(add, x):
    return add("MaxPool", x, kernel_shape=(3, 3), pads=(1, 1, 1, 1))


def build_c2f(add, x):
    parts = list(add("Split", add_conv(add, x, 8, 16), [8, 8], outputs=[None, None], axis=1))
    for seed in (1, 2):
        parts.append(add("Add", parts[-1], add_conv(add, parts[-1], 8, 8, seed)))
    return add("Concat", *parts, axis=1), 32


def build_sppf(add, x):
    parts = [add_conv(add, x, 8, 8)]
    for _ in range(3):
        parts.append(add_max_pool(add, parts[-1]))
    return add("Concat", *parts, axis=1), 32


def build_nested_dense_block(add, x):
    y = add_conv(add, x, 8, 8)
    for channels in (8, 16, 24):
        y = add("Concat", y, add_conv(add, add("Relu", y), channels, 8), axis=1)
    return y, 32


def build_flat_dense_block(add, x):
    parts = [add_conv(add, x, 8, 8)]
    for channels in (8, 16, 24):
        parts.append(add_conv(add, add("Relu", add("Concat", *parts, axis=1)), channels, 8))
    return add("Concat", *parts, axis=1), 32


def build_unet(add, x):
    skip = add_conv(add, x, 8, 8)
    y = add_conv(add, add("MaxPool", skip, kernel_shape=(2, 2), strides=(2, 2)), 8, 16)
    return add("Concat", add("Resize", y, "", [1.0, 1.0, 2.0, 2.0]), skip, axis=1), 24


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    "build_block",
    [build_c2f, build_sppf, build_nested_dense_block, build_flat_dense_block, build_unet],
)
def test_concatenation_of_shared_inputs_has_no_copy(build_block, precision):
    def build(add, x):
        return add("Transpose", add_conv(add, *build_block(add, x), 8), perm=(0, 2, 3, 1))

    model = assert_matches_onnxruntime("cuda", build, IMAGE, tolerance=0, precision=precision)
    copies = [
        primitive
        for primitive in get_plan(model).primitives[1:]  # The first converts the input.
        if type(primitive).__name__ == "Repack" or getattr(primitive, "instructions", None) == ()
    ]
    assert not copies


def test_c2f_block_takes_one_launch_for_each_convolution():
    def build(add, x):
        return add("Transpose", add_conv(add, *build_c2f(add, x), 8), perm=(0, 2, 3, 1))

    model = create_model(build_graph(build, IMAGE), "cuda", precision="fp16")
    assert list_kernel_names(model) == ["repack", *["multiply"] * 4]


def test_skip_connection_with_residual_and_group_norm_has_no_copy():
    def build(add, x):
        y = add_conv(add, x, 8, 8)
        skip = add("Add", y, add_conv(add, y, 8, 8))
        y = add(
            "GroupNormalization", skip, make_integers(8), make_integers(8, seed=1), num_groups=2
        )
        y = add("Add", skip, add_conv(add, y, 8, 8))
        y = add("Conv", add("Concat", y, skip, axis=1), make_integers(8, 16, 1, 1) / 8)
        return add("Transpose", y, perm=(0, 2, 3, 1))

    model = assert_matches_onnxruntime("cuda", build, IMAGE, atol=2e-2, precision="fp16")
    assert list_kernel_names(model)[1:] == [
        *["multiply"] * 2,
        "normalize_groups",
        *["multiply"] * 2,
    ]


def test_concatenated_value_is_not_rounded_with_its_neighbor():
    def build(add, x):
        y = add_conv(add, x, 8, 8)
        joined = add("Concat", y, add("Add", y, 70_001.0), add_conv(add, y, 8, 8), axis=1)
        return add("Neg", joined)

    assert_matches_onnxruntime("cuda", build, IMAGE, tolerance=0, precision="fp16")


@pytest.mark.parametrize("graph_seed", range(8))
def test_random_graph_of_concatenations_matches_cpu(graph_seed):
    random = Random(graph_seed)

    def build(add, x):
        values = [(x, 8), (add_conv(add, x, 8, 8), 8)]
        for seed in range(7):
            (y, channels), kind = random.choice(values[-3:]), random.randrange(7)
            if kind < 2:
                parts = random.choices(values, k=random.randint(2, 3))
                y = add("Concat", *(name for name, _ in parts), axis=1)
                channels = sum(count for _, count in parts)
            elif kind == 2:
                y = add("Add", y, add_conv(add, y, channels, channels, seed))
            elif kind == 3:
                y = add_max_pool(add, y)
            elif kind == 4:
                count = random.randint(1, channels)
                y, channels = add("Slice", y, [channels - count], [channels], [1]), count
            elif kind == 5:
                axis = random.choice([0, 2, 3])
                joined = add("Concat", add_max_pool(add, y), y, axis=axis)
                y = add("Slice", joined, [1], [1 + IMAGE.shape[axis]], [axis])
            else:
                y, channels = add_conv(add, y, channels, 8, seed), 8
            values.append((y, channels))
        return values[-1][0], add("Neg", add("Concat", *(name for name, _ in values[-5:]), axis=1))

    graph = build_graph(build, IMAGE)
    model, reference = create_model(graph, "cuda", precision="fp16"), create_model(graph)
    for actual, expected in zip(model(IMAGE), reference(IMAGE), strict=True):
        assert_close(actual, expected, 0)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(2.0, 2.0), (1.0, 0.5)])
def test_resize_is_one_launch_of_16_byte_vectors(mode, scales):
    def build(add, x):
        y = add("Resize", add_conv(add, x, 8, 8), "", [1.0, 1.0, *scales], mode=mode)
        return add("Transpose", add_conv(add, y, 8, 8), perm=(0, 2, 3, 1))

    model = assert_matches_onnxruntime("cuda", build, IMAGE, tolerance=0, precision="fp16")
    specs = [launch.spec for launch in list_launches(model)]
    assert [spec.name for spec in specs] == ["repack", "multiply", "resize", "multiply"]
    assert (
        dict(specs[2].definitions).items() >= {"X": "Half", "Y": "Half", "VECTOR_WIDTH": 8}.items()
    )
    assert not get_plan(model).has_runtime_checks


@pytest.mark.parametrize("scales", [(1, 1, 1.5, 2.5), (1, 2, 3, 1)])
def test_linear_resize_of_contiguous_input_is_one_launch(scales):
    def build(add, x):
        return add("Resize", x, "", np.float32(scales), mode="linear")

    assert len(list_launches(assert_matches_onnxruntime("cuda", build, IMAGE))) == 1
