"""The arguments and guarantees of `load` and `open`."""

import contextlib
import gzip
import io
import mmap
import os
import pickle
import re
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuweights as gw
from tests.support import wts_text
from tests.support.assertions import assert_tensors_identical, to_numpy
from tests.support.environment import DEMO
from tests.support.inputs import Pipe, make_random_array, make_sources

TENSORS = {
    "conv1.weight": make_random_array(24),
    "conv1.bias": make_random_array(2),
    "bn.num_batches_tracked": np.array([1e6], "f4"),
    "fc[0]": make_random_array(300_000),
    "fc0": make_random_array(5),
}
TEXT = wts_text.encode_wts(TENSORS)


def select_tensors(*names):
    return {name: TENSORS[name] for name in names}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "net.wts").write_bytes(TEXT)
    return path


def test_load_accepts_every_source_type(path):
    gzip_path, offset_path = path.with_suffix(".gz"), path.with_suffix(".bin")
    gzip_path.write_bytes(gzip.compress(TEXT, 1))
    offset_path.write_bytes(b"skip" + TEXT)
    with (
        path.open("rb") as file,
        gzip.open(gzip_path) as gzip_file,
        offset_path.open("rb") as offset_file,
    ):
        offset_file.read(4)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            buffers = (bytearray(TEXT), memoryview(TEXT), np.frombuffer(TEXT, "u1"), mapped)
            files = (file, gzip_file, offset_file, io.BytesIO(TEXT), Pipe(TEXT, 999))
            for source in (str(path), gzip_path, *buffers, *files):
                assert_tensors_identical(gw.load(source), TENSORS)


def test_load_returns_contiguous_aligned_writable_arrays(route):
    for array in gw.load(TEXT, **route).values():
        assert array.flags.c_contiguous
        if route["device"] == "cpu":
            assert type(array) is np.ndarray
            assert array.flags.writeable
            assert array.ctypes.data % 64 == 0
        else:
            assert type(array).__module__ == "cupy"
            assert array.data.ptr % 256 == 0


def test_small_array_does_not_retain_large_tensor():
    gw.save(
        {"big": np.zeros(10 << 20, "f4"), "bias": make_random_array(3)},
        out := io.BytesIO(),
        format="npz",
    )
    actual = gw.load(out.getvalue())
    memory = weakref.ref(actual.pop("big").base)
    assert memory() is None


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"names": "conv1.*"}, ["conv1.weight", "conv1.bias"]),
        ({"names": ["fc0", "conv1.bias"]}, ["conv1.bias", "fc0"]),
        ({"names": ["fc[0]"]}, ["fc[0]"]),
        ({"names": []}, []),
        ({"until": "conv1"}, ["conv1.weight", "conv1.bias"]),
        ({"until": "conv1.weight"}, ["conv1.weight"]),
    ],
)
def test_load_names_and_until_select_tensors(options, names, device, tmp_path):
    for source in make_sources(TEXT, tmp_path):
        assert_tensors_identical(gw.load(source, device=device, **options), select_tensors(*names))


@pytest.mark.parametrize("options", [{"names": ["conv1.bais"]}, {"until": "conv1.bais"}])
def test_load_unmatched_name_raises_with_suggestion(options):
    with pytest.raises(KeyError, match=r"did you mean .{1,2}conv1\.bias"):
        gw.load(TEXT, **options)


def test_load_until_without_checksum_stops_reading_pipe():
    gw.load(pipe := Pipe(TEXT), until="conv1", verify_checksum=False)
    assert pipe.consumed < len(TEXT) // 4


def test_load_dtype_does_not_cast_step_counter(route):
    expected = {n: a if "tracked" in n else a.astype("f2") for n, a in TENSORS.items()}
    assert_tensors_identical(gw.load(TEXT, dtype="float16", **route), expected)


def test_load_arch_name_or_mapping_sets_shapes(device):
    shaped = gw.load(DEMO / "lenet5.wts", arch="lenet5-max", device=device)
    assert shaped["conv2.weight"].shape == (16, 6, 5, 5)
    assert shaped["fc1.weight"].shape == (120, 400)
    reloaded = gw.load(Pipe((DEMO / "lenet5.wts").read_bytes()), arch=shaped, device=device)
    assert_tensors_identical(reloaded, {name: to_numpy(array) for name, array in shaped.items()})
    with pytest.raises(gw.MismatchError, match=r"missing: 'bn1\.weight'"):
        gw.load(DEMO / "lenet5.wts", arch="resnet18")


def test_load_progress_increases_to_total(route, tmp_path):
    for source in make_sources(wts_text.encode_wts({"w": make_random_array(1_000_000)}), tmp_path):
        calls = []
        gw.load(source, progress=lambda *call, calls=calls: calls.append(call), **route)
        assert calls == sorted(calls)
        assert calls[-1] == (9_000_012, 9_000_012)
        assert len(calls) > 1 or route.get("route") == "host"


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_load_result_is_independent_of_thread_count(threads, route):
    assert_tensors_identical(gw.load(TEXT, threads=threads, **route), TENSORS)


def test_load_supports_concurrent_calls(route):
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: gw.load(TEXT, **route), range(8)):
            assert_tensors_identical(actual, TENSORS)


