"""Programs written for `mindspore_lite`."""

import gc

import numpy as np
import pytest

import gpuweights.lite as mslite
from tests.support.assertions import assert_close
from tests.support.environment import DATA, DEMO, get_shared_path, import_or_skip

MODEL_DIRECTORY = DATA / "mindir" / "dynamic"
EMBEDDED, GRAPH, WEIGHTS = (
    (MODEL_DIRECTORY / name).read_bytes()
    for name in ("dynamic.mindir", "dynamic_graph.mindir", "dynamic_variables/data_0")
)
OTHER_WEIGHTS = (DATA / "mindir/dtypes/dtypes_variables/data_0").read_bytes()
(X,), (Y,), (X7,), (Y7,) = (
    np.load(MODEL_DIRECTORY / f"{n}.npz").values()
    for n in ("inputs", "outputs", "inputs_b7", "outputs_b7")
)
MINDIR = mslite.ModelType.MINDIR
BUILD_ERROR_PREFIX = r"^build_from_buffer failed! Error is Common error code\. .*"


def build_model(model_bytes=GRAPH, weight_bytes=WEIGHTS, model_type=MINDIR, **options):
    (model := mslite.Model()).build_from_buffer(model_bytes, weight_bytes, model_type, **options)
    return model


def test_model_build_resize_and_predict_match_mindspore(device):
    import_or_skip("google.protobuf")
    context = mslite.Context()
    context.target = [{"cpu": "CPU", "cuda": "gpu"}[device]]
    context.cpu.thread_num = 1
    graph, weights = bytes(bytearray(GRAPH)), bytes(bytearray(WEIGHTS))
    model = build_model(graph, weights, context=context)
    del graph, weights
    gc.collect()
    (tensor,) = inputs = model.get_inputs()
    assert (tensor.name, tensor.shape, tensor.element_num, tensor.data_size) == (
        "x",
        [-1, 3, 12, 12],
        0,
        0,
    )
    assert model.get_outputs()[0].shape == [-1, 5]
    model.resize(inputs, [list(X7.shape)])
    assert (tensor.shape, model.get_outputs()[0].data_size) == ([7, 3, 12, 12], 140)
    tensor.set_data_from_numpy(np.asfortranarray(X7))
    first = model.predict(inputs)[0].get_data_to_numpy()
    (second,) = model.predict([X], [mslite.Tensor()])
    assert_close(first, Y7)
    assert_close(second.get_data_to_numpy(), Y)
    assert (second.dtype, second.shape) == (mslite.DataType.FLOAT32, list(Y.shape))


