"""Convolutions and matrix products on CUDA, against ONNX Runtime and float64 NumPy."""

import numpy as np
import pytest

from gpuweights.backends.cuda import runtime, tile_table
from gpuweights.backends.cuda.backend import get_operand_types
from gpuweights.backends.cuda.launchers import simt
from gpuweights.backends.cuda.structs import make_divisor
from tests.simulated_gpu import device as simulated
from tests.simulated_gpu.kernels import Module
from tests.support.assertions import assert_close, to_numpy
from tests.support.cuda import H100, PRECISIONS, get_plan, list_kernel_names, make_integers
from tests.support.graphs import assert_matches_onnxruntime, build_graph, create_model
from tests.support.inputs import make_random_array

pytestmark = pytest.mark.gpu
ALL_TILES = [
    pytest.param(precision, index, tile, id=f"{precision}-{'-'.join(map(str, tile))}")
    for precision, operand in get_operand_types(H100).items()
    for index, tile in enumerate(tile_table.list_tiles(operand, H100))
]


def check_residual_block(channels, outputs, **options):
    def build(add, x, residual):
        filters, bias = make_integers(outputs, channels, 3, 2), make_integers(outputs)
        y = add("Conv", x, filters, bias, pads=(1, 0, 1, 1))
        return add("Relu", add("Add", add("Transpose", y, perm=(0, 2, 3, 1)), residual))

    inputs = make_integers(2, channels, 9, 8), make_integers(2, 9, 8, outputs)
    model = assert_matches_onnxruntime("cuda", build, *inputs, tolerance=0, **options)
    assert get_plan(model).primitives[-1].residual


def force_tile(monkeypatch, tile, splits=1):
    monkeypatch.setattr(
        tile_table, "select_tile", lambda problem, _: (tile, min(splits, problem.k_tiles))
    )


@pytest.mark.parametrize(("precision", "index", "tile"), ALL_TILES)
def test_every_tile_gives_exact_results(precision, index, tile, monkeypatch, request):
    gpu = runtime.select_gpu(None)
    operand = get_operand_types(gpu).get(precision)
    if not operand or tile not in tile_table.list_tiles(operand, gpu):
        pytest.skip(f"{gpu.name} does not run this tile")
    # Building a variant for the simulator takes seconds, so there the types take turns.
    if gpu.name.startswith("Simulated") and precision not in ("fp32", PRECISIONS[1 + index % 3]):
        pytest.skip("the simulator runs this tile at another precision")
    for channels, outputs, splits in ((104, 40, 1), (37, tile.channels + 3, 3)):
        force_tile(monkeypatch, tile, splits)
        check_residual_block(channels, outputs, precision=precision)


@pytest.mark.parametrize("tile", [(128, 128), (128, 64), (64, 64), (128, 32)])
@pytest.mark.parametrize(("channels", "outputs", "splits"), [(20, 136, 1), (17, 35, 3)])
def test_every_simt_tile_gives_exact_results(channels, outputs, splits, tile, monkeypatch):
    monkeypatch.setattr(runtime.select_gpu(None), "capability", 70)
    monkeypatch.setattr(simt, "select_simt_tile", lambda *_: (*tile, splits))
    check_residual_block(channels, outputs)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_simt_matrix_vector_product(rows, monkeypatch):
    monkeypatch.setattr(runtime.select_gpu(None), "capability", 70)
    x, weights = make_integers(rows, 2100), make_integers(2100, 35)
    assert_matches_onnxruntime("cuda", lambda add, x: add("MatMul", x, weights), x, tolerance=0)


@pytest.mark.parametrize("order", [0, 1])
def test_turing_variant_gives_exact_results(order, simulator, monkeypatch):
    monkeypatch.setattr(simulated, "Module", lambda text: Module(text, ("-D__CUDA_ARCH__=750",)))
    monkeypatch.setattr(runtime.compiler, "_kernels", {})
    # CuPy would reuse the modules of equal text.
    source = runtime.compiler.read_source
    monkeypatch.setattr(runtime.compiler, "read_source", lambda file: f"{source(file)}// Turing\n")
    monkeypatch.setattr(runtime.select_gpu(0), "capability", 75)
    force_tile(monkeypatch, tile_table.MMA_TILES[-1])
    simulator.warp_order = order
    check_residual_block(20, 40, precision="fp16")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("seed", range(24))
