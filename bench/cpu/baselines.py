"""Reimplementations of the common `.wts` readers and writers, and a lower bound for reading."""

import io
import os
import struct
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gpuweights.core.array_types import HostArray
from gpuweights.core.threads import resolve_thread_count

from ..harness.timing import WrongResultError


def build_stream_reader(directory: Path) -> Path:
    """Compile `stream_reader.cpp` at -O2 into `directory`, and return the program's path."""
    program = directory / "stream_reader"
    if not program.exists():
        source = Path(__file__).with_name("stream_reader.cpp")
        subprocess.run(["g++", "-std=c++17", "-O2", source, "-o", program], check=True)
    return program


def time_stream_reader(path: Path, expected: Mapping[str, HostArray], rounds: int) -> float:
    """Return the C++ reader's best time. It times itself, which excludes process start-up."""
    expected_checksum = sum(int(values.view("u4").sum(dtype="u8")) for values in expected.values())
    times = []
    for _ in range(rounds):
        seconds, checksum = subprocess.check_output(
            [build_stream_reader(path.parent), path]
        ).split()
        if int(checksum) != expected_checksum:
            raise WrongResultError("the C++ reader returned different values")
        times.append(float(seconds))
    return min(times)


def read_without_decoding(path: Path, element_count: int) -> HostArray:
    """Read the file in cache-sized chunks and fill a result once, on every core."""
    result = np.empty(element_count, np.uint32)
    thread_count = resolve_thread_count(None)
    chunk_length = 1 << 15

    def read_partition(worker_index: int) -> None:
        text = np.empty(9 * chunk_length, np.uint8)
        end = element_count * (worker_index + 1) // thread_count
        for start in range(element_count * worker_index // thread_count, end, chunk_length):
            os.preadv(file.fileno(), [text.data], 9 * start)
            result[start : min(start + chunk_length, end)].fill(1)

    with path.open("rb") as file, ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(read_partition, range(thread_count)))
    return result


def write_with_hex(tensors: Mapping[str, HostArray]) -> io.BytesIO:
    output = io.BytesIO()
    output.write(b"%d\n" % len(tensors))
    for name, values in tensors.items():
        output.write(f"{name} {values.size} ".encode())
        output.write(values.astype(">f4").tobytes().hex(" ", 4).encode())
        output.write(b"\n")
    return output


def write_with_struct(tensors: Mapping[str, HostArray]) -> io.StringIO:
    """Write as the exporter scripts do, with one `struct.pack` call per value."""
    output = io.StringIO()
    output.write(f"{len(tensors)}\n")
    for name, values in tensors.items():
        output.write(f"{name} {values.size}")
        for value in values:
            output.write(" " + struct.pack(">f", float(value)).hex())
        output.write("\n")
    return output
