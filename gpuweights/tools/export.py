"""Exports a model as ONNX, for `convert`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..compiler.pipeline import Program
from ..compiler.shape_inference import NullBackend
from ..core.array_types import HostArray
from ..core.limits import Limits
from ..core.messages import quote
from ..core.progress import ProgressReporter
from ..core.tensor_info import TensorSpec
from ..formats.onnx import writer
from ..graph.builder import GraphRewriter
from ..graph.decompositions import (
    add_adaptive_average_pool,
    add_floor_mode_pooling,
    add_lrn,
    add_rms_norm,
    can_drop_last_window,
)
from ..graph.ir import Graph, Node
from ..runner.model_source import ModelSource
from ..runner.weights import ModelWeights
from .overwrite import reject_overwrite

_MAX_DECOMPOSED_LRN_SIZE = 64

type InputShapes = Sequence[Sequence[int | None]]


def export_onnx(
    source: ModelSource,
    target: Any,
    input_shapes: InputShapes | None,
    limits: Limits,
    progress: ProgressReporter,
    input_files: Sequence[Any] = (),
) -> tuple[int, int]:
    """Write the graph and the weights of `source` as an ONNX model.

    Args:
        source: the model.
        target: a path or a binary file object.
        input_shapes: a shape for each input, with None for a dynamic axis. By default, the model's.
        limits: bounds the sizes of tensors during shape inference.
        progress: receives the count of weight bytes that have been written.
        input_files: the files that `source` reads, which must not be overwritten.

    Returns:
        The number of weights that were written, and the total number of their elements.

    Raises:
        UnsupportedError: the onnx package is missing, or the model has an unsupported operator.
        ValueError: the model does not accept `input_shapes`, or needs static ones; or the external
            data file of `target` is one of `input_files`.
    """
    writer.import_onnx()
    graph = replace(source.graph, inputs=_resolve_inputs(source, input_shapes))
    names = [
        *graph.outputs,
        *(name for node in graph.nodes if _is_shape_dependent(node) for name in node.inputs[:2]),
    ]
    program = Program(graph, ModelWeights(source.weights), NullBackend(), limits)
    specs = dict(zip(names, program.infer_specs(graph.inputs, names), strict=True))
    graph = _rewrite_nodes(graph, specs)
    used_names = dict.fromkeys([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
    weights = [source.tensor_infos[name] for name in used_names if name in source.tensor_infos]
    nbytes = sum(info.nbytes for info in weights)
    if nbytes > writer.MAX_EMBEDDED_BYTES and isinstance(target, str | os.PathLike):
        reject_overwrite(writer.get_external_data_path(target), input_files)

    def iter_initializers() -> Iterator[tuple[str, HostArray]]:
        yield from ((name, graph.constants[name]) for name in used_names if name in graph.constants)
        for info in weights:
            yield info.name, source.weights[info.name]
            progress.advance(info.nbytes)

    progress.start(nbytes)
    outputs = [specs[name] for name in graph.outputs]
    writer.write_model(graph, outputs, iter_initializers(), nbytes, target)
    progress.finish()
    return len(weights), sum(info.size for info in weights)


def _resolve_inputs(source: ModelSource, shapes: InputShapes | None) -> tuple[TensorSpec, ...]:
    inputs = source.graph.inputs
    if shapes is None:
        image_size = source.metadata.get("image_size")
        op_types = {node.op_type for node in source.graph.nodes}
        if not image_size or "AdaptiveAveragePool" not in op_types:
            return inputs
        shapes = [(*spec.shape[:2], *image_size) for spec in inputs]
    is_valid = len(shapes) == len(inputs) and all(
        spec.accepts_shape(shape) and all(size is None or size > 0 for size in shape)
        for spec, shape in zip(inputs, shapes, strict=True)
    )
    if not is_valid:
        expected = ", ".join(map(str, inputs))
        raise ValueError(f"the model takes {expected}, but the input shapes are {list(shapes)}")
    return tuple(
        replace(spec, shape=tuple(shape)) for spec, shape in zip(inputs, shapes, strict=True)
    )


def _is_shape_dependent(node: Node) -> bool:
    """Return whether the ONNX equivalent of `node` depends on the shapes of its inputs."""
    if node.op_type == "Conv":
        return bool(node.attributes.get("group") == 0)
    return node.op_type in ("AdaptiveAveragePool", "RMSNormalization")


def _needs_lrn_decomposition(node: Node) -> bool:
    """Return whether `node` is a small LRN that ONNX Runtime rejects, although ONNX defines it."""
    if node.op_type != "LRN":
        return False
    size, alpha, beta = (node.attributes.get(name, 1) for name in ("size", "alpha", "beta"))
    return bool(size <= _MAX_DECOMPOSED_LRN_SIZE and (size % 2 == 0 or alpha <= 0 or beta <= 0))


def _rewrite_nodes(graph: Graph, specs: Mapping[str, TensorSpec]) -> Graph:
    """Replace the nodes that ONNX or ONNX Runtime lacks. `specs` has the shapes that this needs."""
    rewriter = GraphRewriter(graph)
    for node in graph.nodes:
        rewriter.scope = node.layer
        if _needs_lrn_decomposition(node):
            rewriter.replace_output(node, add_lrn(rewriter, node))
        elif can_drop_last_window(node):
            rewriter.replace_output(node, add_floor_mode_pooling(rewriter, node))
        elif not _is_shape_dependent(node):
            rewriter.nodes.append(node)
        elif node.op_type == "RMSNormalization":
            rank = len(specs[node.inputs[0]].shape)
            rewriter.replace_output(node, add_rms_norm(rewriter, node, rank))
        elif node.op_type == "Conv":
            channels, group_channels = (
                _get_static_size(node, specs[name], 1) for name in node.inputs[:2]
            )
            attributes = {**node.attributes, "group": channels // group_channels}
            rewriter.nodes.append(replace(node, attributes=attributes))
        else:
            x = node.inputs[0]
            input_size = [_get_static_size(node, specs[x], axis) for axis in (2, 3)]
            result = add_adaptive_average_pool(rewriter, x, input_size, node.attributes["size"])
            rewriter.replace_output(node, result)
    return rewriter.build_graph()


def _get_static_size(node: Node, spec: TensorSpec, axis: int) -> int:
    if (size := spec.shape[axis]) is None:
        feature = "inferred group count" if node.op_type == "Conv" else "adaptive pooling"
        raise ValueError(
            f"ONNX has no {feature}, so layer {quote(node.layer)} needs a fixed input size, but "
            f"axis {axis} of {spec} is dynamic"
        )
    return size