def test_random_geometry_gives_exact_results(seed, precision):
    rng = np.random.default_rng(seed)
    groups, channels, outputs = (int(rng.choice(x)) for x in ([1, 1, 3], [1, 3, 8, 24], [2, 8, 19]))
    kernel = rng.choice([1, 2, 3, 5, 16, 17], 2, p=[0.3, 0.2, 0.3, 0.1, 0.05, 0.05])
    strides, dilations = rng.integers(1, 4, (2, 2))
    size = (kernel - 1) * dilations + rng.integers(1, 9, 2)
    filters = make_integers(groups * outputs, channels, *kernel.tolist())
    attributes = {
        "group": groups,
        "strides": strides.tolist(),
        "dilations": dilations.tolist(),
        "pads": rng.integers(0, 5, 4).tolist(),
    }
    x = make_integers(int(rng.integers(1, 4)), groups * channels, *size.tolist())
    build = lambda add, x: add("Conv", x, filters, **attributes)  # noqa: E731
    assert_matches_onnxruntime("cuda", build, x, tolerance=0, precision=precision)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_computed_filters_and_concatenation(precision):
    def build(add, x, y):
        first, second = (add("MatMul", x, make_integers(12, 8, seed=n, bound=1)) for n in (1, 2))
        joined = add("Concat", add("Relu", first), second, axis=-1)
        return add("MatMul", joined, y)

    inputs = make_integers(3, 5, 12), make_integers(3, 16, 7)
    assert_matches_onnxruntime("cuda", build, *inputs, tolerance=0, precision=precision)


def build_gelu(add, x):
    term = add("Add", add("Erf", add("Div", x, 2**0.5)), 1.0)
    return add("Mul", add("Mul", x, term), 0.5)


ACTIVATIONS = {
    "relu": lambda add, x: add("Relu", x),
    "clip": lambda add, x: add("Clip", x, -0.5, 1.0),
    "leaky": lambda add, x: add("LeakyRelu", x, alpha=0.1),
    "silu": lambda add, x: add("Mul", x, add("Sigmoid", x)),
    "gelu": lambda add, x: add("Gelu", x),
    "decomposed-gelu": build_gelu,
    "hardswish": lambda add, x: add("HardSwish", x),
}


@pytest.mark.parametrize("residual_position", ["none", "first", "last"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogue_takes_one_launch(activation, residual_position):
    def build(add, x, residual):
        y = add("Add", add("MatMul", x, make_integers(16, 24) / 8), make_random_array(24))
        y = add("Add", residual, y) if residual_position == "first" else y
        y = ACTIVATIONS[activation](add, y)
        return add("Add", residual, y) if residual_position == "last" else y

    model = assert_matches_onnxruntime(
        "cuda", build, make_integers(9, 16), make_random_array(9, 24), precision="fp16"
    )
    assert list_kernel_names(model) == ["repack", "multiply"]


def test_similar_activation_is_not_fused():
    def build(add, x, other):
        y = add("MatMul", x, make_integers(16, 24) / 8)
        return add("Mul", add("Sigmoid", y), other)

    assert_matches_onnxruntime(
        "cuda", build, make_integers(9, 16), make_random_array(9, 24), precision="fp16"
    )


def round_to_bits(values, fraction_bits):
    fraction, exponent = np.frexp(values.astype("f8"))
    return np.ldexp(np.round(np.ldexp(fraction, fraction_bits + 1)), exponent - fraction_bits - 1)


@pytest.mark.parametrize(("precision", "fraction_bits"), [("tf32", 10), ("fp16", 10), ("bf16", 7)])
def test_tensor_cores_round_operands_but_not_sums(precision, fraction_bits):
    # An odd last bit rules out ties, which TF32 breaks another way.
    x, w = (
        (a.view("u4") | 1).view("f4")
        for a in (make_random_array(40, 300), make_random_array(300, 50))
    )
    model = create_model(
        build_graph(lambda add, x: add("MatMul", x, w), x), "cuda", precision=precision
    )
    if model.precision != precision:
        pytest.skip(f"this GPU has no {precision}")
    expected = round_to_bits(x, fraction_bits) @ round_to_bits(w, fraction_bits)
    assert_close(model(x), expected, 1e-5, atol=1e-4)


def test_fp32_has_float32_accuracy_on_long_positive_sums():
    x, w = abs(make_random_array(40, 4608)), abs(make_random_array(4608, 24))
    model = create_model(build_graph(lambda add, x: add("MatMul", x, w), x), "cuda")
    errors = to_numpy(model(x)) / (x.astype("f8") @ w) - 1
    assert abs(errors).max() < 3e-6
    assert abs(errors.mean()) < 5e-7


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nan_and_infinity_reach_exactly_their_outputs(precision):
    x, w = make_integers(6, 16), abs(make_random_array(16, 8)) + 1
    x[1, 3], x[2, 0], x[4, 15] = np.nan, np.inf, -np.inf
    graph = build_graph(lambda add, x: add("Relu", add("MatMul", x, w)), x)
    actual = to_numpy(create_model(graph, "cuda", precision=precision)(x))
    np.testing.assert_array_equal(actual[[1, 2, 4]], np.repeat([[np.nan], [np.inf], [0]], 8, 1))
    assert np.isfinite(actual[[0, 3, 5]]).all()


def test_divisor_matches_integer_division():
    rng = np.random.default_rng(0)
    for divisor in [1, 2, 3, 7, 56, 641, 2**16, 2**29 - 1, *rng.integers(1, 2**29, 200).tolist()]:
        multiplier, shift = make_divisor(divisor)
        last_multiple = (2**31 - 1) // divisor * divisor
        for n in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, 2**31 - 1):
            assert ((n * (multiplier % 2**32) >> 32) + n) >> shift == n // divisor
