"""Integers and bool are exact to 64 bits and wrap as NumPy's do, on both back ends."""

import operator

import numpy as np
import pytest

import gpuweights as gw
from tests.support.graphs import build_graph, create_model, to_numpy_list

INTEGER_DTYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
BINARY_OPERATORS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
}
COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}


def wrap(values, dtype):
    """Return Python integers modulo the range of `dtype`."""
    values = np.asarray(values, object)
    return np.asarray(values % 2**64).astype("uint64").astype(dtype)


def make_edge_values(dtype):
    """Return 12 values, with both extremes and some that no float holds exactly."""
    if dtype == "bool":
        return np.arange(12) % 3 == 0
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return wrap(
        [low, low + 1, high, high - 1, high // 2 + 2, high // 3, -7, -2, -1, 0, 1, 3], dtype
    )


def make_pairs(dtype, other_dtype=None):
    """Return all pairs of edge values, as a column and a row."""
    return make_edge_values(dtype)[:, None], make_edge_values(other_dtype or dtype)[None]


def make_random_integers(dtype, *shape):
    bits = np.random.default_rng(shape).integers(0, 2**64, shape, "uint64")
    return bits % 2 == 0 if dtype == "bool" else bits.astype(dtype)


@np.vectorize(otypes=[object])
def divide_exactly(a, b):
    a, b = int(a), int(b)
    quotient = abs(a) // abs(b) if b else 0
    return quotient if (a < 0) == (b < 0) else -quotient


@np.vectorize(otypes=[object])
def raise_exactly(base, exponent):
    base, exponent = int(base), int(exponent)
    return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0


def assert_results(device, build, inputs, expected_outputs, **options):
    """Compare values, dtypes and shapes exactly, and return the model."""
    model = create_model(build_graph(build, *inputs), device, **options)
    actual_outputs = to_numpy_list(model(*inputs))
    for index, (actual, expected) in enumerate(zip(actual_outputs, expected_outputs, strict=True)):
        np.testing.assert_array_equal(actual, expected, f"output {index}", strict=True)
    return model


def assert_results_and_folding(device, build, inputs, expected_outputs):
    """Also check the results of `build` with constants in place of its inputs."""
    assert_results(device, build, inputs, expected_outputs)
    assert_results(device, lambda add, _: build(add, *inputs), inputs[:1], expected_outputs)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_binary_operators_match_numpy(dtype, device, guard_pages):
    def build(add, a, b):
        return [add(op_type, a, b) for op_type in BINARY_OPERATORS | COMPARISONS]

    a, b = make_pairs(dtype)
    expected = [function(a, b) for function in (BINARY_OPERATORS | COMPARISONS).values()]
    assert_results_and_folding(device, build, (a, b), expected)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_constant_scalar_on_either_side_keeps_all_bits(dtype, device):
    functions = BINARY_OPERATORS | COMPARISONS
    functions |= {"Div": lambda a, b: wrap(divide_exactly(a, b), dtype)}
    x, scalar = make_edge_values(dtype), np.array(np.iinfo(dtype).max - 1, dtype)

    def build(add, x):
        return [add(op_type, *pair) for op_type in functions for pair in ((x, scalar), (scalar, x))]

    expected = [f(*pair) for f in functions.values() for pair in ((x, scalar), (scalar, x))]
    assert_results(device, build, [x], expected)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_div_and_pow_truncate_and_wrap(dtype, device):
    a, b = make_pairs(dtype)
    expected = [wrap(function(a, b), dtype) for function in (divide_exactly, raise_exactly)]
    assert_results(device, lambda add, *x: (add("Div", *x), add("Pow", *x)), (a, b), expected)
    b = b[b != 0]
    expected = [wrap(divide_exactly(a, b), dtype)]
    assert_results(device, lambda add, _: add("Div", a, b), [a], expected)


def test_div_by_constant_zero_is_an_error():
    x = np.arange(3)
    with pytest.raises(gw.MismatchError, match="Div of int64 has a constant divisor of 0"):
        create_model(build_graph(lambda add, x: add("Div", x, np.array([1, 0, 2])), x))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint16", "uint64"])
def test_unary_operators_match_numpy(dtype, device):
    functions = {"Neg": np.negative, "Abs": np.abs, "Sign": np.sign, "Floor": np.copy}
    functions["Relu"] = lambda x: np.maximum(x, 0)
    x = make_edge_values(dtype)
    low, high, slope = x[11], x[3], x[5]

    def build(add, x):
        results = [add(op_type, x) for op_type in functions]
        return *results, add("Clip", x, low, high), add("PRelu", x, slope), add("Pow", x, 3)

    expected = [function(x) for function in functions.values()]
    expected += [np.clip(x, low, high), np.where(x < 0, x * slope, x), x**3]
    assert_results(device, build, [x], expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_fused_chain_wraps_after_every_operator(dtype, device):
    three = np.array(3, dtype)

    def build(add, a, b):
        larger = add("Max", add("Mul", a, b), three)
        return add("Less", add("Div", add("Add", larger, a), three), b)

    a, b = make_pairs(dtype)
    expected = wrap(divide_exactly(np.maximum(a * b, three) + a, 3), dtype) < b
    model = assert_results(device, build, (a, b), [expected])
    assert len(model.get_plan((a.shape, b.shape)).primitives) == 1


def test_comparison_of_signed_with_uint64_is_exact(device):
    def build(add, a, b):
        return [add(op_type, *pair) for op_type in COMPARISONS for pair in ((a, b), (b, a))]

    a, b = make_pairs("int64", "uint64")
    pairs = (a.astype(object), b.astype(object)), (b.astype(object), a.astype(object))
    expected = [function(*pair) for function in COMPARISONS.values() for pair in pairs]
    assert_results_and_folding(device, build, (a, b), expected)


def test_bool_operators_match_numpy(device, guard_pages):
    def build(add, a, b):
        either = add("Add", a, b)
        counted = add("Cast", add("Add", a, b), to=np.dtype("float32"))
        return add("And", a, add("Not", b)), add("Or", a, b), add("Equal", either, a), counted

    a, b = make_pairs("bool")
    expected = a & ~b, a | b, (a | b) == a, (a | b).astype("float32")
    assert_results_and_folding(device, build, (a, b), expected)


@pytest.mark.parametrize("dtype", ["int16", "int64", "uint64", "bool", "float32"])
@pytest.mark.parametrize("mask_shape", [(5, 36), (5, 1), (36,), ()])
def test_where_selects_exact_values(dtype, mask_shape, device, guard_pages):
    a, b = make_random_integers(dtype, 5, 36), make_random_integers(dtype, 36, 5)
    if dtype == "float32":
        a[::2, ::3], b[::3] = np.nan, -np.inf
    mask, scalar = np.array(make_random_integers("bool", *mask_shape)), b[1, 1]

    def build(add, mask, a, b):
        choices = (a, add("Transpose", b)), (a, scalar), (scalar, a), (scalar, b_scalar)
        return [add("Where", mask, *pair) for pair in choices]

    b_scalar = b[2, 2]
    choices = (a, b.T), (a, scalar), (scalar, a), (scalar, b_scalar)
    expected = [np.where(mask, *pair) for pair in choices]
    assert_results(device, build, (mask, a, b), expected)


@pytest.mark.parametrize("dtype", [*INTEGER_DTYPES, "bool"])
def test_cast_of_integers_matches_numpy(dtype, device, guard_pages):
    targets = [np.dtype(name) for name in (*INTEGER_DTYPES, "bool", "float32")]
    x = np.tile(make_edge_values(dtype), 3)

    def build(add, x):
        return [add("Cast", x, to=target) for target in targets]

    assert_results_and_folding(device, build, [x], [x.astype(target) for target in targets])


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_cast_of_floats_truncates_saturates_to_64_bits_and_wraps(dtype, device):
    x = np.array([0.9, -0.9, -1.5, 300.7, 2**31, -(2**40), 2**63, -(2**63), 2**64, -1e30], "f4")
    x = np.tile([*x, np.inf, -np.inf, np.nan], 3).astype("f4")
    high = 2**64 - 1 if dtype == "uint64" else 2**63 - 1
    integers = [min(max(int(value), -(2**63)), high) for value in np.nan_to_num(x)]
    expected = [wrap(integers, dtype)]
    assert_results_and_folding(
        device, lambda add, x: add("Cast", x, to=np.dtype(dtype)), [x], expected
    )


def test_chain_of_casts_applies_each_of_them(device):
    chains = [("int8", "float32"), ("bool", "float32"), ("float16", "float32"), ("int32", "uint8")]
    x = np.array([0, 1e-40, 0.1, -2.7, 100.3, -127.9], "f4")

    def build(add, x):
        return [add("Cast", add("Cast", x, to=np.dtype(a)), to=np.dtype(b)) for a, b in chains]

    assert_results(device, build, [x], [x.astype(a).astype(b) for a, b in chains])


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64", "bool"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 70), 1), ((2, 9, 37), 1), ((2100, 2), 0)])
def test_reductions_match_numpy(dtype, shape, axis, device, guard_pages):
    x = make_random_integers(dtype, *shape)
    x = x if dtype == "bool" else x | 1  # With even factors, every product would be 0.
    op_types = "ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceSumSquare", "ReduceL1"

    def build(add, x):
        results = [add(op_type, x, [axis], keepdims=0) for op_type in op_types]
        return *results, *(add(op, x, axis=axis, keepdims=0) for op in ("ArgMax", "ArgMin"))

    expected = [x.sum(axis, dtype), x.prod(axis, dtype), x.max(axis), x.min(axis)]
    expected += [(x * x).sum(axis, dtype), abs(x).sum(axis, dtype), x.argmax(axis), x.argmin(axis)]
    assert_results(device, build, [x], expected)


def test_reduction_of_no_values_gives_identity_of_the_dtype(device):
    def build(add, x):
        return [add(f"Reduce{name}", x, [1], keepdims=0) for name in ("Sum", "Prod", "Max", "Min")]

    expected = [np.full(2, value, "int16") for value in (0, 1, -32768, 32767)]
    assert_results(device, build, [np.zeros((2, 0), "int16")], expected)


def test_arg_max_distinguishes_adjacent_large_integers(device):
    def build(add, x):
        return [add("ArgMax", x, keepdims=0, select_last_index=last) for last in (0, 1)]

    x = 2**62 + np.array([0, 1, 0, 1, 0])
    assert_results(device, build, [x], [np.int64(1), np.int64(3)])


def test_arg_max_returns_index_that_float32_cannot_hold():
    x = np.zeros(2**24 + 4, "f4")
    x[2**24 + 1] = 1

    def build(add, x):
        return add("ArgMax", x, keepdims=0, select_last_index=1)

    assert_results("cpu", build, [x], [np.int64(2**24 + 1)])


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "bool"])
def test_data_movement_keeps_exact_values(dtype, device, guard_pages):
    x, indices, value = make_random_integers(dtype, 3, 20, 6), [[2, -1], [0, 1]], np.ones((), dtype)
    pads, widths = [0, 2, 1, 0, 0, 3], [(0, 0), (2, 0), (1, 3)]

    def build(add, x):
        return (
            add("Transpose", x, perm=(2, 0, 1)),
            add("Slice", x, [-1], [-99], [2], [-2]),
            add("Concat", x, make_random_integers(dtype, 3, 2, 6), axis=1),
            add("Pad", x, pads, value),
            add("Pad", x, pads, mode="reflect"),
            add("Tile", x, [1, 1, 2]),
            add("Gather", add("Slice", x, [1], [3], [0]), [1, 0]),
            *(add("Gather", x, indices, axis=axis) for axis in range(3)),
        )

    expected = (
        x.transpose(2, 0, 1),
        x[..., ::-2],
        np.concatenate([x, make_random_integers(dtype, 3, 2, 6)], 1),
        np.pad(x, widths, constant_values=value),
        np.pad(x, widths, "reflect"),
        np.tile(x, [1, 1, 2]),
        x[[2, 1]],
        *(np.take(x, indices, axis) for axis in range(3)),
    )
    assert_results_and_folding(device, build, [x], expected)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_gather_takes_indices_of_any_type_and_rejects_invalid_ones(dtype, device, guard_pages):
    table, bounds = make_random_integers("int64", 5, 3), np.iinfo(dtype)
    indices = np.array([4, 0, -5 if bounds.min else 2], dtype)
    model = assert_results(
        device, lambda add, x: add("Gather", table, x), [indices], [table[indices]]
    )
    for invalid in (5, bounds.max, *([-6, bounds.min] if bounds.min else [])):
        with pytest.raises(gw.MismatchError, match="out of range"):
            model(np.array([0, invalid, 1], dtype))
    np.testing.assert_array_equal(to_numpy_list(model(indices))[0], table[indices])


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_max_pool_of_integers_is_exact(dtype, device, guard_pages):
    def build(add, x):
        options = {"strides": (2, 1), "dilations": (1, 2), "pads": (1, 0, 1, 1)}
        return add("MaxPool", x, kernel_shape=(3, 2), **options), add("GlobalMaxPool", x)

    x = make_random_integers(dtype, 2, 3, 7, 6)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=np.iinfo(dtype).min)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, :, :, ::2]
    assert_results(device, build, [x], [windows.max((4, 5)), x.max((2, 3), keepdims=True)])


