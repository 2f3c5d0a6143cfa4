"""Ways to change a file that its times may not show."""

import ctypes
import mmap
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from ingest.storage.stamps import opened
from ingest.storage.writers import is_in_memory


def lies_in_memory(path):
    with opened(str(path)) as descriptor:
        return is_in_memory(descriptor)


@pytest.fixture
def in_memory():
    """A folder on tmpfs."""
    if not os.path.isdir("/dev/shm") or not lies_in_memory("/dev/shm"):
        pytest.skip("needs tmpfs at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture(params=["tmp_path", "in_memory"])
def anywhere(request):
    """A folder on a disk, and one on tmpfs."""
    return request.getfixturevalue(request.param)


@contextmanager
def mapped(path):
    """The file's bytes, to write to. As C programs do, it keeps no descriptor open."""
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(os.path.getsize(path))
    libc.mmap.restype = ctypes.c_void_p
    with open(path, "r+b") as file:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(None, size, access, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
    try:
        yield (ctypes.c_ubyte * size.value).from_address(address)
    finally:
        libc.munmap(ctypes.c_void_p(address), size)
