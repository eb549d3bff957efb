"""Read every byte of a file; report corruption, invalid values and architecture mismatches."""

import argparse
from typing import TYPE_CHECKING

from ..core.messages import format_count, quote
from . import options
from .console import ExitStatus, format_skipped, open_progress_bar, print_json, print_stdout

if TYPE_CHECKING:
    from ..tools.verify import Verification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser)
    parser.add_argument("--arch", help="also check names and sizes against this architecture")
    options.add_weights(parser)
    options.add_resources(parser)


def run_command(arguments: argparse.Namespace) -> ExitStatus:
    from ..tools.verify import verify

    options.check_standard_input(arguments.file, arguments.external_data)
    with open_progress_bar("verify") as progress:
        result = verify(
            arguments.file,
            weights=arguments.external_data,
            arch=arguments.arch,
            progress=progress,
            **options.get_resource_options(arguments),
        )
    if arguments.json:
        print_json(result)
    else:
        for category, findings in _format_findings(result).items():
            print_stdout(*(f"{category}: {finding}" for finding in findings))
        print_stdout(_format_status(result, arguments.arch))
    return ExitStatus.SUCCESS if result.ok else ExitStatus.FAILURE


def _format_findings(result: "Verification") -> dict[str, list[str]]:
    findings = result.mismatch.format_findings() if result.mismatch else {}
    if "prefix" in findings:
        findings["prefix"][0] += ", which `convert --strip-prefix` removes"
    for category, counts in (
        ("NaN", result.nan),
        ("Inf", result.inf),
        ("negative variance", result.negative_variance),
        ("float16 bits read as float32 denormals", result.float16_bits),
        ("would overflow float16", result.float16_overflow),
    ):
        findings[category] = [
            f"{quote(name)}, {format_count(count, 'value')}" for name, count in counts.items()
        ]
    consequence = "; tensorrtx keeps only the last" if result.format == "wts" else ""
    findings["repeated name"] = [
        f"{quote(name)}, {count} copies{consequence}"
        for name, count in result.repeated_names.items()
    ]
    findings["not checked"] = [format_skipped(result.skipped)] if result.skipped else []
    findings["error"] = [result.error] if result.error else []
    return findings


def _format_status(result: "Verification", arch: str | None) -> str:
    if not result.ok:
        return f"{result.file}: failed"
    details = [format_count(result.tensor_count, "tensor"), f"{result.element_count:,} values"]
    if arch:
        details.append(f"fits {arch}")
    return f"{result.file}: ok ({', '.join(details)})"
