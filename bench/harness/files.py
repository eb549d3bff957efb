"""Weight files with real networks' shapes and seeded values, written without gpuweights."""

import math
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from gpuweights.architectures import registry
from gpuweights.core.array_types import HostArray
from tests.support.environment import SHARED

_CHUNK_LENGTH = 1 << 20


class BenchmarkFiles:
    """Generates each file in `directory` on first use.

    If `is_tiny` is true, no tensor has more than 2,000 elements.
    """

    def __init__(self, directory: Path, *, is_tiny: bool) -> None:
        self.directory = directory
        self.is_tiny = is_tiny
        self.shared_directory = SHARED
        """Published files outside the repository. A case omits the rows of absent files."""
        self.exported_paths: set[Path] = set()
        self.get_tensors = cache(self._generate_tensors)

    def make_random_weights(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, HostArray]:
        """Return seeded weights, scaled so that activations neither vanish nor explode."""
        rng, tensors = np.random.default_rng(0), {}
        for name, shape in shapes.items():
            values = rng.standard_normal(shape or 1, np.float32)
            values *= math.sqrt(1.5 / math.prod(shape[1:])) if len(shape) > 1 else 0.05
            if len(shape) == 1 and name.endswith(("weight", "running_var")):
                values += 0.8
            tensors[name] = values
        return tensors

    def _generate_tensors(self, network: str) -> dict[str, HostArray]:
        """Return flat tensors for `network`, which is an architecture or one of the following.

        In `ARCHITECTURE-pruned`, half of the values are zero. `many-small` has 100,000 short
        tensors. `3.4GB` is as large as the Stable Diffusion UNet.
        """
        rng = np.random.default_rng(1)
        if network == "3.4GB":
            values = rng.standard_normal(2000 if self.is_tiny else 1 << 24, np.float32)
            sizes = [values.size >> (n % 7 * 2) + 1 for n in range(532)]
            return {f"t{n}": values[n : n + size] for n, size in enumerate(sizes)}
        if network == "many-small":
            sizes = rng.integers(1, 64, 100 if self.is_tiny else 100_000).tolist()
            return self.make_random_weights(
                {f"layer{n}.bias": (size,) for n, size in enumerate(sizes)}
            )
        shapes = registry.get_architecture(network.removesuffix("-pruned")).get_shapes({})
        if self.is_tiny:
            shapes = {name: (min(math.prod(shape), 2000),) for name, shape in shapes.items()}
        tensors = {
            name: values.ravel() for name, values in self.make_random_weights(shapes).items()
        }
        if network.endswith("-pruned"):
            for values in tensors.values():
                values[rng.random(values.size) < 0.5] = 0
        return tensors

    def get_wts_path(self, network: str, dialect: str = "two-space") -> Path:
        """Return the `.wts` of `network`, as two-space, one-space, unpadded or prefixed text."""
        path = self.directory / f"{network}-{dialect}.wts"
        if not path.exists():
            extra_space = " " if dialect == "two-space" else ""
            with path.open("wb") as file:
                file.write(b"%d\n" % len(self.get_tensors(network)))
                for name, values in self.get_tensors(network).items():
                    file.write(f"{name} {values.size}{extra_space}".encode())
                    for start in range(0, values.size, _CHUNK_LENGTH):
                        file.write(_format_values(values[start : start + _CHUNK_LENGTH], dialect))
                    file.write(b"\n")
            os.sync()  # Writeback would otherwise overlap the timings.
        return path

    def get_safetensors_path(self, network: str) -> Path:
        from safetensors.numpy import save_file

        path = self.directory / f"{network}.safetensors"
        if not path.exists():
            save_file(self.get_tensors(network), path)
            os.sync()
        return path


@cache
def _get_digit_table() -> HostArray:
    """Return the four hex digits of each 16-bit value, as one uint32."""
    return np.frombuffer(b"".join(b"%04x" % value for value in range(1 << 16)), np.uint32)


def _format_values(values: HostArray, dialect: str) -> HostArray:
    """Return the text of float32 `values` as uint8. Formatting one at a time is much slower."""
    prefix, bits = b" 0x" if dialect == "prefixed" else b" ", values.view("u4")
    tokens = np.empty(bits.size, [("prefix", f"S{len(prefix)}"), ("high", "u4"), ("low", "u4")])
    tokens["prefix"] = prefix
    tokens["high"] = _get_digit_table().take(bits >> 16)
    tokens["low"] = _get_digit_table().take(bits & 0xFFFF)
    text = tokens.view(np.uint8)
    if dialect.endswith("space"):
        return text
    # A leading digit is written only if the value reaches it.
    thresholds = [0] * len(prefix) + [16**power for power in range(7, 0, -1)] + [0]
    return text[(bits[:, None] >= np.array(thresholds, "u4")).ravel()]
