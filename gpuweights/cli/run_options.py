"""Defines and validates the options of `run`."""

import argparse
import contextlib
import os
from typing import TYPE_CHECKING

from ..core.messages import quote
from . import options
from .console import print_stderr

if TYPE_CHECKING:
    from ..runner.model import Model
    from ..tools.run_summary import RunReport
    from ..vision.preprocessing import ImageOptions

DEFAULT_TOP_COUNT = 3
# The flag of each field of `ImageOptions`.
_IMAGE_FLAGS = {
    "pixel_max": "--pixel-max",
    "mean": "--mean",
    "std": "--std",
    "resize_mode": "--fit",
    "background": "--background",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        type=options.parse_source,
        metavar="input",
        help="a .npy, a .npz or an image, or - for standard input",
    )
    options.add_weights(parser)
    parser.add_argument("--arch", help="the architecture, unless the tensors match only one")
    options.add_layer(parser)
    options.add_checksum(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=options.parse_target,
        metavar="OUT",
        help="save the outputs: a .npz or an image, or - for a .npz on standard output",
    )
    parser.add_argument(
        "--dump", type=options.parse_target, metavar="OUT.npz", help="save every layer's output"
    )
    parser.add_argument(
        "--profile", action="store_true", help="show each layer's time on the first input"
    )
    parser.add_argument(
        "--top", type=options.parse_positive_int, help=f"classes to show ({DEFAULT_TOP_COUNT})"
    )
    parser.add_argument("--precision", choices=("fp32", "tf32", "fp16", "bf16"), default="fp32")
    parser.add_argument(
        "--residual",
        choices=("subtract", "add"),
        help="subtract the output from the input, or add the two",
    )
    options.add_device(parser)
    options.add_resources(parser)
    images = parser.add_argument_group("images", "The model's metadata gives the defaults.")
    images.add_argument("--pixel-max", type=float, help="the value of white: usually 1 or 255")
    images.add_argument("--mean", type=_parse_numbers, help="then subtract M or R,G,B")
    images.add_argument("--std", type=_parse_numbers, help="then divide by S or R,G,B")
    images.add_argument(
        "--fit",
        dest="resize_mode",
        choices=("crop", "resize", "pad", "none"),
        help="how an image gets the model's size",
    )
    images.add_argument(
        "--background",
        type=_parse_color,
        metavar="COLOR",
        help="composite transparent pixels over this: white, black or #RRGGBB",
    )
    images.add_argument(
        "--bit-depth", type=int, choices=(8, 16), help="of an output image; default: the input's"
    )


def _parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or R,G,B, not {text!r}") from None


def _parse_color(text: str) -> tuple[int, ...]:
    from PIL import ImageColor

    with contextlib.suppress(ValueError):
        color = ImageColor.getrgb(text)
        if len(color) == 3 and max(color) <= 255:
            return color
    raise argparse.ArgumentTypeError(f"expected a color name or #RRGGBB, not {text!r}")


def get_image_options(arguments: argparse.Namespace) -> "ImageOptions":
    from ..vision.preprocessing import ImageOptions

    return ImageOptions(**{name: getattr(arguments, name) for name in _IMAGE_FLAGS})


def list_image_flags(arguments: argparse.Namespace) -> list[str]:
    """List the flags in `arguments` that apply only to input images."""
    return [flag for name, flag in _IMAGE_FLAGS.items() if getattr(arguments, name) is not None]


def check_targets(arguments: argparse.Namespace) -> None:
    """Raise `ValueError` if `-o`, `--dump` and `--bit-depth` are invalid or conflict."""
    from ..tools.overwrite import is_same_file
    from ..tools.run_outputs import select_array_format
    from ..vision.image_writer import get_image_format

    output, dump = arguments.output, arguments.dump
    if not get_image_format(output):
        if arguments.bit_depth:
            raise ValueError("--bit-depth applies only if -o names an image")
        if output is not None:
            select_array_format(output)
    if dump is not None:
        select_array_format(dump)
    if output is not None and dump is not None:
        # Neither file needs to exist yet, so the resolved paths are compared too.
        paths = {
            os.path.realpath(target if isinstance(target, str) else "/dev/stdout")
            for target in (output, dump)
        }
        if len(paths) == 1 or is_same_file(output, dump):
            raise ValueError("-o and --dump name the same file")


def check_inputs_not_overwritten(arguments: argparse.Namespace, model: "Model") -> None:
    """Raise `ValueError` if `-o` or `--dump` is one of the files of `model`, or an input."""
    from ..tools.overwrite import list_external_data, reject_overwrite

    external_data = list_external_data(arguments.file, arguments.external_data, model.metadata)
    for target in (arguments.output, arguments.dump):
        if target is not None:
            reject_overwrite(target, [arguments.file, *external_data, *arguments.inputs])


def check_precision(arguments: argparse.Namespace, model: "Model") -> None:
    """Raise `ValueError` if the device lacks `--precision`; with `--device auto`, print a note."""
    if model.precision == arguments.precision:
        return
    cause = f"{model.device} does not support --precision {arguments.precision}"
    if arguments.device != "auto":
        raise ValueError(f"{cause}; with --device auto it falls back to {model.precision}")
    print_stderr(f"precision: {model.precision} ({cause})")


def check_top(arguments: argparse.Namespace, report: "RunReport") -> None:
    """Raise `ValueError` if `--top` is given and no output in `report` holds class scores."""
    summaries = report["results"]
    if arguments.top and not any("top" in summary for summary in summaries):
        raise ValueError(
            f"--top applies only to class scores, but output {quote(summaries[0]['output'])} has "
            f"shape {summaries[0]['shape']}"
        )
