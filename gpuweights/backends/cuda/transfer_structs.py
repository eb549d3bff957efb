"""The argument structs and constants of the loading kernels, on both back ends."""

from ...core.structs import define_struct
from ...transfer.records import MAX_SCATTER_AXES

# Moves `length` elements, which are those of a tensor from its `first` on, from offset `source` of
# a slot to their positions in the tensor at `target`. The axes are those of `Record.scatter`.
SCATTER = define_struct(
    "source target first length itemsize axes first_tile",
    sizes=f"{MAX_SCATTER_AXES}i8",
    strides=f"{MAX_SCATTER_AXES}i8",
)
SCATTER_TILE = 1024

# Hex text, `text` bytes into a slot. Types are indices into DEVICE_TYPES.
DEVICE_SEGMENT = define_struct("text nbytes length target stored_type target_type first_tile")
# A slot starts with a flag that the kernels set for invalid text or overflow, then its segments.
SLOT_BATCH = define_struct("slot segments tile_counts")
SLOT_HEADER = 16
