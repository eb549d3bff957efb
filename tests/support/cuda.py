"""Helpers for tests of the CUDA runner."""

import itertools
from types import SimpleNamespace

import numpy as np

from gpuweights.backends.cuda.launchers.dispatch import create_launches
from gpuweights.backends.cuda.launchers.launch import LaunchContext

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


class Properties(SimpleNamespace):
    """A `DeviceProperties` of a GPU that need not be present."""

    __hash__ = object.__hash__


H100 = Properties(capability=90, processor_count=132, shared_memory_bytes=227 << 10)


def make_integers(*shape, seed=0, bound=3):
    """Return small integers as float32. Every precision holds them, and their sums, exactly."""
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(-bound, bound + 1, shape).astype("f4")


def get_plan(model, shapes=None):
    return model.get_plan(tuple(shapes or [spec.shape for spec in model.inputs]))


def list_launches(model, shapes=None):
    """Return the launches of one call of `model` on an H100."""
    context = LaunchContext(H100, lambda view: 0, int, int)
    primitives = get_plan(model, shapes).primitives
    return list(itertools.chain(*(create_launches(primitive, context) for primitive in primitives)))


def list_kernel_names(model):
    return [launch.spec.name for launch in list_launches(model)]
