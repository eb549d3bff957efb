"""Times every tile and split-K count on every layer, to evaluate the cost model's choices."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuweights.backends.cuda import runtime, tile_table
from gpuweights.backends.cuda.executable import allocate_zeros, create_graph
from gpuweights.backends.cuda.launchers.launch import Launch, LaunchContext
from gpuweights.backends.cuda.launchers.tensor_core import (
    create_gemm_launch,
    create_gemm_spec,
    get_problem,
)
from gpuweights.backends.workspace import Workspace
from gpuweights.plan.addresses import make_address_resolver
from gpuweights.plan.plan import Plan
from gpuweights.plan.primitives import Convolution
from gpuweights.plan.views import Storage, View

from ..harness.files import BenchmarkFiles
from ..harness.report import Result
from .networks import list_networks
from .running import create_model

TIMINGS_FILE = "tile-timings.json"
_PATTERN_ELEMENTS = 1 << 22
_MAX_ESTIMATE_RATIO = 3  # Tiles estimated to be slower than this are not timed.


def _allocate_random(nbytes: int, operand: Storage, stream: runtime.Stream) -> runtime.DeviceSlab:
    """Return memory with random values: tensor cores run faster on zeros."""
    values = np.random.default_rng(0).standard_normal(min(nbytes, _PATTERN_ELEMENTS), np.float32)
    pattern, slab = values.astype(f"f{operand.itemsize}"), runtime.DeviceSlab(nbytes)
    stream.upload(slab.address, pattern.ctypes.data, min(pattern.nbytes, nbytes))
    for offset in range(pattern.nbytes, nbytes, pattern.nbytes):
        stream.copy(slab.address + offset, slab.address, min(pattern.nbytes, nbytes - offset))
    return slab


def _time_launch(gpu: runtime.Gpu, launch: Launch, repeats: int, stream: runtime.Stream) -> float:
    """Return the microseconds of one launch, within a graph of `repeats` of them."""
    graph, events = create_graph(gpu, [launch] * repeats), []
    for _ in range(3):
        graph.launch(stream)
        events.append(event := runtime.Event(timed=True))
        stream.record_event(event)
    event.synchronize()
    return 1e6 * event.get_seconds_since(events[0]) / (2 * repeats)


def _get_layer_key(layer: Convolution) -> tuple[Any, ...]:
    return (
        *get_problem(layer)[1:],
        layer.x.shape[-1],
        *layer.window.kernel_size,
        bool(layer.residual),
    )


def _time_plan(plan: Plan, timings: dict[Any, Any], is_tiny: bool) -> tuple[float, float]:
    """Return the total time of the selected tiles, and of the best ones. Adds to `timings`."""
    gpu, stream = runtime.select_gpu(None), runtime.Stream()
    layers = [x for x in plan.primitives if isinstance(x, Convolution) and x.uses_tensor_cores]
    operand = layers[0].filters.storage
    tiles = tile_table.list_tiles(operand, gpu)
    runtime.load_kernels(gpu, [] if is_tiny else [create_gemm_spec(operand, x) for x in tiles])
    # Results go to a second arena, so that every layer reads random values.
    inputs, results = (_allocate_random(plan.arena_bytes, operand, stream) for _ in range(2))
    resolve_input, resolve_result = (
        make_address_resolver(plan.offsets, x.address) for x in (inputs, results)
    )
    partials, counters = Workspace(runtime.DeviceSlab), Workspace(allocate_zeros)
    selected_time = best_time = 0.0
    for layer in layers:
        problem, key = get_problem(layer), _get_layer_key(layer)
        selected = tile_table.select_tile(problem, gpu)

        def resolve_address(view: View | None, y: View = layer.y) -> int:
            return resolve_result(view) if view is y else resolve_input(view)

        if key not in timings:
            context = LaunchContext(gpu, resolve_address, partials.reserve, counters.reserve)
            limit = _MAX_ESTIMATE_RATIO * tile_table.estimate_time(problem, *selected, gpu)
            is_large = layer.y.size * problem.k_tiles > 1 << 26
            timings[key] = {
                choice: _time_launch(
                    gpu, create_gemm_launch(layer, context, choice), 2 if is_large else 10, stream
                )
                for choice in ([selected] if is_tiny else tile_table.iter_candidates(problem, gpu))
                if tile_table.estimate_time(problem, *choice, gpu) <= limit
            }
        selected_time += timings[key][selected]
        best_time += min(timings[key].values())
    return selected_time, best_time


def bench_tiles(files: BenchmarkFiles) -> Iterator[Result]:
    """Also writes every timing to TIMINGS_FILE among the generated files, to fit the model to."""
    records = []
    for precision in ("fp16", "tf32", "fp32"):
        timings: dict[Any, Any] = {}
        uses: dict[Any, Counter[str]] = {}
        for network in list_networks(files):
            model = create_model(network, "cuda", precision)
            if not model._backend.operand_storage:
                continue
            for inputs in network.inputs:
                plan = model.get_plan([x.shape for x in inputs])
                with runtime.select_gpu(None).make_current():
                    selected, best = _time_plan(plan, timings, files.is_tiny)
                name = f"{network.name}, batch {len(inputs[0])}, {precision}"
                for layer in plan.primitives:
                    if isinstance(layer, Convolution):
                        uses.setdefault(_get_layer_key(layer), Counter())[name] += 1
                detail = f"{selected:.0f} against {best:.0f} us"
                yield Result(f"{name}, selected tiles over the best", selected / best, "x", detail)
        records += [
            {
                "precision": precision,
                "layer": key,
                "uses": uses[key],
                "microseconds": [[*tile, splits, time] for (tile, splits), time in times.items()],
            }
            for key, times in timings.items()
        ]
        (files.directory / TIMINGS_FILE).write_text(json.dumps(records))
