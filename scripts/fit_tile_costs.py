"""Fit `tile_table.COSTS` to the timings of `python -m bench gpu --only tiles --keep DIRECTORY`.

Usage: python scripts/fit_tile_costs.py DIRECTORY/tile-timings.json

It prints the costs, and for each network the time of the selected tiles over that of the best.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from gpuweights.backends.cuda import tile_table
from gpuweights.backends.cuda.backend import get_operand_types
from gpuweights.backends.cuda.tile_table import Costs, GemmProblem, TileConfig

_MAX_SLOWDOWN = 1.5  # Only the order of the tiles near the best one matters.


class Device(NamedTuple):
    capability: int = 90
    processor_count: int = 132
    shared_memory_bytes: int = 227 << 10


def read_layers(path):
    """Return each layer's problem, its microseconds by (tile, splits), and its uses by network."""
    layers, operands = [], get_operand_types(Device())
    for record in json.loads(Path(path).read_text()):
        problem = GemmProblem(operands[record["precision"]], *record["layer"][:4])
        times = {
            (TileConfig(*tile), splits): time for *tile, splits, time in record["microseconds"]
        }
        layers.append((problem, times, record["uses"]))
    return layers


def estimate_times(problem, choices, costs):
    return np.array([tile_table.estimate_time(problem, *x, Device(), costs) for x in choices]) / 1e3


def fit_costs(layers):
    samples = []
    for problem, times, _ in layers:
        candidates = set(tile_table.iter_candidates(problem, Device())) & set(times)
        limit = _MAX_SLOWDOWN * min(times[choice] for choice in candidates)
        choices = [choice for choice in candidates if times[choice] <= 2 * limit]
        measured = np.array([times[choice] for choice in choices])
        samples.append((problem, choices, measured, np.where(measured <= limit, 1, 0.3)))

    def get_residuals(logarithms):
        costs, residuals = Costs(*np.exp(logarithms)), []
        for problem, choices, measured, weights in samples:
            errors = np.log(estimate_times(problem, choices, costs) / measured)
            # An error that all of a layer's tiles share does not change the selection.
            residuals.append(weights * (errors - 0.8 * np.average(errors, weights=weights)))
        return np.concatenate(residuals)

    solution = least_squares(get_residuals, np.log(tile_table.COSTS), max_nfev=25)
    return Costs(*(float(f"{value:.3g}") for value in np.exp(solution.x)))


def print_slowdowns(layers, costs):
    selected, best = Counter(), Counter()
    for problem, times, uses in layers:
        choices = [x for x in tile_table.iter_candidates(problem, Device()) if x in times]
        choice = choices[estimate_times(problem, choices, costs).argmin()]
        for network, count in uses.items():
            selected[network] += count * times[choice]
            best[network] += count * min(times.values())
    for network, time in selected.items():
        print(f"{network}: {time / best[network]:.3f} ({time:.0f} against {best[network]:.0f} us)")


if __name__ == "__main__":
    layers = read_layers(sys.argv[1])
    print(costs := fit_costs(layers))
    print_slowdowns(layers, costs)
