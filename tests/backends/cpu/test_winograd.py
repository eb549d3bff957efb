"""Winograd's convolution gives the results of direct convolution, whatever the input's range."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from gpuweights.backends.cpu import winograd
from tests.support.graphs import build_graph, create_model
from tests.support.inputs import make_random_array

CHANNELS = 32
FILTERS = make_random_array(48, CHANNELS, 3, 3) / 17
SHAPE = (2, CHANNELS, 18, 21)
NO_DATA = np.finfo("f4").min
UNIT_ROUNDOFF = 2.0**-24
# The documented limit on the error, in multiples of direct convolution's worst-case bound.
MAX_ERROR_FACTOR = 512


@pytest.fixture(params=[2, 4], ids=["F2", "F4"])
def tile_size(request, monkeypatch, guard_pages):
    """Use this tile size wherever the cost model chooses Winograd's convolution."""
    select = winograd._select_tile_size
    monkeypatch.setattr(
        winograd, "_select_tile_size", lambda layer: 1 if select(layer) == 1 else request.param
    )
    return request.param


def convolve(x, filters, pads):
    """Direct convolution in float64."""
    top, left, bottom, right = pads
    padded = np.pad(x.astype("f8"), [(0, 0), (0, 0), (top, bottom), (left, right)])
    windows = sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, filters.astype("f8"), optimize=True)


def make_model(filters=FILTERS, pads=(1, 1, 1, 1), threads=1, shape=SHAPE):
    graph = build_graph(lambda add, x: add("Conv", x, filters, pads=pads), np.zeros(shape, "f4"))
    return create_model(graph, threads=threads)


def assert_matches_direct(model, x, filters=FILTERS, pads=(1, 1, 1, 1), rtol=1e-5):
    """Bound each output's error by the magnitude of its own terms. Non-finite ones must match."""
    with np.errstate(all="ignore"):
        actual, expected = model(x), convolve(x, filters, pads)
        bounds = rtol * convolve(abs(x), abs(filters), pads)
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
        excess = (abs(actual - expected) - bounds)[is_finite]
    assert excess.max(initial=0) <= 0


@pytest.mark.parametrize("outlier", [1e2, 3e2, 1e3, 1e4, 1e8, 1e20, NO_DATA, np.inf, np.nan])
def test_outlier_stays_in_its_receptive_field(outlier, tile_size):
    x = make_random_array(*SHAPE)
    # A stride of 7 isolates the outliers, and the offsets cover every position within a tile.
    model = make_model()
    for offset in range(4):
        changed = x.copy()
        changed[0, 3, offset::7, offset::7] = changed[1, -1, -1 - offset, 3 - offset] = outlier
        assert_matches_direct(model, changed, rtol=2e-5)
    assert [size for _, size in model._backend._winograd._filters] == [tile_size]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("pads", [(0, 0, 0, 0), (2, 0, 1, 2), (0, 2, 2, 1), (3, 1, 0, 4)])
def test_no_data_regions_and_zeros_do_not_leak(pads, threads, tile_size):
    x = make_random_array(*SHAPE)
    x[0, 5, :7, 10:] = x[0, 5, 12:14, 2:4] = x[1, 0, -1] = -1e30
    x[1, :, 2:13, :12] = 0  # Outputs that see only these must be exactly 0.
    assert_matches_direct(make_model(pads=pads, threads=threads), x, pads=pads)


@pytest.mark.parametrize("scale", [1e-28, 1e-12, 1e15, 1e25])
def test_outlier_is_detected_at_any_scale(scale, tile_size):
    x = make_random_array(*SHAPE) * np.float32(scale)
    x[0, 3, 9, 9] = 1e6 * scale
    assert_matches_direct(make_model(), x)


def test_large_channel_with_small_weights_does_not_hide_an_outlier(tile_size):
    x, filters = make_random_array(*SHAPE), FILTERS.copy()
    x[:, 0] *= 1e7
    filters[:, 0] *= 1e-7
    x[0, 3, 9, 9] = 1e6
    assert_matches_direct(make_model(filters), x, filters)


def test_unused_channel_may_hold_any_finite_value(tile_size):
    x, filters = make_random_array(*SHAPE), FILTERS.copy()
    x[:, 0], filters[:, 0] = NO_DATA, 0
    assert_matches_direct(make_model(filters), x, filters)


