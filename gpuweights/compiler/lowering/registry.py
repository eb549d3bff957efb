"""The operator registry, and validation of a node against its operator's signature."""

import inspect
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...core.dtypes import DType
from ...core.messages import quote
from ...graph.ir import Node
from ...plan.views import View

type Results = View | tuple[View, ...]
"""What a lowering function returns: a view, or one for each output of the node."""


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _is_integer_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) and all(map(_is_integer, value))


# For each annotation that an attribute may have: its description in messages, and its predicate.
_ATTRIBUTE_TYPES: dict[object, tuple[str, Callable[[Any], bool]]] = {
    int: ("an integer", _is_integer),
    int | None: ("an integer", lambda value: value is None or _is_integer(value)),
    float: ("a number", lambda value: isinstance(value, numbers.Real)),
    str: ("a string", lambda value: isinstance(value, str)),
    Sequence[int]: ("a list of integers", _is_integer_list),
    Sequence[int] | None: (
        "a list of integers",
        lambda value: value is None or _is_integer_list(value),
    ),
    DType: ("a dtype", lambda value: isinstance(value, np.dtype)),
    DType | None: ("a dtype", lambda value: value is None or isinstance(value, np.dtype)),
}


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """An operator's lowering function, and what it accepts."""

    function: Callable[..., Results]
    attributes: Mapping[str, Collection[Any] | None]
    """For each attribute, the supported values; None for any."""
    static_inputs: Collection[int]
    """Indices of the inputs that must be constant when the plan is made, such as a shape."""
    is_foldable: bool
    """Whether host constant inputs give host constant results."""
    max_outputs: int | None = 1
    """The most outputs that a node may have; None for any number."""

    def lower(self, *arguments: Any, **attributes: Any) -> Results:
        """Call `function` with a `PlanBuilder`, a view or None per input, and the attributes."""
        keywords = self.function.__kwdefaults__ or {}
        used = {name: value for name, value in attributes.items() if name in keywords}
        return self.function(*arguments, **used)

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        _, *parameters = inspect.signature(self.function).parameters.values()
        return [x for x in parameters if x.kind is not x.KEYWORD_ONLY]

    @cached_property
    def _required_indices(self) -> list[int]:
        return [index for index, x in enumerate(self._inputs) if x.default is x.empty]

    @cached_property
    def _attribute_types(self) -> dict[str, tuple[str, Callable[[Any], bool]]]:
        parameters = inspect.signature(self.function).parameters.values()
        return {
            x.name: _ATTRIBUTE_TYPES[x.annotation] for x in parameters if x.kind is x.KEYWORD_ONLY
        }

    def validate(self, node: Node) -> None:
        """Check `node`'s input count and attribute types against the signature of `function`.

        Raises:
            ValueError: a required input is missing, there are too many inputs, or an attribute
                has the wrong type.
        """
        self._validate_inputs(node)
        for name, (description, is_valid) in self._attribute_types.items():
            if name in node.attributes and not is_valid(value := node.attributes[name]):
                raise ValueError(
                    f"attribute {name} of {node.op_type} must be {description}, "
                    f"not {quote(str(value))}"
                )

    def _validate_inputs(self, node: Node) -> None:
        inputs, required_indices, count = self._inputs, self._required_indices, len(node.inputs)
        if count > len(inputs):
            if inputs[-1].kind is not inspect.Parameter.VAR_POSITIONAL:
                raise ValueError(
                    f"{node.op_type} has {count} inputs, but takes at most {len(inputs)}"
                )
            required_indices = [*required_indices, *range(len(inputs), count)]
        for index in required_indices:
            if index >= count or not node.inputs[index]:
                name = inputs[min(index, len(inputs) - 1)].name
                raise ValueError(f"{node.op_type} lacks its required input {index} ({name})")


OPERATORS: dict[str, Operator] = {}


def register_operator[Function: Callable[..., Results]](
    name: str,
    *,
    static: Collection[int] = (),
    folds: bool = False,
    max_outputs: int | None = 1,
    **choices: Collection[Any] | None,
) -> Callable[[Function], Function]:
    """Register a lowering function, whose keyword-only parameters are the operator's attributes.

    Args:
        name: the node's `op_type`.
        static: see `Operator.static_inputs`.
        folds: see `Operator.is_foldable`.
        max_outputs: see `Operator.max_outputs`.
        choices: the supported values of attributes. An attribute that is not a parameter of the
            function is accepted, but not passed to it.

    Returns:
        A decorator that returns the function unchanged.
    """

    def register(function: Function) -> Function:
        attributes: dict[str, Collection[Any] | None] = dict.fromkeys(function.__kwdefaults__ or {})
        for attribute, values in choices.items():
            # A tuple, because a file may give an unhashable value to test for membership.
            attributes[attribute] = None if values is None else tuple(values)
        OPERATORS[name] = Operator(function, attributes, static, folds, max_outputs)
        return function

    return register
