"""Runs Python code in a fresh process, and measures its peak memory."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MIB = 1 << 20

# Source code that defines `read_counter`, which reads a field of a file in /proc/self.
READ_COUNTER_SOURCE = """
import re, sys, numpy
def read_counter(file, name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/" + file).read())[1])
"""


def run_python(code: str, *arguments: object) -> str:
    """Run `code` in a new interpreter that imports this checkout, and return its stdout."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    # An installed package has its bytecode, so a checkout must be allowed to write its own.
    environment = {
        name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"
    }
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def measure_peak_memory(code: str, *arguments: object) -> int:
    """Return the peak resident bytes that `code` adds to a process that has imported NumPy."""
    script = f"{READ_COUNTER_SOURCE}before = read_counter('status', 'VmRSS')\n{code}\n"
    script += "print(read_counter('status', 'VmHWM') - before)"
    return 1024 * int(run_python(script, *arguments).split()[-1])
