"""Tells whether a file's stamp can be relied on, which depends on who has the file open, and where it lies.

Times move when a `write` begins, and when a clean page of a shared mapping is first written to. So they miss
the rest of a long `write`, and further writes to a page that is still dirty. A file system in memory never
cleans a page, and does not even notice the first write to one that the mapping has read.
"""

import ctypes
import errno
import fcntl
import os
import signal
import struct
import sys
from contextlib import suppress

# The values of `f_type` in statfs(2).
_IN_MEMORY = {0x01021994, 0x858458F6, 0x958458F6}  # tmpfs, ramfs, hugetlbfs
_ON_DISK = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1}  # ext4, XFS, Btrfs, F2FS, ZFS
_OVERLAY = 0x794C7630

_FS_IOC_FIEMAP = 0xC020660B
_FIEMAP_WITH_SYNC = struct.pack("QQIIII", 0, 2**64 - 1, 1, 0, 0, 0)  # all of the file, FIEMAP_FLAG_SYNC

_libc = ctypes.CDLL(None)


def is_in_memory(descriptor: int) -> bool:
    """Whether the file can change at any time without a change of its stamp."""
    return _file_system(descriptor) in _IN_MEMORY


def has_writer(descriptor: int) -> bool | None:
    """Whether a process has the file open or mapped for writing. None if the system does not tell.

    The kernel refuses a read lease on such a file. Only the file's owner, or a holder of CAP_LEASE, may ask.
    """
    kind = _file_system(descriptor)
    if kind not in {*_IN_MEMORY, *_ON_DISK, _OVERLAY}:  # NFS and SMB refuse leases for other reasons too
        return None
    try:
        # A writer that comes during the lease has us signalled, by default with the fatal SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    return None if kind == _OVERLAY else False  # an overlay overlooks a mapping whose descriptor is closed


def make_stamp_reliable(descriptor: int) -> bool:
    """See to it that any later write moves the file's times. Returns False if that cannot be done."""
    if is_in_memory(descriptor):
        return False
    if (is_written := has_writer(descriptor)) is not None:
        return not is_written
    try:
        _clean_pages(descriptor)
    except OSError as error:
        return error.errno in (errno.EINVAL, errno.EROFS)  # a file system that cannot be written
    return True


def _clean_pages(descriptor: int) -> None:
    """FIEMAP writes the dirty pages out as fsync does, but waits for no journal: ten times as fast."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, _FIEMAP_WITH_SYNC)
            return
    os.fsync(descriptor)


def _file_system(descriptor: int) -> int | None:
    status = (ctypes.c_ulong * 32)()  # room for a `struct statfs`, whose first field is the type
    return status[0] if sys.platform == "linux" and _libc.fstatfs(descriptor, status) == 0 else None
