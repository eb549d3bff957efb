"""MaxPool and AveragePool."""

from ...plan.opcodes import PoolingMode
from ...plan.primitives import Pooling
from ...plan.views import View
from .arguments import require_floating
from .plan_builder import PlanBuilder
from .reduction import emit_integer_max_pool
from .registry import register_operator
from .windows import AUTO_PADS, Sizes, compute_window, from_nhwc, materialize_padding, to_nhwc


def _register_pooling(op_type: str, mode: PoolingMode) -> None:
    @register_operator(op_type, auto_pad=AUTO_PADS, storage_order=[0])
    def lower_pooling(
        builder: PlanBuilder,
        x: View,
        *,
        kernel_shape: Sizes = None,
        strides: Sizes = None,
        dilations: Sizes = None,
        pads: Sizes = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
    ) -> View:
        if mode != PoolingMode.MAX_POOL:
            require_floating(op_type, x)
        image = to_nhwc(builder, x)
        window, padding_after = compute_window(
            x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
        )
        if count_include_pad:
            image, window = materialize_padding(builder, image, window, padding_after)
        if not x.storage.is_floating:
            return from_nhwc(emit_integer_max_pool(builder, image, window), x.rank)
        y = builder.create_tensor((x.shape[0], *window.output_size, x.shape[1]), dtype=x.dtype)
        return from_nhwc(builder.emit(Pooling(image, y, window, mode)), x.rank)


_register_pooling("MaxPool", PoolingMode.MAX_POOL)
_register_pooling("AveragePool", PoolingMode.AVERAGE_POOL)
