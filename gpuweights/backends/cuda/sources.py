"""The source text of each kernel variant."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .header import HEADER_NAME, generate_header

KERNEL_DIRECTORY = Path(__file__).parents[2] / "_kernels"
DEFAULT_THREADS = 256


class KernelSpec(NamedTuple):
    """One variant of a kernel in `kernels/`, with its block's configuration."""

    file: str
    name: str
    definitions: tuple[tuple[str, object], ...] = ()
    """Macros that select the variant. They never hold text from a weight file."""
    threads: int = DEFAULT_THREADS
    shared_bytes: int = 0
    """Dynamic shared memory."""
    architecture: str = ""
    """An architecture-specific target such as "sm_90a", if the variant needs one."""

    @property
    def options(self) -> tuple[str, ...]:
        # NVRTC 12 would take a generic lambda for host code.
        options = "--std=c++17", "-default-device"
        return (*options, f"-arch={self.architecture}") if self.architecture else options


@cache
def read_source(file: str) -> str:
    """Return a file with each header inlined once: CuPy's cache would not notice one change."""
    included: set[str] = set()

    def expand(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = generate_header() if name == HEADER_NAME else (KERNEL_DIRECTORY / name).read_text()
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.M)

    return expand(file)


def format_definitions(spec: KernelSpec) -> str:
    """Return the lines that precede the source of `spec.file`."""
    definitions = (("THREADS", spec.threads), *spec.definitions)
    return "".join(f"#define {name} {value}\n" for name, value in definitions)


def list_kernel_names(text: str) -> list[str]:
    return re.findall(r"^KERNEL (\w+)", text, re.M)
