import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from gpuweights.cli import main
from tests.support.mat_files import encode_mat, make_cell


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_request:
            status = exit_request.code
        return CommandResult(status, *capsys.readouterr())

    return run


@pytest.fixture
def identity_model(cli):
    """A function that writes a `.mat` whose layer `conv` is the identity, and returns its path."""

    def write_model(channel_count=1, *, gain=1.0, **meta):
        identity = np.eye(channel_count, dtype="f4")[None, None] * np.float32(gain)
        layer = {"name": "conv", "type": "conv", "weights": make_cell([identity])}
        Path("identity.mat").write_bytes(encode_mat({"layers": make_cell([layer]), "meta": meta}))
        return "identity.mat"

    return write_model
