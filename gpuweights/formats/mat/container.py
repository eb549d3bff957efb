"""The interface of the two MAT containers: `v5` for versions 5 to 7, and `v73` for HDF5."""

from collections.abc import Generator
from typing import Protocol

from ...core.messages import format_count
from ...errors import FormatError
from ...io.source import Source
from .values import FieldFilter, Value

HEADER_BYTES = 128


class Container(Protocol):
    """The variables of a file. The constructor checks that the file is not truncated."""

    version: str
    is_forward_only: bool
    """A value expires when the iteration advances past it, unless it was materialized."""
    has_persistent_values: bool
    """No value expires. This can hold for a small file that `is_forward_only` by its format."""

    @property
    def position(self) -> int:
        """The file offset that a forward-only iteration has reached."""

    def iter_variables(
        self, should_verify: FieldFilter
    ) -> Generator[tuple[str, Value], None, None]:
        """Yield each variable's name and value.

        Args:
            should_verify: Called with a variable's name after the consumer is done with it. If it
                returns true, the unread remainder is inflated too, to verify the checksum.
        """

    def close(self) -> None: ...


def make_truncation_error(source: Source, required_size: int) -> FormatError:
    """Return the error for a `source` that should have at least `required_size` bytes."""
    error = FormatError.from_truncation(source.name, source.size, required_size=required_size)
    shortfall = format_count(required_size - source.size, "byte")
    return FormatError(f"{error}, so it is at least {shortfall} too short; download it again")
