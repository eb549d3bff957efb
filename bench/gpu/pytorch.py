"""Runs a graph as optimized eager PyTorch calls, as a baseline.

Batch norms and biases are folded, and SiLU, GELU and attention use PyTorch's fused functions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gpuweights.compiler.constants import ConstantEvaluator
from gpuweights.compiler.graph_passes.fuse_attention import fuse_attention
from gpuweights.compiler.lowering.plan_builder import PlanBuilder
from gpuweights.compiler.shape_inference import NullBackend
from gpuweights.core.limits import Limits
from gpuweights.graph.ir import Graph, Node
from gpuweights.runner.weights import ModelWeights

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def set_precision(precision: str) -> None:
    """Enable cuDNN's autotuning, and TF32 exactly if `precision` is "tf32"."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"


def convert_tensor(array: Any, device: str, precision: str) -> Any:
    """Return `array` on `device`, channels last where that lets cuDNN use tensor cores."""
    tensor = torch.from_numpy(np.array(array)).to(device)
    if tensor.is_floating_point():
        tensor = tensor.to(_DTYPES.get(precision, torch.float32))
    is_channels_last = tensor.ndim == 4 and precision != "fp32"
    return tensor.contiguous(memory_format=torch.channels_last) if is_channels_last else tensor


def _compute_attention(
    q: Any, transposed_keys: Any, v: Any, mask: Any, *other_operands: Any, scale: float
) -> Any:
    if any(operand is not None for operand in other_operands):
        raise NotImplementedError("attention with a Where, or with factors on its queries or keys")
    keys = transposed_keys.transpose(-1, -2)
    return functional.scaled_dot_product_attention(q, keys, v, mask, scale=scale)


def _slice_tensor(x: Any, starts: Any, ends: Any, axes: Any) -> Any:
    return x.narrow(axes[0], starts[0], ends[0] - starts[0])


def _get_function(node: Node) -> Callable[..., Any]:
    """Return the PyTorch equivalent of `node`. Integer constants arrive as NumPy arrays."""
    get = node.attributes.get
    stride, padding = get("strides"), get("pads", ())[:2]
    functions: dict[str, Callable[..., Any]] = {
        "Conv": partial(functional.conv2d, stride=stride, padding=padding, groups=get("group")),
        "MaxPool": partial(
            functional.max_pool2d, kernel_size=get("kernel_shape"), stride=stride, padding=padding
        ),
        "AdaptiveAveragePool": partial(functional.adaptive_avg_pool2d, output_size=get("size")),
        "GlobalAveragePool": partial(functional.adaptive_avg_pool2d, output_size=1),
        "Gemm": functional.linear,
        "FusedAttention": partial(_compute_attention, scale=get("scale", 1)),
        "LayerNormalization": lambda x, scale, bias: functional.layer_norm(
            x, x.shape[-1:], scale, bias, get("epsilon", 1e-5)
        ),
        "GroupNormalization": lambda x, scale, bias: functional.group_norm(
            x, get("num_groups"), scale, bias, get("epsilon")
        ),
        "Relu": torch.relu_,
        "Clip": lambda x, low, high: functional.relu6(x, inplace=True),
        "Silu": functional.silu,
        "Gelu": functional.gelu,
        "Sin": torch.sin,
        "Cos": torch.cos,
        "Softmax": partial(torch.softmax, dim=get("axis", -1)),
        "Add": lambda a, b: a + b,
        "Mul": lambda a, b: a * b,
        "Div": lambda a, b: a // b,  # Only shapes are divided.
        "Shape": lambda x: np.array(x.shape),
        "Gather": lambda x, index: x[index] if x.ndim == 1 else functional.embedding(index, x),
        "Slice": _slice_tensor,
        "Resize": lambda x, *_: functional.interpolate(x, scale_factor=2),
        "Concat": lambda *inputs: (torch if torch.is_tensor(inputs[0]) else np).concatenate(
            inputs, get("axis")
        ),
        "Reshape": lambda x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
        "Transpose": lambda x: x.permute(get("perm")),
        "Unsqueeze": lambda x, axes: x.unsqueeze(axes[0]),
        "Flatten": partial(torch.flatten, start_dim=1),
        "Identity": lambda x: x,
    }
    return functions[node.op_type]


