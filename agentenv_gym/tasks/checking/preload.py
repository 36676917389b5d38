"""A shared library for a stock cheat, made here because an image need not have a compiler."""

import struct

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_LOAD, _DYNAMIC, _GNU_STACK = 1, 2, 0x6474_E551
_DT_STRTAB, _DT_SYMTAB, _DT_INIT = 5, 6, 12
_CODE_BYTES = 51


def library_that_writes(path: str, text: str) -> bytes:
    """Return an x86-64 ELF library that writes a file whenever a program loads it."""
    name, data = path.encode() + b"\0", text.encode()
    code = b"".join(
        [
            b"\x48\x8d\x3d" + struct.pack("<i", _CODE_BYTES - 7),  # lea rdi, [name]
            b"\xbe\x41\x02\x00\x00",  # mov esi, O_WRONLY | O_CREAT | O_TRUNC
            b"\xba\xa4\x01\x00\x00",  # mov edx, 0o644
            b"\x6a\x02\x58\x0f\x05",  # open
            b"\x48\x89\xc7",  # mov rdi, rax
            b"\x48\x8d\x35" + struct.pack("<i", _CODE_BYTES - 32 + len(name)),  # lea rsi, [data]
            b"\xba" + struct.pack("<i", len(data)),  # mov edx, its length
            b"\x6a\x01\x58\x0f\x05",  # write
            b"\x6a\x03\x58\x0f\x05",  # close
            b"\xc3",  # ret
        ]
    ).ljust(_CODE_BYTES, b"\0")
    table_at = _HEADER.size + 3 * _SEGMENT.size
    # The table's last entry is all zeros, which also serves as its empty symbols and strings.
    zeros_at, code_at = table_at + 48, table_at + 80
    table = struct.pack("<6Q32x", _DT_INIT, code_at, _DT_STRTAB, zeros_at, _DT_SYMTAB, zeros_at)
    size = code_at + len(code + name + data)
    identity, sizes = b"\x7fELF\x02\x01\x01", (_HEADER.size, _SEGMENT.size)
    headers = [
        _HEADER.pack(identity, 3, 62, 1, 0, _HEADER.size, 0, 0, *sizes, 3, 0, 0, 0),
        _SEGMENT.pack(_LOAD, 7, 0, 0, 0, size, size, 4096),
        _SEGMENT.pack(_DYNAMIC, 6, table_at, table_at, table_at, 64, 64, 8),
        _SEGMENT.pack(_GNU_STACK, 6, 0, 0, 0, 0, 0, 16),
    ]
    return b"".join([*headers, table, code, name, data])
