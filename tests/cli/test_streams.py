"""Commands whose input or output is a pipe or an inherited descriptor."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest

import gpuweights as gw
from tests.support.environment import DEMO, ROOT

LENET = DEMO / "lenet5.wts"


def run_process(*arguments, stdout=subprocess.PIPE, **options):
    command = [sys.executable, "-m", "gpuweights", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, stdout=stdout, stderr=subprocess.PIPE, timeout=300, **options
    )


def test_convert_to_dev_stdout_writes_only_data():
    process = run_process("convert", LENET, "/dev/stdout", "--format", "wts")
    assert (process.returncode, process.stdout) == (0, LENET.read_bytes())


def test_convert_to_dev_stdout_appends_to_redirected_file(tmp_path):
    (path := tmp_path / "log").write_bytes(b"earlier\n")
    with path.open("ab") as log:
        run_process("convert", LENET, "/dev/stdout", "--format", "wts", stdout=log, check=True)
    assert path.read_bytes() == b"earlier\n" + LENET.read_bytes()


@pytest.mark.parametrize("target", ["-", "/dev/stdout"])
def test_json_is_rejected_when_data_goes_to_stdout(target):
    process = run_process("convert", LENET, target, "--format", "wts", "--json")
    assert (process.returncode, process.stdout) == (2, b"")
    assert b"--json cannot be used" in process.stderr


def test_standard_input_is_rejected_for_two_arguments():
    process = run_process("diff", "-", "-", input=LENET.read_bytes())
    assert process.returncode == 2
    assert b"can be read only once" in process.stderr


@pytest.fixture
def files(tmp_path):
    """A linear model, and an input that it maps to 321."""
    np.savez(tmp_path / "model.npz", **{"linear.weight": [[1.0, 2, 3]], "linear.bias": [0.0]})
    gw.convert(tmp_path / "model.npz", tmp_path / "model.wts")
    np.save(tmp_path / "x.npy", x := np.array([[1, 10, 100]], "f4"))
    np.savez(tmp_path / "x.npz", data=x)
    return tmp_path


@pytest.mark.parametrize(("name", "argument"), [("x.npy", "-"), ("x.npz", "/dev/stdin")])
def test_run_reads_input_from_a_pipe(name, argument, files):
    data = (files / name).read_bytes()
    process = run_process("run", files / "model.wts", argument, "--device=cpu", input=data)
    assert process.stdout.endswith(b": linear (1x1): 321\n")


def test_run_reads_an_image_from_a_pipe(cli, identity_model):
    reader, writer = os.pipe()
    os.write(writer, b"P5 2 1 255\n\x33\xff")
    os.close(writer)
    outcome = cli("run", identity_model(), f"/dev/fd/{reader}", "--pixel-max=5", "--device=cpu")
    os.close(reader)
    assert outcome.out.endswith(": conv (1x1x1x2): 1 5\n")


@pytest.mark.parametrize("argument", ["-", "/dev/stdin"])
def test_run_dumps_the_layers_of_a_piped_model_to_a_pipe(argument, files):
    data = (files / "model.wts").read_bytes()
    output = argument.replace("stdin", "stdout")
    process = run_process(
        "run", argument, files / "x.npy", "--device=cpu", "--dump", output, input=data, check=True
    )
    assert np.load(io.BytesIO(process.stdout))["linear"].tolist() == [[321]]
    assert b"(1x1)" in process.stderr
    assert b"(1x1)" not in process.stdout


def test_run_limits_the_size_of_a_piped_input(cli, files):
    outcome = cli("run", "model.wts", "/dev/zero", "--device=cpu", "--limit=stream_bytes=1000")
    assert (outcome.status, "stream_bytes" in outcome.err) == (1, True)


def test_bench_rejects_a_pipe(cli):
    os.mkfifo("pipe")
    outcome = cli("bench", "pipe", "--device=cpu")
    assert (outcome.status, "not a regular file" in outcome.err) == (2, True)
