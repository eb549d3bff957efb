"""`import gpuweights.lite as mslite`: the inference interface of `mindspore_lite`."""

from .context import Context
from .model import Model, ModelType
from .tensor import DataType, Format, Tensor, TensorMeta

__all__ = ["Context", "DataType", "Format", "Model", "ModelType", "Tensor", "TensorMeta"]
