"""Loads a model and runs it on the arrays of an input file."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol

from ..core import interop
from ..core.array_types import HostArray
from ..core.limits import Limits
from ..errors import MismatchError
from ..runner.model import Model, load_model
from .run_inputs import InputFile
from .spooling import is_stream, open_seekable

type Outputs = dict[str, HostArray]
"""The outputs for one input file, by name."""


class ModelLoader(Protocol):
    def __call__(self, outputs: Sequence[str] | None) -> Model:
        """Load the model with these layers as its outputs; None selects its own."""


@contextlib.contextmanager
def open_model_loader(
    source: Any, external_data: Any, *, is_reusable: bool, limits: Limits, **model_options: Any
) -> Iterator[ModelLoader]:
    """Yield a function that loads the model of `source`.

    Args:
        source: a path or a binary file object.
        external_data: the `weights` argument of `load_model`.
        is_reusable: copy pipes to temporary files, so that the function can be called repeatedly.
        limits: for the copies and for `load_model`.
        model_options: other keyword arguments of `load_model`.
    """
    with contextlib.ExitStack() as stack:
        files, copies = [source, external_data], []
        for index, file in enumerate(files):
            if is_reusable and is_stream(file):
                files[index] = stack.enter_context(open_seekable(file, limits))
                copies.append(files[index])

        def load(outputs: Sequence[str] | None) -> Model:
            for copy in copies:
                copy.seek(0)
            return load_model(
                files[0], weights=files[1], outputs=outputs, limits=limits, **model_options
            )

        yield load


def run_model(
    model: Model, input_file: InputFile, residual: Literal["subtract", "add"] | None = None
) -> Outputs:
    """Run `model` on `input_file`, and return its outputs in host memory.

    `residual` replaces the output with input minus output ("subtract"), or with their sum ("add").

    Raises:
        MismatchError: the model rejects the arrays of `input_file`.
        ValueError: `residual` is set, and the model does not have one output of the input's shape.
    """
    try:
        results = model(*(input_file.arrays[spec.name] for spec in model.inputs))
    except (TypeError, ValueError) as error:
        raise MismatchError(f"{input_file.name}: {error}") from None
    outputs = [*map(interop.to_numpy, results if isinstance(results, tuple) else (results,))]
    if residual:
        first_input = next(iter(input_file.arrays.values()))
        shapes = [output.shape for output in outputs]
        if shapes != [first_input.shape]:
            raise ValueError(
                f"residual={residual!r} needs one output of the input's shape "
                f"{first_input.shape}, but the outputs have shapes {shapes}"
            )
        outputs = [first_input - outputs[0] if residual == "subtract" else first_input + outputs[0]]
    return dict(zip(model.output_names, outputs, strict=True))
