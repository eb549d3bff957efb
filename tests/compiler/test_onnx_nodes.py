"""ONNX's own node tests, for every operator that the runner implements.

A case must give the right result, unless `onnx_unsupported.json` lists it with the error that
it raises. `python -m tests.compiler.test_onnx_nodes` prints that file.
"""

import json
import warnings
from functools import cache

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.compiler.lowering.operators import OPERATORS
from gpuweights.core.tensor_info import TensorSpec
from gpuweights.graph.ir import PRIVATE_OPERATORS, Graph, Node
from tests.support.environment import DATA, import_or_skip
from tests.support.graphs import create_model, to_numpy_list

OP_TYPES = sorted({*OPERATORS, "Gemm"} - PRIVATE_OPERATORS)
UNSUPPORTED = DATA / "onnx_unsupported.json"


@cache
def collect_cases():
    import_or_skip("onnx")
    pytest.importorskip("onnx", "1.24", reason="older ones expect other values of one Resize")
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        all_cases = collect_testcases(None)
    return [case for case in all_cases if len(case.model.graph.node) == 1]


def as_array(value):
    onnx = import_or_skip("onnx")
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def get_attribute_value(proto):
    onnx = import_or_skip("onnx")
    value = onnx.helper.get_attribute_value(proto)
    if proto.name == "to":
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value))
    return value.decode() if isinstance(value, bytes) else value


def run_case(case, device, constant_indices, output_count):
    """Return the first `output_count` outputs. The inputs at `constant_indices` are constants."""
    (node,), (values, _) = case.model.graph.node, case.data_sets[0]
    arrays = {
        x.name: np.asarray(as_array(v)) for x, v in zip(case.model.graph.input, values, strict=True)
    }
    constants = {
        name: arrays.pop(name)
        for n, name in enumerate(node.input)
        if n in constant_indices and name
    }
    attributes = {proto.name: get_attribute_value(proto) for proto in node.attribute}
    outputs = tuple(f"result:{index}" for index in range(output_count))
    graph = Graph(
        tuple(TensorSpec(name, array.shape, array.dtype) for name, array in arrays.items()),
        (Node(node.op_type, tuple(node.input), outputs, attributes),),
        outputs,
        constants,
    )
    return to_numpy_list(create_model(graph, device)(*arrays.values()))


def assert_matches(actual, expected, case):
    expected = np.asarray(as_array(expected))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, case.name)
        return
    rtol, atol = (1e-2, 2e-3) if expected.itemsize == 2 else (case.rtol, 2e-6)
    np.testing.assert_allclose(
        actual.astype("f8"), expected.astype("f8"), rtol, atol, err_msg=case.name
    )


def check_case(case, device):
    """Check each result that the case gives. Yields a description of all that is not checked."""
    (node,), ((values, expected_outputs),) = case.model.graph.node, case.data_sets
    if any(getattr(as_array(value), "dtype", object) == np.dtype(object) for value in values):
        yield "not run: an input is no numeric tensor"
        return
    operator = OPERATORS.get(node.op_type)
    if len(expected_outputs) > 1 and operator.max_outputs == 1:
        expected_outputs = expected_outputs[:1]
        yield "only the first output is computed"
    static = operator.static_inputs if operator else ()
    indices = range(len(node.input))
    constants_by_mode = {"inputs": static, "weights": indices[1:], "folded": indices}
    refused_modes = []
    for mode, constant_indices in constants_by_mode.items():
        try:
            actual_outputs = run_case(case, device, constant_indices, len(expected_outputs))
        except gw.UnsupportedError:
            refused_modes.append(mode)
        else:
            for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
                assert_matches(actual, expected, case)
    if refused_modes:
        yield f"UnsupportedError as {', '.join(refused_modes)}"


def check_operator(op_type, device):
    """Check all cases of `op_type`. Returns what was not checked, by the name of the case."""
    selected = [case for case in collect_cases() if case.model.graph.node[0].op_type == op_type]
    assert selected
    omissions = {case.name: "; ".join(check_case(case, device)) for case in selected}
    return {name: text for name, text in sorted(omissions.items()) if text}


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_node_cases_pass_or_are_listed_as_unsupported(op_type, device, guard_pages):
    assert check_operator(op_type, device) == json.loads(UNSUPPORTED.read_text()).get(op_type, {})


if __name__ == "__main__":
    omissions_by_op = {
        op_type: omissions for op_type in OP_TYPES if (omissions := check_operator(op_type, "cpu"))
    }
    print(json.dumps(omissions_by_op, indent=1))
