"""MindSpore's enumerations for operator attributes. Only the supported members are listed."""

from enum import IntEnum


class ActivationType(IntEnum):
    NONE = 0
    RELU = 1
    SIGMOID = 2
    RELU6 = 3
    ELU = 4
    LEAKY_RELU = 5
    TANH = 10
    HSWISH = 12
    HSIGMOID = 13
    HARD_TANH = 16
    SWISH = 18
    GELU = 19


class DataFormat(IntEnum):
    NCHW = 0
    NHWC = 1


class PadMode(IntEnum):
    """How a convolution or a pooling computes its padding."""

    PAD = 0
    SAME = 1
    VALID = 2


class PaddingMode(IntEnum):
    """The values that Lite's PadFusion pads with."""

    CONSTANT = 0
    REFLECT = 1


class RoundMode(IntEnum):
    FLOOR = 0
    CEIL = 1


class ReduceMode(IntEnum):
    MEAN = 0
    MAX = 1
    MIN = 2
    PROD = 3
    SUM = 4
    SUM_SQUARE = 5


class ResizeMethod(IntEnum):
    LINEAR = 0
    NEAREST = 1


class CoordinateTransformMode(IntEnum):
    ASYMMETRIC = 0
    ALIGN_CORNERS = 1
    HALF_PIXEL = 2


class NearestMode(IntEnum):
    NORMAL = 0
    ROUND_HALF_DOWN = 1
    ROUND_HALF_UP = 2
    FLOOR = 3
    CEIL = 4


class TypeId(IntEnum):
    """A dtype passed as an argument. The numbers differ from a tensor's `data_type`."""

    BOOL = 30
    INT8 = 32
    INT16 = 33
    INT32 = 34
    INT64 = 35
    UINT8 = 37
    UINT16 = 38
    UINT32 = 39
    UINT64 = 40
    FLOAT16 = 42
    FLOAT32 = 43
    FLOAT64 = 44
    BFLOAT16 = 45


FRAMEWORK_ONNX = 2
"""The `fmk_type` of a node that Lite's converter imported from ONNX."""
