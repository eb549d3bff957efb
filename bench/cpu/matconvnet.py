"""MatConvNet files: a full-size VGG-19, a LeNet-5 and a DnCNN, written with SciPy and h5py."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import gpuweights as gw
from gpuweights.architectures import registry
from gpuweights.core.array_types import HostArray
from gpuweights.tools.bench import measure_best_times
from tests.support.mat_files import encode_mat, make_cell, to_matlab_filters

from ..harness.files import BenchmarkFiles
from ..harness.report import Result, compute_speedup
from ..harness.subprocesses import MIB, measure_peak_memory
from ..harness.timing import check_bits


def _make_layers(
    names: list[str], shapes: Sequence[tuple[int, ...]]
) -> tuple[list[dict[str, Any]], dict[str, HostArray]]:
    """Return the SimpleNN layers of convolutions separated by ReLUs, and their tensors."""
    rng, layers = np.random.default_rng(0), []
    tensors: dict[str, HostArray] = {}
    for name, shape in zip(names, shapes, strict=True):
        w = rng.standard_normal(shape, np.float32) * np.float32(np.sqrt(2 / np.prod(shape[1:])))
        b = rng.standard_normal(shape[0], np.float32) / 100
        tensors |= {f"{name}.weight": w, f"{name}.bias": b}
        options = {
            "pad": 1.0 if shape[2] == 3 else 0.0,
            "stride": 1.0,
            "precious": False,
            "opts": make_cell([]),
        }
        rates = {"learningRate": np.ones(2), "weightDecay": np.ones(2)}
        layers.append(
            {
                "name": name,
                "type": "conv",
                "weights": make_cell([to_matlab_filters(w), b[:, None]]),
                **options,
                **rates,
            }
        )
        layers.append(
            {"name": "relu" + name.lstrip("convf"), "type": "relu", "leak": 0.0, "precious": False}
        )
    return layers[:-1], tensors


def _write_mat(path: Path, variables: dict[str, Any], version: str) -> Path:
    if not path.exists():
        path.write_bytes(encode_mat(variables, version))
        os.sync()
    return path


def write_dncnn(files: BenchmarkFiles) -> tuple[Path, dict[str, HostArray]]:
    shapes: list[tuple[int, ...]] = [
        (64, 1, 3, 3),
        *[(64, 64, 3, 3)] * (1 if files.is_tiny else 15),
        (1, 64, 3, 3),
    ]
    layers, tensors = _make_layers([f"conv{n}" for n in range(len(shapes))], shapes)
    path = _write_mat(files.directory / "dncnn.mat", {"net": {"layers": make_cell(layers)}}, "v7.3")
    return path, tensors


def bench_vgg19(files: BenchmarkFiles) -> Iterator[Result]:
    from scipy.io import loadmat

    shapes = [
        shape
        for shape in registry.get_architecture("vgg19").get_shapes({}).values()
        if len(shape) == 4
    ]
    shapes += [(4096, 512, 7, 7), (4096, 4096, 1, 1), (1000, 4096, 1, 1)]
    names = [f"conv{n}_{m + 1}" for n, depth in enumerate((2, 2, 4, 4, 4), 1) for m in range(depth)]
    shapes = [(4, 4, *shape[2:]) if files.is_tiny else shape for shape in shapes]
    layers, tensors = _make_layers([*names, "fc6", "fc7", "fc8"], shapes)
    convolutions = {name: array for name, array in tensors.items() if name.startswith("conv")}
    hwio = {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for name, w in tensors.items()}
    beta_layers = [
        {key: layer[key] for key in ("weights", "pad", "type", "name", "stride") if key in layer}
        for layer in layers
    ]
    compressed_path = _write_mat(
        files.directory / "vgg19-v7.mat", {"layers": make_cell(layers)}, "v7"
    )
    uncompressed_path = _write_mat(
        files.directory / "vgg19-v5.mat", {"layers": make_cell(beta_layers)}, "v5"
    )
    variants: Any
    # The checksum is at the end of the stream, so verifying it inflates the skipped layers too.
    compressed_variants: Any = (
        ({}, tensors, 2),
        ({"until": "relu5_4"}, convolutions, 2),
        ({"until": "relu5_4", "verify_checksum": False}, convolutions, 10),
    )
    for path, storage, variants in (
        (compressed_path, "one zlib stream", compressed_variants),
        (uncompressed_path, "uncompressed", (({}, tensors, 2), ({"layout": "hwio"}, hwio, None))),
    ):
        fc7 = loadmat(path)["layers"][0, -3]["weights"][0, 0][0, 0]
        check_bits("SciPy", {"w": fc7}, {"w": hwio["fc7.weight"]})
        for options, expected, target in variants:
            load = partial(gw.load, path, **options)
            check_bits("gpuweights", load(), expected)
            times = measure_best_times({"gpuweights": load, "SciPy": partial(loadmat, path)}, 3)
            description = " ".join(
                [f"vgg19 .mat, {storage}", *(f"{key}={value}" for key, value in options.items())]
            )
            yield compute_speedup(
                f"{description}, against scipy.io.loadmat",
                times["gpuweights"],
                times["SciPy"],
                at_least=target,
            )
            peak = measure_peak_memory(
                f"import gpuweights\nw = gpuweights.load(sys.argv[1], **{options})", path
            )
            excess_bytes = peak - 1.3 * sum(array.nbytes for array in expected.values())
            yield Result(
                f"{description}, peak memory over 1.3 x the result",
                excess_bytes / MIB,
                "MiB",
                at_most=64,
            )


def bench_small_files(files: BenchmarkFiles) -> Iterator[Result]:
    from scipy.io import loadmat

    arrays = files.get_tensors("lenet5-max")
    matrices = {name: np.atleast_2d(array) for name, array in arrays.items()}
    shapes = [(6, 1, 5, 5), (16, 6, 5, 5), (120, 16, 5, 5), (84, 120, 1, 1), (10, 84, 1, 1)]
    layers, tensors = _make_layers(["conv1", "conv2", "fc3", "fc4", "fc5"], shapes)
    contents: dict[str, tuple[dict[str, Any], dict[str, HostArray]]] = {
        "arrays": (matrices, matrices),
        "layers": ({"layers": make_cell(layers)}, tensors),
    }
    for (content, (variables, expected)), version in product(contents.items(), ("v5", "v7")):
        path = _write_mat(files.directory / f"lenet5-{content}-{version}.mat", variables, version)
        check_bits("gpuweights", gw.load(path), expected)
        loaders = {"gpuweights": partial(gw.load, path), "SciPy": partial(loadmat, path)}
        times = measure_best_times(loaders, 50)
        yield compute_speedup(
            f"lenet5 {version} .mat of {content}, against scipy.io.loadmat",
            times["gpuweights"],
            times["SciPy"],
            at_least=1 if (content, version) == ("arrays", "v5") else None,
        )


def bench_hdf5(files: BenchmarkFiles) -> Iterator[Result]:
    import mat73
    import pymatreader

    path, tensors = write_dncnn(files)
    check_bits("gpuweights", gw.load(path), tensors)
    published_path = files.shared_directory / "mat/models/dncnn_sigma25.mat"
    paths = (
        {"generated": path, "published": published_path}
        if published_path.exists()
        else {"generated": path}
    )
    for origin, file in paths.items():
        readers = {
            "mat73": partial(mat73.loadmat, file),
            "pymatreader": partial(pymatreader.read_mat, file),
        }
        expected_filters = list(gw.load(file).values())[2].transpose(2, 3, 1, 0)
        for name, load in readers.items():
            layer = load()["net"]["layers"][2]
            check_bits(name, {"w": layer["weights"][0].astype("f4")}, {"w": expected_filters})
        seconds, *baseline_times = measure_best_times(
            {"gpuweights": partial(gw.load, file), **readers}, 7
        ).values()
        yield compute_speedup(
            f"{origin} v7.3 DnCNN, against the faster of mat73 and pymatreader",
            seconds,
            min(baseline_times),
            at_least=2,
        )


CASES = (bench_vgg19, bench_small_files, bench_hdf5)
