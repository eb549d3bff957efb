"""Draws the median speedups of several runs: `python -m bench.chart OUT.svg RESULTS.json ...`."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

# The fastest baseline of each task. The ratio to `ifstream >> hex` would dominate the axis.
_LOADING_PATTERNS = (
    r"(resnet50|vgg11) .wts, against (bytes|safe)",
    r"resnet50 .safetensors, against",
    r"vgg19 .mat.*(stream|_4|False|pressed), against",
    r"published v7.3",
    r"weights, against numpy",
    r"write resnet50.*hex",
)
_PATTERNS_BY_TITLE = {
    "Loading and writing, against the fastest common method": "|".join(_LOADING_PATTERNS),
    "Running at batch 1 on two threads, against ONNX Runtime": r"batch 1, 2 threads",
}


def draw_chart(output_path: Path, *results_paths: Path) -> None:
    """Write a bar chart to `output_path`, unless no result belongs to a panel."""
    import matplotlib
    from matplotlib.figure import Figure

    runs, values = [json.loads(path.read_text()) for path in results_paths], defaultdict(list)
    for row in (row for run in runs for row in run["results"]):
        values[row["what"]].append(row["value"])
    panels = {
        title: rows
        for title, pattern in _PATTERNS_BY_TITLE.items()
        if (rows := [name for name in values if re.search(pattern, name)])
    }
    if not panels:
        return
    heights = [len(rows) for rows in panels.values()]
    figure = Figure((9, 1.4 + 0.24 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (title, rows) in zip(grid, panels.items(), strict=True):
        labels = [name.removesuffix(", batch 1, 2 threads") for name in rows]
        axes.bar_label(
            axes.barh(labels, [median(values[name]) for name in rows], color="#3b7bb8"),
            fmt="%.1fx",
            padding=3,
        )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.12, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.set_title(title, loc="right", fontsize=10)
    machine = runs[0]["machine"]
    figure.supxlabel(f"times as fast; {machine['processor']}, {machine['devices'][0]}", fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(
            output_path, metadata={"Date": None} if output_path.suffix == ".svg" else None
        )


if __name__ == "__main__":
    draw_chart(*map(Path, sys.argv[1:]))
