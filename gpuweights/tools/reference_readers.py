"""The common reader of each format, which benchmarks use as the baseline."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.array_types import HostArray
from .inspect import Inspection


class ReferenceReader(NamedTuple):
    name: str
    read: Callable[[], object]


def get_reference_reader(path: Path, inspection: Inspection) -> ReferenceReader | None:
    """Return a reader of the file at `path`, or None if none exists or is installed."""
    format, dialect = inspection.format, inspection.dialect or ""
    if format == "wts" and dialect in ("one-space", "two-space"):
        return ReferenceReader("bytes.fromhex on each line", partial(read_with_fromhex, path))
    if format == "wts" and dialect in ("unpadded", "0x-prefixed"):
        return ReferenceReader("int(token, 16) on each value", partial(_read_tokens, path))
    if format == "npz":
        return ReferenceReader("numpy.load", lambda: dict(np.load(path)))
    if format == "mat" and dialect.startswith("v7.3"):
        return ReferenceReader("h5py", partial(_read_datasets, path))
    if format == "mat":
        from scipy.io import loadmat

        return ReferenceReader("scipy.io.loadmat", partial(loadmat, path))
    if format == "safetensors" and find_spec("safetensors"):
        from safetensors.numpy import load_file

        return ReferenceReader("safetensors.numpy.load_file", partial(load_file, path))
    if format in ("mindir", "ckpt") and find_spec("mindspore"):
        import mindspore

        if format == "ckpt":
            return ReferenceReader(
                "mindspore.load_checkpoint", partial(mindspore.load_checkpoint, str(path))
            )
        return ReferenceReader(
            "mindspore.load",
            lambda: mindspore.nn.GraphCell(mindspore.load(str(path))).parameters_dict(),
        )
    return None


def iter_arrays(value: object) -> Iterator[HostArray]:
    """Yield the arrays in `value`, the result of a reference reader, at any depth of nesting."""
    if hasattr(value, "asnumpy"):
        yield value.asnumpy()
    elif isinstance(value, np.ndarray):
        if value.dtype.kind == "O" or value.dtype.names:
            yield from iter_arrays(value.ravel().tolist())
        else:
            yield value
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from iter_arrays(member)


def read_with_fromhex(path: Path) -> dict[str, HostArray]:
    """Read a fixed-width `.wts` in the fastest way that needs only NumPy."""
    tensors = {}
    with path.open(buffering=1 << 20, encoding="utf-8") as file:
        file.readline()
        for line in file:
            name, _, text = line.split(" ", 2)
            # `bytes.fromhex` skips the whitespace between the tokens.
            tensors[name] = np.frombuffer(bytes.fromhex(text), ">f4").astype(np.float32)
    return tensors


def _read_tokens(path: Path) -> list[HostArray]:
    with path.open(encoding="utf-8-sig") as file:
        rows = ([int(token, 16) for token in line.split()[2:]] for line in file)
        return [np.array(row, np.uint32).view(np.float32) for row in rows]


def _read_datasets(path: Path) -> list[HostArray]:
    import h5py

    arrays: list[HostArray] = []
    with h5py.File(path) as file:
        file.visititems(lambda _, item: arrays.append(item[()]) if hasattr(item, "dtype") else None)
    return arrays
