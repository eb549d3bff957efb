"""Fuzz targets. Every input must give arrays, or a `gw.Error` that validation raised.

`python -m tests.support.fuzzing TARGET SECONDS DIRECTORY` runs a target under atheris, with guard
pages. A failing input is saved in DIRECTORY: fix the bug, and add the input to `findings.tar.xz`.
"""

import contextlib
import io
import struct
import sys
import tarfile
import traceback
import zlib
from functools import cache
from pathlib import Path

import numpy as np

import gpuweights as gw
from gpuweights.errors import InputError, InternalError
from tests.support import mat_files, wts_text
from tests.support.environment import DATA
from tests.support.inputs import Pipe, make_random_array
from tests.support.mat_files import make_cell, make_dag_layer

_INSTRUMENTED_MODULES = tuple(
    f"gpuweights.{name}"
    for name in (
        "formats",
        "graph",
        "compiler",
        "runner",
        "transfer.records",
        "transfer.validation",
    )
)
LIMITS = gw.Limits(
    total_bytes=1 << 26,
    plan_bytes=1 << 22,
    stream_bytes=1 << 26,
    structure_bytes=1 << 24,
    items=20_000,
)


def _make_saved_seed(format):
    gw.save(
        {"a": make_random_array(2, 3), "b": np.arange(3, dtype="i1")},
        output := io.BytesIO(),
        format=format,
    )
    return output.getvalue()


def _make_networks():
    def make_weights(*shapes):
        return make_cell([abs(make_random_array(*shape)) for shape in shapes])

    layers = [
        {
            "name": "c",
            "type": "conv",
            "weights": make_weights((2, 3, 3, 4), (4, 1)),
            "pad": [1.0, 0, 1, 2],
            "stride": 2.0,
        },
        {"type": "bnorm", "weights": make_weights((4, 1), (4, 1), (4, 2))},
        {
            "type": "convt",
            "weights": make_weights((2, 2, 1, 4)),
            "upsample": 2.0,
            "crop": 1.0,
            "numGroups": 2.0,
        },
        {"type": "pool", "method": "avg", "pool": [2.0, 3], "pad": 1.0},
        {"type": "lrn", "param": [4, 1, 0.1, 0.75]},
    ]
    meta = {
        "normalization": {"averageImage": make_random_array(3, 1), "imageSize": [9.0, 9, 3]},
        "classes": {"name": make_cell(["a"])},
    }
    blocks = [
        make_dag_layer("a", "dagnn.Conv", ["x"], ["y"], ["w"], dilate=2.0),
        make_dag_layer("b", "dagnn.Crop", ["x", "y"], ["z"], crop=[1.0, 1]),
        make_dag_layer("c", "dagnn.Concat", ["y", "z"], ["u"], dim=3.0),
    ]
    return [
        {"layers": make_cell(layers), "meta": meta},
        {"net": mat_files.make_dag(blocks, w=make_random_array(2, 2, 3, 2))},
    ]


def _read_mindir_seeds():
    with tarfile.open(DATA / "mindir_cases.tar.xz") as archive:
        operator_cases = [
            archive.extractfile(entry).read() for entry in archive if entry.name.endswith(".mindir")
        ]
    return [
        *operator_cases,
        *(
            (DATA / "mindir" / name / f"{name}.mindir").read_bytes()
            for name in ("dynamic", "dtypes")
        ),
    ]


def _make_mat_seeds(*versions):
    plain_variables = {
        "s": {"z": make_random_array(2, 3) * 1j, "t": "text", "c": make_cell([np.eye(2) > 0, []])}
    }
    return [
        mat_files.encode_mat(variables, v)
        for variables in (*_make_networks(), plain_variables)
        for v in versions
    ]


def _compress_variables(data):
    """Compress each variable of a v5 file. Mutating a zlib stream would only break it."""
    parts, position = [data[:128]], 128
    while position + 8 <= len(data):
        end = position + 8 + int.from_bytes(data[position + 4 : position + 8], "little")
        compressed = zlib.compress(data[position:end], 1)
        parts += struct.pack("<2I", 15, len(compressed)), compressed
        position = end
    return b"".join(parts)


