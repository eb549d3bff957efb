"""Adds the name of the current layer to exceptions that are raised during compilation."""

import contextlib
from collections.abc import Iterator

import numpy as np

from ..core.messages import escape_unprintable, quote
from ..errors import Error, InputError, InternalError, UnsupportedError
from .lowering.plan_builder import PlanBuilder


@contextlib.contextmanager
def add_layer_context(builder: PlanBuilder) -> Iterator[None]:
    """Prefix errors with `builder.layer`, and ignore NumPy's floating-point warnings.

    Raises:
        InputError: for `ValueError`, which operators raise for an invalid shape or value.
        UnsupportedError: for `NotImplementedError`, which they raise for a valid one.
        InternalError: for exceptions that indicate a bug or a missing validation.
    """

    def get_context() -> str:
        return f"layer {quote(builder.layer)}"

    try:
        with np.errstate(all="ignore"):
            yield
    except Error:
        raise
    except NotImplementedError as error:
        description = escape_unprintable(str(error))
        raise UnsupportedError(f"{get_context()}: {description} is not supported") from None
    except ValueError as error:
        raise InputError(f"{get_context()}: {escape_unprintable(str(error))}") from error
    except (TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise InternalError.from_exception(get_context(), error) from error
