"""A shared library made without a compiler: no code, just one symbol for an address in this process."""

import ctypes
import os
import struct
import sys

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 3, 1, 2, 0x6474E551
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_READ_WRITE, _GLOBAL_FUNCTION, _SHN_ABS = 6, 0x12, 0xFFF1
_LARGEST_PAGE = 0x10000


def library_exporting(symbol: str, address: int) -> str:
    """The path of a library in which `symbol` is `address`. Raises `OSError` where that can't be had.

    The file lives in memory and its path goes through /proc/self, so it needs no writable folder, serves
    forked children, and can't hand the address to a process in which it means nothing.
    """
    if sys.platform != "linux":
        raise OSError(f"it needs Linux, and this is {sys.platform}")
    with open("/proc/self/exe", "rb") as program:
        image = _image(program.read(_HEADER.size), symbol, address)
    descriptor = _memory_file()
    try:
        os.write(descriptor, image)
        # The loader knows libraries by path, and another may have been loaded from this descriptor before.
        path = f"/proc/self/fd/./{descriptor}"
        found = getattr(ctypes.CDLL(path), symbol, None)
        if found is None or ctypes.cast(found, ctypes.c_void_p).value != address:
            raise OSError("it needs the loader of glibc 2.28 or later")
    except OSError:
        os.close(descriptor)
        raise
    return path


def _memory_file() -> int:
    # Through libc, because some builds of Python (conda's among them) lack os.memfd_create.
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    descriptor = create(b"rtkernels-onnxruntime", 1) if create else -1  # 1: close on exec
    if descriptor < 0:
        raise OSError(f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _image(program_header: bytes, symbol: str, address: int) -> bytes:
    """The library, for the same machine as the program whose ELF header is given."""
    identity, _, machine, _, _, _, _, flags, *_ = _HEADER.unpack(program_header)
    if identity[:6] != b"\x7fELF\x02\x01":
        raise OSError("it needs a 64-bit little-endian machine")

    symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
    hashes = struct.pack("<5I", 1, 2, 1, 0, 0)  # one bucket, which leads to symbol 1
    strings = b"\0" + symbol.encode() + b"\0"
    dynamic_at, dynamic_size = _HEADER.size + 3 * _SEGMENT.size, 6 * 16
    symbols_at = dynamic_at + dynamic_size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    size = strings_at + len(strings)

    def segment(kind: int, at: int, length: int, alignment: int) -> bytes:
        return _SEGMENT.pack(kind, _READ_WRITE, at, at, at, length, length, alignment)

    entries = {
        _DT_HASH: hashes_at,
        _DT_STRTAB: strings_at,
        _DT_SYMTAB: symbols_at,
        _DT_STRSZ: len(strings),
        _DT_SYMENT: _SYMBOL.size,
        0: 0,
    }
    layout = (0, _HEADER.size, 0, flags, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    return b"".join(
        [
            _HEADER.pack(identity, _ET_DYN, machine, 1, *layout),
            segment(_PT_LOAD, 0, size, _LARGEST_PAGE),
            segment(_PT_DYNAMIC, dynamic_at, dynamic_size, 8),
            segment(_PT_GNU_STACK, 0, 0, 16),  # without it, the loader asks for an executable stack
            *(struct.pack("<QQ", *entry) for entry in entries.items()),
            symbols,
            hashes,
            strings,
        ]
    )
