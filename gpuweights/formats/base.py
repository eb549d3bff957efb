"""The base classes of every format's reader and writer."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..core.array_types import HostArray
from ..core.dtypes import DType
from ..core.limits import Limits
from ..core.messages import quote
from ..errors import Error, FormatError, InternalError
from ..io.source import Source
from ..io.stream import Stream
from ..transfer.records import DecodeError, TensorRecord, TensorTable, tabulate_records

if TYPE_CHECKING:
    from ..core.tensor_info import TensorInfo
    from ..graph.ir import Graph
    from ..io.output import OutputStream

_BUG_ERRORS = (TypeError, AttributeError, LookupError, ZeroDivisionError)

type TensorDataProvider = Callable[
    [Sequence[TensorInfo]], Iterator[tuple[TensorInfo, Iterator[HostArray]]]
]
"""Takes tensors in the order that a writer stores them, and yields each with its values: flat,
contiguous chunks of its stored dtype, in C order."""


class ReaderOptions(NamedTuple):
    """The options that every reader receives."""

    limits: Limits
    thread_count: int
    random_access: bool = False
    """Records must stay valid and be readable in any order, even if the input is a pipe."""
    read_metadata: bool = False
    """Read the metadata, even if that needs bytes which the selected tensors do not."""
    layout: str = "oihw"
    """The axis order of MatConvNet's filters."""
    stop_after: str | None = None
    """The last layer whose tensors are needed."""
    outputs: frozenset[str] = frozenset()
    """If not empty, only the tensors that these layers depend on are needed."""
    external_data: Any = None
    """A model's data files: one source, or a mapping from location to source."""
    verify_checksum: bool = True
    """Verify a checksum even if it covers bytes that the selected tensors do not need."""


class LayerInfo(NamedTuple):
    """A row of a file's layer table."""

    name: str
    type: str
    details: str = ""


class TensorProvider(Protocol):
    """The tensors of an open file, as `Reader.import_graph` needs them."""

    @property
    def info(self) -> "Mapping[str, TensorInfo]":
        """The shape and dtype of each tensor, available without decoding it."""

    def __getitem__(self, name: str) -> HostArray: ...

    def __contains__(self, name: object) -> bool: ...

    def __iter__(self) -> Iterator[str]: ...

    def read(self, names: Iterable[str]) -> Mapping[str, HostArray]:
        """Decode the tensors `names` in one transfer."""


class Reader:
    """An open file of one format. Constructing a reader does not consume a stream.

    Attributes:
        source: the input. It is replaced by a temporary file if a stream has to be spooled.
        options: the caller's options.
        metadata: the data other than tensors; complete once `iter_records` is exhausted.
        layers: the file's layer table; complete once `iter_records` is exhausted.
    """

    format: str
    dialect: str | None = None
    is_text = False
    """The values are hex text, which a GPU can decode."""
    needs_seek = False
    """The records cannot be read sequentially, so a stream must be spooled."""
    applies_stop_after = False
    """`iter_records` sets this before its first record if it ends at `stop_after` by itself."""

    def __init__(self, source: Source | Stream, options: ReaderOptions) -> None:
        self.source = source
        self.options = options
        self.metadata: dict[str, Any] = {}
        self.layers: list[LayerInfo] = []

    @property
    def is_streaming(self) -> bool:
        """Whether each record expires when the next one is requested."""
        return isinstance(self.source, Stream)

    @property
    def seekable_source(self) -> Source:
        """The source, for a reader that sets `needs_seek` or is not streaming."""
        if isinstance(self.source, Stream):
            raise TypeError(f"{self.format} needs a seekable source")
        return self.source

    def iter_records(self) -> Generator[TensorRecord, None, None]:
        """Yield the tensors in file order. For a stream, this can be called only once.

        Raises:
            FormatError: the file is truncated or corrupt.
            DecodeError: a fast parser has failed; see `enable_fallback_parser`.
        """
        raise NotImplementedError

    def get_table(self) -> TensorTable | None:
        """Return the tensors of `iter_records` as columns, or None if the file has no such form."""
        return None

    def list_names(self) -> Sequence[str] | None:
        """Return the stored names of `iter_records` if a header lists them, and otherwise None."""
        return None

    def import_graph(self, tensors: TensorProvider) -> "Graph | None":
        """Return the file's graph, or None if it has none. Call it after `iter_records`."""
        return None

    def enable_fallback_parser(self, error: DecodeError) -> None:
        """Make `iter_records` use a more general parser, after `error` in a fast one.

        Raises:
            FormatError: the general parser was in use already. The message locates the error.
        """
        raise NotImplementedError

    def get_progress(self) -> tuple[int, int]:
        """Return the consumed bytes and the total bytes of a streaming reader."""
        return self.source.get_progress() if isinstance(self.source, Stream) else (0, 0)

    def check_unchanged(self) -> None:
        """Raise `FormatError` if an input file has been written to since it was opened."""
        if isinstance(self.source, Source):
            self.source.check_unchanged()

    def close(self) -> None:
        """Release every resource other than `source`."""

    def make_error(self, message: str) -> FormatError:
        """Return a `FormatError` with the source's name before `message`."""
        return FormatError(f"{self.source.name}: {message}")


