"""Resource limits on input. Each default exceeds what real models need."""

from dataclasses import dataclass

from ..errors import LimitError

MAX_RANK = 64
"""The upper bound of `Limits.rank`, which is NumPy's."""
MAX_NAME_BYTES = 16_384
"""The upper bound of `Limits.name_bytes`, which determines how far the readers look ahead."""
MAX_ELEMENT_COUNT = (1 << 58) - 1
"""The largest product of a shape's nonzero sizes that NumPy can index in every dtype."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The resources that a file may use. Pass an instance as `limits=` to change them.

    Raises:
        ValueError: `rank` exceeds 64, or `name_bytes` exceeds 16,384.
    """

    tensors: int = 1_000_000
    """The number of tensors in one file."""
    name_bytes: int = 4096
    """The length of a tensor's name, in UTF-8."""
    rank: int = 32
    """The number of a tensor's axes."""
    items: int = 2_000_000
    """The number of cells and fields in a MAT file, or of nodes in a graph."""
    nesting: int = 64
    """The nesting depth of cells and structs."""
    structure_bytes: int = 1 << 30
    """The size of the data other than tensors: a graph, class names or a mean image."""
    total_bytes: int = 128 << 30
    """The total size of one file's tensors, in their stored dtypes."""
    stream_bytes: int = 320 << 30
    """The bytes read from a pipe, or decompressed. `.wts` text uses 9 bytes per float32."""
    plan_bytes: int = 32 << 30
    """The working memory of one call to a model."""

    def __post_init__(self) -> None:
        if self.rank > MAX_RANK:
            raise ValueError(f"rank must be at most {MAX_RANK}, not {self.rank}")
        if self.name_bytes > MAX_NAME_BYTES:
            raise ValueError(
                f"name_bytes must be at most {MAX_NAME_BYTES:,}, not {self.name_bytes:,}"
            )

    def check_usage(self, limit_name: str, amount: int, context: str) -> None:
        """Compare `amount` with one limit.

        Args:
            limit_name: the name of a field.
            amount: the usage, in that field's unit.
            context: the start of the error message, which names the file and what was counted.

        Raises:
            LimitError: `amount` exceeds the limit.
        """
        limit = getattr(self, limit_name)
        if amount > limit:
            error = LimitError(
                f"{context}: {amount:,} exceeds the limit of {limit:,}; "
                f"raise it with limits=gpuweights.Limits({limit_name}=N)"
            )
            error.limit = limit_name
            raise error


_DEFAULT_LIMITS = Limits()


def resolve_limits(limits: Limits | None) -> Limits:
    """Return the `limits=` argument, or the defaults if it is None.

    Raises:
        TypeError: `limits` is neither a `Limits` nor None.
    """
    if limits is None:
        return _DEFAULT_LIMITS
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a gpuweights.Limits, not {type(limits).__name__}")
    return limits