def test_infinite_weight_gives_infinite_outputs(tile_size):
    filters, pads = FILTERS.copy(), (0, 0, 0, 0)
    filters[7, 3, 1, 2] = np.inf
    assert_matches_direct(make_model(filters, pads), make_random_array(*SHAPE), filters, pads)


@pytest.mark.parametrize("threads", [1, 3])
def test_fallback_applies_bias_residual_and_clamp(threads, tile_size):
    bias, residual, x = (
        make_random_array(48),
        make_random_array(2, 48, *SHAPE[2:]),
        make_random_array(*SHAPE),
    )
    x[:, 3, ::9, ::9] = 1e8

    def build(add, x, residual):
        y = add("Conv", x, FILTERS, bias, pads=(1,) * 4)
        return add("Clip", add("Add", y, add("MaxPool", residual, kernel_shape=(1, 1))), -1.0, 2.0)

    actual = create_model(build_graph(build, x, residual), threads=threads)(x, residual)
    expected = convolve(x, FILTERS, (1,) * 4) + bias[:, None, None] + residual
    np.testing.assert_allclose(actual, expected.clip(-1, 2), atol=5e-5)


def test_ordinary_input_does_not_fall_back(tile_size, monkeypatch):
    """The two algorithms round differently, so bitwise equality shows which one ran."""
    x = np.maximum(make_random_array(*SHAPE), 0)
    x[1, 3, 9, 9] = 1e8
    actual = make_model()(x)
    monkeypatch.setattr(winograd, "MAX_FILTER_BYTES", 0)
    is_direct = (actual == make_model()(x)).all(1)
    assert not is_direct[0].any()
    assert 9 <= is_direct[1].sum() <= 16


def compute_error_limit(channel_count):
    """Return the documented limit on the error, relative to an output's sum of magnitudes."""
    return MAX_ERROR_FACTOR * 9 * channel_count * UNIT_ROUNDOFF


def make_tolerances(shape, outlier_position):
    """Return the documented limit for outputs that read the outlier, and 1e-5 for all others."""
    rtol, nearby = np.full(shape[2:], 1e-5), slice(outlier_position - 1, outlier_position + 2)
    rtol[nearby, nearby] = compute_error_limit(shape[1])
    return rtol


@pytest.mark.parametrize("ignored", ["channel", "channel and taps"])
def test_large_channel_does_not_hide_outlier_from_filters_that_ignore_it(ignored, tile_size):
    x, filters = make_random_array(1, 64, 56, 56), make_random_array(64, 64, 3, 3) / 24
    x[0, 0] = x[0, 1, 21, 21] = 1e8
    filters[:32, 0] = 0
    if ignored == "channel and taps":
        filters[:32, :, 0] = filters[:32, :, :, 2] = 0
    rtol = make_tolerances(x.shape, outlier_position=21)
    assert_matches_direct(make_model(filters, shape=x.shape), x, filters, rtol=rtol)


