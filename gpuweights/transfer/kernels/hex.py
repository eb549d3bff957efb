"""Decodes, encodes and indexes hex text. CUDA equivalents: `kernels/decode/hex_*.cu`.

Each decoder takes `(text, nbytes, target, length)`, validates every byte, and returns nonzero
unless the text is exactly `length` values. A separator is a space, a tab or a carriage return.
"""

from collections.abc import Callable, Iterable

from ...jit.intrinsics import (
    as_uint8_pointer,
    as_uint16_pointer,
    jit_function,
    make_stack_allocator,
    make_struct_cast,
    memcpy,
)
from ...jit.simd import (
    U8,
    U16,
    U32,
    U64,
    Vector,
    concatenate,
    get_uint_type,
    load,
    simd_function,
    store,
)
from ..records import HEX_STRIDE
from ..structs import LINE_FRAGMENT, TEXT_BLOCK_BYTES, TEXT_BLOCK_SLACK, TEXT_RANGE
from .segments import read_bytes

_BLOCK_VALUES = 8  # The digits of this many values fill one 64-byte vector.
_BLOCK_BYTES = _BLOCK_VALUES * HEX_STRIDE
_ASCII_ZEROS = 0x3030303030303030
_WINDOW_BYTES = 8192  # All the tokens of a window are located before any is converted.
_SPACE, _TAB, _CR, _LF = b" \t\r\n"
# The digit pairs are big-endian, and memory is little-endian.
_LITTLE_ENDIAN = (6, 7, 4, 5, 2, 3, 0, 1)
_FRAGMENT_BYTES = LINE_FRAGMENT.itemsize

