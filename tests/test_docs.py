"""The manual's examples run, and its links resolve."""

import importlib.util
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from gpuweights.cli import main
from gpuweights.formats.mindir import schema
from tests.support.environment import DATA, DEMO, ROOT, import_or_skip
from tests.support.inputs import make_random_array
from tests.support.mat_files import encode_mat, make_cell, to_matlab_filters

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def make_conv_layers(name, out_channels, in_channels):
    weights = make_cell(
        [
            to_matlab_filters(make_random_array(out_channels, in_channels, 3, 3) / 5),
            make_random_array(out_channels),
        ]
    )
    relu = {"name": name.replace("conv", "relu"), "type": "relu"}
    return {"name": name, "type": "conv", "weights": weights, "pad": 1.0}, relu


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Small substitutes for the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(DEMO / "lenet5.wts", tmp_path)
    Image.fromarray(np.full((40, 50), 99, "u1")).save("noisy.png")
    names = [
        f"conv{n}_{m + 1}" for n, depth in enumerate((2, 2, 4, 4, 4, 1), 1) for m in range(depth)
    ]
    vgg = make_cell([layer for name in names for layer in make_conv_layers(name, 3, 3)])
    meta = {"normalization": {"averageImage": np.full((1, 1, 3), 120.0)}}
    (tmp_path / "imagenet-vgg-verydeep-19.mat").write_bytes(
        encode_mat({"layers": vgg, "meta": meta})
    )
    dncnn = make_cell([*make_conv_layers("conv1", 4, 1), make_conv_layers("conv2", 1, 4)[0]])
    version = "v7.3" if importlib.util.find_spec("h5py") else "v7"
    (tmp_path / "dncnn.mat").write_bytes(encode_mat({"net": {"layers": dncnn}}, version))
    model = schema.parse_message(
        "Model", (DATA / "mindir/dynamic/dynamic_graph.mindir").read_bytes()
    )
    for tensor in model.graph.parameter:
        tensor.external_data.location = b"model_variables/data_0"
    (tmp_path / "model_graph.mindir").write_bytes(model.SerializeToString())
    shutil.copytree(DATA / "mindir/dynamic/dynamic_variables", "model_variables")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_and_links_resolve(page, files):
    text, namespace = page.read_text(), {}
    has_torch = importlib.util.find_spec("torch") is not None
    for target in re.findall(r"]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            for line in re.findall(r"^gpuweights (.*)", code, re.MULTILINE):
                assert main(shlex.split(line, comments=True)) == 0, line
        elif "import torch" not in code or has_torch:
            exec(code, namespace)
    if "import torch" in text:
        import_or_skip("torch")  # Reports the omitted examples: as a skip, or in CI as a failure.


def test_ci_runs_readme_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text()