def test_integer_operands_of_floating_operators_are_converted(device):
    def build(add, x, matrix, row):
        normalized = add("LayerNormalization", x, row, row, epsilon=0.0)
        return (
            add("MatMul", x, matrix),
            add("Mul", row, x),
            normalized,
            add("Clip", row, -1.0, np.inf),
        )

    x, matrix = np.array([[1, -1], [-2, 2]], "f4"), np.array([[3, -4], [5, 6]], "int16")
    row = np.array([7, -8])
    expected = [(x @ matrix), (row * x).astype("f4"), np.array([[14, 0], [0, -16]], "f4"), [7, -1]]
    assert_results(device, build, (x, matrix, row), expected)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("MatMul", [np.ones((2, 2), "int32")], {}),
        ("Conv", [np.ones((1, 2, 1, 1), "int32")], {}),
        ("AveragePool", [], {"kernel_shape": (2, 2)}),
        ("Pow", [0.5], {}),
        ("Clip", [0.5], {}),
        ("LayerNormalization", [1.0], {}),
        ("InstanceNormalization", [np.ones(2, "f4")] * 2, {}),
        ("BatchNormalization", [np.ones(2, "f4")] * 4, {}),
        *((name, [], {}) for name in ("GlobalAveragePool", "ReduceMean", "Softmax", "Sqrt", "LRN")),
    ],
)
def test_operator_that_would_round_integers_is_refused_by_name(op_type, operands, attributes):
    x = np.ones((1, 2, 2, 2), "int32")
    graph = build_graph(lambda add, x: add(op_type, x, *operands, **attributes), x)
    with pytest.raises(gw.UnsupportedError, match=rf"': [\w, ]*\b{op_type}\b[\w, ]* of int32"):
        create_model(graph)


def test_host_input_of_another_type_must_be_integers_in_range(device):
    model = create_model(build_graph(lambda add, x: add("Neg", x), np.zeros(2, "int8")), device)
    assert to_numpy_list(model([127, -5]))[0].tolist() == [-127, 5]
    for value in (128, -129):
        with pytest.raises(gw.MismatchError, match=f"input 0 holds {value}, .* range for int8"):
            model([0, value])
    with pytest.raises(TypeError, match="integers"):
        model(np.zeros(2))
