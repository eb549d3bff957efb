"""Calls of a CUDA model: streams, devices, and the caller's memory."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.tools.demo import load_sample_digits
from tests.support.assertions import assert_close, to_numpy
from tests.support.cuda import make_integers
from tests.support.environment import DEMO, import_or_skip
from tests.support.graphs import build_graph, create_model
from tests.support.inputs import make_random_array

LENET, DIGITS = DEMO / "lenet5.wts", load_sample_digits()[0]
PROBABILITIES = np.load(DEMO / "digits.npz")["pytorch_probabilities"]


def test_warm_call_is_one_graph_launch_without_waits(simulator):
    import cupy

    model, x = gw.load_model(LENET, arch="lenet5-max", device="cuda"), cupy.asarray(DIGITS[:2])
    model(x)
    simulator.counts.clear()
    result = model(x)
    assert +simulator.counts == {"graph_launches": 1}
    assert_close(result, PROBABILITIES[:2], 1e-5)


@pytest.mark.parametrize(("has_runtime_indices", "wait_count"), [(False, 0), (True, 1)])
def test_integer_call_waits_only_for_runtime_indices(has_runtime_indices, wait_count, simulator):
    import cupy

    def build(add, x):
        indices = x if has_runtime_indices else add("Slice", [2, 0, 1, 0, 0], [0], [5], [0], [2])
        gathered = add("Gather", add("Div", add("Mul", x, 2**40), x), indices)
        return gathered, add("ArgMax", add("Cast", x, to=np.dtype("int8")))

    x = cupy.asarray(values := np.array([1, 2, -1]))
    model = create_model(build_graph(build, values), "cuda")
    model(x)
    simulator.counts.clear()
    gathered, index = model(x)
    assert (simulator.counts["graph_launches"], simulator.counts["waits"]) == (1, wait_count)
    assert (to_numpy(gathered).tolist(), to_numpy(index).tolist()) == ([2**40] * 3, [1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "model_dtype"), [("i8", "i8"), ("u4", "i8"), ("?", "u8"), ("i8", "i2"), ("?", "?")]
)
def test_integer_input_on_the_gpu_is_converted_as_astype_does(dtype, model_dtype):
    import cupy

    values = (np.arange(-6, 7) * (2**59 + 12345)).astype(dtype)
    if not np.can_cast(dtype, model_dtype):  # A value that is out of range would be an error.
        values = values.astype(model_dtype).astype(dtype)
    expected = values.astype(model_dtype)
    graph = build_graph(lambda add, x: (add("Max", x, x), x), expected[:6])
    model, x = create_model(graph, "cuda"), cupy.asarray(values)
    for selection in np.s_[:6], np.s_[1:7], np.s_[11::-2]:  # Aligned, misaligned and strided.
        for actual in model(x[selection]):
            np.testing.assert_array_equal(to_numpy(actual), expected[selection], strict=True)


def test_threads_on_two_devices_get_results_on_their_own(simulator):
    def run_on_device(index):
        model = gw.load_model(LENET, arch="lenet5-max", device=f"cuda:{index}")
        results = [model(DIGITS[n : n + 1]) for n in range(4)]
        assert {result.device.id for result in results} == {index}
        return np.concatenate([to_numpy(result) for result in results])

    with ThreadPoolExecutor(2) as pool:
        for actual in pool.map(run_on_device, [0, 1, 1, 0]):
            assert_close(actual, PROBABILITIES[:4], 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f2", "f8", "?"])
def test_strided_dlpack_input_of_another_dtype_is_converted(dtype):
    import cupy

    class DlpackArray:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = np.arange(12).reshape(3, 4).astype(dtype)
    model = create_model(build_graph(lambda add, x: add("Neg", x), make_random_array(4, 3)), "cuda")
    assert_close(model(DlpackArray(cupy.asarray(x).T)), -x.T.astype("f4"), 0)


def build_two_layers(add, x):
    return add("MatMul", add("Relu", add("MatMul", x, make_integers(8, 8))), make_integers(8, 4))


def get_two_layers_result(x):
    return np.maximum(x @ make_integers(8, 8), 0) @ make_integers(8, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_queued_calls_keep_their_own_inputs_and_results(precision):
    import cupy

    inputs = [make_integers(5, 8, seed=seed) for seed in range(6)]
    model = create_model(build_graph(build_two_layers, inputs[0]), "cuda", precision=precision)
    arrays = [cupy.asarray(x) for x in inputs]
    arrays[2] = inputs[2]
    arrays[4] = cupy.asarray(np.append(np.float32(0), inputs[4]))[1:].reshape(5, 8)  # Misaligned.
    for result, x in zip([model(array) for array in arrays], inputs, strict=True):
        assert_close(result, get_two_layers_result(x), 0)


@pytest.mark.gpu
def test_output_that_is_an_input_or_repeated_is_a_new_array():
    import cupy

    def build(add, x):
        return x, (negated := add("Neg", x)), negated

    x = cupy.asarray(values := make_random_array(3, 4))
    results = create_model(build_graph(build, values), "cuda")(x)
    assert len({array.data.ptr for array in (x, *results)}) == 4
    for actual, expected in zip(results, (values, -values, -values), strict=True):
        assert_close(actual, expected, 0)


@pytest.mark.parametrize("is_torch", [False, True])
def test_producer_cannot_overwrite_input_before_model_reads_it(is_torch, simulator, monkeypatch):
    import cupy

    producer, x = cupy.cuda.Stream(non_blocking=True), cupy.asarray(values := make_integers(5, 8))

    class Tensor:
        __dlpack__, __dlpack_device__ = (
            staticmethod(x.__dlpack__),
            staticmethod(x.__dlpack_device__),
        )
        detach = resolve_conj = resolve_neg = lambda self: self

    if is_torch:
        cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=producer.ptr))
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda))
    result = create_model(build_graph(build_two_layers, values), "cuda")(Tensor())
    x.data.memset_async(0, x.nbytes, producer)
    producer.synchronize()
    assert_close(result, get_two_layers_result(values), 0)


@pytest.mark.gpu
def test_pytorch_side_stream_is_ordered_both_ways():
    torch = import_or_skip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a real GPU")
    values = make_integers(1 << 20, 8)
    model = create_model(build_graph(build_two_layers, values), "cuda")
    source, expected = torch.from_numpy(values).cuda(), get_two_layers_result(values)
    torch.cuda.synchronize()
    for _ in range(3):
        torch.cuda._sleep(20_000_000)  # Delays the default stream, on which the model runs.
        with torch.cuda.stream(torch.cuda.Stream()):
            result = model(x := source.clone())
            x.zero_()
        assert_close(result, expected, 0)


@pytest.mark.gpu
def test_first_calls_survive_synchronization_in_another_thread():
    import cupy

    is_done = threading.Event()

    def synchronize_repeatedly():
        while not is_done.wait(1e-4):
            cupy.cuda.runtime.deviceSynchronize()

    with ThreadPoolExecutor(1) as pool:
        synchronizer = pool.submit(synchronize_repeatedly)
        try:
            for rows in range(1, 20):
                x = make_integers(rows, 8)
                result = create_model(build_graph(build_two_layers, x), "cuda")(x)
                assert_close(result, get_two_layers_result(x), 0)
        finally:
            is_done.set()
    synchronizer.result()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "value"), [("i8", 2**31), ("i8", -(2**40)), ("u8", 2**64 - 1)])
def test_gpu_input_outside_range_of_model_dtype_raises_mismatch_error(dtype, value):
    import cupy

    model = create_model(build_graph(lambda add, x: add("Neg", x), np.zeros(2, "i4")), "cuda")
    x = cupy.asarray(np.array([7, value, 2**31 - 1, 0], dtype))
    np.testing.assert_array_equal(to_numpy(model(x[::2])), [-7, 1 - 2**31])
    with pytest.raises(gw.MismatchError, match=f"holds {value}, which is out of range for int32"):
        model(x[1::2])
