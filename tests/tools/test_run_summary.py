"""The summaries that `run` prints."""

from types import SimpleNamespace

import numpy as np

from gpuweights.cli.run_report import print_report
from gpuweights.tools.run_inputs import InputFile
from gpuweights.tools.run_summary import summarize_run


def test_summarize_run_lists_int64_values_exactly(capsys):
    model = SimpleNamespace(device="cpu", arch=None, precision="fp32", metadata={})
    report = summarize_run(model, [InputFile("x.npy")], [{"y": np.array([2**60 + 1, -3])}], 3)
    assert report["results"][0]["values"] == [2**60 + 1, -3]
    print_report(report)
    assert capsys.readouterr().out == "x.npy: y (2): 1152921504606846977 -3\n"
