"""The description of a network that was detected in a file."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class NetworkInfo:
    """The network that a file's tensors identify. Fields that do not apply are None or empty."""

    family: str
    size: str | None = None
    """The scale of a YOLO model: n, s, m, l or x."""
    task: str | None = None
    """One of "classify", "detect", "segment" and "pose"."""
    p6: bool | None = None
    """Whether a YOLO model has a fourth output level, at stride 64."""
    classes: int | None = None
    architectures: tuple[str, ...] = ()
    """The values of `arch` that match."""
    build: str | None = None
    """The tensorrtx command that builds an engine from the file."""
    config: dict[str, int] = field(default_factory=dict)
    """The constants to set in tensorrtx's `config.h` before building."""
    notes: tuple[str, ...] = ()
