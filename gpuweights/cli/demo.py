"""Classify sample digits with the LeNet-5 that ships in the package."""

import argparse
from typing import TYPE_CHECKING

from . import options
from .console import ExitStatus, print_json, print_stdout

if TYPE_CHECKING:
    from ..core.array_types import HostArray

_DISPLAYED_DIGIT_COUNT = 5
_CHARACTERS_BY_INTENSITY = " .:+#"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)


def run_command(arguments: argparse.Namespace) -> ExitStatus:
    from ..tools.demo import load_sample_digits, run_demo

    result = run_demo(options.select_device(arguments))
    if arguments.json:
        print_json(result)
        return ExitStatus.SUCCESS
    images, _ = load_sample_digits()
    predictions = result.predictions[:_DISPLAYED_DIGIT_COUNT]
    print_stdout(
        *_render_digits(images[:_DISPLAYED_DIGIT_COUNT, 0]),
        "".join(f"read as {digit}".center(16) for digit in predictions).rstrip(),
        "",
        f"Loaded LeNet-5 ({result.tensor_count} tensors, {result.element_count:,} values) from "
        f".wts onto {result.device} in {1e3 * result.load_seconds:.2f} ms.",
        f"Classified {result.digit_count} MNIST digits that it was not trained on in "
        f"{1e3 * result.run_seconds:.2f} ms: {result.correct_count} correct.",
    )
    return ExitStatus.SUCCESS


def _render_digits(images: "HostArray") -> list[str]:
    """Render 32x32 `images` side by side, with one character per 2 columns and 3 rows of pixels."""
    cells = images[:, 4:28].reshape(-1, 8, 3, 16, 2).mean(axis=(2, 4)).transpose(1, 0, 2)
    levels = (cells.reshape(8, -1) * (len(_CHARACTERS_BY_INTENSITY) - 1)).round().astype(int)
    return ["".join(_CHARACTERS_BY_INTENSITY[level] for level in row).rstrip() for row in levels]
