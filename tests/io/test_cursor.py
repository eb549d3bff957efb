"""The read-ahead cursor, compared with slices of the same bytes."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuweights import Limits
from gpuweights.io.cursor import Cursor
from gpuweights.io.source import MemorySource
from gpuweights.io.stream import Stream

DATA = np.random.default_rng(0).bytes(300_000)
COUNTS = st.integers(0, 20) | st.integers(0, 5000) | st.integers(60_000, 140_000)


class RecordingSource(MemorySource):
    def __init__(self, data):
        super().__init__("data", data)
        self.read_sizes = []

    def read(self, offset, count):
        self.read_sizes.append(count)
        return super().read(offset, count)


@pytest.mark.parametrize("is_stream", [False, True])
@given(COUNTS, st.lists(st.tuples(st.sampled_from(["peek", "read", "skip"]), COUNTS), max_size=12))
def test_cursor_sequential_operations_match_slices(is_stream, position, operations):
    source = Stream("data", io.BytesIO(DATA), Limits()) if is_stream else MemorySource("data", DATA)
    cursor = Cursor(source, position)
    for operation, count in operations:
        expected = DATA[position : position + count]
        if operation == "skip":
            cursor.skip(count)
            position += count
        elif operation == "read":
            assert cursor.read(count) == expected
            position += len(expected)
        else:
            assert cursor.peek(count) == expected
        assert cursor.position == position


@given(st.lists(st.tuples(st.integers(0, len(DATA) + 9), COUNTS), min_size=1, max_size=12))
def test_cursor_window_contains_requested_range_after_any_seek(ranges):
    cursor = Cursor(MemorySource("data", DATA))
    for offset, count in ranges:
        window, window_offset = cursor.get_window(offset, count)
        assert window_offset <= offset
        assert window[offset - window_offset :][:count] == DATA[offset : offset + count]


def test_cursor_read_ahead_shrinks_after_seek_and_grows_while_sequential():
    cursor = Cursor(source := RecordingSource(DATA))
    source.read_sizes.clear()
    for cursor.position in range(100_000, 200_000, 20_000):
        cursor.read(10)
    assert sum(source.read_sizes) < 20_000
    source.read_sizes.clear()
    while cursor.read(10):
        pass
    assert len(source.read_sizes) < 10