@pytest.mark.parametrize("weights", [None, b"", OTHER_WEIGHTS], ids=["none", "empty", "unrelated"])
def test_build_from_buffer_with_embedded_weights_ignores_weight_bytes(weights):
    assert_close(build_model(EMBEDDED, weights).predict([X])[0].get_data_to_numpy(), Y)


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        (
            {"model_bytes": "x", "model_type": None},
            TypeError,
            "model_bytes must be bytes, but got <class 'str'>",
        ),
        (
            {"model_bytes": b"", "model_type": None},
            RuntimeError,
            "build_from_buffer failed, model_bytes is empty",
        ),
        (
            {"weight_bytes": bytearray(1), "model_type": None},
            TypeError,
            "weight_bytes must be bytes",
        ),
        ({"model_type": None}, TypeError, "model_type must be ModelType"),
        ({"model_type": mslite.ModelType.MINDIR_LITE}, RuntimeError, "model_type should be MINDIR"),
        ({"context": 1, "weight_bytes": None}, TypeError, "context must be Context"),
        ({"config_path": 1, "weight_bytes": None}, TypeError, "config_path must be str"),
        ({"config_dict": 1, "weight_bytes": None}, TypeError, "config_dict must be dict"),
        ({"config_dict": {1: {}}}, TypeError, "config_dict_key must be str"),
        ({"config_dict": {"a": 1}}, TypeError, "config_dict_value must be dict"),
        ({"config_dict": {"a": {1: ""}}}, TypeError, "config_dict_value_key must be str"),
        ({"config_dict": {"a": {"b": 1}}}, TypeError, "config_dict_value_value must be str"),
        ({"config_path": "missing.ini"}, RuntimeError, "config_path does not exist!"),
        (
            {"config_path": str(DEMO / "digits.npz")},
            RuntimeError,
            "load configuration failed! Error is",
        ),
        ({"weight_bytes": None}, RuntimeError, BUILD_ERROR_PREFIX + "separate"),
        ({"weight_bytes": b""}, RuntimeError, BUILD_ERROR_PREFIX + "separate"),
        (
            {"weight_bytes": WEIGHTS[:-64]},
            RuntimeError,
            BUILD_ERROR_PREFIX + "where the graph needs",
        ),
        ({"weight_bytes": WEIGHTS + b"\0"}, RuntimeError, BUILD_ERROR_PREFIX + "another model's"),
        ({"weight_bytes": b"\0" + WEIGHTS[1:]}, RuntimeError, BUILD_ERROR_PREFIX + "header"),
        (
            {
                "model_bytes": b"2\nlinear.weight 1 3f800000\nlinear.bias 1 3f800000\n",
                "weight_bytes": None,
            },
            RuntimeError,
            BUILD_ERROR_PREFIX + r"\.wts file, not MindIR",
        ),
        ({"model_bytes": b"garbage"}, RuntimeError, BUILD_ERROR_PREFIX),
        (
            {"model_bytes": (DATA / "mindir/half/half_encrypted.mindir").read_bytes()},
            RuntimeError,
            BUILD_ERROR_PREFIX + "encrypted",
        ),
        (
            {"model_bytes": (DATA / "mindir/dtypes/multi/dtypes_graph.mindir").read_bytes()},
            RuntimeError,
            BUILD_ERROR_PREFIX + "3 data files",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_build_from_buffer_with_invalid_argument_raises(options, error, pattern):
    with pytest.raises(error, match=pattern):
        build_model(**options)


def test_build_from_file_validates_arguments_and_builds_once():
    model, path = mslite.Model(), str(MODEL_DIRECTORY / "dynamic_graph.mindir")
    assert (model.get_inputs(), model.get_outputs()) == ([], ())
    with pytest.raises(TypeError, match="model_path must be str"):
        model.build_from_file(MODEL_DIRECTORY, MINDIR)
    with pytest.raises(RuntimeError, match="build_from_file failed, model_path does not exist!"):
        model.build_from_file("missing.mindir", MINDIR)
    with pytest.raises(RuntimeError, match=r"build_from_file failed! Error is .*encrypted"):
        model.build_from_file(path, MINDIR, dec_key=b"0123456789ABCDEF")
    model.build_from_file(path, MINDIR)
    assert str(model) == f"model_path: {path}."
    assert_close(model.predict([mslite.Tensor(X)])[0].get_data_to_numpy(), Y)
    with pytest.raises(RuntimeError, match="already been built"):
        model.build_from_file(path, MINDIR)


def test_config_locates_data_and_warns_about_unused_settings(tmp_path):
    (path := tmp_path / "a.ini").write_bytes(
        f"[model_file]\r\nmindir_path = {MODEL_DIRECTORY}\r\n[ascend]\r\na=1\r\n".encode()
    )
    with pytest.warns(UserWarning, match=r"\[ascend\] a, \[gpu\] b$") as caught:
        model = build_model(GRAPH, None, config_path=str(path), config_dict={"gpu": {"b": "2"}})
    assert len(caught) == 1
    assert_close(model.predict([X])[0].get_data_to_numpy(), Y)


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda m: m.predict(X), TypeError, "inputs must be list or tuple, but got"),
        (lambda m: m.predict([X, X]), RuntimeError, "model input len:1 not equal input len:2!"),
        (lambda m: m.predict([1]), TypeError, r"inputs element must be Tensor, of numpy\."),
        (lambda m: m.predict([X[0]]), RuntimeError, "predict failed!"),
        (
            lambda m: m.predict([X.astype("f8")]),
            RuntimeError,
            "predict failed! data type not equal",
        ),
        (lambda m: m.predict(m.get_inputs()), RuntimeError, "predict failed!.* no data"),
        (lambda m: m.resize(1, []), TypeError, "inputs must be list or tuple"),
        (lambda m: m.resize([], 1), TypeError, "dims must be list or tuple"),
        (lambda m: m.resize([1], [[1]]), TypeError, "inputs element must be Tensor"),
        (lambda m: m.resize(m.get_inputs(), [1]), TypeError, "dims element must be list"),
        (lambda m: m.resize(m.get_inputs(), [["1"]]), TypeError, "must be int"),
        (lambda m: m.resize(m.get_inputs(), []), ValueError, "but got inputs: 1 and dims: 0"),
        (
            lambda m: m.resize(m.get_inputs(), [[0, 3, 12, 12]]),
            RuntimeError,
            "Invalid input param by user",
        ),
        (lambda m: m.resize(m.get_inputs(), [[1, 4, 12, 12]]), RuntimeError, "resize failed!"),
    ],
)
def test_predict_or_resize_with_invalid_argument_raises(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call(build_model())


def test_resize_changes_batch_size_of_static_model():
    directory = get_shared_path("mindir/exported/lenet")
    model = build_model((directory / "lenet.mindir").read_bytes())
    (x,), (y,) = (np.load(directory / f"{name}.npz").values() for name in ("inputs", "outputs"))
    assert model.get_inputs()[0].shape == [8, 1, 28, 28]
    model.resize(model.get_inputs(), [[3, 1, 28, 28]])
    assert_close(model.predict([x[:3]])[0].get_data_to_numpy(), y[:3])


def test_tensor_copies_data_and_validates_attributes():
    tensor = mslite.Tensor(shape=[2, 3], dtype=mslite.DataType.INT32)
    with pytest.raises(TypeError, match="numpy"):
        tensor.set_data_from_numpy([1])
    with pytest.raises(RuntimeError, match="data type not equal!"):
        tensor.set_data_from_numpy(np.zeros(6, "f4"))
    with pytest.raises(RuntimeError, match="data size not equal!"):
        tensor.set_data_from_numpy(np.zeros(5, "i4"))
    tensor.set_data_from_numpy(source := np.arange(6, dtype="i4"))
    source[:] = 0
    assert mslite.Tensor(tensor).get_data_to_numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
    for name, value in (("name", 1), ("shape", (1,)), ("dtype", "int32"), ("format", 0)):
        with pytest.raises(TypeError, match=f"{name} must be"):
            setattr(tensor, name, value)
    with pytest.raises(AttributeError):
        tensor.element_num = 1


def test_context_validates_settings_and_ascend_build_fails():
    context = mslite.Context()
    context.target = []
    assert (context.target, context.gpu.precision_mode) == (["cpu"], "enforce_fp32")
    for owner, name, value in (
        (context, "target", ["npu"]),
        (context.cpu, "thread_num", -1),
        (context.gpu, "precision_mode", "x"),
    ):
        with pytest.raises(ValueError, match=name):
            setattr(owner, name, value)
    context.target = ["Ascend"]
    with pytest.raises(RuntimeError, match=BUILD_ERROR_PREFIX + "ascend"):
        build_model(context=context)


def test_context_gpu_settings_select_device_and_precision(simulator):
    context = mslite.Context()
    context.target, context.gpu.device_id, context.gpu.precision_mode = ["gpu"], 1, "preferred_fp16"
    model = build_model(context=context)
    assert (model._model.device, model._model.precision) == ("cuda:1", "fp16")
    assert_close(model.predict([X])[0].get_data_to_numpy(), Y, 5e-3)
