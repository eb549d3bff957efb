"""Files with many small tensors, which are planned as a table and read in coalesced ranges."""

import io

import numpy as np
import pytest

import gpuweights as gw
from tests.support.assertions import assert_tensors_identical
from tests.support.environment import import_or_skip
from tests.support.inputs import make_random_bits


def write_wts(tensors):
    lines = (f"{n} {a.size} {a.astype('>f4').tobytes().hex(' ', 4)}\n" for n, a in tensors)
    return f"{len(tensors)}\n{''.join(lines)}".encode()


def make_range_tensors(count):
    """Return `count` tensors of consecutive values: most small, a few too large to coalesce."""
    sizes = [(4096, 4097)[n % 2] if n % 501 == 7 else 1 + n % 70 for n in range(count)]
    return {f"é{n}": np.arange(n, n + size, dtype="f4") for n, size in enumerate(sizes)}


@pytest.mark.parametrize("threads", [1, 3])
def test_small_tensors_load_from_buffer_and_from_file_offset(threads, tmp_path):
    text = write_wts((expected := make_range_tensors(5000)).items())
    (path := tmp_path / "many").write_bytes(b"before" + text)
    with path.open("rb") as file:
        file.seek(6)
        for source in (text, file):
            assert_tensors_identical(actual := gw.load(source, threads=threads), expected)
            assert all(a.ctypes.data % 64 == 0 and a.flags.writeable for a in actual.values())


@pytest.mark.parametrize("step", [1, 2, 9, -1])
def test_coalesced_reads_select_the_right_bytes(step, route, tmp_path):
    (path := tmp_path / "many.wts").write_bytes(
        write_wts((tensors := make_range_tensors(1200)).items())
    )
    names = list(tensors)[::step]
    with gw.open(path, **route) as file:
        assert_tensors_identical(file.read(names), {name: tensors[name] for name in names})


def test_small_tensors_of_mixed_dtypes_and_shapes_are_exact():
    types, shapes = ("u1", "f2", "i4", "f8", "c8"), ((), (3,), (5, 7), (100, 90))
    values = make_random_bits(18000)
    expected = {f"{t}{s}": np.ndarray(s, t, values) for t in types for s in shapes}
    actual = gw.load(import_or_skip("safetensors.numpy").save(expected))
    assert_tensors_identical({name: actual[name] for name in expected}, expected)


def test_invalid_digit_error_names_tensor_line_and_byte():
    text = write_wts(make_range_tensors(3000).items())
    offset = text.index("é2500 51 ".encode()) + 12
    with pytest.raises(gw.FormatError, match=f"'é2500', line 2502, byte {offset}:"):
        gw.load(text[:offset] + b"g" + text[offset + 1 :])


def test_duplicate_names_and_empty_tensors_load():
    tensors = [*make_range_tensors(20).items(), ("é3", np.ones(2, "f4"))]
    assert_tensors_identical(
        gw.load(write_wts(tensors)), {**make_range_tensors(20), "é3#2": np.ones(2, "f4")}
    )
    gw.save(
        expected := {**make_range_tensors(20), "empty": np.ones(0, "f4")},
        output := io.BytesIO(),
        format="wts",
    )
    assert_tensors_identical(gw.load(output.getvalue()), expected)


@pytest.mark.parametrize("limit", ["tensors", "total_bytes", "name_bytes", "rank"])
def test_table_over_limit_is_limit_error(limit):
    data = import_or_skip("safetensors.numpy").save(
        {n: a[None, None] for n, a in make_range_tensors(20).items()}
    )
    with pytest.raises(gw.LimitError, match=limit):
        gw.load(data, limits=gw.Limits(**{limit: 2}))