_as_text_range = make_struct_cast(TEXT_RANGE)
_as_fragment = make_struct_cast(LINE_FRAGMENT)
_allocate_text_block = make_stack_allocator(_BLOCK_BYTES)
_allocate_word_block = make_stack_allocator(4 * _BLOCK_VALUES)
_allocate_token_starts = make_stack_allocator(2 * (_WINDOW_BYTES // 2 + 2 * _BLOCK_VALUES))


def _get_digit_order(starts: Iterable[int]) -> list[int]:
    """Return the offsets of all high digits, then all low digits, of the values at `starts`."""
    pairs = [start + digit for start in starts for digit in _LITTLE_ENDIAN[::2]]
    return pairs + [offset + 1 for offset in pairs]


def _parse_digits(digits: Vector) -> tuple[Vector, Vector]:
    """Return the values of `digits` in `_get_digit_order`, and a bit mask of the invalid ones."""
    decimal = digits - ord("0")
    letter = (digits | 0x20) - ord("a")
    nibbles = (decimal < 10).select(decimal, letter + 10).bitcast(U32)
    high, low = (nibbles.shuffle(range(half, half + _BLOCK_VALUES)) for half in (0, _BLOCK_VALUES))
    return (high << 4) | low, (~((decimal < 10) | (letter < 6))).to_bitmask()


@simd_function
def _decode_block(text: Vector, target: Vector) -> Vector:
    # Two overlapping loads cover the block's 72 bytes without reading past them.
    low, high = load(text, U8, 64), load(text + 8, U8, 64)

    def gather(offsets: list[int]) -> Vector:
        return low.shuffle((offset if offset < 64 else offset + 56 for offset in offsets), high)

    starts = range(0, _BLOCK_BYTES, HEX_STRIDE)
    words, invalid = _parse_digits(gather(_get_digit_order(start + 1 for start in starts)))
    store(target, words)
    separators = gather(list(starts))
    return invalid | (~(separators.equals(_SPACE) | separators.equals(_TAB))).to_bitmask()


def decode_fixed() -> Callable[..., int]:
    """Build the decoder of values that are one space or tab and then eight digits."""

    def kernel(text: int, nbytes: int, target: int, length: int) -> int:
        invalid = 0
        aligned_count = length - length % _BLOCK_VALUES
        for index in range(0, aligned_count, _BLOCK_VALUES):
            invalid |= _decode_block(text + index * HEX_STRIDE, target + 4 * index)
        if aligned_count < length:
            # The remaining values are decoded from a copy that is padded by repeating the last.
            block, words = _allocate_text_block(), _allocate_word_block()
            for index in range(_BLOCK_VALUES):
                value_text = text + min(aligned_count + index, length - 1) * HEX_STRIDE
                memcpy(block + index * HEX_STRIDE, value_text, HEX_STRIDE)
            invalid |= _decode_block(block, words)
            memcpy(target + 4 * aligned_count, words, 4 * (length - aligned_count))
        return invalid

    return kernel


def _is_separator(chars: Vector) -> Vector:
    return chars.equals(_SPACE) | chars.equals(_TAB) | chars.equals(_CR)


@simd_function
def _load_token_mask(text: Vector) -> Vector:
    """Return a bit for each of the 64 bytes at `text`, set unless it is a separator."""
    return (~_is_separator(load(text, U8, 64))).to_bitmask()


@simd_function
def _append_positions(target: Vector, bits: Vector, position: Vector) -> Vector:
    """Store 8 positions: those of the lowest set `bits`, and garbage if fewer are set.

    Returns the remaining bits. Storing a fixed number and advancing by the actual count avoids an
    unpredictable branch per token.
    """
    for index in range(8):
        store(target + 2 * index, (position + bits.count_trailing_zeros()).to_integer_width(U16))
        bits = bits & (bits - 1)
    return bits


@simd_function
def _count_ones(bits: Vector) -> Vector:
    return bits.count_ones()


@jit_function
def _find_token_starts(text: int, nbytes: int, carry: int, starts: int) -> tuple[int, int]:
    """Store the uint16 offset of each token at `starts`. Return their count and the new `carry`.

    `carry` is 1 if the preceding byte is part of a token.
    """
    token_count = 0
    for position in range(0, nbytes, 64):
        token_mask = _load_token_mask(text + position)
        bits = token_mask & ~(token_mask << 1 | carry)
        carry = token_mask >> 63 & 1
        output = starts + 2 * token_count
        token_count += _count_ones(bits)
        while bits:
            bits = _append_positions(output, bits, position)
            output += 16
    return token_count, carry


def decode_tokens(itemsize: int) -> Callable[..., int]:
    """Build the decoder of variable-width tokens into elements of `itemsize` bytes.

    `TEXT_PADDING` separators must follow the text.
    """

    @simd_function
    def decode_block(text: Vector, starts: Vector, target: Vector) -> Vector:
        # Each token gets a 64-bit lane in `low` for its first 8 bytes, and in `high` for the next.
        offsets = (
            load(starts + 2 * index, U16).to_integer_width(U64) for index in range(_BLOCK_VALUES)
        )
        pairs = concatenate([load(text + offset, U64, 2) for offset in offsets])
        low, high = (pairs.shuffle(range(half, 2 * _BLOCK_VALUES, 2)) for half in (0, 1))
        has_prefix = ((low & 0xFFFF) | 0x2000).equals(int.from_bytes(b"0x", "little"))
        low, high = (
            has_prefix.select((low >> 16) | (high << 48), low),
            has_prefix.select(high >> 16, high),
        )

        chars = low.bitcast(U8)
        digit_bits = (
            _is_separator(chars).select(chars.coerce(1), 0).bitcast(U64).count_trailing_zeros()
        )
        is_too_long = digit_bits.equals(64) & ~_is_separator(high & 0xFF)
        has_invalid_width = is_too_long | (digit_bits - 8 >= 16 * itemsize)
        # The shift drops what follows the token, and inserts leading zeros.
        padded = ((low ^ _ASCII_ZEROS) << ((low.coerce(64) - digit_bits) & 63)) ^ _ASCII_ZEROS

        words, invalid = _parse_digits(
            padded.bitcast(U8).shuffle(_get_digit_order(range(0, 8 * _BLOCK_VALUES, 8)))
        )
        store(target, words.to_integer_width(get_uint_type(8 * itemsize)))
        return invalid | has_invalid_width.to_bitmask()

    def kernel(text: int, nbytes: int, target: int, length: int) -> int:
        starts, tail = _allocate_token_starts(), _allocate_word_block()
        invalid = carry = 0
        for window in range(text, text + nbytes, _WINDOW_BYTES):
            count, carry = _find_token_starts(
                window, min(text + nbytes - window, _WINDOW_BYTES), carry, starts
            )
            if count > length:
                return 1
            aligned_count = count - count % _BLOCK_VALUES
            for index in range(0, aligned_count, _BLOCK_VALUES):
                invalid |= decode_block(window, starts + 2 * index, target + index * itemsize)
            if aligned_count < count:
                for index in range(count, count + _BLOCK_VALUES):
                    as_uint16_pointer(starts)[index] = as_uint16_pointer(starts)[aligned_count]
                invalid |= decode_block(window, starts + 2 * aligned_count, tail)
                memcpy(target + aligned_count * itemsize, tail, (count - aligned_count) * itemsize)
            target += count * itemsize
            length -= count
        return invalid | length

    return kernel


@simd_function
def _load_equality_mask(text: Vector, byte: Vector) -> Vector:
    return load(text, U8, 64).equals(byte.to_integer_width(U8).broadcast(64)).to_bitmask()


@jit_function
def _scan_line(text: int, nbytes: int, newline: int) -> tuple[int, int]:
    """Return the count of tokens before the first `newline` byte, and its index or `nbytes`."""
    token_count = carry = 0
    tail = _allocate_text_block()
    for position in range(0, nbytes, 64):
        block, valid_mask = text + position, -1
        if nbytes - position < 64:
            memcpy(tail, block, nbytes - position)
            block, valid_mask = tail, ~(-1 << nbytes - position)
        token_mask, newline_mask = (
            _load_token_mask(block) & valid_mask,
            _load_equality_mask(block, newline) & valid_mask,
        )
        starts = token_mask & ~(token_mask << 1 | carry)
        if newline_mask:
            line_mask = (newline_mask - 1) & ~newline_mask
            return token_count + _count_ones(starts & line_mask), position + _count_ones(line_mask)
        token_count += _count_ones(starts)
        carry = token_mask >> 63 & 1
    return token_count, nbytes


def count_tokens() -> Callable[..., int]:
    """Build the kernel that counts the tokens before the first `newline` byte.

    It returns twice the count, plus 1 if the text contains that byte.
    """

    def kernel(text: int, nbytes: int, newline: int, unused: int) -> int:
        token_count, end = _scan_line(text, nbytes, newline)
        return int(2 * token_count + (1 if end < nbytes else 0))

    return kernel


@jit_function
def _find_block_boundary(text: int, start: int, nbytes: int) -> int:
    """Return the index of the first whitespace from `start`, or `nbytes`; -1 beyond the slack."""
    for index in range(start, start + TEXT_BLOCK_SLACK):
        if index >= nbytes:
            return nbytes
        if as_uint8_pointer(text)[index] in (_SPACE, _TAB, _CR, _LF):
            return index
    return -1


def split_lines() -> Callable[..., int]:
    """Build the kernel that writes the LINE_FRAGMENTs of the TEXT_RANGE at `arguments`.

    It returns their count; or -1 if that exceeds `capacity`, a read fails or a token is too long.
    """

    def kernel(arguments: int, fragments: int, capacity: int, scratch: int) -> int:
        text_range = _as_text_range(arguments)
        count = 0
        for offset in range(text_range.start, text_range.stop, TEXT_BLOCK_BYTES):
            nbytes = min(TEXT_BLOCK_BYTES + TEXT_BLOCK_SLACK, text_range.size - offset)
            text = scratch if text_range.fd >= 0 else text_range.base + offset
            if text_range.fd >= 0 and not read_bytes(
                text_range.fd, text_range.base + offset, nbytes, text
            ):
                return -1
            start = 0 if offset == text_range.body_offset else _find_block_boundary(text, 0, nbytes)
            stop = _find_block_boundary(text, TEXT_BLOCK_BYTES, nbytes)
            if start < 0 or stop < 0:
                return -1
            while start < stop:
                if count == capacity:
                    return -1
                token_count, length = _scan_line(text + start, stop - start, _LF)
                fragment = _as_fragment(fragments + count * _FRAGMENT_BYTES)
                fragment.offset = offset + start
                fragment.nbytes = length
                fragment.token_count = token_count
                fragment.ends_line = 1 if start + length < stop else 0
                start += length + 1
                count += 1
        return count

    return kernel


@simd_function
def _encode_block(words: Vector, text: Vector) -> None:
    pairs = load(words, U8, 4 * _BLOCK_VALUES).to_integer_width(U16)
    nibbles = ((pairs >> 4) | ((pairs & 15) << 8)).bitcast(U8)
    digits = nibbles + (nibbles < 10).select(nibbles.coerce(ord("0")), ord("a") - 10)
    # Index 64 is the first lane of the second vector: a space.
    order = []
    for value in range(_BLOCK_VALUES):
        order += [64, *(8 * value + digit for digit in _LITTLE_ENDIAN)]
    store(text, digits.shuffle(order[:64], digits.coerce(_SPACE)))
    store(text + 64, digits.shuffle(order[64:]))


def encode_fixed() -> Callable[..., int]:
    """Build the kernel that writes a space and eight lowercase digits for each 32-bit word."""

    def kernel(words: int, length: int, text: int, unused: int) -> int:
        aligned_count = length - length % _BLOCK_VALUES
        for index in range(0, aligned_count, _BLOCK_VALUES):
            _encode_block(words + 4 * index, text + index * HEX_STRIDE)
        if aligned_count < length:
            block, tail = _allocate_text_block(), _allocate_word_block()
            memcpy(tail, words + 4 * aligned_count, 4 * (length - aligned_count))
            _encode_block(tail, block)
            memcpy(text + aligned_count * HEX_STRIDE, block, (length - aligned_count) * HEX_STRIDE)
        return 0

    return kernel
