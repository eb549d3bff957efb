"""Rewrite a weight file as .wts, .safetensors, .npz or .mat, or with its graph as .onnx."""

import argparse
import re

from ..core.messages import format_count
from . import options
from .console import (
    ExitStatus,
    format_skipped,
    open_progress_bar,
    print_inferred_arch,
    print_json,
    print_stderr,
    print_stdout,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser, "source")
    parser.add_argument(
        "target", type=options.parse_target, help="the file to write, or - for standard output"
    )
    parser.add_argument(
        "--format", help="wts, safetensors, npz, mat or onnx; default: the target's suffix"
    )
    parser.add_argument("--dtype", help="round floats to float16, bfloat16, float32 or float64")
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument(
        "--arch", help="restore shapes from this architecture; default: inferred for .wts"
    )
    shapes.add_argument(
        "--like",
        dest="shape_template",
        metavar="TEMPLATE",
        help="restore shapes from this weight file",
    )
    parser.add_argument("--strip-prefix", default="", metavar="TEXT", help="remove this from names")
    parser.add_argument("--add-prefix", default="", metavar="TEXT", help="prepend this to names")
    options.add_weights(parser)
    options.add_checksum(parser)
    options.add_resources(parser)
    onnx = parser.add_argument_group("ONNX")
    onnx.add_argument(
        "--input-shape",
        type=_parse_shape,
        action="append",
        metavar="N,C,H,W",
        help="one for each input; ? marks a dynamic axis",
    )
    options.add_layer(onnx)


def _parse_shape(text: str) -> list[int | None]:
    sizes = re.split(r"[,x ]+", text.strip())
    return [None if size in ("?", "-1") else options.parse_positive_int(size) for size in sizes]


def run_command(arguments: argparse.Namespace) -> ExitStatus:
    from ..tools.convert import convert

    options.check_standard_input(arguments.source, arguments.external_data)
    writes_to_stdout = options.check_standard_output(arguments, arguments.target)
    with open_progress_bar("convert") as progress:
        result = convert(
            arguments.source,
            arguments.target,
            weights=arguments.external_data,
            input_shapes=arguments.input_shape,
            outputs=arguments.layer,
            verify_checksum=arguments.verify_checksum,
            format=arguments.format,
            dtype=arguments.dtype,
            arch=arguments.arch,
            like=arguments.shape_template,
            strip_prefix=arguments.strip_prefix,
            add_prefix=arguments.add_prefix,
            **options.get_resource_options(arguments),
            progress=progress,
        )
    if result.inferred_arch:
        print_inferred_arch(result.inferred_arch, has_graph=result.format == "onnx")
    if result.shapes_unknown:
        print_stderr(
            "the tensors are flat: they match no known architecture; --like FILE restores shapes"
        )
    if result.skipped:
        print_stderr(f"not converted: {format_skipped(result.skipped)}")
    if arguments.json:
        print_json(result)
    elif not writes_to_stdout:
        tensors = format_count(result.tensor_count, "tensor")
        print_stdout(f"{result.target}: wrote {tensors}, {result.element_count:,} values")
    return ExitStatus.SUCCESS
