"""Runs each benchmark at a size too small to time, and tests the harness."""

import json

import numpy as np
import pytest

from bench.__main__ import SUITES, main
from bench.gpu.suite import SANITIZED_TESTS, TIMED_CASES
from bench.harness.report import Report, compute_speedup, get_case_name
from bench.harness.timing import WrongResultError, check_close, compare_timings
from gpuweights.backends.cuda import tile_table
from gpuweights.plan.views import Storage
from scripts import fit_tile_costs
from tests.support.cuda import H100
from tests.support.environment import ROOT


def assert_case_yields_results(suite, case, directory):
    results_path = directory / "results.json"
    status = main([suite, "--tiny", "--only", case, "--out", str(results_path)])
    results = json.loads(results_path.read_text())
    assert (status, results["errors"]) == (0, {})
    assert results["results"]


@pytest.mark.parametrize("case", SUITES["cpu"])
def test_cpu_case_at_tiny_size_gives_results(case, tmp_path):
    assert_case_yields_results("cpu", case, tmp_path)


@pytest.mark.parametrize("case", [get_case_name(case) for case in TIMED_CASES])
def test_gpu_case_at_tiny_size_gives_results(case, tmp_path, simulator):
    assert_case_yields_results("gpu", case, tmp_path)


@pytest.mark.parametrize(
    ("output", "status", "expected_statuses"),
    [
        ("0 errors", 0, [0, 0]),
        ("1 error", 1, [1, 1]),
        ("FAILED: dtype not supported", 1, [1, 1]),
        ("========= Error: Device not supported", 1, [0, 1]),
    ],
)
def test_sanitizer_skip_fails_only_a_release_run(
    output, status, expected_statuses, tmp_path, monkeypatch, simulator
):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\necho {output}\nexit {status}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    arguments = ["gpu", "--only", "sanitizer", "--out", str(tmp_path / "out.json")]
    assert [main(arguments), main([*arguments, "--release"])] == expected_statuses


def test_sanitized_test_files_exist():
    assert [path for path in SANITIZED_TESTS if not (ROOT / path).is_file()] == []


def test_fit_costs_selects_fastest_tiles_of_synthetic_device():
    device_costs = tile_table.COSTS._replace(split=30_000, load=4)
    layers = []
    for pixels, out_channels, k_tiles in [
        (49, 512, 72),
        (196, 256, 36),
        (3136, 64, 9),
        (1, 999, 64),
    ]:
        problem = tile_table.GemmProblem(Storage.FLOAT16, 1, pixels, out_channels, k_tiles)
        times = {
            choice: tile_table.estimate_time(problem, *choice, H100, device_costs) / 1e3
            for choice in tile_table.iter_candidates(problem, H100)
        }
        layers.append((problem, times, {}))

    def get_worst_slowdown(costs):
        return max(
            times[min(times, key=lambda x: tile_table.estimate_time(problem, *x, H100, costs))]
            / min(times.values())
            for problem, times, _ in layers
        )

    assert get_worst_slowdown(tile_table.COSTS) > 1.2
    assert get_worst_slowdown(fit_tile_costs.fit_costs(layers)) < 1.05


def test_harness_rejects_wrong_result_before_timing():
    with pytest.raises(WrongResultError):
        compare_timings({"ours": lambda: {"w": np.zeros(2)}}, {"w": -np.zeros(2)})
    with pytest.raises(WrongResultError):
        check_close("ours", np.array([np.nan, 1]), np.ones(2))


def test_report_continues_after_missed_target_or_error_and_fails_run(tmp_path):
    missed, failed = (Report(tmp_path / name, on_gpu=False, enforce_targets=True) for name in "ab")
    missed.run_case("slow", iter([compute_speedup("ours", 1, 1.9, at_least=2)]))
    failed.run_case("broken", (1 / 0 for _ in "x"))
    failed.run_case("fine", iter([compute_speedup("ours", 1, 2, at_least=2)]))
    assert (missed.finish(), failed.finish()) == (1, 1)
    assert [row["met"] for row in json.loads((tmp_path / "b").read_text())["results"]] == [True]
