"""The commands' output and exit status."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuweights as gw
from gpuweights.tools.demo import load_sample_digits
from tests.support.assertions import assert_close
from tests.support.environment import DEMO, ROOT

LENET = DEMO / "lenet5.wts"
SAMPLES = np.load(DEMO / "digits.npz")
COMMAND = [sys.executable, "-m", "gpuweights"]


def test_demo_predictions_match_pytorch(cli, device):
    outcome = cli("demo", "--device", device, "--json")
    assert outcome.json["predictions"] == SAMPLES["pytorch_probabilities"].argmax(1).tolist()
    assert outcome.json["correct_count"] >= 0.96 * outcome.json["digit_count"]
    assert f"device: {device}" in outcome.err


def test_demo_without_json_prints_predictions(cli):
    assert f"read as {SAMPLES['labels'][0]}" in cli("demo", "--device", "cpu").out


def test_inspect_prints_network_and_tensors(cli):
    result = cli("inspect", LENET, "--json").json
    assert (result["network"]["family"], result["network"]["classes"]) == ("lenet5", 10)
    assert result["tensors"][0] == {"name": "conv1.weight", "shape": [150], "dtype": "float32"}
    assert "lenet5-avg or lenet5-max" in cli("inspect", LENET).out


def test_commands_escape_control_characters_from_file(cli):
    Path("escapes.wts").write_bytes("1\n\x1b]0;x\x07\u202e 1 7fc00000\n".encode())
    for command in ("inspect", "verify"):
        assert r"\x1b]0;x\x07\u202e" in cli(command, "escapes.wts").out


def test_convert_to_float16_passes_verify_and_diff_within_tolerance(cli):
    assert cli("convert", LENET, "half.safetensors", "--dtype", "float16").status == 0
    assert "ok (10 tensors" in cli("verify", "half.safetensors", "--arch", "lenet5-max").out
    assert cli("diff", LENET, "half.safetensors").status == 1
    assert cli("diff", LENET, "half.safetensors", "--atol", "1e-3", "--json").json["same"]
    failed = cli("verify", LENET, "--arch", "mlp")
    assert (failed.status, "missing: 'linear.weight'" in failed.out) == (1, True)


def test_run_on_array_and_image_matches_pytorch(cli, device):
    np.save("digits.npy", load_sample_digits()[0][:2])
    Image.fromarray(SAMPLES["pixels"][2]).save("digit.png")
    run = ("run", LENET, "digits.npy", "digit.png", "--arch", "lenet5-max", "--device", device)
    assert "--pixel-max" in cli(*run).err
    assert "--fit" in cli(*run, "--pixel-max", 1).err
    outcome = cli(*run, "--pixel-max", 1, "--fit", "pad", "-o", "out.npz")
    assert f"digit.png: prob[0]: class {SAMPLES['labels'][2]}" in outcome.out
    assert_close(np.load("out.npz")["prob"], SAMPLES["pytorch_probabilities"][:3])


@pytest.mark.gpu
def test_devices_lists_cpu_and_gpu_as_available(cli):
    result = cli("devices", "--json").json
    assert [(d["name"], d["available"]) for d in result[:2]] == [("cpu", True), ("cuda:0", True)]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["inspect", "missing.wts"], 1, "No such file"),
        (["inspect", ROOT / "pyproject.toml"], 1, "not a weight file"),
        (["convert", LENET, "out.txt"], 2, "format must be"),
        (["verify", LENET, "--arch", "resnet19"], 2, "did you mean"),
        (["inspect"], 2, "required"),
        (["demo", "--device", "cuda:99"], 3, "no cuda:99"),
    ],
)
def test_command_error_sets_exit_status_and_message(cli, arguments, status, message):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_limit_option_changes_limit(cli):
    rejected = cli("verify", LENET, "--limit", "tensors=9")
    assert (rejected.status, rejected.err.count("--limit tensors=N")) == (1, 1)
    assert cli("verify", LENET, "--limit", "tensors=10").status == 0
    assert cli("verify", LENET, "--limit", "tensor=10").status == 2


def test_convert_reads_stdin_and_writes_stdout():
    command = [*COMMAND, "convert", "-", "-", "--format", "wts"]
    text = LENET.read_bytes()
    spaced = text.replace(b" ", b"  ")
    for _ in range(2):  # The first run may print the compilation notice.
        outcome = subprocess.run(command, input=spaced, capture_output=True, cwd=ROOT)
    assert (outcome.returncode, outcome.stdout, outcome.stderr) == (0, text, b"")


@pytest.mark.parametrize("command", ["verify", "diff", "convert"])
def test_command_on_terminal_draws_progress_bar(command, tmp_path):
    extra_arguments = {"verify": [], "diff": [LENET], "convert": [tmp_path / "out.npz"]}[command]
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run(
        [*COMMAND, command, LENET, *extra_arguments], stderr=terminal, cwd=ROOT, check=True
    )
    os.close(terminal)
    output = b""
    with contextlib.suppress(OSError), open(reader, "rb", 0) as screen:
        while chunk := screen.read(4096):
            output += chunk
    assert f"\r{command}:".encode() in output


def test_verify_prints_invalid_values_and_repeated_names(cli):
    Path("a.wts").write_text("3\nbn.running_var 1 bf800000\nw 1 00003c00\nw 1 3f800000\n")
    outcome = cli("verify", "a.wts")
    assert outcome.status == 1
    assert outcome.out.splitlines() == [
        "negative variance: 'bn.running_var', 1 value",
        "float16 bits read as float32 denormals: 'w', 1 value",
        "repeated name: 'w', 2 copies; tensorrtx keeps only the last",
        "a.wts: failed",
    ]


def test_convert_reports_inferred_and_unknown_shapes(cli):
    assert "architecture: lenet5 (inferred" in cli("convert", LENET, "a.npz").err
    Path("a.wts").write_text("1\nw 1 3f800000\n")
    assert "the tensors are flat" in cli("convert", "a.wts", "a.npz").err


@pytest.mark.parametrize("arch", [None, "mlp"])
def test_prefix_error_names_option_only_on_command_line(arch, cli):
    Path("a.wts").write_text("2\nm.linear.weight 1 3f800000\nm.linear.bias 1 3f800000\n")
    with pytest.raises(gw.MismatchError, match="strip_prefix") as raised:
        gw.load_model("a.wts", arch=arch)
    assert "--" not in str(raised.value)
    outcome = cli("run", "a.wts", "x.npy", "--device=cpu", *(["--arch", arch] if arch else []))
    assert (outcome.status, "convert --strip-prefix" in outcome.err) == (1, True)
    assert "convert --strip-prefix" in cli("verify", "a.wts", "--arch=mlp").out


def test_verify_json_reports_corruption_as_error(cli):
    Path("a.wts").write_text("1\nw 1 3f8000zz\n")
    result = cli("verify", "a.wts", "--json").json
    assert (result["ok"], "'w'" in result["error"]) == (False, True)
