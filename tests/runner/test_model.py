"""The documented behavior of `load_model` and `Model`, on the tutorial networks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.runner import plan_cache
from gpuweights.tools.demo import load_sample_digits
from tests.support import wts_text
from tests.support.assertions import assert_close, to_numpy
from tests.support.environment import DEMO, get_shared_path
from tests.support.inputs import make_random_array
from tests.support.mat_files import encode_mat, make_cell

LENET = DEMO / "lenet5.wts"
DIGITS = load_sample_digits()[0]
PROBABILITIES = np.load(DEMO / "digits.npz")["pytorch_probabilities"]


@pytest.fixture(scope="module")
def lenet(device):
    return gw.load_model(LENET, arch="lenet5-max", device=device)


def test_tutorial_lenet_matches_published_output(device):
    path = get_shared_path("wts/public/lenet5_seed1234.wts")
    expected = np.load(get_shared_path("wts/public/lenet5_seed1234_expected.npz"))
    model = gw.load_model(path, arch="lenet5-avg", device=device)
    assert_close(model(expected["input"])[0], expected["published_prob"], 1e-5)
    for pooling in ("avg", "max"):
        model = gw.load_model(path, arch=f"lenet5-{pooling}", device=device, outputs="fc3")
        assert_close(model(expected["random_input"]), expected[f"random_logits_{pooling}"], 1e-5)


def test_trained_lenet_matches_reference_logits_and_labels(device):
    path = get_shared_path("wts/public/lenet5_trained.wts")
    expected = np.load(get_shared_path("wts/public/lenet5_trained_expected.npz"))
    model = gw.load_model(path, arch="lenet5-max", device=device, outputs="fc3")
    logits = to_numpy(model(expected["digits_input"]))
    assert_close(logits, expected["digits_logits"], 1e-5)
    assert (logits.argmax(1) == expected["digits_labels"]).all()


def test_tutorial_mlp_matches_published_output(device):
    model = gw.load_model(get_shared_path("wts/public/mlp_tensorrtx.wts"), device=device)
    assert_close(model(np.array([[12.0]])), [[23.96147]], 1e-6)


def test_mlp_infers_its_sizes_from_the_weights(device):
    weight, bias, x = make_random_array(5, 37), make_random_array(5), make_random_array(3, 37)
    text = wts_text.encode_wts({"linear.weight": weight, "linear.bias": bias})
    assert_close(gw.load_model(text, device=device)(x), x @ weight.T + bias, 1e-5)


@pytest.mark.parametrize("batch_size", [0, 1, 7])
def test_call_accepts_any_batch_size(batch_size, lenet):
    assert_close(lenet(DIGITS[:batch_size]), PROBABILITIES[:batch_size], 1e-5)


def test_call_accepts_any_memory_order_and_float_dtype(lenet):
    for x in (np.asfortranarray(DIGITS[:3]), DIGITS[:3].astype(">f8"), DIGITS[:3].tolist()):
        assert_close(lenet(data=x), PROBABILITIES[:3], 1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integer_array_for_float_input_is_type_error(dtype, lenet):
    pixels = np.ones((2, 1, 32, 32), dtype)
    for argument in (pixels, list(pixels)):
        with pytest.raises(TypeError, match=f"'data' is float32, but got an array of {dtype}"):
            lenet(argument)


def test_python_integers_and_booleans_are_accepted_for_float_input(device):
    text = wts_text.encode_wts(
        {"linear.weight": np.array([2, 3], "f4"), "linear.bias": np.ones(1, "f4")}
    )
    model = gw.load_model(text, device=device)
    assert to_numpy(model([[10, 100]])).tolist() == [[321]]
    assert to_numpy(model(np.array([[False, True]]))).tolist() == [[4]]


def test_model_arch_is_given_or_inferred_name(lenet):
    mlp = wts_text.encode_wts(
        {"linear.weight": make_random_array(2), "linear.bias": make_random_array(1)}
    )
    graph = encode_mat({"layers": make_cell([{"type": "relu"}])}, "v5")
    assert lenet.arch == "lenet5-max"
    assert (gw.load_model(mlp).arch, gw.load_model(graph).arch) == ("mlp", None)


def test_cpu_computes_bf16_in_fp32():
    model = gw.load_model(LENET, arch="lenet5-max", precision="bf16")
    assert model.precision == "fp32"
    np.testing.assert_allclose(model(DIGITS[:3]), PROBABILITIES[:3], atol=1e-5)


def test_later_call_does_not_overwrite_earlier_result(lenet):
    x = DIGITS[:2].copy()
    first = lenet(x)
    x[:] = DIGITS[2:4]
    assert_close(lenet(x), PROBABILITIES[2:4], 1e-5)
    assert_close(first, PROBABILITIES[:2], 1e-5)


def test_concurrent_calls_give_independent_results(lenet):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: to_numpy(lenet(DIGITS[n : n + 1])), range(24)))
    assert_close(np.concatenate(results), PROBABILITIES[:24], 1e-5)


def test_plan_cache_evicts_least_recently_used_plan(monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_CACHED_PLANS", 1)
    model = gw.load_model(LENET, arch="lenet5-max")

    def get_plan(batch_size):
        return model.get_plan([(batch_size, 1, 32, 32)])

    first, second = get_plan(1), get_plan(2)
    model(DIGITS[:1])
    get_plan(3)
    assert get_plan(1) is first
    assert get_plan(2) is not second


def test_nan_input_propagates_to_its_own_row_only(lenet):
    x = DIGITS[:2].copy()
    x[0, 0, 9, 9] = np.nan
    assert np.isnan(to_numpy(lenet(x))).tolist() == [[True] * 10, [False] * 10]


def test_intermediate_layers_as_outputs_match_direct_convolution(device):
    model = gw.load_model(LENET, arch="lenet5-max", device=device, outputs=["relu1", "conv1"])
    assert [spec.shape for spec in model.outputs] == [(None, 6, 28, 28)] * 2
    weights = dict(wts_text.decode_wts(LENET.read_bytes()))
    windows = np.lib.stride_tricks.sliding_window_view(DIGITS[:2, 0], (5, 5), (1, 2))
    expected = np.einsum("nhwij,oij->nohw", windows, weights["conv1.weight"].reshape(6, 5, 5))
    expected += weights["conv1.bias"][:, None, None]
    rectified, convolved = model(DIGITS[:2])
    assert_close(convolved, expected, 1e-5)
    assert_close(rectified, np.maximum(expected, 0), 1e-5)


def test_load_model_unknown_architecture_or_layer_raises():
    with pytest.raises(gw.MismatchError, match="lenet5-avg and lenet5-max"):
        gw.load_model(LENET)
    with pytest.raises(gw.MismatchError, match="no known architecture"):
        gw.load_model(b"1\nw 1 00000000\n")
    with pytest.raises(KeyError, match=r"did you mean .{1,2}conv"):
        gw.load_model(LENET, arch="lenet5-max", outputs=["conv3"])


def test_call_with_invalid_input_or_low_limit_raises(lenet):
    with pytest.raises(ValueError, match=r"\(any, 1, 32, 32\)"):
        lenet(make_random_array(1, 1, 28, 28))
    with pytest.raises(TypeError, match="takes data"):
        lenet(image=DIGITS)
    with pytest.raises(TypeError, match="real numbers"):
        lenet(DIGITS * 1j)
    with pytest.raises(gw.LimitError, match="plan_bytes"):
        gw.load_model(LENET, arch="lenet5-max", limits=gw.Limits(plan_bytes=1000))(DIGITS)


@pytest.mark.gpu
def test_strided_gpu_input_on_caller_stream_gives_correct_result():
    import cupy

    model = gw.load_model(LENET, arch="lenet5-max", device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        assert_close(model(cupy.asarray(DIGITS[:6].astype("f8"))[::-2]), PROBABILITIES[5::-2], 1e-5)


def test_input_on_another_gpu_raises_device_error(simulator):
    x = gw.load(wts_text.encode_wts({"x": make_random_array(1024)}), device="cuda:1")["x"].reshape(
        1, 1, 32, 32
    )
    with pytest.raises(gw.DeviceError, match="cuda:1"):
        gw.load_model(LENET, arch="lenet5-max", device="cuda:0")(x)