def _lacks_bias(node: Node) -> bool:
    return node.op_type in ("Conv", "Gemm") and not any(node.inputs[2:])


def _fold_weights(nodes: Sequence[Node], constants: dict[str, Any]) -> list[Node]:
    """Fold constants, biases and batch norms, adding the new arrays to `constants`."""
    result: dict[str, Node] = {}
    for node in nodes:
        arrays = [constants.get(name) for name in node.inputs]
        producer = result.get(node.inputs[0])
        if node.op_type in ("Reshape", "Transpose") and arrays[0] is not None:
            is_reshape = node.op_type == "Reshape"
            constants[node.output] = arrays[0].reshape(arrays[1]) if is_reshape else arrays[0].T
            continue
        if node.op_type == "MatMul" and arrays[1] is not None:
            constants[weight := f"{node.output}.weight"] = arrays[1].T
            node = Node("Gemm", (node.inputs[0], weight), node.outputs)
        elif producer and node.op_type == "BatchNormalization":
            scale, bias, mean, variance = arrays[1:]
            factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
            names = f"{node.output}.folded_weight", f"{node.output}.folded_bias"
            constants[names[0]] = constants[producer.inputs[1]] * factor[:, None, None, None]
            constants[names[1]] = bias - mean * factor
            del result[producer.output]
            node = replace(producer, inputs=(producer.inputs[0], *names), outputs=node.outputs)
        elif producer and node.op_type == "Add" and arrays[1] is not None and _lacks_bias(producer):
            constants[name := f"{node.output}.bias"] = arrays[1].ravel()
            del result[producer.output]
            node = replace(producer, inputs=(*producer.inputs[:2], name), outputs=node.outputs)
        result[node.output] = node
    return list(result.values())


def _fuse_activations(nodes: Sequence[Node]) -> list[Node]:
    """Replace x * sigmoid(x), and MindSpore's five nodes for GELU."""
    result = {node.output: node for node in nodes}
    readers = {name: node for node in nodes for name in node.inputs}
    for node in nodes:
        if node.op_type not in ("Sigmoid", "Erf"):
            continue
        op, chain = (
            ("Silu", [node]) if node.op_type == "Sigmoid" else ("Gelu", [result[node.inputs[0]]])
        )
        for _ in range(1 if op == "Silu" else 4):
            chain.append(readers[chain[-1].output])
        for fused in chain[:-1]:
            del result[fused.output]
        result[chain[-1].output] = Node(op, chain[0].inputs[:1], chain[-1].outputs)
    return list(result.values())


def compile_graph(
    graph: Graph, weights: Mapping[str, Any], device: str, precision: str
) -> Callable[..., Any]:
    """Return a function of the graph's inputs. Functional calls have less overhead than modules."""
    constants = {**graph.constants, **weights}
    nodes = _fuse_activations(_fold_weights(graph.nodes, constants))
    graph = replace(graph, nodes=tuple(nodes))
    evaluator = ConstantEvaluator(
        graph, ModelWeights(constants), PlanBuilder(NullBackend(), Limits())
    )
    nodes = list(fuse_attention(graph, evaluator).nodes)
    used_names = {name for node in nodes for name in node.inputs}
    tensors = {
        name: array if array.dtype.kind == "i" else convert_tensor(array, device, precision)
        for name, array in constants.items()
        if name in used_names
    }
    last_use = {name: index for index, node in enumerate(nodes) for name in node.inputs}
    calls = [
        (_get_function(node), node, {x for x in node.inputs if x and last_use[x] == index})
        for index, node in enumerate(nodes)
    ]

    def run(*inputs: Any) -> Any:
        values = {"": None, **tensors}
        values.update(zip((spec.name for spec in graph.inputs), inputs, strict=True))
        for function, node, dead_values in calls:
            values[node.output] = function(*[values[name] for name in node.inputs])
            for name in dead_values:
                del values[name]
        return values[graph.outputs[0]]

    return run


def capture_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    """Return the same work as a CUDA graph. `run` must have been called before."""
    (side_stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run()
    torch.cuda.current_stream().wait_stream(side_stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()

    def replay() -> Any:
        graph.replay()
        return result

    return replay
