"""Copies byte ranges out of memory-mapped files, without the risk of SIGBUS.

Reading a mapped page that was truncated away, or that a network file system cannot deliver, kills
the process. `process_vm_readv` makes the kernel do the copy and return an error instead. It also
gathers from many files in one call, without the GIL.
"""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_ssize_t, c_ulong, c_void_p

import numpy as np

_IOV_MAX = 1024
_MFD_CLOEXEC = 1
_MAP_FAILED = c_void_p(-1).value
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_void_p
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
_libc.munmap.argtypes = [c_void_p, c_size_t]
if _readv := getattr(_libc, "process_vm_readv", None):
    _readv.restype = c_ssize_t
    _readv.argtypes = [c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong]


class MemoryMap:
    """A read-only mapping of a whole file. Unlike `mmap.mmap`, it holds no file descriptor.

    Attributes:
        address: The start of the mapping, or None if the file cannot be mapped.
    """

    def __init__(self, path: str) -> None:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        self.address: int | None = None if address == _MAP_FAILED else address
        if self.address:
            weakref.finalize(self, _libc.munmap, address, size).atexit = False


def create_memory_file() -> int:
    """Returns the descriptor of a new in-memory file. Some Linux builds lack `os.memfd_create`."""
    if (descriptor := int(_libc.memfd_create(b"shard", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def gather_rows(addresses: np.ndarray, output: np.ndarray) -> bool:
    """Fills each row of the contiguous uint8 matrix `output` from the matching address.

    Returns:
        False if a page is unreadable, or if the system lacks or forbids the call.
    """
    if not _readv:
        return False
    for start in range(0, len(output), _IOV_MAX):
        rows = output[start : start + _IOV_MAX]
        vectors = np.empty((len(rows) + 1, 2), np.intp)  # The destination, then the sources.
        vectors[0] = rows.ctypes.data, rows.nbytes
        vectors[1:, 0], vectors[1:, 1] = addresses[start : start + _IOV_MAX], rows.shape[1]
        pointer = vectors.ctypes.data
        if _readv(os.getpid(), pointer, 1, pointer + vectors[0].nbytes, len(rows), 0) < rows.nbytes:
            return False
    return True
