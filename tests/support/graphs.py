"""Small graphs as models, and ONNX Runtime's results for the same graphs."""

import io

import numpy as np

from gpuweights.backends import factory
from gpuweights.compiler.pipeline import CompilerOptions
from gpuweights.core.tensor_info import TensorSpec
from gpuweights.formats.onnx import writer
from gpuweights.graph.builder import GraphBuilder
from gpuweights.graph.ir import Graph
from gpuweights.runner.model import Model
from gpuweights.runner.model_source import ModelSource
from tests.support.assertions import assert_close, to_numpy
from tests.support.environment import import_or_skip


def create_model(graph, device="cpu", *, disabled_passes=(), dump=None, **options):
    """Return a model of `graph`, whose structure is validated after each graph pass."""
    compiler_options = CompilerOptions(
        disabled_passes=disabled_passes, dump=dump, validates_graphs=True
    )
    source = ModelSource(graph, {}, {}, {}, "test")
    return Model(
        source, factory.resolve_device(device), compiler_options=compiler_options, **options
    )


def build_graph(build, *inputs):
    """Return the graph that `build` describes, for inputs with the `shape` and `dtype` of `inputs`.

    `build` takes a function like `GraphBuilder.add` and a name for each input, and returns the
    outputs. With `outputs=`, that function is `GraphBuilder.add_with_outputs`.
    """
    builder = GraphBuilder()

    def add(*arguments, **keywords):
        method = builder.add_with_outputs if "outputs" in keywords else builder.add
        return method(*arguments, **keywords)

    specs = tuple(TensorSpec(f"x{index}", x.shape, x.dtype) for index, x in enumerate(inputs))
    outputs = build(add, *(spec.name for spec in specs))
    outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    return Graph(specs, tuple(builder.nodes), outputs, builder.constants)


def run_onnx(source, *inputs):
    """Check an ONNX model, and run it in ONNX Runtime with graph optimizations disabled."""
    runtime = import_or_skip("onnxruntime")
    import_or_skip("onnx").checker.check_model(source, full_check=True)
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, dict(zip((x.name for x in session.get_inputs()), inputs, strict=True)))


def to_numpy_list(results):
    return [to_numpy(y) for y in (results if isinstance(results, tuple) else [results])]


def assert_matches_onnxruntime(device, build, *inputs, tolerance=2e-5, atol=None, **options):
    """Compare the model of `build` with ONNX Runtime, and return the model.

    It is called twice with different values, so that on either device a stale workspace or split-K
    counter gives a wrong result.
    """
    graph = build_graph(build, *inputs)
    model = create_model(graph, device, **options)
    writer.write_model(graph, model.outputs, graph.constants.items(), 0, out := io.BytesIO())
    for arguments in ([np.roll(x, 1) for x in inputs], inputs):
        expected_outputs = run_onnx(out.getvalue(), *map(np.asarray, arguments))
        for actual, expected in zip(
            to_numpy_list(model(*arguments)), expected_outputs, strict=True
        ):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, tolerance, atol=atol)
    return model
