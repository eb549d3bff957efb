"""Builds a model from buffers or files, and runs it."""

import configparser
import contextlib
import enum
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import factory
from ..core import interop
from ..core.array_types import HostArray
from ..core.messages import escape_unprintable
from ..core.tensor_info import TensorSpec
from ..errors import Error, FormatError, UnsupportedError
from ..io.external_data import open_external_file
from ..runner import model as runner
from ..runner.model_source import open_model_source
from .checks import check_element_types, check_type
from .context import Context
from .tensor import Tensor, TensorMeta, to_data_type

type Config = dict[str, dict[str, str]]


class ModelType(enum.Enum):
    """The format of a model file. Only `MINDIR` can be built."""

    MINDIR = 0
    MINDIR_LITE = 4


class _ExternalDataFiles(dict[str, Any]):
    """Opens data files on demand, relative to `path` instead of the model's own path."""

    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self._path = os.path.join(path, "model") if os.path.isdir(path) else path
        self._stack = stack

    def __contains__(self, location: object) -> bool:
        return True

    def __missing__(self, location: str) -> Any:
        return self._stack.enter_context(open_external_file(self._path, "mindir_path", location))


@contextlib.contextmanager
def _translate_errors(prefix: str) -> Iterator[None]:
    """Re-raise errors as `RuntimeError`, with the `prefix` that `mindspore_lite` uses."""
    try:
        yield
    except (Error, OSError, ValueError, TypeError, MemoryError) as error:
        raise RuntimeError(f"{prefix} {error}") from error


def _read_config(method: str, path: str, overrides: Any) -> Config:
    """Merge the INI file at `path` with `overrides`. Error messages name `method`."""
    config: Config = {}
    if path:
        if not os.path.exists(path):
            raise RuntimeError(f"{method} failed, config_path does not exist!")
        parser = configparser.ConfigParser(interpolation=None, strict=False, delimiters="=")
        try:
            with open(path, encoding="utf-8-sig") as file:
                parser.read_file(file)
        except (configparser.Error, OSError, ValueError) as error:
            raise RuntimeError(f"load configuration failed! Error is {error}") from error
        config = {section: dict(parser[section]) for section in parser.sections()}
    if overrides:
        check_type("config_dict", overrides, dict)
        for section, options in overrides.items():
            check_type("config_dict_key", section, str)
            check_type("config_dict_value", options, dict)
            for key, value in options.items():
                check_type("config_dict_value_key", key, str)
                check_type("config_dict_value_value", value, str)
            config.setdefault(section, {}).update(options)
    return config


def _to_lite_shape(shape: Sequence[int | None]) -> list[int]:
    return [-1 if size is None else size for size in shape]


