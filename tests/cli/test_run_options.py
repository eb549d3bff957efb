"""`run` on arrays: its options, its exit status, and the files that it must not overwrite."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.environment import DATA
from tests.support.inputs import make_random_array
from tests.support.mat_files import encode_mat, make_cell

WEIGHT, BIAS = np.array([[1, 2, 3], [4, 5, 6]], "f4"), np.array([10, 20], "f4")
INPUT, OUTPUT = np.array([[1, 10, 100]], "f4"), [[331, 674]]


@pytest.fixture
def run(cli):
    """A function that calls `run` on the CPU, with model.npz and x.npy in the directory."""
    np.savez("model.npz", **{"linear.weight": WEIGHT, "linear.bias": BIAS})
    np.save("x.npy", INPUT)
    return lambda *arguments: cli("run", "--device=cpu", *arguments)


def read_directory():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("option", ["-o", "--dump"])
@pytest.mark.parametrize("input_name", ["model.npz", "x.npz"])
@pytest.mark.parametrize("make_link", [None, os.symlink, os.link])
def test_run_does_not_overwrite_an_input(option, input_name, make_link, run):
    np.savez("x.npz", data=INPUT)
    if make_link:
        make_link(input_name, "link.npz")
    before = read_directory()
    outcome = run("model.npz", "x.npy", "x.npz", option, "link.npz" if make_link else input_name)
    assert (outcome.status, read_directory()) == (2, before)
    assert f"same file as the input {input_name}" in outcome.err


def test_run_does_not_overwrite_mindir_data(run):
    shutil.copytree(DATA / "mindir" / "dynamic", ".", dirs_exist_ok=True)
    os.symlink("dynamic_variables/data_0", "link.npz")
    before = read_directory()
    outcome = run("dynamic_graph.mindir", "inputs.npz", "-o", "link.npz")
    assert (outcome.status, read_directory()) == (2, before)
    assert "same file as the input" in outcome.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--mean=0.5", "--std=2"], "--mean, --std can be applied only to an image"),
        (["--pixel-max=1"], "--pixel-max can be applied only"),
        (["--fit=none"], "--fit can be applied only"),
        (["--background=black"], "--background can be applied only"),
        (["--bit-depth=8"], "--bit-depth applies only"),
        (["--precision=bf16"], "cpu does not support --precision bf16"),
        (["--residual=add"], "residual='add' needs one output"),
        (["-o", "y.npz", "--dump", "./y.npz"], "name the same file"),
        (["-o", "y.txt"], "the suffix must be"),
        (["--dump", "y.png"], "the suffix must be"),
        (["-o", "y.png"], "needs one input, which is an image"),
    ],
)
def test_inapplicable_option_is_rejected(options, cause, run):
    before = read_directory()
    outcome = run("model.npz", "x.npy", *options)
    assert (outcome.status, outcome.out, read_directory()) == (2, "", before)
    assert cause in outcome.err


def test_top_is_rejected_without_class_scores(run, identity_model):
    np.save("x.npy", make_random_array(1, 1, 2, 2))
    outcome = run(identity_model(), "x.npy", "--top=2")
    assert (outcome.status, "--top applies only" in outcome.err) == (2, True)


def test_image_options_with_mixed_inputs_are_reported_as_skipped_for_array(run, identity_model):
    np.save("x.npy", make_random_array(1, 1, 2, 2))
    Image.new("L", (2, 2)).save("a.png")
    outcome = run(identity_model(), "x.npy", "a.png", "--pixel-max=1")
    assert (outcome.status, "x.npy: skip --pixel-max" in outcome.err) == (0, True)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "bool", "complex64"])
def test_non_float_array_for_float_input_is_rejected(dtype, run):
    np.save("x.npy", INPUT.astype(dtype))
    outcome = run("model.npz", "x.npy")
    assert (outcome.status, outcome.out) == (1, "")
    assert f"takes float32, but the array is {dtype}" in outcome.err


def test_array_conversions_are_printed(run):
    np.savez("x.npz", data=INPUT[0].astype(">f8"), labels=[1])
    outcome = run("model.npz", "x.npz", "-o", "y.npz")
    assert "x.npz: ignore 'labels', add the batch axis, cast float64 to float32\n" in outcome.err
    assert np.load("y.npz")["linear"].tolist() == OUTPUT


def test_input_that_overflows_the_model_dtype_is_rejected(run):
    np.save("x.npy", np.array([[1e300, 0, 0]]))
    outcome = run("model.npz", "x.npy")
    assert (outcome.status, "would overflow float32" in outcome.err) == (1, True)


def test_second_array_in_a_npy_is_rejected(run):
    Path("x.npy").write_bytes(Path("x.npy").read_bytes() * 2)
    outcome = run("model.npz", "x.npy")
    assert (outcome.status, "more data follows the array" in outcome.err) == (1, True)


def test_inferred_architecture_is_printed(run):
    outcome = run("model.npz", "x.npy", "--json")
    assert outcome.json["arch"] == "mlp"
    assert "architecture: mlp (inferred" in outcome.err
    assert "inferred" not in run("model.npz", "x.npy", "--arch=mlp").err


def test_nan_scores_exit_with_1_and_name_no_class(run):
    np.savez("model.npz", **{"linear.weight": WEIGHT, "linear.bias": np.array([0, np.nan], "f4")})
    outcome = run("model.npz", "x.npy", "-o", "y.npz")
    assert (outcome.status, outcome.out) == (1, "x.npy: linear[0]: NaN scores\n")
    assert "output 'linear' has 1 NaN value" in outcome.err
    np.testing.assert_array_equal(np.load("y.npz")["linear"], [[321, np.nan]])
    outcome = run("model.npz", "x.npy", "--json")
    assert (outcome.status, outcome.json["results"][0]["nan_count"]) == (1, 1)


@pytest.mark.parametrize(
    "command", [("run", "net.mat", "x.npy", "--device=cpu"), ("convert", "net.mat", "net.onnx")]
)
def test_checksum_is_skipped_only_on_request(command, cli):
    layers = [
        {"name": name, "type": "conv", "weights": make_cell([make_random_array(1, 1, *channels)])}
        for name, channels in (("first", (1, 1000)), ("second", (1000, 1000)))
    ]
    data = bytearray(encode_mat({"layers": make_cell(layers)}))
    data[-1] ^= 1  # The last byte of the Adler-32 checksum.
    Path("net.mat").write_bytes(data)
    np.save("x.npy", make_random_array(1, 1, 2, 2))
    assert cli(*command, "--layer=first").status == 1
    assert cli(*command, "--layer=first", "--no-verify-checksum").status == 0
