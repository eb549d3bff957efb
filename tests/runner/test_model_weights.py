"""How often and when a model's weights are read, when it is loaded or exported."""

import io
import weakref
from collections import Counter

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.backends import factory
from gpuweights.compiler import weight_planning
from gpuweights.core.tensor_info import TensorSpec
from gpuweights.loading.options import LoadOptions
from gpuweights.loading.weight_file import WeightFile
from gpuweights.runner.model_source import ModelSource
from gpuweights.runner.weights import FileWeights
from tests.support.assertions import assert_close
from tests.support.environment import DEMO, import_or_skip, run_python
from tests.support.graphs import build_graph
from tests.support.inputs import make_random_array

LENET = DEMO / "lenet5.wts"
LARGE_WEIGHTS = ["fc1.weight", "fc2.weight"]


@pytest.fixture
def reads(monkeypatch):
    """Each large weight that is read to the host, and how many earlier ones are still alive."""
    records, references, get_item = [], [], FileWeights.__getitem__

    def record_read(self, name):
        array = get_item(self, name)
        if array.size > 4096:
            array = array.copy()
            records.append((name, sum(reference() is not None for reference in references)))
            references.append(weakref.ref(array))
        return array

    monkeypatch.setattr(FileWeights, "__getitem__", record_read)
    return records


def load_graph(build, x, tensors, device="cpu"):
    """Return the model of `build`, whose weights are `tensors` in a file."""
    gw.save(tensors, output := io.BytesIO(), format="safetensors")
    graph = build_graph(build, x)
    with WeightFile(output.getvalue(), LoadOptions(), None) as file:
        weights = FileWeights(file, {name: array.shape for name, array in tensors.items()}, graph)
        source = ModelSource(graph, weights, file.info, {}, "test")
        return gw.Model(source, factory.resolve_device(device))


def test_cpu_reads_each_large_weight_once_and_holds_one_at_a_time(reads):
    gw.load_model(LENET, arch="lenet5-max")
    assert reads == [(name, 0) for name in LARGE_WEIGHTS]


def test_gpu_reads_no_large_filter_to_the_host(reads, simulator):
    gw.load_model(LENET, arch="lenet5-max", device="cuda")
    assert reads == []


def test_cast_weights_are_read_once_and_rounded(reads, device):
    def build(add, x):
        rounded = add("Cast", add("Cast", "w", to=np.dtype("f2")), to=np.dtype("f4"))
        return add("Add", add("MatMul", x, add("Transpose", rounded)), 1.0)

    x, weights = make_random_array(3, 70), make_random_array(90, 70).astype("f8")
    actual = load_graph(build, x, {"w": weights}, device)(x)
    assert_close(actual, x @ weights.astype("f2").astype("f8").T + 1, 1e-5)
    assert reads == [("w", 0)]


def test_large_constants_are_usable_after_the_file_is_closed(device):
    def build(add, indices):
        return add("Gather", "integers", indices), add("Gather", "floats", indices)

    indices = np.array([4999, 7])
    tensors = {"integers": np.arange(5000) * 3, "floats": np.arange(5000, dtype="f4") / 2}
    graph_input = TensorSpec("indices", (None,), indices.dtype)
    integers, floats = load_graph(build, graph_input, tensors, device)(indices)
    assert (integers.tolist(), floats.tolist()) == ([14997, 21], [2499.5, 3.5])


def test_folded_weights_in_several_weight_plans_are_all_packed(reads, monkeypatch, device):
    def build(add, x):
        for name in "abc":
            x = add("MatMul", x, add("Neg", name))
        return x

    monkeypatch.setattr(weight_planning, "_MAX_RETAINED_BYTES", 0)
    x = make_random_array(2, 70)
    tensors = {name: make_random_array(70, 70, seed=ord(name)) / 8 for name in "abc"}
    actual = load_graph(build, x, tensors, device)(x)
    assert_close(actual, -x @ tensors["a"] @ tensors["b"] @ tensors["c"], 1e-5)
    assert reads == [(name, 0) for name in "abc"]


def test_export_reads_each_large_weight_once(reads):
    import_or_skip("onnx")
    gw.convert(LENET, io.BytesIO(), format="onnx", arch="lenet5-max")
    assert Counter(name for name, _ in reads) == Counter(LARGE_WEIGHTS)


def test_export_imports_no_execution_backend():
    import_or_skip("onnx")
    code = """
import io, sys, gpuweights as gw
gw.convert(sys.argv[1], io.BytesIO(), format="onnx", arch="lenet5-max")
assert "gpuweights.compiler.pipeline" in sys.modules
assert not {"gpuweights.backends.cpu", "gpuweights.backends.cuda"} & sys.modules.keys()
"""
    run_python(code, str(LENET))
