"""Each fast path returns the tensors, or raises the error, that the general path does."""

import io
import json

import ml_dtypes
import numpy as np
import pytest

import gpuweights as gw
from gpuweights.backends import factory
from gpuweights.formats.base import Reader, ScanningReader
from gpuweights.formats.containers import protobuf
from gpuweights.formats.mindir.checkpoint import CheckpointReader
from gpuweights.formats.npz import NpzReader
from gpuweights.formats.safetensors.reader import SafetensorsReader
from gpuweights.io.source import MemorySource
from gpuweights.loading import loader
from gpuweights.transfer.decode import HostExecutor
from gpuweights.transfer.execution import execute_transfer
from gpuweights.transfer.records import (
    Encoding,
    TensorTable,
    compute_scatter_axes,
    make_array_span,
    tabulate_records,
)
from tests.support.assertions import assert_tensors_identical
from tests.support.environment import import_or_skip
from tests.support.mindir_files import encode_checkpoint, encode_mindir

TENSORS = {
    "w": np.arange(40, dtype="f4").reshape(2, 20),
    "é": np.array(7, "f4"),
    "x": np.arange(3, dtype="f4"),
}


def encode_file(format, tensors=TENSORS):
    if format in ("mindir", "ckpt"):
        import_or_skip("google.protobuf")
        return (encode_mindir if format == "mindir" else encode_checkpoint)(tensors)
    if format == "npz":
        np.savez(output := io.BytesIO(), **tensors)
        return output.getvalue()
    header, offset = {"__metadata__": {"a": "b"}}, 0
    for name, array in tensors.items():
        offsets = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode() + b"  "
    return (
        len(text).to_bytes(8, "little")
        + text
        + b"".join(map(bytes, map(memoryview, tensors.values())))
    )


def iter_mutations(data):
    rng = np.random.default_rng(0)
    for index, byte in enumerate(data):
        for replacement in (byte ^ 1, rng.choice(list(b'\0\x80\xff\n\x12"\\,0 }'))):
            yield data[:index] + bytes([replacement]) + data[index + 1 :]
        if index % 8 == 0:
            yield data[:index]


def get_outcome(data, **options):
    try:
        tensors = gw.load(data, **options)
    except gw.Error as error:
        return type(error), str(error)
    return [(name, x.dtype, x.shape, x.tobytes()) for name, x in tensors.items()]


@pytest.mark.parametrize("format", ["safetensors", "npz", "mindir", "ckpt"])
@pytest.mark.filterwarnings("ignore::SyntaxWarning")  # From NumPy's parser of headers.
def test_load_mutated_file_matches_general_path(format, monkeypatch):
    data = encode_file(format)
    cases = [(mutation, None) for mutation in iter_mutations(data)]
    cases += [(data, gw.Limits(items=count)) for count in range(24)]
    cases += [(data, gw.Limits(**{name: 1})) for name in ("tensors", "rank", "total_bytes")]
    actual = [get_outcome(data, limits=limits) for data, limits in cases]
    for reader in (SafetensorsReader, NpzReader, ScanningReader):
        monkeypatch.setattr(reader, "get_table", Reader.get_table)
    monkeypatch.setattr(SafetensorsReader, "_parse_compact_header", lambda self, text: False)
    monkeypatch.setattr(CheckpointReader, "_scan_plain_entries", lambda self, end: None)
    monkeypatch.setattr(protobuf, "_SHORT_KEY_NUMBERS", [-1] * 256)
    assert actual == [get_outcome(data, limits=limits) for data, limits in cases]


def test_scan_mutated_message_with_long_keys_matches_general_path(monkeypatch):
    def scan(data):
        scanner = protobuf.WireScanner(MemorySource("a.pb", data), gw.Limits())
        try:
            return scanner.read_without_payloads(0, len(data), {17: protobuf.PAYLOAD})
        except gw.FormatError as error:
            return str(error)

    message = b"\x80\x01\x80\x80\x01" + b"\x8a\x01\x82\x00ab" + b"\x8a\x02\x00" + b"\x08\x01" * 12
    actual = list(map(scan, iter_mutations(message)))
    monkeypatch.setattr(protobuf, "_SHORT_KEY_NUMBERS", [-1] * 256)
    assert actual == list(map(scan, iter_mutations(message)))


@pytest.mark.parametrize("format", ["safetensors", "npz", "mindir", "ckpt"])
def test_load_ordinary_file_uses_fast_path(format, monkeypatch):
    monkeypatch.delattr(loader, "index_tensors")
    monkeypatch.delattr(SafetensorsReader, "_parse_header")
    monkeypatch.delattr(CheckpointReader, "_iter_entries")
    assert_tensors_identical(gw.load(encode_file(format)), TENSORS)


def test_load_mutated_small_file_matches_buffer(tmp_path):
    path = tmp_path / "a.safetensors"
    for data in list(iter_mutations(encode_file("safetensors")))[::5]:
        path.write_bytes(data)
        actual, expected = get_outcome(path), get_outcome(data)
        if isinstance(actual, tuple):
            actual = actual[0], actual[1].replace(str(path), "<buffer>")
        assert actual == expected


def test_load_small_file_needs_no_plan_and_is_aligned(tmp_path, monkeypatch):
    tensors = {**TENSORS, "h": np.arange(3).astype(ml_dtypes.bfloat16), "b": np.ones(3, bool)}
    gw.save(tensors, path := tmp_path / "a.safetensors")
    monkeypatch.delattr(factory, "execute_transfer")
    assert_tensors_identical(arrays := gw.load(path), tensors)
    assert all(x.ctypes.data % 64 == 0 and x.flags.writeable for x in arrays.values())


def test_load_npz_verifies_crc_of_tensor_in_several_chunks(device, monkeypatch):
    tensors = {"b": np.ones(3, "f4"), "w": np.arange(5 << 18, dtype="f4")}
    data = bytearray(encode_file("npz", tensors))
    with monkeypatch.context() as patch:
        patch.delattr(loader, "index_tensors")
        assert_tensors_identical(gw.load(data, device=device, threads=2), tensors)
    data[3 << 20] ^= 1
    with pytest.raises(gw.FormatError, match=r"'w\.npy' is corrupt: 'its CRC-32"):
        gw.load(data, device=device, threads=2)


def test_transfer_table_with_column_major_row_transposes_it():
    values = np.arange(8, dtype="f4")
    source = make_array_span("file", values).source
    table = TensorTable(
        source=source,
        encoding=Encoding.RAW,
        names=["b", "w"],
        dtypes=[values.dtype] * 2,
        shapes=[(2,), (2, 3)],
        sizes=[2, 6],
        offsets=[0, 8],
        scatter_axes=[(), compute_scatter_axes((2, 3), (0, 1))],
    )
    table = tabulate_records([table.get_record(0), table.get_record(1)])
    arrays = execute_transfer(table, HostExecutor(is_text=False), 1, lambda _: None)
    assert_tensors_identical(arrays, {"b": values[:2], "w": values[2:].reshape(2, 3, order="F")})
