"""Keeps the memory of a server's process close to what it really uses. Only glibc needs this help."""

import ctypes
import os
import platform
from functools import cache

_M_ARENA_MAX = -8  # This is a parameter of `mallopt`, from glibc's malloc.h.


@cache
def _find_glibc() -> ctypes.CDLL | None:
    library, _version = platform.libc_ver()
    return ctypes.CDLL(None) if library == "glibc" else None


def use_single_heap() -> None:
    """Make all threads share one heap.

    By default, glibc gives every thread its own heap. The heaps of all the server's threads would then grow
    to the size of the largest request.
    """
    glibc = _find_glibc()
    if glibc and "MALLOC_ARENA_MAX" not in os.environ:
        glibc.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Give the free pages inside the heap back to the system. By itself, glibc only shortens the heap."""
    if glibc := _find_glibc():
        glibc.malloc_trim(0)
