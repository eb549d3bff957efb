"""Batch splitting reorders a plan and shrinks its arena, but does not change its results."""

import numpy as np
import pytest

from gpuweights.plan.primitives import Convolution, Pooling
from tests.support.graphs import build_graph, create_model
from tests.support.inputs import make_random_array


def build_network(add, x):
    y = add("Conv", x, make_random_array(24, 2, 3, 3), pads=(1,) * 4)
    y = add("Add", add("Conv", y, make_random_array(24, 24, 1, 1)), y)
    return add("MaxPool", y, kernel_shape=(2, 2), strides=(4, 4))


def create_models(build, x):
    graph = build_graph(build, x)
    return [create_model(graph, threads=2, disabled_passes=p) for p in ((), ["split_batches"])]


def list_batch_sizes(model, x):
    primitives = model.get_plan([x.shape]).primitives
    return [p.x.shape[-4] for p in primitives if isinstance(p, Convolution | Pooling)]


@pytest.mark.parametrize(("batch_size", "expected"), [(3, [1] * 9), (19, [2] * 27 + [1] * 3)])
def test_large_layers_run_in_micro_batches(batch_size, expected, guard_pages):
    x = make_random_array(batch_size, 2, 64, 66)
    split, unsplit = create_models(build_network, x)
    assert list_batch_sizes(split, x) == expected
    assert split.get_plan([x.shape]).arena_bytes < unsplit.get_plan([x.shape]).arena_bytes / 2
    np.testing.assert_array_equal(split(x), unsplit(x))


def test_small_layers_are_not_split():
    x = make_random_array(3, 2, 20, 20)
    assert list_batch_sizes(create_models(build_network, x)[0], x) == [3, 3, 3]


def test_layers_that_mix_images_are_not_split(guard_pages):
    def build(add, x):
        y = add("Conv", x, make_random_array(8, 2, 1, 1))
        return add("Conv", add("Slice", y, [-1], [-99], [0], [-1]), make_random_array(8, 8, 1, 1))

    x = make_random_array(3, 2, 64, 66)
    split, unsplit = create_models(build, x)
    assert list_batch_sizes(split, x) == [3, 3]
    np.testing.assert_array_equal(split(x), unsplit(x))
