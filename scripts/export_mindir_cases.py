"""Exports a small MindIR model for each of many operators, with MindSpore's own results.

Run it where `mindspore` is installed. It writes `tests/data/mindir_cases.tar.xz`.
"""

import io
import lzma
import os
import tarfile
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops
from mindspore.mint.nn import functional

OUTPUT_PATH = Path(__file__).parents[1] / "tests" / "data" / "mindir_cases.tar.xz"
SHAPE = (2, 4, 5, 6)
LAYER_OPTIONS = {"weight_init": "normal", "bias_init": "normal", "has_bias": True}


class FunctionCell(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x, y):
        return self.function(x, y)


class LayerCell(nn.Cell):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.SequentialCell(*layers)

    def construct(self, x, y):
        return self.layers(x), y


def apply_arithmetic(x, y):
    positive = ops.abs(x) + 0.5
    basic = (
        x + y,
        x - 2,
        3 * x,
        x / positive,
        -x,
        x**2,
        positive**y,
        ops.maximum(x, y),
        ops.minimum(x, y),
    )
    rounded = (
        ops.floor(x),
        ops.ceil(x),
        ops.round(x),
        ops.sign(x),
        x // positive,
        ops.clamp(x, -0.5, 0.7),
    )
    roots = ops.sqrt(positive), ops.rsqrt(positive), ops.log(positive), ops.reciprocal(positive)
    return (
        basic
        + rounded
        + roots
        + (ops.exp(x), ops.square(x), ops.addn([x, y, x]), ops.log1p(positive))
    )


def apply_mint_operators(x, y):
    sums = mint.add(x, y, alpha=2), mint.sub(x, y), mint.sum(x, 1), mint.mean(x, (2, 3), True)
    movements = mint.permute(x, (0, 2, 3, 1)), mint.cat([x, y], 1), mint.flatten(x, 1)
    return (
        sums
        + movements
        + (mint.matmul(x, mint.transpose(y, 2, 3)), mint.argmax(x, 2), mint.unsqueeze(x, 1))
    )


def apply_comparisons(x, y):
    a, b = x > y, x <= 0.25
    predicates = a, b, x < y, x >= y, ops.floor(x) == ops.floor(y), ops.floor(x) != 0
    logic = ops.logical_and(a, b), ops.logical_or(a, b), ops.logical_not(a)
    return (
        predicates
        + logic
        + (ops.select(a, x, y), ops.masked_fill(x, b, -9.0), a.astype(ms.float32))
    )


def apply_casts(x, y):
    quantized = (x * 9).astype(ms.int32)
    return (
        quantized,
        quantized + 3,
        quantized / 2,
        x.astype(ms.float16),
        ops.zeros_like(x),
        ops.ones_like(y) + x,
    )


def apply_activations(x, y):
    basic = (
        ops.sigmoid(x),
        ops.elu(x),
        ops.leaky_relu(x, 0.1),
        ops.softplus(x),
        ops.mish(x),
        ops.selu(x),
    )
    gelus = ops.gelu(x), ops.gelu(x, "tanh"), ops.fast_gelu(x), ops.softsign(x), ops.hardtanh(x)
    return basic + gelus + (ops.log_softmax(x, 1), ops.softmax(x, 2), ops.prelu(x, y[0, :, 0, 0]))


def apply_reductions(x, y):
    sums = (
        x.sum(),
        x.sum((1, 3)),
        x.mean(0, True),
        ops.prod(x, 1),
        ops.amax(x, 2),
        ops.amin(x, (0, 1)),
    )
    indices = ops.argmax(x, 1), ops.argmin(x, -1), ops.Argmax(2)(x)
    return (
        sums
        + indices
        + ops.max(x, 1)
        + ops.min(x, 3, True)
        + (ops.any(x > 1, 1), ops.all(x > -1, 2))
    )


def apply_data_movement(x, y):
    shapes = (
        ops.tile(x, (2, 1, 1, 2)),
        ops.tile(x[0, 0], (2, 1, 3)),
        ops.squeeze(x[:, :1], 1),
        ops.flatten(x),
    )
    concatenations = (
        ops.stack([x, y], -1),
        ops.broadcast_to(x[:, :1], (3, 2, 4, 5, 6)),
        ops.swapaxes(x, 1, 3),
    )
    return (
        shapes + concatenations + ops.unstack(x, 0) + ops.split(x, 2, 1) + ops.split(x, [1, 4], 2)
    )


def apply_slicing(x, y):
    basic = x[1], x[:, 1:3], x[..., ::2], x[:, ::-1], x[..., None, -1], x[-1, None, ..., 4:1:-2]
    return (*basic, ops.slice(x, (0, 1, 0, 2), (1, -1, 3, 2)), ops.gather(x, ms.Tensor([2, 0]), 3))


