"""The validation of records, and of the same tensors as a table."""

import math

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.io.source import MemorySource
from gpuweights.transfer.records import Encoding, TensorTable
from gpuweights.transfer.validation import is_valid_table, validate_records


def make_table(name="w", shape=(2, 3)):
    """Return a table of two uint8 tensors, the second of which has `name` and `shape`."""
    return TensorTable(
        source=MemorySource("file", bytes(7)),
        encoding=Encoding.RAW,
        names=["b", name],
        dtypes=[np.dtype("u1")] * 2,
        shapes=[(1,), shape],
        sizes=[1, math.prod(shape)],
        offsets=[0, 1],
    )


def validate_rows(table, limits):
    return [name for name, _ in validate_records(map(table.get_record, (0, 1)), "file", limits)]


def test_table_exactly_at_limits_is_valid():
    limits = gw.Limits(tensors=2, total_bytes=7, name_bytes=4, rank=2)
    assert is_valid_table(make_table("\U0001f600"), limits)
    assert validate_rows(make_table("\U0001f600"), limits) == ["b", "\U0001f600"]


@pytest.mark.parametrize(
    ("table", "limits", "pattern"),
    [
        (make_table(), {"tensors": 1}, "tensors: 2 exceeds"),
        (make_table(), {"total_bytes": 6}, "tensor 'w': 7 exceeds"),
        (make_table(), {"rank": 1}, "axes of tensor 'w': 2 exceeds"),
        (make_table("\U0001f600"), {"name_bytes": 3}, "name .*: 4 exceeds"),
        (make_table(shape=(-2, -3)), {}, "invalid shape"),
        (make_table(shape=(0, 1 << 58)), {}, "invalid shape"),
    ],
)
def test_table_with_invalid_row_falls_back_to_failing_records(table, limits, pattern):
    assert not is_valid_table(table, gw.Limits(**limits))
    with pytest.raises(gw.Error, match=pattern):
        validate_rows(table, gw.Limits(**limits))


def test_table_with_duplicate_name_falls_back_to_renamed_records():
    assert not is_valid_table(make_table("b"), gw.Limits())
    assert validate_rows(make_table("b"), gw.Limits()) == ["b", "b#2"]


def test_record_past_end_of_source_is_truncation_error():
    message = "file: the file is truncated at byte 7; tensor 'w' extends to byte 8"
    with pytest.raises(gw.FormatError, match=message):
        validate_rows(make_table(shape=(7,)), gw.Limits())
