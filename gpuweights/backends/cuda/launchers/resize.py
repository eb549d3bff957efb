"""Launches nearest and linear resizing."""

from ....core.structs import fill_struct
from ....plan.addresses import AddressResolver
from ....plan.primitives import Resize
from ..structs import RESIZING
from .launch import Launch, create_launch, create_spec, select_vector_width


def create_resize_launch(primitive: Resize, resolve_address: AddressResolver) -> Launch:
    x, y, indices, weights = primitive
    batch_size, out_h, out_w, channels = y.shape
    vector_width = min(select_vector_width(x, y), select_vector_width(y, x))
    constants = {"VECTOR_WIDTH": vector_width, "IS_LINEAR": weights is not None}
    arguments = fill_struct(
        RESIZING,
        x=resolve_address(x),
        y=resolve_address(y),
        indices=resolve_address(indices),
        weights=resolve_address(weights),
        pixels=batch_size * out_h * out_w,
        out_h=out_h,
        out_w=out_w,
        channels=channels,
        x_image=x.strides[0],
        x_row=x.strides[1],
        x_column=x.strides[2],
        y_pixel=y.strides[2],
    )
    spec = create_spec("resize.cu", "resize", x.storage, y.storage, **constants)
    return create_launch(spec, y.size // vector_width, arguments)