class Model:
    """A MindIR model. It keeps no reference to the buffers that it was built from."""

    def __init__(self) -> None:
        self.model_path_ = ""
        self._model: runner.Model | None = None
        self._inputs: list[Tensor] = []
        self._specs: tuple[TensorSpec, ...] = ()

    def __str__(self) -> str:
        return f"model_path: {self.model_path_}."

    def build_from_buffer(
        self,
        model_bytes: bytes,
        weight_bytes: bytes | None = None,
        model_type: ModelType | None = None,
        context: Context | None = None,
        config_path: str = "",
        config_dict: Config | None = None,
    ) -> None:
        """Build the model from memory.

        Args:
            model_bytes: the contents of a `.mindir` file.
            weight_bytes: the contents of its data file. A model with embedded weights ignores it.
            model_type: must be `ModelType.MINDIR`.
            context: the target device and its settings; by default, the CPU.
            config_path: an INI file. `mindir_path` in the section `[model_file]` locates the data
                files. Any other setting has no effect, and causes a warning.
            config_dict: settings by section, which override those of `config_path`.

        Raises:
            TypeError: an argument has the wrong type.
            RuntimeError: the model or the configuration is invalid or unsupported, the device is
                unavailable, or the model has already been built.
        """
        check_type("model_bytes", model_bytes, bytes)
        if not model_bytes:
            raise RuntimeError("build_from_buffer failed, model_bytes is empty.")
        check_type("weight_bytes", weight_bytes, bytes, optional=True)
        check_type("model_type", model_type, ModelType)
        if model_type != ModelType.MINDIR:
            raise RuntimeError("build_from_buffer failed, model_type should be MINDIR")
        check_type("context", context, Context, optional=True)
        check_type("config_path", config_path, str)
        config = _read_config("build_from_buffer", config_path, config_dict)
        with _translate_errors("build_from_buffer failed! Error is Common error code."):
            self._build(model_bytes, weight_bytes or None, context or Context(), config)

    def build_from_file(
        self,
        model_path: str,
        model_type: ModelType,
        context: Context | None = None,
        config_path: str = "",
        config_dict: Config | None = None,
        dec_key: bytes | None = None,
        dec_mode: str = "AES-GCM",
        dec_num_parallel: int = 0,
    ) -> None:
        """Build the model from a `.mindir` file and the data files that it refers to.

        Args:
            model_path: the path of the `.mindir` file.
            model_type: must be `ModelType.MINDIR`.
            context: the target device and its settings; by default, the CPU.
            config_path: an INI file. `mindir_path` in the section `[model_file]` locates the data
                files. Any other setting has no effect, and causes a warning.
            config_dict: settings by section, which override those of `config_path`.
            dec_key: must be None, because encrypted models are not supported.
            dec_mode: ignored.
            dec_num_parallel: ignored.

        Raises:
            TypeError: an argument has the wrong type.
            RuntimeError: a file is missing, invalid or unsupported, the device is unavailable, or
                the model has already been built.
        """
        check_type("model_path", model_path, str)
        check_type("model_type", model_type, ModelType)
        check_type("context", context, Context, optional=True)
        check_type("config_path", config_path, str)
        if not os.path.exists(model_path):
            raise RuntimeError("build_from_file failed, model_path does not exist!")
        config = _read_config("build_from_file", config_path, config_dict)
        with _translate_errors("build_from_file failed! Error is Common error code."):
            if dec_key or model_type != ModelType.MINDIR:
                raise UnsupportedError("only MINDIR models that are not encrypted can be built")
            self._build(model_path, None, context or Context(), config)
        self.model_path_ = model_path

    def _build(
        self,
        source: Any,
        external_data: Any,
        context: Context,
        config: Mapping[str, dict[str, str]],
    ) -> None:
        if self._model:
            raise ValueError("the model has already been built")
        if "ascend" in context.target:
            raise UnsupportedError("the ascend target is not supported; use cpu or gpu")
        data_path = config.get("model_file", {}).pop("mindir_path", "")
        if unused := [
            f"[{section}] {key}" for section, options in config.items() for key in options
        ]:
            warnings.warn(
                f"these settings do not apply, and are not used: {', '.join(unused)}", stacklevel=3
            )
        on_gpu = "gpu" in context.target
        threads = context.cpu.thread_num or None
        device = factory.resolve_device(f"cuda:{context.gpu.device_id}" if on_gpu else "cpu")
        precision = "fp16" if on_gpu and context.gpu.precision_mode == "preferred_fp16" else "fp32"
        with contextlib.ExitStack() as stack:
            if data_path and external_data is None:
                external_data = _ExternalDataFiles(data_path, stack)
            model_source = stack.enter_context(
                open_model_source(source, weights=external_data, threads=threads)
            )
            if model_source.format != "mindir":
                raise FormatError(
                    f"{model_source.source_name} is a .{model_source.format} file, not MindIR"
                )
            model = runner.Model(model_source, device, precision=precision, threads=threads)
        for spec in model.inputs:
            shape = spec.declared_shape or spec.shape
            self._inputs.append(Tensor(shape=_to_lite_shape(shape), dtype=to_data_type(spec.dtype)))
            self._inputs[-1].name = spec.name
            self._specs += (replace(spec, shape=shape),)
        self._model = model

    def get_inputs(self) -> list[Tensor]:
        """Return the model's input tensors, to be filled and passed to `predict`.

        Returns:
            A tensor for each input, with its name, dtype and shape. A dynamic axis has size -1.
            The list is empty until the model is built.
        """
        return list(self._inputs)

    def get_outputs(self) -> tuple[TensorMeta, ...]:
        """Describe the outputs for the current input shapes.

        Returns:
            The name, dtype and shape of each output. The tuple is empty until the model is built.
        """
        specs = self._model.outputs_for(self._specs) if self._model else ()
        return tuple(
            TensorMeta(x.name, to_data_type(x.dtype), _to_lite_shape(x.shape)) for x in specs
        )

    def resize(self, inputs: Sequence[Tensor], dims: Sequence[Sequence[int]]) -> None:
        """Change the shapes of the inputs, and of the tensors that `get_inputs` returns.

        Args:
            inputs: a tensor for each input of the model. Its shape is changed too.
            dims: the new shape of each input.

        Raises:
            TypeError: an argument, or one of its elements, has the wrong type.
            ValueError: `inputs` and `dims` have different lengths.
            RuntimeError: the model is not built, or does not accept the shapes.
        """
        check_type("inputs", inputs, list, tuple)
        check_type("dims", dims, list, tuple)
        check_element_types("inputs", inputs, Tensor)
        check_element_types("dims", dims, list, tuple)
        for shape in dims:
            check_element_types("dims element's", shape, int)
        if len(inputs) != len(dims):
            raise ValueError(
                "inputs' size does not match dims' size, but got inputs: "
                f"{len(inputs)} and dims: {len(dims)}."
            )
        if any(size <= 0 for shape in dims for size in shape):
            raise RuntimeError("resize failed! Error is Invalid input param by user.")
        with _translate_errors("resize failed! Error is Common error code."):
            model = self._require_model()
            if len(dims) != len(model.inputs) or not all(
                map(TensorSpec.accepts_shape, model.inputs, dims)
            ):
                raise ValueError(f"the model takes {', '.join(map(str, model.inputs))}, not {dims}")
            specs = tuple(
                replace(x, shape=tuple(shape)) for x, shape in zip(model.inputs, dims, strict=True)
            )
            model.outputs_for(specs)
        self._specs = specs
        for argument, tensor, shape in zip(inputs, self._inputs, dims, strict=True):
            argument.shape = tensor.shape = list(shape)

    def predict(
        self, inputs: Sequence[Tensor | HostArray], outputs: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """Run the model.

        Args:
            inputs: a `Tensor` or a NumPy array for each input, of exactly the input's dtype.
            outputs: a tensor to receive each output; by default, new tensors.

        Returns:
            The output tensors, in host memory.

        Raises:
            TypeError: an argument, or one of its elements, has the wrong type.
            RuntimeError: the model is not built, or an input has no data, or the number, dtypes or
                shapes of the inputs do not match the model.
        """
        check_type("inputs", inputs, list, tuple)
        if len(inputs) != len(self._inputs):
            raise RuntimeError(
                f"model input len:{len(self._inputs)} not equal input len:{len(inputs)}!"
            )
        for index, value in enumerate(inputs):
            if not isinstance(value, Tensor | np.ndarray):
                raise TypeError(
                    f"inputs element must be Tensor, of numpy. But got {type(value)} "
                    f"at index {index}."
                )
        check_type("outputs", outputs, list, tuple, optional=True)
        check_element_types("outputs", outputs or (), Tensor)
        try:
            model = self._require_model()
            values = [x.get_data_to_numpy() if isinstance(x, Tensor) else x for x in inputs]
            for spec, array in zip(model.inputs, values, strict=True):
                if to_data_type(array.dtype) != to_data_type(spec.dtype):
                    raise TypeError(
                        f"data type not equal! {escape_unprintable(spec.name)} is {spec.dtype}, "
                        f"not {array.dtype}"
                    )
            results = model(*values)
            results = results if isinstance(results, tuple) else (results,)
            targets = outputs or [Tensor() for _ in results]
            assignments = zip(targets, model.output_names, results, strict=True)
            return [
                tensor.assign_output(name, interop.to_numpy(result))
                for tensor, name, result in assignments
            ]
        except (Error, RuntimeError, ValueError, TypeError) as error:
            raise RuntimeError(f"predict failed! {error}") from error

    def _require_model(self) -> runner.Model:
        if self._model is None:
            raise ValueError("the model has not been built")
        return self._model
