"""Load network weights straight into NumPy or GPU memory, and run them there."""

import importlib
from typing import TYPE_CHECKING

from .errors import (
    CastError,
    DeviceError,
    Error,
    FormatError,
    LimitError,
    MismatchError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from .core.limits import Limits
    from .core.tensor_info import TensorInfo
    from .loading.api import load, open
    from .loading.saving import save
    from .loading.weight_file import WeightFile
    from .runner.model import Model, load_model
    from .tools.convert import convert
    from .tools.devices import devices
    from .tools.diff import diff
    from .tools.inspect import inspect
    from .tools.verify import verify

__version__ = "0.1.0"
__all__ = [
    "CastError",
    "DeviceError",
    "Error",
    "FormatError",
    "LimitError",
    "Limits",
    "MismatchError",
    "Model",
    "TensorInfo",
    "UnsupportedError",
    "WeightFile",
    "convert",
    "devices",
    "diff",
    "inspect",
    "load",
    "load_model",
    "open",
    "save",
    "verify",
]

# Start-up time is part of most loads, so each name's module is imported on first use.
_LAZY_IMPORTS = {
    "Limits": "core.limits",
    "Model": "runner.model",
    "TensorInfo": "core.tensor_info",
    "WeightFile": "loading.weight_file",
    "convert": "tools.convert",
    "devices": "tools.devices",
    "diff": "tools.diff",
    "inspect": "tools.inspect",
    "load": "loading.api",
    "load_model": "runner.model",
    "open": "loading.api",
    "save": "loading.saving",
    "verify": "tools.verify",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(
        importlib.import_module(f".{_LAZY_IMPORTS[name]}", __name__), name
    )
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
