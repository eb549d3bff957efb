"""Argument checks, with the error messages of `mindspore_lite`."""

from collections.abc import Callable
from typing import Any


def check_type(name: str, value: Any, *types: type, optional: bool = False) -> None:
    """Raise `TypeError` unless the argument `name` has one of `types`, or is an optional None."""
    if not isinstance(value, types) and not (optional and value is None):
        expected = " or ".join(cls.__name__ for cls in types)
        raise TypeError(f"{name} must be {expected}, but got {type(value)}.")


def check_element_types(name: str, values: Any, *types: type) -> None:
    """Raise `TypeError` unless each element of the argument `name` has one of `types`."""
    for index, value in enumerate(values):
        if not isinstance(value, types):
            expected = " or ".join(cls.__name__ for cls in types)
            raise TypeError(
                f"{name} element must be {expected}, but got {type(value)} at index {index}."
            )


class CheckedAttribute:
    """A descriptor that checks the type of an assigned value, and then `is_valid`.

    `requirement` describes the valid values in the error message.
    """

    def __init__(
        self,
        default: Any,
        value_type: type,
        is_valid: Callable[[Any], bool] | None = None,
        requirement: str = "",
    ) -> None:
        self._default = default
        self._value_type = value_type
        self._is_valid = is_valid
        self._requirement = requirement

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else instance.__dict__.get(self._name, self._default)

    def __set__(self, instance: Any, value: Any) -> None:
        check_type(self._name, value, self._value_type)
        if self._is_valid and not self._is_valid(value):
            raise ValueError(f"{self._name} must be {self._requirement}, but got {value!r}.")
        instance.__dict__[self._name] = value