@pytest.mark.parametrize("tap", range(9))
def test_outlier_does_not_leak_through_zero_taps(tap, tile_size):
    """Every receptive field contains an outlier, but most meet it with a weight of 0."""
    x, filters = make_random_array(*SHAPE), np.zeros_like(FILTERS)
    x[:, 3, ::3, ::3] = x[:, 3, 1::3, 1::3] = x[:, 3, ::3, 1::3] = x[:, 0] = 1e8
    filters[:, 1:, tap // 3, tap % 3] = FILTERS[:, 1:, 0, 0]
    filters[-1, 0] = 1
    assert_matches_direct(make_model(filters), x, filters)


def test_cancellation_between_channels_does_not_hide_outliers(tile_size):
    """The outliers cancel in the transformed products, but only after absorbing other terms."""
    x, filters = make_random_array(*SHAPE), FILTERS.copy()
    x[:, 0] = x[:, 1, 9, 9] = 1e8
    x[:, -1] = -x[:, 1]
    filters[:, -1] = filters[:, 1]
    filters[:32, 0] = 0
    rtol = make_tolerances(x.shape, outlier_position=9)
    assert_matches_direct(make_model(filters), x, filters, rtol=rtol)


@pytest.mark.parametrize(
    ("weight_scale", "input_scale"), [(3e38, 1e-9), (1e25, 1e11), (1e-44, 1e15)]
)
def test_extreme_weights_do_not_overflow_or_underflow(weight_scale, input_scale, tile_size):
    x, filters = make_random_array(*SHAPE) * np.float32(input_scale), FILTERS.copy()
    filters[5] = np.sign(filters[5]) * np.float32(weight_scale)
    assert_matches_direct(make_model(filters), x, filters)


@pytest.mark.parametrize("threads", [1, 3])
def test_recomputed_outputs_apply_bias_residual_and_clamp(threads, tile_size):
    bias, residual = make_random_array(48), make_random_array(2, 48, *SHAPE[2:])
    x, filters = make_random_array(*SHAPE), FILTERS.copy()
    x[:, 0] = x[:, 3, ::9, ::9] = 1e8
    filters[:40, 0] = 0

    def build(add, x, residual):
        y = add("Conv", x, filters, bias, pads=(1,) * 4)
        return add("Clip", add("Add", y, add("MaxPool", residual, kernel_shape=(1, 1))), -1.0, 2.0)

    actual = create_model(build_graph(build, x, residual), threads=threads)(x, residual)
    expected = convolve(x, filters, (1,) * 4) + bias[:, None, None] + residual
    np.testing.assert_allclose(actual, expected.clip(-1, 2), atol=5e-5)


def make_adversarial_filters(rng, channel_count):
    """Return 48 filters that ignore channels or taps. Only the last ones read channel 0."""
    filters = rng.standard_normal((48, channel_count, 3, 3))
    if rng.random() < 0.5:  # Without cancellation, the outputs are as large as they can be.
        filters = abs(filters)
    for shape in [(48, channel_count, 1, 1), (48, 1, 3, 3), filters.shape, (48, 1, 1, 1)]:
        filters *= rng.random(shape) < rng.choice([1, 1, 0.9, 0.3])
    filters[:40, 0], filters[40:, 0] = 0, 1
    return filters * 10 ** rng.uniform(-4, 4, (48, 1, 1, 1))


def make_adversarial_input(rng, shape, outlier):
    """Return outliers on a sparse or smooth background, with a large channel 0 that hides them."""
    x = rng.standard_normal(shape)
    x = [x, 1 + x / 10, np.maximum(x, 0), np.where(rng.random(shape) < 0.05, x, 0)][rng.integers(4)]
    is_outlier = rng.random(shape[2:]) < 0.04
    channels = rng.random(shape[1]) < rng.choice([0.1, 1])
    x[0, channels[:, None, None] & is_outlier] *= outlier
    x[0, 0] = outlier * rng.choice([0, 0.3, 10])
    return x


@pytest.mark.parametrize("seed", range(12))
def test_error_is_bounded_for_adversarial_filters_and_inputs(seed, tile_size):
    rng = np.random.default_rng(seed)
    shape = (1, int(rng.choice([32, 64, 144])), 13, 15)
    pads = tuple(rng.integers(0, 3, 4).tolist())
    channel_scales = 10 ** (rng.uniform(-5, 5, (shape[1], 1, 1)) * rng.integers(2))
    filters = (make_adversarial_filters(rng, shape[1]) / channel_scales).astype("f4")
    model = make_model(filters, pads, threads=int(rng.choice([1, 3])), shape=shape)
    for outlier in [1, 1e2, 1e3, 3e3, 1e4, 3e4, 1e5, 1e6, 1e8, 1e12]:
        x = (make_adversarial_input(rng, shape, outlier) * channel_scales).astype("f4")
        assert_matches_direct(model, x, filters, pads, rtol=compute_error_limit(shape[1]))
    assert [size for _, size in model._backend._winograd._filters] == [tile_size]


@pytest.mark.parametrize("variant", ["dense", "pruned", "zero filters", "scaled"])
def test_ordinary_filters_are_not_recomputed(variant, tile_size):
    """Negating the transformed filters negates exactly the outputs that they produce."""
    rng = np.random.default_rng(0)
    x, filters = np.maximum(make_random_array(*SHAPE), 0), FILTERS.copy()
    if variant == "pruned":
        filters *= rng.random(filters.shape) < 0.3
    elif variant == "zero filters":
        filters[::3] = filters[:, ::5] = 0
    elif variant == "scaled":
        channel_scales = 10 ** rng.uniform(-4, 4, (CHANNELS, 1, 1))
        x *= channel_scales
        filters *= 10 ** rng.uniform(-4, 4, (48, 1, 1, 1)) / channel_scales
    model = make_model(filters)
    expected = -model(x)
    scheduler = model._backend._winograd
    (transformed,) = scheduler._filters.values()
    transformed.slab.create_array(0, (scheduler._nbytes // 4,), np.dtype("f4"))[:] *= -1
    np.testing.assert_array_equal(model(x), expected)
