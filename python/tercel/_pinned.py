"""Page-locked memory for the large outputs of `run`, which CUDA then fills without staging.

A block lies at two addresses. The library fills it through the one that is locked, and the program's array lies at the
other. CUDA takes that for ordinary memory, so a copy from it, as PyTorch's `non_blocking` makes, has read it on return.
A block can therefore be used again as soon as its array is gone, without a wait for any stream.
"""

import contextlib
import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._aliased import AliasedMemory
from ._library import Error, Handle
from ._values import Array, wrap_memory

LEAST_BYTES = 256 << 10  # the library stages less in any case
MOST_BYTES = 512 << 20  # of a session


@dataclass(eq=False)
class _Block:
    memory: AliasedMemory
    size: int
    is_inherited: bool = False  # by a child process, which may still read it


class _Window:
    """The base of an array, which keeps its owner alive."""

    def __init__(self, owner: object, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}
        self._owner = owner


class _Loan:
    """The block returns once neither its array nor a view of that is left."""

    def __init__(self, block: _Block, give_back: Callable[[_Block], None]) -> None:
        self._block, self._give_back = block, give_back

    def __del__(self) -> None:
        self._give_back(self._block)


_mutex = threading.RLock()
_lent: weakref.WeakSet[_Block] = weakref.WeakSet()


def _prepare_fork() -> None:
    """Parent and child would share the arrays that are lent, so each block becomes its array's for good."""
    _mutex.acquire()
    while _lent:
        with contextlib.suppress(KeyError):  # a collection has taken the last
            block = _lent.pop()
            block.is_inherited = True
            block.memory.separate()


def _renew_mutex() -> None:
    global _mutex
    _mutex = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(before=_prepare_fork, after_in_parent=lambda: _mutex.release(), after_in_child=_renew_mutex)


class PinnedOutputs:
    """An output that outlives the session only ceases to be locked."""

    def __init__(self, session: Handle) -> None:
        self._session = session
        self._locks: dict[_Block, Handle] = {}
        self._free: list[_Block] = []
        self._returned: deque[_Block] = deque()  # without the mutex, as a collection may end a loan at any point
        self._locker: threading.Thread | None = None
        self._misses, self._is_refused = 0, False

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | list[Array]:
        """An array, or one and its page-locked alias."""
        size = math.prod(shape) * dtype.itemsize
        block = self._take(size) if LEAST_BYTES <= size <= MOST_BYTES // 2 else None
        if not block:
            return np.empty(shape, dtype)
        loan, memory = _Loan(block, self._returned.append), block.memory
        return [np.asarray(_Window(loan, address, shape, dtype)) for address in (memory.address, memory.alias)]

    def settle(self) -> None:
        with _mutex:
            locker = self._locker
        if locker:
            locker.join()

    def _take(self, size: int) -> _Block | None:
        with _mutex:
            while self._returned:
                returned = self._returned.pop()
                _lent.discard(returned)
                if returned.is_inherited:
                    del self._locks[returned]
                else:
                    self._free.append(returned)
            block = min((b for b in self._free if b.size >= size), key=lambda b: b.size, default=None)
            if block:
                self._free.remove(block)
                _lent.add(block)
            else:
                self._grow(1 << (size - 1).bit_length())
            return block

    def _grow(self, size: int) -> None:
        """Locking takes ten times as long as a staged copy, so a thread does it, and a single run is spared it."""
        self._misses += 1
        if self._misses == 1 or self._is_refused or (self._locker and self._locker.is_alive()):
            return
        excess = size + sum(block.size for block in self._locks) - MOST_BYTES
        # The free blocks are all smaller. They go only if that makes room, or each run would lock them anew.
        if excess > sum(block.size for block in self._free):
            return
        while excess > 0:
            block = self._free.pop()
            excess -= block.size
            del self._locks[block]
        # A program that still holds its last output will do so with one of this size too.
        has_pair = len(self._locks) > len(self._free) and all(block.size < size for block in self._locks)
        count = 2 if has_pair and excess + size <= 0 else 1
        with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
            locker = threading.Thread(target=self._add_blocks, args=(size, count))
            locker.start()
            self._locker = locker

    def _add_blocks(self, size: int, count: int) -> None:
        try:
            for _ in range(count):
                memory = AliasedMemory(size)
                block = _Block(memory, size)
                self._locks[block] = wrap_memory(self._session, np.uint8, [size], memory.alias, memory, pinned=True)
                self._returned.append(block)
        except (Error, OSError, AttributeError):  # some builds of Python have no memfd_create
            self._is_refused = True
