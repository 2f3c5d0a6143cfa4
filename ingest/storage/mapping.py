"""Maps files without keeping them open: Python's own `mmap` holds a descriptor for as long as it lives."""

import ctypes
import mmap
import os

import numpy as np

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs

_map = ctypes.CDLL(None, use_errno=True).mmap
_map.restype = ctypes.c_void_p
_map.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long


def map_file(descriptor: int, length: int) -> mmap.mmap:
    """The start of a file, read-only. It takes the place of an anonymous mapping, which Python unmaps."""
    mapping = mmap.mmap(-1, length, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    if _map(address, length, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return mapping
