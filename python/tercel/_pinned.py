"""Page-locked memory for the large outputs of `run`, which CUDA then fills without staging."""

import contextlib
import math
import mmap
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._library import Error, Handle, library
from ._ort_value import DEFAULT_STREAM
from ._values import Array, wrap_memory

LEAST_BYTES = 256 << 10  # the library stages less in any case
MOST_BYTES = 512 << 20  # of a session


@dataclass(eq=False)
class _Block:
    memory: Array
    address: int


class _Loan:
    """The base of an output. The block returns once neither that array nor a view of it is left."""

    def __init__(self, block: _Block, returned: deque[_Block], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.__array_interface__ = {"version": 3, "data": (block.address, False), "shape": shape, "typestr": dtype.str}
        self._block, self._returned = block, returned

    def __del__(self) -> None:
        self._returned.append(self._block)


class PinnedOutputs:
    """The memory is numpy's, so an output that outlives the session only ceases to be locked, and a fork copies it."""

    def __init__(self, session: Handle) -> None:
        self._session, self._mutex = session, threading.Lock()
        self._locks: dict[_Block, Handle] = {}
        self._free: list[_Block] = []
        self._returned: deque[_Block] = deque()  # without the mutex, as a collection may end a loan at any point
        self._locker: threading.Thread | None = None
        self._misses, self._is_refused = 0, False

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        block = self._take(size) if LEAST_BYTES <= size <= MOST_BYTES // 2 else None
        if not block:
            return np.empty(shape, dtype)
        loan = _Loan(block, self._returned, shape, dtype)
        # A copy that the program began from the block's last array, as PyTorch's `non_blocking` does, may be under way.
        library.tercel_session_synchronize(self._session, DEFAULT_STREAM)
        return np.asarray(loan)

    def settle(self) -> None:
        with self._mutex:
            locker = self._locker
        if locker:
            locker.join()

    def _take(self, size: int) -> _Block | None:
        with self._mutex:
            while self._returned:
                self._free.append(self._returned.pop())
            block = min((b for b in self._free if len(b.memory) >= size), key=lambda b: len(b.memory), default=None)
            if block:
                self._free.remove(block)
            else:
                self._grow(1 << (size - 1).bit_length())
            return block

    def _grow(self, size: int) -> None:
        """Locking takes ten times as long as a staged copy, so a thread does it, and a single run is spared it."""
        self._misses += 1
        if self._misses == 1 or self._is_refused or (self._locker and self._locker.is_alive()):
            return
        excess = size + sum(len(block.memory) for block in self._locks) - MOST_BYTES
        # The free blocks are all smaller. They go only if that makes room, or each run would lock them anew.
        if excess > sum(len(block.memory) for block in self._free):
            return
        while excess > 0:
            block = self._free.pop()
            excess -= len(block.memory)
            del self._locks[block]
        with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
            locker = threading.Thread(target=self._add_block, args=(size,))
            locker.start()
            self._locker = locker

    def _add_block(self, size: int) -> None:
        try:
            pages = np.empty(size + mmap.PAGESIZE, np.uint8)
            memory = pages[-pages.ctypes.data % mmap.PAGESIZE :][:size]
            memory.fill(0)  # or the driver would fault the pages in, and hold up runs meanwhile
            block = _Block(memory, memory.ctypes.data)
            self._locks[block] = wrap_memory(self._session, np.uint8, [size], block.address, memory, pinned=True)
            self._returned.append(block)
        except (Error, MemoryError):
            self._is_refused = True
