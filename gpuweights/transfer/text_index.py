"""Calls the kernels that count the tokens and lines of hex text."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from ..core.arithmetic import ceil_div
from ..core.array_types import HostArray
from ..io.source import Source
from ..jit.loader import get_kernel
from .decode import ScratchBuffer
from .records import DecodeError
from .structs import LINE_FRAGMENT, TEXT_BLOCK_BYTES, TEXT_RANGE
from .workers import WorkerPool

_MIN_TASK_BLOCKS = 16
_MAX_TASK_BLOCKS = 64
_MAX_TASK_FRAGMENTS = 1 << 19


def count_tokens(address: int, nbytes: int, newline: int) -> tuple[int, bool]:
    """Scan the `nbytes` of text at `address`, up to the first byte that equals `newline`.

    Returns:
        The number of tokens before that byte, and whether the text contains it.
    """
    result = get_kernel("hex.count_tokens").call(address, nbytes, newline, 0)
    token_count, has_newline = divmod(result, 2)
    return token_count, bool(has_newline)


def split_lines(source: Source, start: int, max_lines: int, thread_count: int) -> HostArray:
    """Split text at newlines and block boundaries, and count the tokens of each fragment.

    Args:
        source: the text.
        start: the offset to start at.
        max_lines: the maximum number of lines to accept.
        thread_count: the maximum number of threads.

    Returns:
        A LINE_FRAGMENT array in file order. Each fragment is shorter than 512 KiB.

    Raises:
        DecodeError: there are too many lines, a token is too long, or a read fails.
    """
    split = get_kernel("hex.split_lines").call
    block_count = ceil_div(source.size - start, TEXT_BLOCK_BYTES)
    task_blocks = min(max(block_count // (2 * thread_count), _MIN_TASK_BLOCKS), _MAX_TASK_BLOCKS)
    task_bytes = task_blocks * TEXT_BLOCK_BYTES
    remaining_fragments = max_lines + block_count
    capacity = min(remaining_fragments, _MAX_TASK_FRAGMENTS)
    results: dict[int, bytes] = {}

    @contextlib.contextmanager
    def open_worker() -> Iterator[Callable[[int], int]]:
        fragments = np.empty(capacity, LINE_FRAGMENT)
        text_range = np.empty(1, TEXT_RANGE)
        text_range["fd"] = source.fd
        text_range["base"] = source.base
        text_range["size"] = source.size
        text_range["body_offset"] = start
        addresses = text_range.ctypes.data, fragments.ctypes.data

        def split_range(offset: int) -> int:
            text_range["start"] = offset
            text_range["stop"] = min(offset + task_bytes, source.size)
            if (count := split(*addresses, capacity, scratch)) < 0:
                raise DecodeError
            results[offset] = fragments[:count].tobytes()
            return count

        with ScratchBuffer() as scratch:
            yield split_range

    def check_total(count: int) -> None:
        nonlocal remaining_fragments
        remaining_fragments -= count
        if remaining_fragments < 0:
            raise DecodeError

    offsets = range(start, source.size, task_bytes)
    with WorkerPool(open_worker, thread_count, check_total) as pool:
        pool.submit(offsets)
    return np.frombuffer(b"".join(map(results.__getitem__, offsets)), LINE_FRAGMENT)
