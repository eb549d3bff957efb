"""The general parser of `.wts` text. It accepts any spacing and token width, and locates errors."""

import contextlib
import re
from collections.abc import Generator, Iterator

from ...core.dtypes import FLOAT32
from ...core.limits import MAX_NAME_BYTES
from ...core.messages import format_count, quote
from ...errors import FormatError, LimitError
from ...io.source import Source
from ...io.stream import Stream
from ...transfer.records import Encoding, Span, TensorRecord
from ..spans import drain_spans
from .dialect import TYPE_CODES, TYPED, FileLayout
from .scanner import LineScanner

_VALID_BYTES = b"0123456789abcdefABCDEFxX \t\r"
_DECIMAL = rb"[-+]?(?:\d*\.\d+|\d+\.)(?:[eE][-+]?\d+)?"
_MAX_COUNT_DIGITS = 18
_LAST_TOKEN_BYTES = 16  # More than the longest valid token.


def iter_text_records(
    source: Source | Stream, layout: FileLayout, thread_count: int
) -> Generator[TensorRecord, None, None]:
    """Yield the tensors of `source` in file order. The digits are validated when they are decoded.

    Raises:
        FormatError: A name or a count is invalid, or a count disagrees with the text.
        LimitError: A name is longer than `MAX_NAME_BYTES`.
    """
    tensor_count, is_typed = 0, layout.dialect == TYPED
    with contextlib.closing(LineScanner(source, layout, thread_count)) as scanner:
        while stored_name := scanner.start_next_line():
            tensor_count += 1
            record = _parse_line(source, scanner, stored_name, is_typed)
            yield record
            drain_spans(record.spans)
    layout.check_tensor_count(source.name, tensor_count)


def decode_name(source_name: str, stored_name: bytes, line_number: int, offset: int) -> str:
    """Return a tensor's name as text. The other arguments locate it in error messages.

    Raises:
        FormatError: `stored_name` contains NUL, or is not UTF-8.
        LimitError: It is longer than `MAX_NAME_BYTES`.
    """
    location = f"{source_name}: line {line_number}, byte {offset}"
    if b"\0" in stored_name:
        raise FormatError(
            f"{location}: expected a tensor's name, found {_describe_token(stored_name)}"
        )
    if len(stored_name) > MAX_NAME_BYTES:
        raise LimitError(
            f"{location}: the name {quote(stored_name)} is over {MAX_NAME_BYTES} bytes long"
        )
    try:
        return stored_name.decode()
    except UnicodeDecodeError:
        raise FormatError(f"{location}: the name {quote(stored_name)} is not UTF-8 text") from None


def make_invalid_value_error(record: TensorRecord, span: Span) -> FormatError:
    """Return the error for the first invalid token in `span`, which belongs to `record`."""
    max_digits = 2 * record.dtype.itemsize
    valid_tokens = rb"(?:[ \t\r]++|(?:0[xX])?[0-9a-fA-F]{1,%d}(?![^ \t\r]))*+" % max_digits
    match = re.match(valid_tokens + rb"([^ \t\r]+)", span.source.read(span.offset, span.nbytes))
    if match is None:
        return FormatError(f"{span.source.name}: the data changed while it was being read")
    token, offset = match[1], span.offset + match.start(1)
    problem = f"expected a hex value of up to {max_digits} digits, found {_describe_token(token)}"
    if invalid_byte := re.search(rb"[^0-9a-fA-FxX]", token):
        offset += invalid_byte.start()
    return _make_error(span.source.name, record.name, record.line_number, offset, problem)


def _parse_line(
    source: Source | Stream, scanner: LineScanner, stored_name: bytes, is_typed: bool
) -> TensorRecord:
    line_number = scanner.line_number
    name = decode_name(source.name, stored_name, line_number, scanner.position - len(stored_name))

    def make_token_error(expected: str, token: bytes | None) -> FormatError:
        if token:
            actual, offset = _describe_token(token), scanner.position - len(token)
        else:
            actual, offset = (
                f"the end of the {'file' if scanner.at_end else 'line'}",
                scanner.position,
            )
        problem = f"expected {expected}, found {actual}"
        return _make_error(source.name, name, line_number, offset, problem)

    dtype = FLOAT32
    if is_typed:
        type_code = scanner.read_token()
        if type_code is None or type_code not in TYPE_CODES:
            raise make_token_error("a type from 0 to 3", type_code)
        dtype = TYPE_CODES[type_code]
    digits = scanner.read_token()
    if not (digits and digits.isdigit() and len(digits) <= _MAX_COUNT_DIGITS):
        raise make_token_error("a count of values", digits)
    size = int(digits)
    record = TensorRecord(
        name, dtype, (size,), size, Encoding.HEX_TOKENS, spans=(), line_number=line_number
    )
    is_seekable = isinstance(source, Source)
    spans = _iter_value_spans(source.name, scanner, record, is_seekable)
    return record._replace(spans=tuple(spans) if is_seekable else spans)


def _iter_value_spans(
    source_name: str, scanner: LineScanner, record: TensorRecord, is_seekable: bool
) -> Iterator[Span]:
    """Yield the spans of a line's values, and then check their token count against `record`."""
    token_count = 0
    unverified_spans: list[Span] = []
    for span in scanner.iter_line_spans():
        if not is_seekable:  # The decoders have the earlier spans, and report any invalid token.
            unverified_spans.clear()
        unverified_spans.append(span)
        token_count += span.element_count
        if span.element_count and token_count <= record.size:
            yield span
    if token_count != record.size:
        # A corrupt byte can join or split tokens, and is then the more precise error.
        for span in unverified_spans:
            if span.source.read(span.offset, span.nbytes).translate(None, _VALID_BYTES):
                raise make_invalid_value_error(record, span)
        is_truncated = scanner.at_end and token_count < record.size
        actual = "the file is truncated after" if is_truncated else "found"
        problem = f"expected {format_count(record.size, 'value')}, but {actual} {token_count}"
        raise _make_error(source_name, record.name, record.line_number, scanner.position, problem)
    if scanner.at_end and token_count:
        _check_last_value(record, unverified_spans[-1])


def _check_last_value(record: TensorRecord, span: Span) -> None:
    """At the very end of a file, only a token of full width is certainly complete."""
    end, nbytes = span.offset + span.nbytes, min(_LAST_TOKEN_BYTES, span.nbytes)
    token = re.split(rb"[ \t\r]", span.source.read(end - nbytes, nbytes))[-1]
    if token and len(token.lower().removeprefix(b"0x")) < 2 * record.dtype.itemsize:
        problem = (
            f"the file ends in the short value {quote(token)}, so it may be truncated; "
            "if it is complete, add a final newline"
        )
        offset = end - len(token)
        raise _make_error(span.source.name, record.name, record.line_number, offset, problem)


def _describe_token(token: bytes) -> str:
    if b"\0\0" in token:
        return "zero bytes, as an interrupted copy leaves them"
    if re.fullmatch(_DECIMAL, token[:64]):
        return f"the decimal number {quote(token)}"
    return quote(token[:40])


def _make_error(
    source_name: str, tensor_name: str, line_number: int, offset: int, problem: str
) -> FormatError:
    return FormatError(
        f"{source_name}: tensor {quote(tensor_name)}, line {line_number}, byte {offset}: {problem}"
    )