def apply_padding(x, y):
    constant = ops.Pad(((0, 0), (1, 0), (2, 1), (0, 3)))(x), ops.pad(x, (1, 2, 0, 1), value=1.5)
    mirrored = ops.MirrorPad("REFLECT")(x, ms.Tensor([[0, 0], [0, 0], [2, 1], [1, 3]]))
    return (
        *constant,
        mirrored,
        ops.pad(x, (1, 2, 3, 1), "reflect"),
        ops.pad(x, (1, 2, 3, 1), "replicate"),
    )


def apply_resizing(x, y):
    return (
        ops.interpolate(x, (8, 13), mode="bilinear"),
        ops.interpolate(x, (3, 11), mode="bilinear", align_corners=True),
        ops.ResizeBilinearV2()(x, (7, 4)),
        ops.interpolate(x, (8, 13), mode="nearest"),
        ops.ResizeNearestNeighbor((9, 4), align_corners=True)(x),
    )


def apply_pooling(x, y):
    return (
        ops.AvgPool((2, 3), (1, 2), "valid")(x),
        ops.AvgPool(3, 2, "same")(x),
        ops.MaxPool((3, 2), (2, 1), "same")(x),
        ops.adaptive_avg_pool2d(x, (1, 1)),
        ops.adaptive_avg_pool2d(x, (3, 4)),
    )


def apply_extended_arithmetic(x, y):
    quantized, divisor = (x * 9).astype(ms.int32), (y > 0).astype(ms.int32) * 7 - 4
    integers = quantized // divisor, quantized % 4, quantized % divisor, ops.trunc(x * 3)
    mixed = ops.lerp(x, y, 0.3), ops.addcmul(x, x, y), ops.SquaredDifference()(x, y), mint.pow(x, 2)
    masks = x.masked_fill(y > 0, -5.0), ops.tril(x, 1), ops.triu(x, -1), ops.full_like(x, 2.0)
    predicates = ops.logical_xor(x > 0, y > 0), ops.isnan(ops.sqrt(x))
    nonlinearities = ops.celu(x, 0.5), functional.softplus(x, 2, 1), functional.log_softmax(x, 1)
    return integers + mixed + masks + predicates + nonlinearities


def apply_statistics(x, y):
    deviations = ops.std(x, 1), ops.var(x, (2, 3), 1, True), ops.L2Normalize(1, 2.0)(x)
    return (*deviations, mint.max(x), mint.min(x), *mint.max(x, 1), *mint.min(x, -1, True))


def apply_splitting(x, y):
    splits = mint.split(x, 4, 3) + mint.chunk(x, 2, 2) + mint.split(x, [1, 3], 1)
    narrow = mint.narrow(x, 2, 1, 3), mint.narrow(x, 3, -2, 2), ops.flip(x, (2, 3))
    embedded = functional.embedding((x > 0).astype(ms.int32), y[0, 0])
    return (*splits, *narrow, embedded, ops.DepthToSpace(2)(ops.cat([x, y], 1)))


def apply_padded_windows(x, y):
    return (
        ops.max_pool2d(x, 3, 2, 1),
        ops.max_pool2d(x, (2, 3), (2, 1), (0, 1), ceil_mode=True),
        ops.adaptive_max_pool2d(x, (1, 1)),
        functional.interpolate(x, scale_factor=(2.0, 1.5), mode="nearest"),
    )


def apply_ascend_operators(x, y):
    """MindSpore exports these on a CPU, but cannot run them there."""
    a, b = y[0, :, 0, 0], y[1, :, 0, 0]
    return (
        functional.gelu(x),
        functional.gelu(x, approximate="tanh"),
        functional.leaky_relu(x, 0.2),
        functional.relu6(x * 4),
        functional.elu(x),
        functional.mish(x),
        functional.logsigmoid(x),
        functional.layer_norm(x, (5, 6), y[0, 0], y[0, 1], 1e-3),
        functional.batch_norm(x, a, b * b, b, a, eps=1e-3),
        functional.conv2d(x, y[:, :2, :3, :2], a[:2], (2, 1), (1, 2), (1, 2), 2),
        functional.pad(x, (1, 2, 0, 1), mode="reflect"),
        functional.pad(x, (1, 2, 0, 1), mode="replicate"),
        functional.interpolate(x, size=(7, 9), mode="bilinear"),
        functional.max_pool2d(x, (3, 2), padding=(1, 0)),
        functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        functional.normalize(x),
        mint.index_select(x, 1, ms.Tensor([2, 0])),
        mint.var(x, 1),
        mint.std(x, (1, 2), correction=0),
    )


