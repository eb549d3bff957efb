"""Benchmark results, their targets, and the JSON file that records them."""

import json
import platform
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import gpuweights as gw

_RECORDED_PACKAGE_PREFIXES = (
    "numpy",
    "numba",
    "llvmlite",
    "safetensors",
    "onnxruntime",
    "torch",
    "cupy",
    "scipy",
    "h5py",
    "isal",
)


class SkipCase(Exception):
    """A case cannot run on this machine, or could not finish."""


@dataclass(frozen=True)
class Result:
    """One measurement. `at_least` and `at_most` are its target, if it has one."""

    name: str
    value: float
    unit: str
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def meets_target(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self) -> str:
        target = ""
        if self.at_least is not None or self.at_most is not None:
            bound = f">= {self.at_least:g}" if self.at_most is None else f"<= {self.at_most:g}"
            target = f"{bound} {'ok' if self.meets_target else 'MISSED'}"
        return f"{self.name:<66}{self.value:9.2f} {self.unit:<5}{target:<15}{self.detail}"


def get_case_name(case: Callable[..., object]) -> str:
    """Return the name by which `--only` selects the function `case`."""
    return case.__name__.removeprefix("bench_")


def compute_speedup(
    name: str, seconds: float, baseline_seconds: float, at_least: float | None = None
) -> Result:
    """Return `baseline_seconds / seconds` as a result."""
    detail = _format_times(seconds, baseline_seconds)
    return Result(name, baseline_seconds / seconds, "x", detail, at_least=at_least)


def compute_overhead(
    name: str, seconds: float, baseline_seconds: float, at_most: float | None = None
) -> Result:
    """Return `seconds / baseline_seconds` as a result."""
    detail = _format_times(seconds, baseline_seconds)
    return Result(name, seconds / baseline_seconds, "x", detail, at_most=at_most)


class Report:
    """Prints results and records them in the JSON file at `path`.

    The file is rewritten after each result, so an interrupted run keeps its measurements.
    """

    def __init__(
        self, path: Path, *, on_gpu: bool, enforce_targets: bool, is_release: bool = False
    ) -> None:
        self._path = path
        self._enforce_targets = enforce_targets
        self._is_release = is_release
        machine = _describe_machine(on_gpu)
        self._data: dict[str, Any] = {
            "machine": machine,
            "results": [],
            "errors": {},
            "skipped": {},
        }
        print(machine["processor"], *machine["devices"], sep="\n")

    def run_case(self, case: str, results: Iterator[Result]) -> None:
        """Consume the `results` of `case`. An exception is recorded, so that later cases run."""
        print(f"\n{case}", flush=True)
        try:
            for result in results:
                print(f"  {result}", flush=True)
                fields = asdict(result)
                row = {"case": case, "what": fields.pop("name"), **fields}
                self._data["results"].append({**row, "met": result.meets_target})
                self._write_file()
        except SkipCase as reason:
            self._data["skipped"][case] = str(reason)
            print(f"  SKIPPED: {reason}", flush=True)
            self._write_file()
        except Exception:
            self._data["errors"][case] = traceback.format_exc()
            print(self._data["errors"][case], flush=True)
            self._write_file()

    def finish(self) -> int:
        """Print a summary, and return the exit status."""
        rows = self._data["results"] if self._enforce_targets else []
        missed = [row for row in rows if not row["met"]]
        errors, skipped = self._data["errors"], self._data["skipped"]
        print(
            f"\n{len(missed)} targets missed, {len(errors)} cases failed, "
            f"{len(skipped)} cases skipped"
        )
        print(f"results are in {self._path}")
        return 1 if missed or errors or (skipped and self._is_release) else 0

    def _write_file(self) -> None:
        self._path.write_text(json.dumps(self._data, indent=1))


def _format_times(*times: float) -> str:
    return " against ".join(
        f"{1e3 * seconds:.4g} ms" if seconds < 1 else f"{seconds:.3g} s" for seconds in times
    )


def _describe_machine(on_gpu: bool) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "devices": [
            f"{info.name}: {info.detail}" for info in gw.devices() if on_gpu or info.name == "cpu"
        ],
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {
            package.name: package.version
            for package in metadata.distributions()
            if package.name.startswith(_RECORDED_PACKAGE_PREFIXES)
        },
    }