def is_deliberate(error):
    """Return whether validation raised the `gw.Error`.

    Operators reject input with a `ValueError`, which becomes an `InputError`. So does an accidental
    one, from unpacking for example: its line neither raises nor checks broadcasting.
    """
    if isinstance(error, InputError) and error.__cause__:
        frames = traceback.extract_tb(error.__cause__.__traceback__)
        line = [frame.line for frame in frames if frame.filename.startswith(gw.__path__[0])][-1]
        return line.startswith("raise ") or "np.broadcast_shapes(" in line
    return not isinstance(error, InternalError)


@contextlib.contextmanager
def suppress_expected_errors():
    """Suppress the errors that validation raises. Any other is a bug, and propagates."""
    try:
        yield
    except gw.Error as error:
        if not is_deliberate(error):
            raise


def _call_with_limits(function, *arguments, **options):
    with suppress_expected_errors():
        return function(*arguments, limits=LIMITS, **options)
    return None


def fuzz_loading(data):
    """Load `data` from every kind of source. All the loads that succeed must agree."""
    is_mat_v5 = data[124:128] == b"\0\1IM"
    sources = [data, Pipe(data), _compress_variables(data)] if is_mat_v5 else [data, Pipe(data)]
    distinct_results = set()
    for source in sources:
        if (tensors := _call_with_limits(gw.load, source)) is not None:
            distinct_results.add(
                tuple((name, array.shape, array.tobytes()) for name, array in tensors.items())
            )
    assert len(distinct_results) <= 1
    _call_with_limits(gw.inspect, sources[-1] if is_mat_v5 else data)
    _call_with_limits(gw.verify, data)
    _call_with_limits(gw.load, data, dtype="float16", layout="hwio")


def fuzz_inference(data):
    """Load `data` as a model, and run it if its inputs are small."""
    model = _call_with_limits(gw.load_model, data)
    if model is None:
        return
    shapes = [
        [2 if axis == 0 else 9 if size is None else size for axis, size in enumerate(spec.shape)]
        for spec in model.inputs
    ]
    if all(np.prod(shape, dtype="f8") < 1e5 for shape in shapes):
        dtypes = [spec.dtype for spec in model.inputs]
        with suppress_expected_errors():
            model(*map(np.ones, shapes, dtypes))
        with suppress_expected_errors():
            repr(model)


@cache
def get_seeds(target):
    tensors = {"w": make_random_array(20), "b": make_random_array(3)}
    return {
        "wts": lambda: [
            *(wts_text.encode_wts(tensors, d) for d in wts_text.TOKEN_FORMATS),
            *map(Path.read_bytes, sorted(DATA.glob("wts/*.wts"))),
        ],
        "binary": lambda: [_make_saved_seed("safetensors"), _make_saved_seed("npz")],
        "mat": lambda: _make_mat_seeds("v5", "v7"),
        "hdf5": lambda: _make_mat_seeds("v7.3"),
        "mindir": lambda: [
            *_read_mindir_seeds()[-4:],
            *map(Path.read_bytes, sorted(DATA.glob("mindir/*/*.ckpt"))),
        ],
        "run": lambda: [*_make_mat_seeds("v5")[:2] * 6, *_read_mindir_seeds()],
    }[target]()


TARGETS = {
    **dict.fromkeys(("wts", "binary", "mat", "hdf5", "mindir"), fuzz_loading),
    "run": fuzz_inference,
}


def main(target, seconds, directory):
    import atheris

    from tests.support import guard_pages

    guard_pages.install_guard_pages(setattr)
    (corpus := Path(directory, target)).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(get_seeds(target)):
        TARGETS[target](seed)
        (corpus / str(number)).write_bytes(seed)
    for name, module in list(sys.modules.items()):
        if name.startswith(_INSTRUMENTED_MODULES):
            for value in vars(module).values():
                members = vars(value).values() if isinstance(value, type) else [value]
                for member in members:
                    if getattr(member, "__module__", "") == name and hasattr(member, "__code__"):
                        atheris.instrument_func(member)
    options = [
        f"-max_total_time={seconds}",
        "-timeout=30",
        "-rss_limit_mb=3000",
        f"-artifact_prefix={corpus}-",
    ]
    atheris.Setup([sys.argv[0], *options, str(corpus)], TARGETS[target])
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
