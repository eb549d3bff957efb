"""The exceptions that the library raises."""

from typing import Self


class Error(Exception):
    """Base of every error that gpuweights raises about a file, a network or a device."""


class FormatError(Error, ValueError):
    """The file is truncated, corrupt, or not a weight file."""

    @classmethod
    def from_truncation(
        cls,
        source_name: str,
        size: int,
        *,
        required_size: int | None = None,
        subject: str | None = None,
    ) -> Self:
        """Create the error for a file that ends before its content does.

        Args:
            source_name: the file's name, already escaped.
            size: the number of bytes that the file has.
            required_size: the offset at which `subject` ends, if it is known.
            subject: the incomplete part of the file, such as "its header".
        """
        message = f"{source_name}: the file is truncated at byte {size}"
        if required_size is not None:
            message += f"; {subject or 'its content'} extends to byte {required_size}"
        elif subject:
            message += f", inside {subject}"
        return cls(message)


class CastError(Error, ValueError):
    """A value is not representable in the target dtype."""


class MismatchError(Error):
    """The weights do not match the architecture or graph."""


class InputError(MismatchError, ValueError):
    """The shape or values of a model's inputs are invalid for one of its layers."""


class UnsupportedError(Error):
    """The input is valid, but uses a feature that gpuweights does not implement."""


class LimitError(Error):
    """The input exceeds one of the `Limits`, or the available memory."""

    limit: str | None = None
    """The field of `Limits` that was exceeded, if any."""


class DeviceError(Error):
    """The requested device is unavailable, is out of memory, or has reported a fault."""


class InternalError(Error):
    """An exception that no validation anticipated: a bug in gpuweights, whatever the input was.

    It derives from `Error` so that callers that handle untrusted files catch it. The fuzzer fails
    on it.
    """

    @classmethod
    def from_exception(cls, context: str, error: BaseException) -> Self:
        """Wrap `error`. `context` names the file or layer, and must already be escaped."""
        return cls(
            f"{context}: internal error in gpuweights, please report it: "
            f"{type(error).__name__}: {str(error)!r}"  # The repr escapes text from a file.
        )
