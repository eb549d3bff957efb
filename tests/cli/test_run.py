"""`run` on images, and the commands on each format."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuweights as gw
from gpuweights.architectures.registry import get_architecture
from tests.support.assertions import assert_close
from tests.support.environment import DATA, DEMO
from tests.support.graphs import run_onnx
from tests.support.inputs import make_random_array
from tests.support.mat_files import encode_mat, make_cell, to_matlab_filters

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 90, 3), "u1")
MINDIR = DATA / "mindir" / "dynamic"


def test_run_applies_torchvision_preprocessing(cli):
    shapes = get_architecture("squeezenet1_1").get_shapes({})
    gw.save({name: np.zeros(shape, "f4") for name, shape in shapes.items()}, "net.wts")
    Image.fromarray(PIXELS).save("a.png")
    outcome = cli("run", "net.wts", "a.png", "--device", "cpu", "--layer", "data", "-o", "x.npz")
    assert "short side to 256 (bilinear), crop the center 224x224, scale pixels" in outcome.err
    scaled = np.asarray(Image.fromarray(PIXELS).resize((384, 256), Image.Resampling.BILINEAR))
    expected = (scaled[16:240, 80:304] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert_close(np.load("x.npz")["data"][0], expected.transpose(2, 0, 1), 1e-6)


def test_run_uses_mean_size_and_class_names_from_mat_metadata(cli):
    layer = {
        "name": "fc",
        "type": "conv",
        "weights": make_cell([np.ones((4, 6, 3, 2), "f4") * [1, -1]]),
    }
    normalization = {
        "imageSize": [4, 6, 3],
        "averageImage": np.array([100.0, 110, 120]).reshape(1, 1, 3),
    }
    meta = {
        "normalization": normalization,
        "classes": {"description": make_cell(["bright", "dark"])},
    }
    Path("net.mat").write_bytes(encode_mat({"layers": make_cell([layer]), "meta": meta}))
    Image.new("RGB", (30, 20), (10, 20, 30)).save("a.png")
    outcome = cli("run", "net.mat", "a.png", "--device", "cpu")
    assert (
        "resize to 6x4 (bicubic), scale pixels from 0..255 to 0..255, subtract 100 110 120"
        in outcome.err
    )
    assert "class 1 dark (6480), class 0 bright (-6480)" in outcome.out
    output = cli("inspect", "net.mat").out
    assert all(
        text in output for text in ("fc     conv", "v7, SimpleNN, current layout", "bright, dark")
    )
    assert cli("inspect", "net.mat", "--json").json["layers"][0]["type"] == "conv"


def test_run_with_residual_writes_denoised_image(cli):
    layer = {
        "type": "conv",
        "weights": make_cell([to_matlab_filters(np.full((1, 1, 1, 1), 0.25, "f4"))]),
    }
    Path("net.mat").write_bytes(
        encode_mat({"net": {"layers": make_cell([layer]), "meta": {"inputSize": [8, 8, 1]}}})
    )
    Image.fromarray(PIXELS[..., 0] // 4 * 4).save("a.png")
    run = ("run", "net.mat", "a.png", "--residual", "subtract", "-o", "b.png", "--device", "cpu")
    rejected = cli(*run)
    assert (rejected.status, "give --pixel-max" in rejected.err) == (2, True)
    assert cli(*run, "--pixel-max", 1).status == 0
    np.testing.assert_array_equal(Image.open("b.png"), PIXELS[..., 0] // 4 * 3)


def test_run_dump_and_profile_cover_every_layer(cli, device):
    np.save("x.npy", x := make_random_array(1, 1, 32, 32))
    run = ("run", DEMO / "lenet5.wts", "x.npy", "--arch", "lenet5-max", "--device", device)
    seconds = cli(*run, "--dump", "all.npz", "--profile", "--json").json["seconds"]
    assert [name for name in seconds if name.startswith(("conv", "fc"))] == [
        "conv1",
        "conv2",
        "fc1",
        "fc2",
        "fc3",
    ]
    assert "of total" in cli(*run, "--profile").out
    dumped = np.load("all.npz")
    assert (
        " ".join(dumped)
        == "conv1 relu1 pool1 conv2 relu2 pool2 flatten fc1 relu3 fc2 relu4 fc3 prob"
    )
    cli(
        "convert",
        DEMO / "lenet5.wts",
        "a.onnx",
        "--arch",
        "lenet5-max",
        "--layer",
        "pool2",
        "--input-shape",
        "?,1,32,32",
    )
    assert_close(dumped["pool2"], *run_onnx("a.onnx", x))


def test_commands_read_mindir_data_from_weights_option(cli):
    Path("m.mindir").write_bytes((MINDIR / "dynamic_graph.mindir").read_bytes())
    data = ("--weights", MINDIR / "dynamic_variables" / "data_0")
    assert (cli("verify", "m.mindir").status, cli("verify", "m.mindir", *data).status) == (1, 0)
    assert (
        cli(
            "run",
            "m.mindir",
            MINDIR / "inputs.npz",
            *data,
            "-o",
            "y.npz",
            "--dump",
            "all.npz",
            "--device",
            "cpu",
        ).status
        == 0
    )
    assert_close(*np.load("y.npz").values(), *np.load(MINDIR / "outputs.npz").values())
    assert cli("convert", "m.mindir", "m.mat", *data).status == 0
    assert "largest error 0\n" in cli("diff", "m.mat", MINDIR / "params.npz").out


@pytest.mark.parametrize(
    ("suffix", "reference_reader"),
    [("wts", "fromhex"), ("mat", "loadmat"), ("npz", "numpy.load"), ("safetensors", "load_file")],
)
def test_bench_times_each_route_and_reference_reader(suffix, reference_reader, cli, device):
    gw.convert(DEMO / "lenet5.wts", f"net.{suffix}", arch="lenet5-max")
    result = cli("bench", f"net.{suffix}", "--device", device, "--rounds", 1, "--json").json
    assert len(result["timings"]) == (1 if device == "cpu" else 3 if suffix == "wts" else 2)
    assert reference_reader in result["baseline_timings"][-1]["method"]
    assert all(timing["seconds"] > 0 for timing in result["timings"] + result["baseline_timings"])


def test_bench_selects_reference_reader_by_dialect(cli):
    Path("a.mat").write_bytes(encode_mat({"w": make_random_array(3, 4)}, "v7.3"))
    Path("a.wts").write_text("1\nw 2 0 3f800000\n")
    for file, reference_reader in (("a.mat", "h5py"), ("a.wts", "int(token, 16) on each value")):
        timing = cli("bench", file, "--device", "cpu", "--json").json["baseline_timings"][-1]
        assert (timing["method"], timing["seconds"] > 0) == (reference_reader, True)


def test_run_concatenates_results_and_rejects_invalid_input_files(cli):
    run = ("run", "--arch", "lenet5-max", "--device", "cpu", DEMO / "lenet5.wts")
    x = make_random_array(3, 1, 32, 32)
    np.savez("any.npz", pixels=x[:2])
    np.save("one.npy", x[2])
    assert cli(*run, "any.npz", "one.npy", "-o", "y.npz").status == 0
    assert_close(np.load("y.npz")["prob"], gw.load_model(run[-1], arch="lenet5-max")(x), 1e-6)
    np.savez("two.npz", a=x, b=x)
    assert "takes 'data', but the file holds 'a', 'b'" in cli(*run, "two.npz").err
    Path("truncated.npy").write_bytes(Path("one.npy").read_bytes()[:-9])
    assert "not a readable array" in cli(*run, "truncated.npy").err


def test_run_pads_and_scales_16_bit_image(cli):
    Image.fromarray(pixels := np.arange(784, dtype="u2").reshape(28, 28) * 80).save("a.png")
    run = ("run", DEMO / "lenet5.wts", "a.png", "--arch", "lenet5-max", "--device", "cpu")
    cli(*run, "--pixel-max", 1, "--fit", "pad", "--layer", "data", "-o", "x.npz")
    assert_close(np.load("x.npz")["data"][0, 0], np.pad(pixels / 65535, 2), 1e-6)


def test_bench_reports_failing_reference_reader(cli):
    assert (
        "it fails on this file"
        in cli("bench", DATA / "wts" / "uneven_but_same_length.wts", "--device", "cpu").out
    )
    assert "numpy.fromfile" in cli("bench", MINDIR / "dynamic_graph.mindir", "--device", "cpu").out
