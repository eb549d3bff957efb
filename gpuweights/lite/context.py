"""The target device and the settings with which a model is built."""

from .checks import CheckedAttribute, check_element_types, check_type

_TARGETS = ("cpu", "gpu", "ascend")
_PRECISIONS = ("enforce_fp32", "preferred_fp16")


def _make_count_attribute() -> CheckedAttribute:
    return CheckedAttribute(0, int, lambda value: value >= 0, "a non-negative int")


def _make_precision_attribute() -> CheckedAttribute:
    return CheckedAttribute(
        _PRECISIONS[0], str, _PRECISIONS.__contains__, f"in {list(_PRECISIONS)}"
    )


class _CpuSettings:
    """Only `thread_num` has an effect, and 0 means every core. The arithmetic is always float32."""

    precision_mode = _make_precision_attribute()
    thread_num = _make_count_attribute()
    inter_op_parallel_num = _make_count_attribute()
    thread_affinity_mode = CheckedAttribute(0, int)
    thread_affinity_core_list = CheckedAttribute([], list)


class _GpuSettings:
    precision_mode = _make_precision_attribute()
    device_id = _make_count_attribute()


class _AscendSettings:
    """These settings are accepted, but building a model for this target raises an error."""

    precision_mode = CheckedAttribute("enforce_fp16", str)
    provider = CheckedAttribute("", str)
    device_id = _make_count_attribute()
    rank_id = _make_count_attribute()


class Context:
    """The settings for building a `Model`.

    Assigning a setting raises `TypeError` or `ValueError` if the value is invalid.

    Attributes:
        cpu: the settings of the CPU. `thread_num` is the thread count, and 0 selects every core.
        gpu: the settings of the GPU: `device_id`, and `precision_mode`, which is "enforce_fp32" or
            "preferred_fp16".
        ascend: settings that are accepted and have no effect.
    """

    def __init__(self) -> None:
        self.cpu = _CpuSettings()
        self.gpu = _GpuSettings()
        self.ascend = _AscendSettings()
        self._target = ["cpu"]

    @property
    def target(self) -> list[str]:
        """The target devices, from "cpu" and "gpu". A model uses the GPU if it is listed."""
        return self._target

    @target.setter
    def target(self, target: list[str]) -> None:
        target = target or ["cpu"]
        check_type("target", target, list)
        check_element_types("target", target, str)
        if unknown := [name for name in target if name.lower() not in _TARGETS]:
            raise ValueError(
                f"target elements must be in {list(_TARGETS)}, but got {unknown[0].lower()}."
            )
        self._target = list(dict.fromkeys(name.lower() for name in target))

    def __str__(self) -> str:
        return f"target: {self.target}."
