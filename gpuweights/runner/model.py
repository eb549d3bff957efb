"""`load_model`, and the `Model` that it returns."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, cast

from ..backends import factory
from ..compiler.pipeline import CompilerOptions, Program
from ..core import dtypes
from ..core.array_types import ForeignArray
from ..core.limits import Limits, resolve_limits
from ..core.messages import escape_unprintable, quote
from ..core.tensor_info import Shape, TensorSpec
from ..core.threads import resolve_thread_count
from ..errors import Error, InputError, UnsupportedError
from ..plan.backend import ExecutionBackend
from ..plan.plan import Plan
from .model_source import ModelSource, open_model_source
from .plan_cache import PlanCache
from .weights import ModelWeights

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def load_model(
    source: Any,
    *,
    weights: Any = None,
    arch: str | None = None,
    device: str = "cpu",
    outputs: str | Iterable[str] | None = None,
    verify_checksum: bool = True,
    precision: str = "fp32",
    threads: int | None = None,
    limits: Limits | None = None,
) -> "Model":
    """Load a network, ready to run.

    Args:
        source: a path, a buffer or a binary file object.
        weights: MindIR's external data, as for `load`.
        arch: the architecture of a file with no graph. It may be omitted if the file's tensors
            match exactly one.
        device: "cpu", "cuda", "cuda:N", or "auto" for CUDA where it is available.
        outputs: the layers to return, as names or glob patterns. Only their dependencies are run.
        verify_checksum: False stops reading after the last of `outputs`, and skips a checksum that
            needs bytes which the model would not otherwise read.
        precision: "fp32", or "tf32", "fp16" or "bf16" for a GPU's tensor cores where it has them.
            The CPU always computes in "fp32".
        threads: the thread count; by default, the number of cores that this process may use.
        limits: a `Limits`, to raise or lower the resource limits.

    Returns:
        The model, with its weights on `device`. It does not keep `source` open.

    Raises:
        FormatError: the file or its graph is corrupt.
        MismatchError: the tensors do not match `arch`, or match no architecture or several; or a
            layer does not accept the shape of its input or its weights.
        UnsupportedError: the network has an unsupported operator, attribute or dtype.
        LimitError: the file or the network exceeds `limits`.
        DeviceError: `device` is not available.
        KeyError: an entry of `outputs` matches no layer.
        TypeError, ValueError: an argument is invalid.
    """
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    resolved_device = factory.resolve_device(device)
    with open_model_source(
        source,
        weights=weights,
        arch=arch,
        outputs=outputs,
        verify_checksum=verify_checksum,
        threads=threads,
        limits=limits,
    ) as model_source:
        return Model(
            model_source, resolved_device, precision=precision, threads=threads, limits=limits
        )


class Model:
    """A network on a device, made by `load_model`. Call it with its inputs; threads may share it.

    Attributes:
        inputs, outputs: a `TensorSpec` for each, in order.
        output_names: the names of the outputs.
        layers: the layers that the outputs depend on, each of which could be an output.
        arch: the architecture that was given or inferred; None for a file with its own graph.
        device: "cpu" or "cuda:N".
        precision: the precision in effect, which is "fp32" if the device lacks the requested one.
        metadata: the file's metadata, and that of its architecture if it has one.
    """

    def __init__(
        self,
        source: ModelSource,
        device: factory.Device,
        *,
        precision: str = "fp32",
        threads: int | None = None,
        limits: Limits | None = None,
        compiler_options: CompilerOptions | None = None,
    ) -> None:
        thread_count = resolve_thread_count(threads)
        self._backend: ExecutionBackend = factory.create_backend(device, thread_count, precision)
        self.inputs: tuple[TensorSpec, ...] = source.graph.inputs
        self.output_names: tuple[str, ...] = source.graph.outputs
        self.arch = source.arch
        self.device = device.name
        self.precision = self._backend.precision
        self.metadata = source.metadata
        weights = ModelWeights(source.weights)
        try:
            self._program = Program(
                source.graph,
                weights,
                self._backend,
                resolve_limits(limits),
                execute_weight_plan=partial(weights.execute_plan, self._backend),
                options=compiler_options,
            )
            self._plan_cache = PlanCache(self._program)
            # With static shapes, errors are reported now rather than at the first call.
            shapes = [spec.declared_shape or spec.shape for spec in self.inputs]
            if not any(None in shape for shape in shapes):
                self.get_plan(cast(list[Shape], shapes))
        except (InputError, UnsupportedError) as error:
            raise type(error)(f"{source.source_name}: {error}") from error.__cause__
        self.layers = self._program.layers

    def __call__(self, *inputs: ForeignArray, **named_inputs: ForeignArray) -> Any:
        """Run the network.

        Args:
            inputs: NumPy, CuPy or DLPack arrays, in the order of `self.inputs`.
            named_inputs: the remaining inputs, by name.

        Returns:
            A new array on the model's device, or a tuple of them if there are several outputs.

        Raises:
            TypeError: an input is missing, is unknown, or has the wrong kind of dtype.
            MismatchError: an input has an invalid shape, or holds an index that is out of range.
            LimitError: the inputs need more working memory than `Limits.plan_bytes`.
            DeviceError: an input is on another GPU, or the GPU failed.
        """
        arrays = self._import_inputs(inputs, named_inputs)
        shapes = tuple([array.shape for array in arrays])
        (plan, idle_executables), executable = self._plan_cache.acquire_executable(shapes)
        executable = executable or self._backend.create_executable(plan)
        results = executable.run(arrays)
        idle_executables.append(executable)
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, *inputs: ForeignArray, **named_inputs: ForeignArray) -> dict[str, float]:
        """Time each layer. The exceptions are those of a call.

        Args:
            inputs, named_inputs: as for a call.

        Returns:
            Seconds by layer, in execution order. A layer includes those that were fused into it.
        """
        arrays = self._import_inputs(inputs, named_inputs)
        plan = self.get_plan([array.shape for array in arrays])
        times = self._backend.create_executable(plan).profile(arrays)
        totals = dict.fromkeys(plan.layers, 0.0)
        for layer, seconds in zip(plan.layers, times, strict=True):
            totals[layer] += seconds
        return totals

    @cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """A spec for each output. An axis is None unless its size is the same for all inputs."""
        return self.outputs_for(self.inputs)

    def outputs_for(self, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        """Return `outputs` for `inputs`, whose shapes may have fewer dynamic axes.

        Args:
            inputs: a spec for each input, in the order of `self.inputs`.

        Returns:
            A spec for each output.

        Raises:
            MismatchError: a layer does not accept the shapes of `inputs`.
        """
        return self._program.infer_specs(inputs, self.output_names)

    def get_plan(self, shapes: Sequence[Shape]) -> Plan:
        """Return the plan that runs for inputs of `shapes`, for inspection with `format_plan`.

        Args:
            shapes: the shape of each input, in the order of `self.inputs`.

        Returns:
            The cached plan, which is compiled on first use.

        Raises:
            MismatchError: the model does not accept `shapes`.
        """
        return self._plan_cache.get_entry(tuple(map(tuple, shapes))).plan

    def __repr__(self) -> str:
        inputs = ", ".join(map(str, self.inputs))
        try:
            outputs = ", ".join(map(str, self.outputs))
        except Error:  # The network accepts none of the sample sizes of shape inference.
            outputs = ", ".join(map(escape_unprintable, self.output_names))
        return f"<Model on {self.device}: {inputs} -> {outputs}>"

    def _import_inputs(
        self, inputs: tuple[ForeignArray, ...], named_inputs: dict[str, ForeignArray]
    ) -> list[ForeignArray]:
        if named_inputs or len(inputs) != len(self.inputs):
            remaining_names = [spec.name for spec in self.inputs[len(inputs) :]]
            if len(inputs) > len(self.inputs) or set(named_inputs) != set(remaining_names):
                actual = ", ".join([f"{len(inputs)} by position", *map(quote, named_inputs)])
                expected = ", ".join(map(str, self.inputs))
                raise TypeError(f"the model takes {expected}, but got {actual}")
            inputs = (*inputs, *(named_inputs[name] for name in remaining_names))
        arrays = [self._backend.import_array(array) for array in inputs]
        for spec, argument, array in zip(self.inputs, inputs, arrays, strict=True):
            if array.dtype != spec.dtype:
                _check_dtype(spec, array.dtype, argument)
        return arrays


def _check_dtype(spec: TensorSpec, actual: dtypes.DType, argument: Any) -> None:
    """Raise `TypeError` unless `argument`, whose dtype is `actual`, may be cast for `spec`."""
    if dtypes.is_floating(spec.dtype):
        # Such an array is usually raw pixels, which would run and give plausible, wrong results.
        if actual.kind in "iu" and not _is_python_integers(argument):
            raise TypeError(
                f"input {quote(spec.name)} is {spec.dtype}, but got an array of {actual}; scale it "
                f"as the network expects and convert it, as with x.astype({spec.dtype.name!r})"
            )
        is_valid, expected = actual.kind in "iub" or dtypes.is_floating(actual), "real numbers"
    elif spec.dtype.kind == "b":
        is_valid, expected = False, "booleans"
    else:
        is_valid, expected = actual.kind in "iub", "integers"
    if not is_valid:
        raise TypeError(f"input {quote(spec.name)} must hold {expected}, not {actual}")


def _is_python_integers(argument: Any) -> bool:
    """Return whether `argument` is a literal such as `[[1, 2]]`, which has no dtype of its own."""
    if isinstance(argument, list | tuple):
        return all(map(_is_python_integers, argument))
    return isinstance(argument, int)
