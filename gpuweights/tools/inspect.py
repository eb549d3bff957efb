"""`inspect`: describes a file's tensors and identifies its network, without decoding values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..architectures.classification import vgg_releases
from ..architectures.detection import detect_architecture
from ..architectures.network_info import NetworkInfo
from ..core.limits import Limits
from ..core.tensor_info import TensorInfo
from ..formats.base import LayerInfo, Reader
from ..io.source import SourceFile
from ..loading.loader import index_tensors
from ..loading.options import LoadOptions
from ..loading.selection import get_tensor_infos


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The result of `inspect`."""

    file: str
    format: str
    dialect: str | None
    tensors: tuple[TensorInfo, ...]
    layers: tuple[LayerInfo, ...]
    element_count: int
    nbytes: int
    """The size of the decoded tensors."""
    metadata: dict[str, Any]
    network: NetworkInfo | None
    """None unless the tensor names and sizes identify a known network."""


def inspect(source: Any, *, threads: int | None = None, limits: Limits | None = None) -> Inspection:
    """Describe a weight file. This validates its structure; `verify` also validates its values.

    Args:
        source: a path, a buffer or a binary file object.
        threads: the number of worker threads; by default, the cores that this process may use.
        limits: the limits on input; by default, `Limits()`.

    Returns:
        A record of the file's format, tensors, layers, metadata and network.

    Raises:
        FormatError: the structure is corrupt, or `source` is not a weight file.
        UnsupportedError: the file uses a feature of its format that is not implemented.
        LimitError: the file exceeds `limits`.
        OSError: the file cannot be read.
    """
    options = LoadOptions(threads=threads, limits=limits)
    with options.open_reader(source, read_metadata=True) as reader:
        tensors = get_tensor_infos(index_tensors(reader, options))
        network = _detect_matconvnet_network(reader, tensors) if reader.format == "mat" else None
    return Inspection(
        file=reader.source.name,
        format=reader.format,
        dialect=reader.dialect,
        tensors=tuple(tensors.values()),
        layers=tuple(reader.layers),
        element_count=sum(info.size for info in tensors.values()),
        nbytes=sum(info.nbytes for info in tensors.values()),
        metadata=reader.metadata,
        network=network or detect_architecture(tensors),
    )


def get_skipped(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the entries that a reader did not load, each with the reason."""
    skipped = metadata.get("skipped")
    # A safetensors header or a checkpoint may store a string of its own under the same key.
    return skipped if isinstance(skipped, dict) else {}


def _detect_matconvnet_network(
    reader: Reader, tensors: dict[str, TensorInfo]
) -> NetworkInfo | None:
    network = vgg_releases.detect_matconvnet_vgg(tensors)
    if not network or (network.family, network.classes) != ("vgg19", 1000):
        return network
    import hashlib

    digest = hashlib.file_digest(
        SourceFile(reader.seekable_source), lambda: hashlib.md5(usedforsecurity=False)
    )
    return replace(network, notes=(vgg_releases.describe_vgg19_release(digest.hexdigest()),))
