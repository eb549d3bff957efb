"""Rebuilds the full-size MindIR models, BERT-base and the Stable Diffusion 1.5 UNet."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuweights.core.array_types import HostArray

from .files import BenchmarkFiles

_DIRECTORY_NAMES = {"BERT-base": "bert_base", "UNet": "sd15_unet"}


class MindirModel(NamedTuple):
    name: str
    path: Path
    """The graph file. Its data file is in a subdirectory."""
    inputs: list[HostArray]
    outputs: list[HostArray]
    """MindSpore's outputs for `inputs`."""


def read_mindir_model(name: str, path: Path, sample_directory: Path) -> MindirModel:
    """Pair the graph at `path` with `inputs.npz` and `outputs.npz` of `sample_directory`."""
    return MindirModel(
        name=name,
        path=path,
        inputs=list(np.load(sample_directory / "inputs.npz").values()),
        outputs=list(np.load(sample_directory / "outputs.npz").values()),
    )


def iter_full_size_models(files: BenchmarkFiles) -> Iterator[MindirModel]:
    """Yield each model; none if `files.is_tiny`, or if the shared data is absent."""
    root = files.shared_directory / "mindir" / "full_size"
    if files.is_tiny or not root.exists():
        return
    for name, directory_name in _DIRECTORY_NAMES.items():
        path = files.directory / directory_name / f"{directory_name}_graph.mindir"
        if not path.exists():
            subprocess.check_output(
                [sys.executable, "-B", root / "rebuild.py", root / directory_name, path.parent]
            )
            os.sync()
        yield read_mindir_model(name, path, root / directory_name)
