"""Run a network on arrays or images."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import options, run_options
from .console import ExitStatus, print_inferred_arch, print_json, print_stderr
from .run_report import print_conversions, print_nan_errors, print_report

if TYPE_CHECKING:
    from ..runner.model import Model
    from ..tools.run_inputs import InputFile
    from ..vision.preprocessing import ImageOptions

_RESIDUAL_DESCRIPTIONS = {
    "subtract": "run, subtract the output from the input",
    "add": "run, add the input to the output",
}

add_arguments = run_options.add_arguments


def run_command(arguments: argparse.Namespace) -> ExitStatus:
    from ..tools.run import open_model_loader, run_model
    from ..tools.run_outputs import save_arrays, save_outputs
    from ..tools.run_summary import summarize_run
    from ..vision.image_writer import get_image_format

    image_options = run_options.get_image_options(arguments)
    options.check_standard_input(arguments.file, arguments.external_data, *arguments.inputs)
    writes_to_stdout = options.check_standard_output(arguments, arguments.output, arguments.dump)
    run_options.check_targets(arguments)
    with open_model_loader(
        arguments.file,
        arguments.external_data,
        is_reusable=arguments.dump is not None,
        arch=arguments.arch,
        verify_checksum=arguments.verify_checksum,
        precision=arguments.precision,
        **options.get_resource_options(arguments),
        device=options.select_device(arguments),
    ) as load_model:
        model = load_model(arguments.layer)
        run_options.check_inputs_not_overwritten(arguments, model)
        if model.arch and not arguments.arch:
            print_inferred_arch(model.arch, has_graph=True)
        run_options.check_precision(arguments, model)
        input_files = _read_inputs(arguments, model, image_options)
        results = [run_model(model, file, arguments.residual) for file in input_files]
        top_count = arguments.top or run_options.DEFAULT_TOP_COUNT
        report = summarize_run(model, input_files, results, top_count)
        run_options.check_top(arguments, report)
        if arguments.profile:
            report["seconds"] = model.profile(*input_files[0].arrays.values())
        if arguments.dump is not None:
            dump_model = load_model(model.layers)
            layer_outputs = [run_model(dump_model, file) for file in input_files]
            print_conversions(arguments.dump, save_arrays(layer_outputs, arguments.dump))

    has_nan = any(summary["nan_count"] for summary in report["results"])
    if has_nan and get_image_format(arguments.output):
        print_stderr(f"{arguments.output}: not written, because an image cannot hold NaN")
    elif arguments.output is not None:
        conversions = save_outputs(input_files, results, arguments.output, arguments.bit_depth)
        print_conversions(arguments.output, conversions)
    if arguments.json:
        print_json(report)
    else:
        with contextlib.redirect_stdout(sys.stderr if writes_to_stdout else sys.stdout):
            print_report(report)
    print_nan_errors(report)
    return ExitStatus.FAILURE if has_nan else ExitStatus.SUCCESS


def _read_inputs(
    arguments: argparse.Namespace, model: "Model", image_options: "ImageOptions"
) -> Sequence["InputFile"]:
    """Read every input file, and print the conversions that were made to it."""
    from ..tools.run_inputs import read_input_file

    resources = options.get_resource_options(arguments)
    input_files = [
        read_input_file(source, model, image_options, **resources) for source in arguments.inputs
    ]
    flags = ", ".join(run_options.list_image_flags(arguments))
    if flags and not any(file.preprocessing for file in input_files):
        raise ValueError(
            f"{flags} can be applied only to an image, but {input_files[0].name} holds arrays"
        )
    for file in input_files:
        conversions = list(file.conversions)
        if flags and not file.preprocessing:
            conversions.append(f"skip {flags} (only for images)")
        if arguments.residual:
            conversions.append(_RESIDUAL_DESCRIPTIONS[arguments.residual])
        print_conversions(file.name, conversions)
    return input_files