def apply_ascend_equivalents(x, y):
    a, b = y[0, :, 0, 0], y[1, :, 0, 0]
    return (
        ops.gelu(x),
        ops.gelu(x, "tanh"),
        ops.leaky_relu(x, 0.2),
        ops.relu6(x * 4),
        ops.elu(x),
        ops.mish(x),
        ops.logsigmoid(x),
        ops.LayerNorm(2, 2, 1e-3)(x, y[0, 0], y[0, 1])[0],
        ops.batch_norm(x, a, b * b, b, a, eps=1e-3),
        ops.conv2d(x, y[:, :2, :3, :2], a[:2], (2, 1), "pad", (1, 2), (1, 2), 2),
        ops.pad(x, (1, 2, 0, 1), "reflect"),
        ops.pad(x, (1, 2, 0, 1), "replicate"),
        ops.interpolate(x, (7, 9), mode="bilinear"),
        ops.max_pool2d(x, (3, 2), (3, 2), (1, 0)),
        ops.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        x / ops.sqrt((x * x).sum(1, keepdims=True)),
        ops.gather(x, ms.Tensor([2, 0]), 1),
        ops.var(x, 1, 1),
        ops.std(x, (1, 2)),
    )


def apply_shape_arithmetic(x, y):
    batch, channels = x.shape[0], x.shape[1]
    return (
        x.reshape(batch * channels, -1),
        y.reshape(batch, 2, channels // 2, -1),
        ops.shape(x)[0] * y,
    )


# The keys are the names in the archive.
FUNCTIONS = {
    "arithmetic": apply_arithmetic,
    "newer_names": apply_mint_operators,
    "comparisons": apply_comparisons,
    "casts": apply_casts,
    "activations": apply_activations,
    "reductions": apply_reductions,
    "moves": apply_data_movement,
    "slices": apply_slicing,
    "pads": apply_padding,
    "resizes": apply_resizing,
    "poolings": apply_pooling,
    "more_arithmetic": apply_extended_arithmetic,
    "statistics": apply_statistics,
    "parts": apply_splitting,
    "windows": apply_padded_windows,
    "ascend_only": apply_ascend_operators,
    "by_shape": apply_shape_arithmetic,
}


def iter_cases():
    for name, function in FUNCTIONS.items():
        yield name, FunctionCell(function)
    yield (
        "convolutions",
        LayerCell(
            nn.Conv2d(4, 6, (2, 3), (2, 1), "same", group=2, **LAYER_OPTIONS),
            nn.Conv2d(6, 3, 2, 1, "pad", (1, 0, 2, 1), dilation=2, **LAYER_OPTIONS),
        ),
    )
    yield (
        "transposed",
        LayerCell(
            nn.Conv2dTranspose(4, 3, 3, 2, "same", **LAYER_OPTIONS),
            nn.Conv2dTranspose(3, 2, (4, 2), (2, 3), "pad", (1, 2, 0, 1), **LAYER_OPTIONS),
            nn.Conv2dTranspose(2, 2, 2, 1, "valid", dilation=2, **LAYER_OPTIONS),
        ),
    )
    yield "padded_pooling", LayerCell(nn.MaxPool2d(3, 2, "pad", 1), nn.AvgPool2d(2, 1, "pad", 1))
    yield (
        "layers",
        LayerCell(
            nn.PReLU(4),
            nn.LeakyReLU(0.3),
            nn.Dropout(p=0.5),
            nn.Dense(6, 3),
            nn.LayerNorm((5, 3), 2, 2),
            nn.Flatten(),
            nn.BatchNorm1d(60),
        ),
    )


def main():
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(0)
    inputs = np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)
    files = {"inputs.npy": inputs}
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for name, cell in iter_cases():
            x, y = map(ms.Tensor, inputs)
            cell.set_train(False)
            reference_cell = (
                FunctionCell(apply_ascend_equivalents) if name == "ascend_only" else cell
            )
            files |= {
                f"{name}/{n:02}.npy": output.asnumpy()
                for n, output in enumerate(reference_cell(x, y))
            }
            dynamic_input = ms.Tensor(shape=(None, *SHAPE[1:]), dtype=ms.float32)
            ms.export(
                cell,
                *([dynamic_input] * 2 if name == "by_shape" else [x, y]),
                file_name=name,
                file_format="MINDIR",
            )
            files[f"{name}.mindir"] = Path(f"{name}.mindir").read_bytes()
    with (
        lzma.open(OUTPUT_PATH, "w") as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as archive,
    ):
        for name, content in files.items():
            data = io.BytesIO()
            if isinstance(content, bytes):
                data.write(content)
            else:
                np.save(data, content)
            (entry := tarfile.TarInfo(name)).size = data.tell()
            archive.addfile(entry, io.BytesIO(data.getvalue()))


if __name__ == "__main__":
    main()
