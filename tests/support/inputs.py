"""Seeded arrays, and sources of each type."""

import io

import numpy as np


def make_random_bits(count, seed=0):
    """Return random float32 bit patterns, including NaN payloads, infinities and denormals."""
    return np.random.default_rng(seed).integers(0, 1 << 32, count, "u4").view("f4")


def make_random_array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f4")


class Pipe(io.RawIOBase):
    """A file that cannot seek, and returns at most `step` bytes at a time."""

    def __init__(self, data, step=1 << 16):
        self._file, self._step = io.BytesIO(data), step

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._file.readinto(memoryview(buffer)[: self._step])

    @property
    def consumed(self):
        return self._file.tell()


def make_sources(data, directory):
    """Return `data` as a path, a buffer and a pipe."""
    path = directory / "weights"
    path.write_bytes(data)
    return path, data, Pipe(data)
