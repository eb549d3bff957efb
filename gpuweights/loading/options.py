"""The validated arguments of `load` and `open`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..backends.factory import resolve_device
from ..core.limits import Limits, resolve_limits
from ..core.threads import resolve_thread_count
from ..formats.base import Reader, ReaderOptions
from ..formats.registry import open_reader
from .selection import Selection

ROUTES = ("auto", "device", "host")


class LoadOptions:
    """Validates the arguments of `load`, which documents them, and resolves their defaults.

    Args:
        selection: the `names`, `until`, `dtype` and `arch` arguments; by default, every tensor.
        layers: if given, a reader may skip the tensors that these layers do not depend on.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: an argument has an invalid value.
        DeviceError: an explicit CUDA device is unavailable.
    """

    def __init__(
        self,
        selection: Selection | None = None,
        *,
        weights: Any = None,
        device: str = "cpu",
        verify_checksum: bool = True,
        layout: str = "oihw",
        copy: bool = True,
        route: str = "auto",
        threads: int | None = None,
        limits: Limits | None = None,
        layers: Iterable[str] = (),
    ) -> None:
        if layout not in ("oihw", "hwio"):
            raise ValueError(f"layout must be 'oihw' or 'hwio', not {layout!r}")
        if not isinstance(verify_checksum, (bool, np.bool_)):
            raise TypeError(f"verify_checksum must be True or False, not {verify_checksum!r}")
        if route not in ROUTES:
            raise ValueError(f"route must be one of {', '.join(ROUTES)}, not {route!r}")
        self.selection = selection or Selection()
        self.verify_checksum = bool(verify_checksum)
        self.allows_views = not copy
        self.decode_location = route
        self.thread_count = resolve_thread_count(threads)
        self.limits = resolve_limits(limits)
        self.device = resolve_device(device)
        self._external_data = weights
        self._layout = layout
        self._outputs = frozenset(layers)

    def open_reader(
        self, source: Any, *, random_access: bool = False, read_metadata: bool = False
    ) -> AbstractContextManager[Reader]:
        """Open `source` with these options. `ReaderOptions` describes the two flags."""
        reader_options = ReaderOptions(
            limits=self.limits,
            thread_count=self.thread_count,
            random_access=random_access,
            read_metadata=read_metadata,
            layout=self._layout,
            stop_after=self.selection.stop_after,
            outputs=self._outputs,
            external_data=self._external_data,
            verify_checksum=self.verify_checksum,
        )
        return open_reader(source, reader_options)
