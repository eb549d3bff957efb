"""Recognizes the fields of a MatConvNet file that are not weights: training state and settings."""

import re
from functools import lru_cache

from ..values import NumericArray, Value

TRAINING_STATE = "training state"
"""The reason that `metadata["skipped"]` gives for such a field."""
_OPTIMIZER_FIELD_PATTERN = re.compile(r"momentum|learningRate|weightDecay", re.I)
_CHECKPOINT_FIELDS = frozenset({"info", "stats", "state", "trainOpts", "augmentation"})
_LAYER_STATE_FIELDS = frozenset({"class", "state", "der", "solverstate"})


def is_checkpoint_state(name: str) -> bool:
    """Return whether the field `name`, outside the layers, holds training state."""
    return name in _CHECKPOINT_FIELDS or bool(_OPTIMIZER_FIELD_PATTERN.search(name))


@lru_cache(256)  # Every layer repeats the same few field names.
def is_layer_state(name: str) -> bool:
    """Return whether the field `name` of a layer or a parameter holds training state or labels."""
    return name.lower() in _LAYER_STATE_FIELDS or bool(_OPTIMIZER_FIELD_PATTERN.search(name))


def is_setting(value: Value) -> bool:
    """Return whether the `value` of a custom field is a hyperparameter.

    MatConvNet trains in single precision, so a scalar of any other real type was not learned.
    """
    return (
        isinstance(value, NumericArray)
        and value.size == 1
        and value.dtype.kind != "c"
        and value.dtype != "float32"
    )