class ScanningReader(Reader):
    """A reader whose table is built from its records, which are then not scanned again."""

    needs_seek = True
    _records: list[TensorRecord] | None = None
    _scan_error: Exception | None = None

    def scan_records(self) -> Iterator[TensorRecord]:
        """Parse the file. See `iter_records`."""
        raise NotImplementedError

    def get_table(self) -> TensorTable | None:
        self._records = records = []
        try:
            for record in self.scan_records():
                records.append(record)
        except Exception as error:  # It is deferred, since an earlier record may be invalid.
            self._scan_error = error
            return None
        return tabulate_records(records)

    def iter_records(self) -> Generator[TensorRecord, None, None]:
        yield from self.scan_records() if self._records is None else self._records
        if self._scan_error:
            raise self._scan_error


class Writer:
    """Writes one file of one format to `output`."""

    def __init__(self, output: "OutputStream") -> None:
        self.output = output

    def get_stored_dtype(self, dtype: DType) -> DType:
        """Return the dtype that `dtype` is stored as. The caller checks that no value changes."""
        raise NotImplementedError

    def write_tensors(
        self,
        tensors: "Sequence[TensorInfo]",
        get_data: TensorDataProvider,
        metadata: Mapping[str, str],
    ) -> None:
        """Write the complete file.

        Args:
            tensors: the name, shape and stored dtype of each tensor.
            get_data: supplies the values.
            metadata: strings for the header, if the format supports them.

        Raises:
            FormatError: the format cannot represent a name.
        """
        raise NotImplementedError


@contextlib.contextmanager
def translate_parse_errors(
    error_types: tuple[type[Exception], ...], context: str
) -> Iterator[None]:
    """Translate the exceptions of a library that parses a file.

    Args:
        error_types: the exceptions with which the library reports corrupt data.
        context: the start of the message: the source's name, a colon, and a description.

    Raises:
        FormatError: the block raised one of `error_types`.
        InternalError: it is an error such as `TypeError`, and gpuweights' own code raised it.
    """
    try:
        yield
    except Error:
        raise
    except error_types as error:
        if isinstance(error, _BUG_ERRORS) and _is_raised_in_package(error):
            raise InternalError.from_exception(context.partition(": ")[0], error) from error
        raise FormatError(f"{context}: {quote(str(error))}") from error


def _is_raised_in_package(error: Exception) -> bool:
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    module_name = traceback.tb_frame.f_globals.get("__name__", "") if traceback else ""
    return bool(module_name.startswith("gpuweights."))
