"""MindIR and checkpoints, with MindSpore's parameters and results as the reference."""

import io
import os
import shutil
import tarfile
from functools import cache

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.formats.mindir import schema
from tests.support import mindir_files
from tests.support.assertions import assert_close, assert_tensors_identical, to_numpy
from tests.support.environment import DATA, get_shared_path, import_or_skip, list_shared_names
from tests.support.graphs import run_onnx, to_numpy_list
from tests.support.inputs import Pipe, make_random_array

MINDIR_DATA = DATA / "mindir"
GRAPH = (MINDIR_DATA / "dtypes/dtypes_graph.mindir").read_bytes()
WEIGHTS = (MINDIR_DATA / "dtypes/dtypes_variables/data_0").read_bytes()


def load_arrays(path):
    return list(np.load(path).values())


def assert_parameters(tensors, path):
    for name, expected in np.load(path).items():
        actual = to_numpy(tensors[name])
        assert_tensors_identical(
            {name: actual.view("u2") if actual.dtype.name == "bfloat16" else actual},
            {name: expected},
        )


def assert_export_matches(directory, device):
    import_or_skip("google.protobuf")
    sources = []
    for path in sorted([*directory.glob("*.mindir"), *directory.glob("multi/*.mindir")]):
        if "encrypted" not in path.name:
            data = {
                str(f.relative_to(path.parent)): f.read_bytes()
                for f in path.parent.glob("*/data_*")
            }
            sources += [(path, None), (path.read_bytes(), data)]
    inputs, outputs = load_arrays(directory / "inputs.npz"), load_arrays(directory / "outputs.npz")
    tolerance = 5e-3 if directory.name == "half" else 5e-4
    for source, weights in sources:
        assert_parameters(gw.load(source, weights=weights, device=device), directory / "params.npz")
        model = gw.load_model(source, weights=weights, device=device)
        for actual, expected in zip(to_numpy_list(model(*inputs)), outputs, strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, tolerance)
    for path in directory.glob("outputs_b*.npz"):
        assert_close(
            model(*load_arrays(directory / path.name.replace("out", "in"))),
            *load_arrays(path),
            tolerance,
        )
    for path in directory.glob(f"{directory.name}*.ckpt"):
        assert_parameters(gw.load(path, device=device), directory / "params.npz")
    if device == "cpu":
        gw.convert(sources[0][0], output := io.BytesIO(), format="onnx")
        for actual, expected in zip(run_onnx(output.getvalue(), *inputs), outputs, strict=True):
            assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("name", ["dtypes", "half", "dynamic"])
def test_bundled_export_matches_mindspore(name, device):
    assert_export_matches(MINDIR_DATA / name, device)


@pytest.mark.parametrize("name", list_shared_names("mindir/exported/**/meta.json"))
def test_shared_export_matches_mindspore(name, device):
    assert_export_matches(get_shared_path(name).parent, device)


@pytest.mark.parametrize("name", list_shared_names("mindir/public/*.mindir"))
def test_public_file_matches_mindspore(name):
    path = get_shared_path(name)
    if "encrpty_key" in name or "old_version" in name:
        message = r"encrypted|: MindSpore's LSTM( \(layer '[^']*'\))?$"
        with pytest.raises(gw.UnsupportedError, match=message):
            gw.load_model(path)
    elif "2020" in name:
        assert gw.load_model(path)([[1, 2], [3, 4]], np.ones((2, 2))).tolist() == [[2, 3], [4, 5]]
    else:
        actual = gw.load_model(path)(*load_arrays(path.with_suffix(".inputs.npz")))
        assert_close(actual, *load_arrays(path.with_suffix(".outputs.npz")))
    if path.with_suffix(".params.npz").exists():
        assert_parameters(gw.load(path), path.with_suffix(".params.npz"))
    if path.stem == "ori_net":  # Three of its five matrices are Constant nodes.
        assert sum(array.size for array in gw.load(path).values()) == 61470


@cache
def read_cases():
    with tarfile.open(DATA / "mindir_cases.tar.xz") as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


