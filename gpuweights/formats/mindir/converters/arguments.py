"""Checks a node's arguments and attributes against its converter's signature."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, get_args

from .context import ConversionContext, Converter, Tensor, format_value

# What each annotation accepts. A number or a tuple in place of a tensor becomes a constant.
_ACCEPTED_TYPES: dict[Any, tuple[type, ...]] = {
    Tensor: (Tensor, int, float, tuple),
    tuple[Tensor, ...]: (tuple,),
    bool: (int,),
    int: (int,),
    float: (int, float),
    str: (str,),
    type(None): (type(None),),
}


@cache
def get_signature(converter: Converter) -> inspect.Signature:
    return inspect.signature(converter)


@cache
def _get_accepted_types(annotation: Any) -> tuple[type, ...]:
    """Return the types for an annotation or a union of them; none if it accepts anything."""
    if annotation in _ACCEPTED_TYPES:
        return _ACCEPTED_TYPES[annotation]
    return tuple(cls for member in get_args(annotation) for cls in _ACCEPTED_TYPES[member])


@lru_cache(1024)
def _bind_parameters(
    converter: Converter, argument_count: int, option_names: tuple[str, ...]
) -> list[tuple[int, str, tuple[type, ...]]]:
    """Return the index, name and accepted types of each checked value. Options come last."""
    signature = get_signature(converter)
    option_indices = {name: index for index, name in enumerate(option_names, argument_count)}
    try:
        bound = signature.bind(None, *range(argument_count), **option_indices)
    except TypeError as error:
        raise NotImplementedError(f"{argument_count} arguments ({error})") from None
    return [
        (index, name, accepted)
        for name, index in bound.arguments.items()
        if isinstance(index, int)  # Neither the context nor a variadic parameter.
        and (accepted := _get_accepted_types(signature.parameters[name].annotation))
    ]


def call_converter(
    converter: Converter,
    context: ConversionContext,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """Validate `arguments` and `options` against the annotations of `converter`, and call it.

    Returns:
        The converter's result: a `Tensor`, a Python constant, or a tuple of those.

    Raises:
        NotImplementedError: An argument is unsupported; the message names it.
    """
    count, values = len(arguments), [*arguments, *options.values()]
    for index, name, accepted in _bind_parameters(converter, count, tuple(options)):
        value = values[index]
        if isinstance(value, Tensor) and Tensor not in accepted and tuple not in accepted:
            value = values[index] = context.get_number(value)
        if not isinstance(value, accepted):
            expected = " or ".join(cls.__name__ for cls in accepted)
            raise NotImplementedError(f"{name}={format_value(value)} (expected {expected})")
    return converter(context, *values[:count], **dict(zip(options, values[count:], strict=True)))
