"""Formats the parts of error messages, and escapes text that comes from a file."""

from collections.abc import Iterable, Sequence

from ..errors import CastError

_MAX_QUOTE_LENGTH = 120


def escape_unprintable(text: str) -> str:
    """Return `text` with an escape sequence for each control or other unprintable character."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(text: str | bytes) -> str:
    """Return `text` escaped, truncated to a readable length, and in single quotes."""
    if isinstance(text, bytes):
        text = text[: 4 * _MAX_QUOTE_LENGTH].decode(errors="backslashreplace")
    ellipsis = "..." if len(text) > _MAX_QUOTE_LENGTH else ""
    return f"'{escape_unprintable(text[:_MAX_QUOTE_LENGTH])}{ellipsis}'"


def format_list(items: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `items` with commas, and append how many are omitted."""
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralized: "1 value", "2 values"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_suggestions(name: str, candidates: Iterable[str]) -> str:
    """Return "; did you mean ...?" for the `candidates` similar to `name`, or "" if none is."""
    import difflib

    matches = difflib.get_close_matches(name, list(candidates))
    return f"; did you mean {' or '.join(map(quote, matches))}?" if matches else ""


def make_overflow_error(source_name: str, tensor_name: str, dtype: object) -> CastError:
    """Return the error for a finite value that a cast to `dtype` would make infinite."""
    return CastError(
        f"{source_name}: tensor {quote(tensor_name)} has a finite value that would overflow {dtype}"
    )
