"""A command that a signal terminates leaves the old output file and nothing else."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.environment import ROOT

# The child pauses between two tensors, with its output file open, until its input is closed.
PAUSED_CONVERT = """
import sys
from gpuweights import cli
from gpuweights.tools import convert

iter_tensors = convert.iter_tensors

def iter_tensors_with_pause(file, names):
    for index, array in enumerate(iter_tensors(file, names)):
        if index == 1:
            print("paused", flush=True)
            sys.stdin.read()
        yield array

convert.iter_tensors = iter_tensors_with_pause
"""
WITHOUT_TMPFILE = "import os; os.O_TMPFILE = os.O_DIRECTORY\n"  # As in kernels before 3.11.


def convert_with_signal(directory, signal_number, *, disposition=signal.SIG_DFL, prelude=""):
    """Send a signal to `convert` while it writes; return its exit status and standard error."""
    np.savez(directory / "in.npz", a=np.ones(100_000), b=np.zeros(3))
    (directory / "out.npz").write_bytes(b"old")
    code = f"{prelude}{PAUSED_CONVERT}\nsys.exit(cli.main(sys.argv[1:]))"

    def set_disposition():
        if signal_number != signal.SIGKILL:
            signal.signal(signal_number, disposition)

    with subprocess.Popen(
        [sys.executable, "-c", code, "convert", directory / "in.npz", directory / "out.npz"],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=set_disposition,
    ) as child:
        assert child.stdout.readline() == b"paused\n"
        child.send_signal(signal_number)
        _, stderr = child.communicate(timeout=120)
    assert sorted(path.name for path in directory.iterdir()) == ["in.npz", "out.npz"]
    return child.returncode, stderr


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
def test_signal_removes_named_partial_file_and_keeps_old_output(name, tmp_path):
    signal_number = signal.Signals[name]
    status, stderr = convert_with_signal(tmp_path, signal_number, prelude=WITHOUT_TMPFILE)
    assert status == 128 + signal_number
    assert b"Traceback" not in stderr
    assert (tmp_path / "out.npz").read_bytes() == b"old"


def test_sigkill_leaves_no_partial_file(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("needs a file system with O_TMPFILE")
    status, _ = convert_with_signal(tmp_path, signal.SIGKILL)
    assert (status, (tmp_path / "out.npz").read_bytes()) == (-signal.SIGKILL, b"old")


def test_sighup_stays_ignored_under_nohup(tmp_path):
    status, _ = convert_with_signal(tmp_path, signal.SIGHUP, disposition=signal.SIG_IGN)
    assert status == 0
    assert list(np.load(tmp_path / "out.npz")) == ["a", "b"]
