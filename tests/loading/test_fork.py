"""A child that is forked while another thread holds a per-object lock."""

import pytest

from tests.support.environment import import_or_skip, run_python

# `pause` runs on a second thread, inside the code under test, until the child has exited.
FORK_WHILE_PAUSED = """
import os, signal, sys, threading, numpy as np, gpuweights as gw
is_paused, may_resume = threading.Event(), threading.Event()

def pause(*arguments):
    if threading.current_thread().name == "background":
        is_paused.set()
        may_resume.wait(120)

def fork_while_paused(action):
    thread = threading.Thread(target=action, name="background")
    thread.start()
    assert is_paused.wait(60)
    if not (process_id := os.fork()):
        signal.alarm(60)
        os._exit(0 if action() else 1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    may_resume.set()
    thread.join()
    assert exit_code == 0, exit_code
"""


@pytest.mark.parametrize("format", ["wts", "compressed npz", "v7.3"])
def test_child_reads_file_that_parent_thread_is_reading(format, tmp_path):
    if format == "v7.3":
        import_or_skip("h5py")
    code = """
from gpuweights.io.source import FileSource
from tests.support.mat_files import encode_mat
path, format = sys.argv[1:]
values = np.arange(6000, dtype="f4").reshape(2, -1)
with open(path, "wb") as output:
    if format == "wts":
        gw.save({"w": values}, output, format="wts")
    elif format == "v7.3":
        output.write(encode_mat({"w": values}, format))
    else:
        np.savez_compressed(output, w=values)
file = gw.open(path, threads=1)
for name in ("read", "check_unchanged"):
    method = getattr(FileSource, name)
    setattr(FileSource, name, lambda *arguments, method=method: pause() or method(*arguments))
fork_while_paused(lambda: np.array_equal(file["w"].ravel(), values.ravel()))
"""
    run_python(FORK_WHILE_PAUSED + code, tmp_path / "weights", format)


def test_child_calls_model_during_its_first_call():
    code = """
from gpuweights.backends.cpu import winograd
from tests.support.mat_files import encode_mat, make_cell
layer = {"type": "conv", "weights": make_cell([np.ones((3, 3, 64, 64), "f4")])}
meta = {"inputSize": [9.0, 9, 64]}
model = gw.load_model(encode_mat({"layers": make_cell([layer]), "meta": meta}, "v5"), threads=1)
allocate = winograd.HostSlab  # The transformed filters are allocated under the model's lock.
winograd.HostSlab = lambda *arguments: pause() or allocate(*arguments)
x = np.ones((1, 64, 48, 48), "f4")
fork_while_paused(lambda: np.allclose(model(x), 9 * 64, rtol=1e-4))
"""
    run_python(FORK_WHILE_PAUSED + code)


def test_child_releases_lock_that_forking_thread_holds():
    code = """
        import os
        from gpuweights.core.locks import ForkSafeLock
        with ForkSafeLock():
            process_id = os.fork()
        if process_id:
            assert os.waitpid(process_id, 0)[1] == 0
    """
    run_python(code)
