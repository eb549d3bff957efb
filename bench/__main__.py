"""`python -m bench [cpu|gpu]`. Exits with 1 on a wrong result, an error or a missed target."""

import argparse
import tempfile
from pathlib import Path

from .chart import draw_chart
from .cpu import suite as cpu_suite
from .gpu import suite as gpu_suite
from .harness.files import BenchmarkFiles
from .harness.report import Report, get_case_name

SUITES = {
    "cpu": {get_case_name(case): case for case in cpu_suite.CASES},
    "gpu": {get_case_name(case): case for case in gpu_suite.CASES},
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="cpu")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run only these cases")
    parser.add_argument("--out", type=Path, help="the results file; default: results-SUITE.json")
    parser.add_argument(
        "--keep", type=Path, metavar="DIRECTORY", help="keep the generated files here, for reuse"
    )
    parser.add_argument("--tiny", action="store_true", help="use tiny inputs; ignore the targets")
    parser.add_argument("--release", action="store_true", help="fail if a case is skipped")
    arguments = parser.parse_args(argv)
    cases = SUITES[arguments.suite]
    if unknown := set(arguments.only or ()) - set(cases):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {', '.join(cases)}")
    results_path = arguments.out or Path(f"results-{arguments.suite}.json")
    report = Report(
        results_path,
        on_gpu=arguments.suite == "gpu",
        enforce_targets=not arguments.tiny,
        is_release=arguments.release,
    )
    with tempfile.TemporaryDirectory(prefix="gpuweights-bench-") as temporary_directory:
        files = BenchmarkFiles(arguments.keep or Path(temporary_directory), is_tiny=arguments.tiny)
        files.directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.only or cases:
            report.run_case(name, cases[name](files))
    if arguments.suite == "cpu" and results_path.exists():
        draw_chart(results_path.with_suffix(".svg"), results_path)
    return report.finish()


if __name__ == "__main__":
    raise SystemExit(main())