def test_open_decodes_on_access(route):
    with gw.open(TEXT.replace(b"fc0 5 ", b"fc0 5 z")[:-2] + b"\n", **route) as file:
        assert (file.format, file.dialect, list(file)) == ("wts", "one-space", list(TENSORS))
        assert file.info["conv1.weight"].shape == (24,)
        bias = file["conv1.bias"]
        with pytest.raises(gw.FormatError, match="fc0"):
            file["fc0"]
        with pytest.raises(KeyError):
            file["nothing"]
    np.testing.assert_array_equal(to_numpy(bias), TENSORS["conv1.bias"])
    with pytest.raises(ValueError, match="closed"):
        file["conv1.bias"]


def test_open_pipe_supports_random_access():
    with gw.open(Pipe(TEXT)) as file:
        assert_tensors_identical(
            file.read(["fc0", "conv1.bias"]), select_tensors("fc0", "conv1.bias")
        )


def test_open_file_truncated_later_is_format_error(path, route):
    with gw.open(path, **route) as file:
        os.truncate(path, 1000)
        with pytest.raises(gw.FormatError, match="changed"):
            file["fc[0]"]


@pytest.fixture
def large_path(tmp_path):
    """A file whose tensor "b" is far from both ends, and whose ctime is in the past."""
    tensors = {name: np.zeros(10_000, "f4") for name in "abc"}
    gw.save(tensors, path := tmp_path / "net.safetensors")
    time.sleep(0.02)  # Exceeds the granularity of ctime.
    return path


def overwrite_preserving_mtime(path, offset):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_rewrite_with_equal_size_and_mtime_is_format_error(large_path, device):
    with gw.open(large_path, device=device) as file:
        overwrite_preserving_mtime(large_path, 60_000)
        with pytest.raises(gw.FormatError, match="changed"):
            file["b"]


def test_rewrite_together_with_chmod_is_format_error(large_path):
    with gw.open(large_path) as file:
        overwrite_preserving_mtime(large_path, 120_000)
        large_path.chmod(0o400)
        with pytest.raises(gw.FormatError, match="changed"):
            file["c"]


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.unlink(),
        lambda path: path.chmod(0o400),
        lambda path: path.rename(path.with_name("renamed")),
        lambda path: path.with_name("link").hardlink_to(path),
        lambda path: gw.save({"b": np.ones(10_000, "f4")}, path),
    ],
    ids=["unlink", "chmod", "rename", "link", "atomic replacement"],
)
def test_open_file_survives_metadata_change(change, large_path):
    with gw.open(large_path) as file:
        change(large_path)
        assert not file["b"].any()


@pytest.mark.parametrize("start", [b"\x7fELF\2\1\1\0", b"\xde\xad\xbe\xef", b"TFL3\0\1"])
def test_unknown_binary_file_error_lists_formats(start):
    with pytest.raises(gw.FormatError, match=f"unknown binary.*{start.hex(' ')}.*safetensors"):
        gw.load(start + np.random.default_rng(0).bytes(5000))


@pytest.mark.parametrize("limits", [{"tensors": 4}, {"total_bytes": 1000}, {"stream_bytes": 1000}])
def test_load_over_limit_names_the_limit(limits):
    with pytest.raises(gw.LimitError, match=next(iter(limits))) as caught:
        gw.load(Pipe(TEXT), limits=gw.Limits(**limits))
    assert [pickle.loads(pickle.dumps(caught.value)).limit] == list(limits)


@pytest.mark.parametrize(("name", "error"), [("none", FileNotFoundError), ("d", IsADirectoryError)])
def test_load_unreadable_relative_path_reports_absolute_path(name, error, tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=re.escape(str(tmp_path / name))):
        gw.load(name)


def test_load_reads_named_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(path.write_bytes, TEXT)
        assert_tensors_identical(gw.load(path), TENSORS)


@pytest.mark.parametrize("data", [TEXT, TEXT[:-100], b"", gzip.compress(b"GGUF")], ids=len)
def test_load_and_open_release_descriptors_and_buffers(data, path):
    path.write_bytes(data)
    buffer = bytearray(data)
    gw.load(TEXT)
    with path.open("rb") as file:
        descriptors = set(os.listdir("/proc/self/fd"))
        for source in (path, file, buffer):
            for load in (gw.load, lambda source: gw.open(source).close()):
                file.seek(0)
                with contextlib.suppress(gw.FormatError):
                    load(source)
        assert set(os.listdir("/proc/self/fd")) <= descriptors
    buffer.append(0)  # Raises BufferError if a view still exists.


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"source": 3}, TypeError),
        ({"source": io.StringIO("1")}, TypeError),
        ({"source": "no-such-file.wts"}, FileNotFoundError),
        ({"device": "gpu"}, ValueError),
        ({"device": "cuda:99"}, gw.DeviceError),
        ({"dtype": "int8"}, ValueError),
        ({"route": "fast"}, ValueError),
        ({"threads": 0}, ValueError),
        ({"threads": 1.5}, TypeError),
        ({"arch": "resnet19"}, ValueError),
        ({"names": [1]}, TypeError),
        ({"progress": True}, TypeError),
        ({"limits": {}}, TypeError),
        ({"verify_checksum": "no"}, TypeError),
    ],
)
def test_load_invalid_argument_raises(options, error):
    with pytest.raises(error):
        gw.load(**{"source": TEXT, **options})
