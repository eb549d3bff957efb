"""Summarizes each output of a run as its top classes, its values or its range."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from ..core.array_types import HostArray
from ..core.tensor_info import Shape
from ..runner.model import Model
from .run import Outputs
from .run_inputs import InputFile

_MAX_LISTED_VALUES = 16

ClassScore = TypedDict("ClassScore", {"class": int, "score": float, "name": NotRequired[str]})


class OutputSummary(TypedDict):
    """One output for one input file. It has either `top`, `values`, or `min`, `mean` and `max`."""

    input: str
    output: str
    shape: Shape
    nan_count: int
    top: NotRequired[list[list[ClassScore]]]
    """The best classes of each sample. The list is empty for a sample with a NaN score."""
    values: NotRequired[list[float]]
    min: NotRequired[float]
    mean: NotRequired[float]
    max: NotRequired[float]


class RunReport(TypedDict):
    device: str
    arch: str | None
    precision: str
    results: list[OutputSummary]
    seconds: NotRequired[dict[str, float]]
    """The time of each layer, if the run was profiled."""


def summarize_run(
    model: Model, input_files: Sequence[InputFile], results: Sequence[Outputs], top_count: int
) -> RunReport:
    """Summarize the `results` of `model` for `input_files`, with up to `top_count` classes."""
    class_names = model.metadata.get("classes")
    summaries = [
        _summarize_output(file.name, name, array, top_count, class_names)
        for file, outputs in zip(input_files, results, strict=True)
        for name, array in outputs.items()
    ]
    return RunReport(
        device=model.device, arch=model.arch, precision=model.precision, results=summaries
    )


def _summarize_output(
    input_name: str, output_name: str, array: HostArray, top_count: int, class_names: object
) -> OutputSummary:
    values = array.astype(np.float64)
    summary = OutputSummary(
        input=input_name, output=output_name, shape=array.shape, nan_count=_count_nan(values)
    )
    if _holds_class_scores(array):
        rows = values.reshape(array.shape[:2])
        summary["top"] = [_list_top_classes(row, top_count, class_names) for row in rows]
    elif array.size <= _MAX_LISTED_VALUES:
        # float64 would round a 64-bit integer.
        summary["values"] = (array if array.dtype.kind in "iu" else values).ravel().tolist()
    else:
        with np.errstate(invalid="ignore"):  # Infinities of both signs have no mean.
            summary.update({"min": values.min(), "mean": values.mean(), "max": values.max()})
    return summary


def _holds_class_scores(array: HostArray) -> bool:
    """Return whether `array` has one row of several scores for each sample."""
    return bool(array.ndim >= 2 and array.shape[1] > 1 and set(array.shape[2:]) <= {1})


def _count_nan(array: HostArray) -> int:
    return int(np.count_nonzero(np.isnan(array)))


def _list_top_classes(scores: HostArray, top_count: int, class_names: object) -> list[ClassScore]:
    if _count_nan(scores):
        return []
    indices = (-scores).argsort(kind="stable")[:top_count].tolist()
    classes: list[ClassScore] = [{"class": index, "score": scores[index]} for index in indices]
    if isinstance(class_names, list) and len(class_names) == len(scores):
        for entry in classes:
            entry["name"] = class_names[entry["class"]]
    return classes
