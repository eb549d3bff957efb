"""`until`, `outputs` and `verify_checksum`: complete layers, and no unverified weights."""

import gzip
import io

import numpy as np
import pytest
from safetensors.numpy import save as save_safetensors

import gpuweights as gw
from tests.support import mindir_files, wts_text
from tests.support.assertions import assert_tensors_identical
from tests.support.environment import DATA
from tests.support.inputs import Pipe, make_random_array, make_sources
from tests.support.mat_files import encode_mat, make_cell, to_matlab_filters

FIRST_LAYER = {"conv1.weight": make_random_array(8, 3, 3, 3), "conv1.bias": make_random_array(8)}
TENSORS = {
    **FIRST_LAYER,
    "conv2.weight": make_random_array(512, 8, 9, 9),
    "conv2.bias": make_random_array(512),
}
INTERLEAVED = {
    name: make_random_array(n + 1) for n, name in enumerate(["b.steps", "a.w", "b.w", "c.w"])
}


def make_compressed_mat():
    layers = [
        {
            "name": name,
            "type": "conv",
            "weights": make_cell(
                [to_matlab_filters(TENSORS[f"{name}.weight"]), TENSORS[f"{name}.bias"]]
            ),
        }
        for name in ("conv1", "conv2")
    ]
    return encode_mat({"layers": make_cell(layers)}, "v7")


def flip_bit(data, offset, bit=0):
    corrupt = bytearray(data)
    corrupt[offset] ^= 1 << bit
    return bytes(corrupt)


def load_until(data, **options):
    return gw.load(data, until="conv1", **options)


def open_until(data, **options):
    with gw.open(data, until="conv1", **options) as file:
        return dict(file)


def load_outputs(data, **options):
    return gw.load_model(data, outputs="conv1", **options)


@pytest.mark.parametrize("load", [load_until, open_until, load_outputs])
def test_mat_bit_flip_before_stop_is_format_error(load):
    data = make_compressed_mat()
    load(data)
    for index in range(40):
        with pytest.raises(gw.FormatError):
            load(flip_bit(data, 400 + 13 * index, index % 8))


def test_mat_checksum_is_skipped_on_request():
    data = flip_bit(make_compressed_mat(), -1)
    for load in (load_until, open_until):
        assert_tensors_identical(load(data, verify_checksum=False), FIRST_LAYER)
    assert load_outputs(data, verify_checksum=False).output_names == ("conv1",)
    for load in (load_until, open_until, load_outputs, gw.load):
        with pytest.raises(gw.FormatError, match="checksum"):
            load(data)
    with pytest.raises(gw.FormatError, match="checksum"):
        gw.load(data, verify_checksum=False)


@pytest.mark.parametrize("until", ["conv1", "conv1.bias"])
@pytest.mark.parametrize("format", ["wts", "safetensors"])
def test_gzip_checksum_is_verified_after_until(format, until, tmp_path):
    flat = {name: array.ravel() for name, array in TENSORS.items()}
    gw.save(flat, output := io.BytesIO(), format=format)
    data = flip_bit(gzip.compress(output.getvalue(), 1), -8)
    for source in make_sources(data, tmp_path):
        with pytest.raises(gw.FormatError, match="CRC"):
            gw.load(source, until=until)
    actual = gw.load(data, until=until, verify_checksum=False)
    assert_tensors_identical(actual, {name: flat[name] for name in FIRST_LAYER})


def test_checkpoint_crc_is_verified_with_until():
    data = (DATA / "mindir/dtypes/dtypes_crc.ckpt").read_bytes()
    first_name = next(iter(gw.load(data)))
    with pytest.raises(gw.FormatError, match="CRC"):
        gw.load(flip_bit(data, -1), until=first_name)
    assert list(gw.load(flip_bit(data, -1), until=first_name, verify_checksum=False)) == [
        first_name
    ]


@pytest.mark.parametrize("verify_checksum", [True, False])
def test_until_returns_complete_layer_of_dtype_sorted_safetensors(verify_checksum, tmp_path):
    tensors = {}
    for layer in ("bn1", "layer1.0", "layer1.1", "layer2.0"):
        tensors |= {
            f"{layer}.weight": make_random_array(4),
            f"{layer}.num_batches_tracked": np.array(7),
        }
    expected = {name: array for name, array in tensors.items() if name != "layer2.0.weight"}
    for source in make_sources(save_safetensors(tensors), tmp_path):
        actual = gw.load(source, until="layer1", verify_checksum=verify_checksum)
        assert_tensors_identical(dict(sorted(actual.items())), dict(sorted(expected.items())))


def write_npz(tensors):
    np.savez(output := io.BytesIO(), **tensors)
    return output.getvalue()


@pytest.mark.parametrize(
    "write_file",
    [wts_text.encode_wts, write_npz, mindir_files.encode_checkpoint, mindir_files.encode_mindir],
)
def test_until_returns_nonadjacent_tensors_of_layer(write_file):
    expected = {name: INTERLEAVED[name] for name in ("b.steps", "a.w", "b.w")}
    assert_tensors_identical(gw.load(write_file(INTERLEAVED), until="b"), expected)


def test_until_on_stream_with_nonadjacent_tensors_is_unsupported():
    text = wts_text.encode_wts(INTERLEAVED)
    with pytest.raises(gw.UnsupportedError, match=r"'b\.w' follows 'a\.w'"):
        gw.load(Pipe(text), until="b")
    with gw.open(Pipe(text), until="b") as file:
        assert list(file) == ["b.steps", "a.w", "b.w"]
