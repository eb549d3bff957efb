"""Links a kernel's object code into executable memory.

Loading LLVM for that takes 20 ms and 40 MiB, which is more than a small network needs in total. So
if all relocations are absolute 64-bit addresses, as on x86-64, they are applied here.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

from ..core.host_memory import get_libc
from ..errors import DeviceError
from .target import create_target_machine

_FILE_HEADER = struct.Struct("<18xH20xQ12xH")  # e_machine, e_shoff, e_shnum
_SECTION_HEADER = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IxxHQ8x")  # st_name, st_shndx, st_value
_RELOCATION = struct.Struct("<QIIq")  # r_offset, type, symbol index, r_addend
_ELF64_LITTLE_ENDIAN = b"\x7fELF\2\1"
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_RELA = 1, 2, 4
_SHF_WRITE, _SHF_ALLOC = 1, 2
_EM_X86_64 = 62
_R_X86_64_64 = 1
_PROT_READ_EXEC = mmap.PROT_READ | mmap.PROT_EXEC
_MFD_CLOEXEC = 1
_MAP_FAILED = ctypes.c_void_p(-1).value
_mappings: list[mmap.mmap] = []  # Never freed, since a thread may be inside a kernel at exit.


def require_jit() -> None:
    """Raise `DeviceError` if LLVM's JIT, which Numba starts on import, cannot run code here."""
    from llvmlite import binding as llvm

    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise DeviceError(
            "cannot compile or link a CPU kernel: this process may not make memory executable "
            f"({os.strerror(error.errno or 0)}), as under systemd's MemoryDenyWriteExecute or "
            "PR_SET_MDWE. On x86-64, cached kernels still run: fill the cache with `gpuweights "
            "devices --warm` outside the restriction, with the same GPUWEIGHTS_CACHE_DIR"
        ) from error


def link_object(object_code: bytes, symbol: str) -> int:
    """Load `object_code` and return the address of the function `symbol`.

    Raises:
        DeviceError: The process may not make memory executable.
    """
    return _link_without_llvm(object_code, symbol) or _link_with_llvm(object_code, symbol)


def _link_without_llvm(code: bytes, symbol: str) -> int:
    """Return 0 if `code` needs an unsupported feature, or if it cannot be mapped."""
    machine, table_offset, section_count = _FILE_HEADER.unpack_from(code)
    if not code.startswith(_ELF64_LITTLE_ENDIAN) or machine != _EM_X86_64:
        return 0
    sections = [
        _SECTION_HEADER.unpack_from(code, table_offset + index * _SECTION_HEADER.size)
        for index in range(section_count)
    ]
    image, section_offsets = bytearray(), {}
    for index, (section_type, flags, offset, size, _, _, alignment) in enumerate(sections):
        if flags & _SHF_WRITE:
            return 0
        if flags & _SHF_ALLOC and section_type == _SHT_PROGBITS:  # This omits the unwind tables.
            image += bytes(-len(image) % max(alignment, 1))
            section_offsets[index] = len(image)
            image += code[offset : offset + size]

    relocations = []
    for section_type, _, offset, size, _, target_section, _ in sections:
        if section_type == _SHT_RELA and target_section in section_offsets:
            entries = _RELOCATION.iter_unpack(code[offset : offset + size])
            for position, relocation_type, symbol_index, addend in entries:
                if relocation_type != _R_X86_64_64:
                    return 0
                image_offset = section_offsets[target_section] + position
                relocations.append((image_offset, symbol_index, addend))

    _, _, offset, size, string_section, _, _ = next(s for s in sections if s[0] == _SHT_SYMTAB)
    _, _, strings_offset, *_ = sections[string_section]
    symbols = []  # The name, the address if it is external, and otherwise the offset in `image`.
    for name_offset, section, value in _SYMBOL.iter_unpack(code[offset : offset + size]):
        name_start = strings_offset + name_offset
        name = code[name_start : code.index(b"\0", name_start)].decode()
        external_address = _resolve_system_symbol(name) if name and not section else 0
        symbols.append((name, external_address, section_offsets.get(section, 0) + value))

    def apply_relocations(base_address: int) -> bytearray:
        for image_offset, symbol_index, addend in relocations:
            _, external_address, symbol_offset = symbols[symbol_index]
            address = external_address or base_address + symbol_offset
            struct.pack_into("<Q", image, image_offset, address + addend)
        return image

    entry_offset: int = next(offset for name, _, offset in symbols if name == symbol)
    for map_image in (_map_anonymous, _map_memory_file):
        if base_address := map_image(len(image), apply_relocations):
            return base_address + entry_offset
    return 0


def _map_anonymous(nbytes: int, relocate: Callable[[int], bytearray]) -> int:
    """Write `relocate(address)` to new pages and make them executable. Returns `address`, or 0."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    memory[:] = relocate(address)
    if get_libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _PROT_READ_EXEC):
        return 0
    _mappings.append(memory)
    return address


def _map_memory_file(nbytes: int, relocate: Callable[[int], bytearray]) -> int:
    """As `_map_anonymous`, with a mapping that is never writable, which PR_SET_MDWE permits."""
    # Python's mmap does not give the address of a read-only mapping.
    argument_types = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    map_file = ctypes.CFUNCTYPE(ctypes.c_void_p, *argument_types)(("mmap", get_libc()))
    # Some builds of Python lack os.memfd_create.
    if (descriptor := get_libc().memfd_create(b"gpuweights", _MFD_CLOEXEC)) < 0:
        return 0
    with open(descriptor, "wb") as file:
        address: int = map_file(None, nbytes, _PROT_READ_EXEC, mmap.MAP_SHARED, descriptor, 0)
        if address == _MAP_FAILED:
            return 0
        file.write(relocate(address))
    return address


def _resolve_system_symbol(name: str) -> int | None:
    """Look `name` up in libc, then in libm, which NumPy may have loaded with RTLD_LOCAL."""
    library = get_libc() if hasattr(get_libc(), name) else ctypes.CDLL("libm.so.6")
    return ctypes.cast(library[name], ctypes.c_void_p).value


@cache
def _get_llvm_engine() -> Any:
    from llvmlite import binding as llvm

    require_jit()  # LLVM ignores a failure to protect its pages, and the first call would crash.
    machine = create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.close = lambda: None  # As with `_mappings`, its code must outlive the interpreter.
    return engine


def _link_with_llvm(code: bytes, symbol: str) -> int:
    from llvmlite import binding as llvm

    _get_llvm_engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _get_llvm_engine().finalize_object()
    return int(_get_llvm_engine().get_function_address(symbol))
