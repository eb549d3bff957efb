"""Writing `.wts`, and the peak memory of the commands that process a complete file."""

import io
import time
from collections.abc import Iterator, Mapping
from functools import partial

import gpuweights as gw
from gpuweights.core.array_types import HostArray
from gpuweights.tools.bench import measure_best_times

from ..harness.files import BenchmarkFiles
from ..harness.report import Result, compute_speedup
from ..harness.subprocesses import MIB, measure_peak_memory
from ..harness.timing import WrongResultError, check_bits
from . import baselines


def bench_writing(files: BenchmarkFiles) -> Iterator[Result]:
    for network in ("mobilenet_v2", "resnet50"):
        tensors = files.get_tensors(network)
        save = partial(_save_to_memory, tensors)
        write_with_hex = partial(baselines.write_with_hex, tensors)
        write_with_struct = partial(baselines.write_with_struct, tensors)
        expected = write_with_struct().getvalue().encode()
        if save().getvalue() != expected or write_with_hex().getvalue() != expected:
            raise WrongResultError("the writers produced different text")
        del expected
        times = measure_best_times({"gpuweights": save, "bytes.hex": write_with_hex})
        times |= measure_best_times({"struct.pack": write_with_struct}, rounds=1)
        for baseline, target in (("bytes.hex", 2), ("struct.pack", 40)):
            name = f"write {network} to memory, against {baseline}"
            yield compute_speedup(name, times["gpuweights"], times[baseline], at_least=target)


def bench_commands(files: BenchmarkFiles) -> Iterator[Result]:
    from safetensors.numpy import load_file

    tensors, path = files.get_tensors("vgg11"), files.get_wts_path("vgg11")
    max_tensor_bytes = max(array.nbytes for array in tensors.values())
    output_paths = [files.directory / f"copy.{suffix}" for suffix in ("safetensors", "npz", "wts")]
    invocations = [
        ("verify", 1, ["verify", path]),
        *(
            (f"convert to {output_path.suffix}", 1, ["convert", path, output_path])
            for output_path in output_paths
        ),
        *(
            (f"diff with {output_path.suffix}", 2, ["diff", path, output_path])
            for output_path in output_paths
        ),
    ]
    # Fill the code cache, so that the measurements exclude the compiler's memory.
    gw.verify(files.get_wts_path("lenet5-max"))
    _save_to_memory(files.get_tensors("lenet5-max"))
    for description, resident_tensor_count, arguments in invocations:
        start = time.perf_counter()
        peak = measure_peak_memory(
            "from gpuweights.cli import main\nif main(): sys.exit(1)", *arguments
        )
        detail = f"{time.perf_counter() - start:.2f} s"
        name = f"vgg11 {description}, peak memory over {resident_tensor_count} x its largest tensor"
        yield Result(
            name,
            (peak - resident_tensor_count * max_tensor_bytes) / MIB,
            "MiB",
            detail,
            at_most=128,
        )
    check_bits("convert", load_file(output_paths[0]), tensors)
    for output_path in output_paths:
        output_path.unlink()


def _save_to_memory(tensors: Mapping[str, HostArray]) -> io.BytesIO:
    gw.save(tensors, output := io.BytesIO(), format="wts")
    return output


CASES = (bench_writing, bench_commands)