@pytest.mark.parametrize(
    "name", [name.removesuffix(".mindir") for name in read_cases() if name.endswith(".mindir")]
)
def test_common_operators_match_mindspore(name, device):
    import_or_skip("google.protobuf")
    graph, inputs = read_cases()[f"{name}.mindir"], np.load(io.BytesIO(read_cases()["inputs.npy"]))
    expected_outputs = [
        np.load(io.BytesIO(data))
        for key, data in read_cases().items()
        if key.startswith(f"{name}/")
    ]
    results = [to_numpy_list(gw.load_model(graph, device=device)(*inputs))]
    if device == "cpu":
        gw.convert(graph, output := io.BytesIO(), format="onnx")
        results.append(run_onnx(output.getvalue(), *inputs))
    for outputs in results:
        for index, (actual, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
            assert (index, actual.dtype) == (index, expected.dtype)
            assert_close(actual, expected, 2e-5)


def test_batch_axis_is_dynamic_unless_a_node_depends_on_it():
    dynamic, static = (
        gw.load_model(read_cases()[f"{name}.mindir"]) for name in ("convolutions", "moves")
    )
    assert (dynamic.inputs[0].shape, static.inputs[0].shape) == ((None, 4, 5, 6), (2, 4, 5, 6))
    x, y = np.load(io.BytesIO(read_cases()["inputs.npy"]))
    assert_close(
        dynamic(x[1:], y[1:])[0], np.load(io.BytesIO(read_cases()["convolutions/00.npy"]))[1:]
    )


def edit_model(change, data=GRAPH):
    change(model := schema.parse_message("Model", data))
    return model.SerializeToString()


def set_parameter(**fields):
    def change(model):
        tensor = model.graph.parameter[0]
        for name, value in fields.items():
            setattr(tensor if hasattr(tensor, name) else tensor.external_data, name, value)

    return change


@pytest.mark.parametrize(
    ("graph", "weights", "message"),
    [
        (GRAPH, None, "pass them as weights="),
        (GRAPH, b"", "0 bytes where"),
        (GRAPH, WEIGHTS[:-1], "truncated"),
        (GRAPH, WEIGHTS + bytes(64), "another model's"),
        (GRAPH, b"\0" + WEIGHTS[1:], "header"),
        (GRAPH, WEIGHTS[64:] + bytes(64), "header"),
        (GRAPH, {"data_1": WEIGHTS}, "no entry for"),
        (WEIGHTS, None, "open its graph file"),
        ((MINDIR_DATA / "dtypes/multi/dtypes_graph.mindir").read_bytes(), WEIGHTS, "3 data files"),
        ((MINDIR_DATA / "half/half_encrypted.mindir").read_bytes(), WEIGHTS, "encrypted"),
        (edit_model(set_parameter(offset=-9000)), WEIGHTS, "expected at least 64"),
        (edit_model(set_parameter(offset=1 << 62)), WEIGHTS, "graph needs"),
        (edit_model(set_parameter(length=2)), WEIGHTS, "but has 2 bytes"),
        (edit_model(set_parameter(compression_type=3)), WEIGHTS, "quantized"),
        (edit_model(lambda model: model.graph.ClearField("parameter")), None, "1.2 to 1.5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_graph_or_data_error_names_cause(graph, weights, message):
    for function in (gw.load, gw.load_model):
        with pytest.raises(gw.Error, match=message):
            function(graph, weights=weights)


def test_ascend_model_loads_but_does_not_run():
    graph = edit_model(set_parameter(name=b"g:ACL_om_data"))
    assert "ACL_om_data" in gw.load(graph, weights=WEIGHTS)
    with pytest.raises(gw.UnsupportedError, match="Ascend"):
        gw.load_model(graph, weights=WEIGHTS)


@pytest.mark.parametrize("op_type", ["Gemm", "Conv", "LRN", "Sum"])
def test_unknown_operator_with_onnx_name_is_unsupported(op_type):
    def change(model):
        next(x for x in model.primitives if x.op_type == b"Mul").op_type = op_type.encode()

    with pytest.raises(gw.UnsupportedError, match=rf"MindSpore's {op_type}( \(layer|$)"):
        gw.load_model(edit_model(change), weights=WEIGHTS)


@pytest.mark.parametrize(
    ("name", "value"), [(b"format", b"NHWC"), (b"pad_mode", b"full"), (b"novel", b"x")]
)
def test_unsupported_attribute_is_reported(name, value):
    def change(model):
        conv = next(entry for entry in model.primitives if entry.op_type == b"Conv2D")
        conv.attribute.add(name=name, type=8, s=value)

    with pytest.raises(gw.UnsupportedError, match=f"Conv2D with {name.decode()}={value.decode()}"):
        gw.load_model(edit_model(change, (MINDIR_DATA / "dynamic/dynamic.mindir").read_bytes()))


@pytest.mark.parametrize(
    "location", ["../secret", "sub/../../secret", r"..\secret", "absolute", "link", "pipe", "a\0b"]
)
def test_data_location_outside_model_directory_is_rejected(location, tmp_path):
    (secret := tmp_path / "secret").write_bytes(WEIGHTS)
    (directory := tmp_path / "model" / "sub").mkdir(parents=True)
    (directory.parent / "link").symlink_to(secret)
    os.mkfifo(directory.parent / "pipe")

    def change(model):
        for tensor in model.graph.parameter:
            tensor.external_data.location = location.replace("absolute", str(secret)).encode()

    (path := directory.parent / "m.mindir").write_bytes(edit_model(change))
    with pytest.raises(gw.FormatError, match=r"outside the model's directory|not a regular file"):
        gw.load(path)


def test_symlinks_of_hugging_face_cache_are_followed(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main" / "dtypes_variables").mkdir(parents=True)
    for link, data in ((snapshot.parent / "renamed.mindir", GRAPH), (snapshot / "data_0", WEIGHTS)):
        (blob := blobs / str(len(data))).write_bytes(data)
        link.symlink_to(os.path.relpath(blob, link.parent))
    assert_parameters(
        gw.load(snapshot.parent / "renamed.mindir"), MINDIR_DATA / "dtypes/params.npz"
    )


def test_graph_without_data_file_can_be_inspected(tmp_path):
    path = shutil.copy(MINDIR_DATA / "dtypes/dtypes_graph.mindir", tmp_path)
    report = gw.inspect(path)
    assert (report.dialect, report.metadata["data_files"]) == (
        "MindSpore 2.10.0, separated",
        ["dtypes_variables/data_0"],
    )
    with pytest.raises(gw.FormatError, match="not found in the model's directory"):
        gw.load(path)
    assert_parameters(
        gw.load(Pipe(GRAPH), weights=Pipe(WEIGHTS)), MINDIR_DATA / "dtypes/params.npz"
    )


def test_load_without_copy_returns_read_only_views():
    buffer = bytearray(WEIGHTS)
    views, copies = (gw.load(GRAPH, weights=buffer, copy=copy) for copy in (False, True))
    mapped = gw.load(MINDIR_DATA / "dtypes/dtypes_graph.mindir", copy=False)
    assert_tensors_identical(views, copies)
    assert_tensors_identical(mapped, copies)
    assert not any(tensors["w_f16"].flags.writeable for tensors in (views, mapped))
    buffer[64:] = bytes(len(buffer) - 64)
    assert (views["w_f16"].any(), copies["w_f16"].any()) == (False, True)


def test_checkpoint_joins_slices_and_detects_corruption():
    assert_tensors_identical(
        gw.load(MINDIR_DATA / "dtypes/sliced.ckpt"),
        dict(np.load(MINDIR_DATA / "dtypes/sliced.npz")),
    )
    data = bytearray((MINDIR_DATA / "dtypes/dtypes_crc.ckpt").read_bytes())
    data[100] ^= 1
    with pytest.raises(gw.FormatError, match="CRC"):
        gw.load(data)
    sliced = (MINDIR_DATA / "dtypes/sliced.ckpt").read_bytes()
    for length in (1051, 2000):  # At the end of the first slice, and inside the second.
        with pytest.raises(gw.FormatError, match="truncated"):
            gw.load(sliced[:length])


@pytest.mark.parametrize("encode", [mindir_files.encode_checkpoint, mindir_files.encode_mindir])
def test_large_tensors_and_long_names_load(encode, device):
    import_or_skip("google.protobuf")
    tensors = {
        "n" * 200: make_random_array(1500, 1000),
        "a:b": make_random_array(3),
        "empty": make_random_array(0, 2),
        "scalar": make_random_array(),
    }
    assert_tensors_identical(gw.load(encode(tensors), device=device), tensors)
