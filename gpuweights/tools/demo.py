"""Runs the LeNet-5 that ships in the package on its sample digits."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core import interop
from ..core.array_types import HostArray
from ..loading import api
from ..runner.model import load_model

DEMO_DIRECTORY = Path(__file__).parents[1] / "demo"


@dataclass(frozen=True, kw_only=True)
class DemoResult:
    """The result of `run_demo`. Each time is the minimum of several runs."""

    device: str
    tensor_count: int
    element_count: int
    digit_count: int
    correct_count: int
    labels: list[int]
    predictions: list[int]
    load_seconds: float
    run_seconds: float


def load_sample_digits() -> tuple[HostArray, HostArray]:
    """Return held-out MNIST digits, as a float32 batch of 1x32x32 images, and their labels."""
    samples = api.load(DEMO_DIRECTORY / "digits.npz")
    images = np.pad(samples["pixels"], ((0, 0), (2, 2), (2, 2)))[:, None] / np.float32(255)
    return images, samples["labels"]


def run_demo(device: str, rounds: int = 3) -> DemoResult:
    """Load the weights onto `device` and classify the sample digits, `rounds` times each."""
    path = DEMO_DIRECTORY / "lenet5.wts"
    images, labels = load_sample_digits()
    model = load_model(path, arch="lenet5-max", device=device)
    load_times, run_times = [], []
    for _ in range(rounds):
        load_start = time.perf_counter()
        tensors = api.load(path, device=device)
        run_start = time.perf_counter()
        predictions = interop.to_numpy(model(images)).argmax(1)
        run_times.append(time.perf_counter() - run_start)
        load_times.append(run_start - load_start)
    return DemoResult(
        device=model.device,
        tensor_count=len(tensors),
        element_count=sum(array.size for array in tensors.values()),
        digit_count=len(labels),
        correct_count=int(np.count_nonzero(predictions == labels)),
        labels=labels.tolist(),
        predictions=predictions.tolist(),
        load_seconds=min(load_times),
        run_seconds=min(run_times),
    )
