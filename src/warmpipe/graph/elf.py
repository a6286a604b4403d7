"""Reads the headers of a 64-bit, little-endian library."""

import struct

_PROGRAM_HEADERS = struct.Struct("<32xQ14xHH")
_KIND_AND_FLAGS = struct.Struct("<II")
_GNU_STACK = 0x6474E551
_EXECUTABLE = 1


def without_executable_stack(library: bytes) -> bytes:
    """The library, less any request for an executable stack, which no graph needs.

    glibc refuses that since 2.41, and before it made every thread's stack executable.
    """
    try:
        start, size, count = _PROGRAM_HEADERS.unpack_from(library)
        for at in (start + size * index for index in range(count)):
            kind, flags = _KIND_AND_FLAGS.unpack_from(library, at)
            if kind == _GNU_STACK and flags & _EXECUTABLE:
                cleared = _KIND_AND_FLAGS.pack(kind, flags & ~_EXECUTABLE)
                return library[:at] + cleared + library[at + len(cleared) :]
    except (struct.error, OverflowError):
        pass  # The loader will say what is wrong with it.
    return library
