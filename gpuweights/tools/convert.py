"""`convert`: rewrites a weight file in another format, one tensor at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..architectures.registry import resolve_shape_schema
from ..architectures.shape_check import ShapeSchema
from ..core import dtypes
from ..core.array_types import HostArray
from ..core.limits import Limits, resolve_limits
from ..core.progress import ProgressCallback, ProgressReporter
from ..core.threads import resolve_thread_count
from ..io.opening import get_source_name
from ..loading import api
from ..loading.saving import SaveTarget, infer_output_format
from ..loading.weight_file import WeightFile, iter_tensors
from .convert_plan import plan_conversion
from .in_place import check_in_place_conversion
from .inspect import get_skipped, inspect
from .overwrite import is_same_file, list_external_data, reject_overwrite


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The result of `convert`."""

    source: str
    target: str
    format: str
    tensor_count: int
    element_count: int
    inferred_arch: str | None = None
    """The architecture or family that was inferred from the tensors, if any."""
    shapes_unknown: bool = False
    """The source stores no shapes and none were given or inferred, so the output is flat."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The entries of the source that were not loaded, each with the reason."""


def convert(
    source: Any,
    target: Any,
    *,
    weights: Any = None,
    format: str | None = None,
    dtype: Any = None,
    arch: str | Mapping[str, Any] | None = None,
    like: Any = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    input_shapes: Sequence[Sequence[int | None]] | None = None,
    outputs: str | Iterable[str] | None = None,
    verify_checksum: bool = True,
    threads: int | None = None,
    limits: Limits | None = None,
    progress: ProgressCallback | None = None,
) -> Conversion:
    """Write the tensors of `source` to `target`.

    Args:
        source: a path, a buffer or a binary file object.
        target: a path or a binary file object. It may be the path of `source` only if the output
            keeps every value, dtype, shape and metadata entry.
        weights: MindIR's external data, as for `load`.
        format: as for `save`, or "onnx", which writes the graph too.
        dtype: round floating-point tensors to this type, as for `save`.
        arch: restore shapes from an architecture's name, or from a mapping as for `load`. By
            default, a `.wts` file gets the shapes of the architecture that its tensors match.
        like: restore shapes from another weight file.
        strip_prefix: remove this from the names that start with it.
        add_prefix: then prepend this to every name.
        input_shapes: for ONNX, a shape for each input, with None for a dynamic axis.
        outputs: for ONNX, the layers to output, as for `load_model`.
        verify_checksum: as for `load_model`.
        threads: the number of worker threads; by default, the cores that this process may use.
        limits: the limits on input; by default, `Limits()`.
        progress: called with (completed bytes, total bytes).

    Returns:
        A record of what was written.

    Raises:
        FormatError: `source` or `like` is corrupt, or is not a weight file.
        MismatchError: the tensors do not match `arch` or `like`, or `strip_prefix` matches no name
            or makes two names equal.
        CastError: a value cannot be stored in `dtype` or in the output format.
        UnsupportedError: the graph has an operator that cannot be exported.
        LimitError: an input exceeds `limits`.
        ValueError: the arguments conflict, or writing `target` would destroy data of `source`,
            `weights` or `like`.
        OSError: a file cannot be read or written.
    """
    read_options: dict[str, Any] = {
        "weights": weights,
        "verify_checksum": verify_checksum,
        "threads": resolve_thread_count(threads),
        "limits": resolve_limits(limits),
    }
    if infer_output_format(target, format) == "onnx":
        if dtype is not None or like is not None or strip_prefix or add_prefix:
            raise ValueError("dtype, like, strip_prefix and add_prefix do not apply to ONNX")
        return _convert_to_onnx(source, target, read_options, arch, input_shapes, outputs, progress)
    if input_shapes is not None or outputs is not None:
        raise ValueError("input_shapes and outputs apply only to ONNX")
    if arch is not None and like is not None:
        raise ValueError("arch and like are mutually exclusive")
    save_target = SaveTarget(target, format, dtype, progress)
    if like is None:
        schema = None if arch is None else resolve_shape_schema(arch)
    else:
        if not is_same_file(like, source):
            reject_overwrite(target, [like])
        schema = _read_shape_template(like, threads, limits)
    with api.open(source, **read_options) as file:
        reject_overwrite(target, list_external_data(source, weights, file.metadata))
        if is_same_file(target, source):
            cast_dtype = dtypes.resolve_cast_dtype(dtype)
            check_in_place_conversion(source, target, file, save_target, cast_dtype)
        plan = plan_conversion(
            file, save_target.format, schema, strip_prefix=strip_prefix, add_prefix=add_prefix
        )

        def fetch_arrays(names: Sequence[str]) -> Iterator[HostArray]:
            arrays = iter_tensors(file, [plan.tensors[name].name for name in names])
            # `zip` would keep each array alive while the next one is decoded.
            return (next(arrays).reshape(plan.tensors[name].shape) for name in names)

        infos = [replace(info, name=name) for name, info in plan.tensors.items()]
        metadata = _get_text_metadata(file) if save_target.supports_metadata else {}
        save_target.write_tensors(infos, fetch_arrays, metadata)
    return Conversion(
        source=file.source_name,
        target=save_target.name,
        format=save_target.format,
        tensor_count=len(infos),
        element_count=sum(info.size for info in infos),
        inferred_arch=plan.inferred_arch,
        shapes_unknown=plan.shapes_unknown,
        skipped=get_skipped(file.metadata),
    )


def _convert_to_onnx(
    source: Any,
    target: Any,
    read_options: Mapping[str, Any],
    arch: object,
    input_shapes: Sequence[Sequence[int | None]] | None,
    outputs: str | Iterable[str] | None,
    progress: ProgressCallback | None,
) -> Conversion:
    from ..runner.model_source import open_model_source
    from .export import export_onnx

    with open_model_source(source, arch=arch, outputs=outputs, **read_options) as model_source:
        external_data = list_external_data(source, read_options["weights"], model_source.metadata)
        input_files = [source, *external_data]
        reject_overwrite(target, input_files)
        tensor_count, element_count = export_onnx(
            model_source,
            target,
            input_shapes,
            read_options["limits"],
            ProgressReporter(progress),
            input_files,
        )
    return Conversion(
        source=model_source.source_name,
        target=get_source_name(target),
        format="onnx",
        tensor_count=tensor_count,
        element_count=element_count,
        inferred_arch=model_source.arch if arch is None else None,
    )


def _read_shape_template(template: Any, threads: int | None, limits: Limits | None) -> ShapeSchema:
    if not isinstance(template, Mapping):
        infos = inspect(template, threads=threads, limits=limits).tensors
        template = {info.name: info for info in infos}
    return resolve_shape_schema(template)


def _get_text_metadata(file: WeightFile) -> dict[str, str]:
    """Return the metadata that a safetensors `file` stores in its header."""
    if file.format != "safetensors":
        return {}
    return {key: value for key, value in file.metadata.items() if isinstance(value, str)}
