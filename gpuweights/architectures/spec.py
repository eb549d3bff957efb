"""The record that describes an architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..core.tensor_info import Shape
from .builder import NetworkBuilder
from .shape_check import ShapeSchema, TensorInfos, matches_shapes


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Architecture(ShapeSchema):
    """A row of the registry."""

    name: str
    family: str
    classifier_bias: str
    """The name of the tensor that has one element per class."""
    build_network: Callable[[TensorInfos], NetworkBuilder]
    """Reads variable sizes, such as the class count, from its argument; `{}` gives the defaults."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The image preprocessing that the published weights were trained with."""

    def get_shapes(self, tensors: TensorInfos) -> Mapping[str, Shape]:
        return self.build_network(tensors).shapes

    def matches(self, tensors: TensorInfos) -> bool:
        """Return whether `tensors` has exactly this architecture's names and sizes."""
        return self.classifier_bias in tensors and matches_shapes(self.get_shapes(tensors), tensors)
