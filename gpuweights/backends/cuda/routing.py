"""Selects whether the host or the device decodes text."""

from ...core.messages import format_count
from ...transfer.records import Encoding

_ONE_COPY_BYTES = 4 << 20
# GB/s of text that one core reads and decodes into a slot, measured on Zen 3.
_CORE_RATES = {Encoding.HEX_FIXED: 4.7, Encoding.HEX_TOKENS: 1.9}
# GB/s through pinned slots, by compute capability. PCIe 5 was measured on an H100, and each earlier
# generation has half the bandwidth of the next.
_LINK_RATES = ((90, 50), (80, 25), (0, 12.5))


def select_route(
    route: str, *, encoding: Encoding, nbytes: int | None, threads: int, capability: int
) -> tuple[str, str]:
    """Return the route and the reason for it. `nbytes` is None for a stream."""
    if encoding is Encoding.RAW:
        return "host", "the data is binary, and needs no decoding"
    if route != "auto":
        return route, "as asked"
    if nbytes is None:
        return "host", "a stream arrives more slowly than the CPU decodes it"
    if nbytes <= _ONE_COPY_BYTES:
        return "host", "the result is small enough to send as one copy"
    link_rate = next(rate for min_capability, rate in _LINK_RATES if capability >= min_capability)
    threads_text = format_count(threads, "thread")
    if threads * _CORE_RATES[encoding] > link_rate:
        return "host", f"{threads_text} can decode text faster than the link could carry it"
    return "device", f"the link can carry text faster than {threads_text} could decode it"
