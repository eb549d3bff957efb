"""Opens a model's file, and finds its graph: the file's own, or that of an architecture."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..architectures import registry
from ..compiler.graph_passes.eliminate_dead_nodes import select_outputs
from ..core.array_types import HostArray
from ..core.limits import Limits
from ..core.tensor_info import TensorInfo
from ..graph.ir import Graph
from ..graph.validation import validate_graph
from ..loading.options import LoadOptions
from ..loading.weight_file import WeightFile
from .weights import FileWeights


class ModelSource(NamedTuple):
    """A graph and its weights, before compilation."""

    graph: Graph
    """Only the nodes that the selected outputs depend on."""
    weights: Mapping[str, HostArray]
    tensor_infos: Mapping[str, TensorInfo]
    metadata: dict[str, Any]
    source_name: str
    arch: str | None = None
    """The architecture that was given or inferred; None if the graph is the file's own."""
    format: str | None = None
    """The file's format, as `WeightFile.format` names it."""


@contextlib.contextmanager
def open_model_source(
    source: Any,
    *,
    weights: Any = None,
    arch: Any = None,
    outputs: str | Iterable[str] | None = None,
    verify_checksum: bool = True,
    threads: int | None = None,
    limits: Limits | None = None,
) -> Iterator[ModelSource]:
    """Open `source` as a model. The arguments and exceptions are those of `load_model`.

    Yields:
        The graph and its weights, which can be read until the `with` block ends.
    """
    if not isinstance(arch, str | None):
        raise TypeError(
            f"arch must be an architecture's name, not {type(arch).__name__}: shapes alone do not "
            "define a graph"
        )
    architecture = None if arch is None else registry.get_architecture(arch)
    if outputs is not None:
        outputs = [outputs] if isinstance(outputs, str) else list(outputs)
    options = LoadOptions(
        threads=threads,
        limits=limits,
        weights=weights,
        layers=outputs or (),
        verify_checksum=verify_checksum,
    )
    with WeightFile(source, options, None) as file:
        shapes = {name: info.shape for name, info in file.info.items()}
        graph = None if architecture else file.import_graph()
        metadata = dict(file.metadata)
        if graph is None:
            architecture = architecture or registry.infer_architecture(file.source_name, file.info)
            shapes = architecture.resolve_shapes(file.source_name, file.info)
            graph = architecture.build_network(file.info).build_graph()
            metadata.update(architecture.metadata, arch=architecture.name)
        options.limits.check_usage("items", len(graph.nodes), f"{file.source_name}: nodes")
        validate_graph(graph, set(file.info), file.source_name)
        graph = select_outputs(graph, outputs)
        yield ModelSource(
            graph=graph,
            weights=FileWeights(file, shapes, graph),
            tensor_infos=file.info,
            metadata=metadata,
            source_name=file.source_name,
            arch=architecture.name if architecture else None,
            format=file.format,
        )
