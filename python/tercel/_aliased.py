"""Memory that lies at two addresses."""

import ctypes
import mmap
import os
import sys
import uuid
import weakref
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p

if sys.platform == "win32":

    class AliasedMemory:
        def __init__(self, size: int) -> None:
            name = f"tercel-{uuid.uuid4()}"
            self._views = [mmap.mmap(-1, size, tagname=name) for _ in range(2)]
            self.address, self.alias = (ctypes.addressof(ctypes.c_char.from_buffer(view)) for view in self._views)

        def separate(self) -> None:
            """Windows has no fork."""

else:
    _REMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
    _libc = ctypes.CDLL(None, use_errno=True)

    def _call(function: str, *arguments: object) -> int:
        """Python's own mappings would each keep a file open, and cannot be moved."""
        address: int = ctypes.CFUNCTYPE(c_ssize_t, use_errno=True)((function, _libc))(*arguments)
        if address == -1:
            raise OSError(ctypes.get_errno(), f"{function} failed")
        return address

    def _unmap(addresses: list[int], size: int) -> None:
        for address in addresses:
            _call("munmap", c_void_p(address), c_size_t(size))

    class AliasedMemory:
        def __init__(self, size: int) -> None:
            self._size, self._views = size, list[int]()
            weakref.finalize(self, _unmap, self._views, size).atexit = False
            with open(os.memfd_create("tercel"), "wb") as file:
                os.posix_fallocate(file.fileno(), 0, size)
                for flags in (mmap.MAP_SHARED | mmap.MAP_POPULATE,) * 2 + (mmap.MAP_PRIVATE,):
                    how = map(c_int, (mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno()))
                    self._views.append(_call("mmap", None, c_size_t(size), *how, c_ssize_t(0)))
            self.address, self.alias = self._views[:2]

        def separate(self) -> None:
            """From now on a write through `address` copies its page, so a fork treats it as it does any memory."""
            size = c_size_t(self._size)
            _call("mremap", c_void_p(self._views[2]), size, size, _REMAP_TO_ADDRESS, c_void_p(self.address))
            del self._views[2]
