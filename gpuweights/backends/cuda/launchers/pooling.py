"""Launches pooling and depthwise convolution."""

from ....core.arithmetic import ceil_div
from ....plan.opcodes import PoolingMode
from ....plan.primitives import Pooling
from ...arguments import pack_pooling
from .launch import Launch, LaunchContext, create_launch, create_spec, select_vector_width

_POOLING_ROWS = 4
_POOLING_THREADS = 128


def create_pooling_launch(primitive: Pooling, context: LaunchContext) -> Launch:
    x, y, window = primitive.x, primitive.y, primitive.window
    images, out_h, out_w, channels = y.shape
    vector_width = min(select_vector_width(x, y), select_vector_width(y, x))
    size, stride, rows = 0, 0, 1
    is_common = window.kernel_size in ((2, 2), (3, 3), (5, 5)) and window.strides[0] <= 2
    if is_common and window.dilations == (1, 1) and vector_width > 1:
        size, stride = window.kernel_size[0], window.strides[0]
        # Sharing input rows pays only while the device stays full.
        fills_device = y.size >= 512 * context.device.processor_count * vector_width * _POOLING_ROWS
        rows = _POOLING_ROWS if fills_device and primitive.mode == PoolingMode.DEPTHWISE else 1
    spec = create_spec(
        "pooling.cu",
        "pool",
        x.storage,
        y.storage,
        _POOLING_THREADS,
        MODE=primitive.mode,
        ACTIVATION=primitive.activation,
        VECTOR_WIDTH=vector_width,
        KERNEL_SIZE=size,
        STRIDE=stride,
        ROWS=rows,
    )
    thread_count = images * ceil_div(out_h, rows) * out_w * channels // vector_width
    return create_launch(spec, thread_count, pack_pooling(primitive, context.resolve_address))
