"""Drives a generator of the C library on a thread of its own, which lives while there are requests."""

import atexit
import ctypes
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from .._library import Cancelled, Handle, InvalidArgument, Request, items, library

_FINISH_REASONS = (None, "stop", "length")
CONTEXT_LENGTH, MAX_BATCH, VOCABULARY = range(3)


class Event(NamedTuple):
    token: int
    finish_reason: str | None  # "stop" means that this token is a stop token
    reused_tokens: int


Deliver = Callable[[Event | Exception], object]


def token_array(name: str, tokens: Sequence[int]) -> ctypes.Array[ctypes.c_int32]:
    """Also takes a batch of one, as tokenisers return it."""
    array = np.asarray(tokens)
    array = array[0] if array.ndim == 2 and len(array) == 1 else array
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu") or (array.astype(np.int32) != array).any():
        raise InvalidArgument(f"{name} must be a sequence of token ids, not {tokens!r:.60}")
    return (ctypes.c_int32 * array.size).from_buffer_copy(array.astype(np.int32).tobytes())


class Job:
    """One request. `accepted` fails if the library refuses it; later failures go to `deliver`."""

    def __init__(
        self, prompt: Sequence[int], stop_tokens: Sequence[int], settings: Mapping[str, Any], deliver: Deliver
    ) -> None:
        ids, stops = token_array("the prompt", prompt), token_array("stop_tokens", stop_tokens)
        self.request = Request(ctypes.sizeof(Request), ids, len(ids), stops, len(stops), **settings)
        self._deliver = deliver
        self.accepted: Future[None] = Future()
        self.accepted.set_running_or_notify_cancel()
        self.is_cancelled = False

    def deliver(self, event: Event | Exception) -> None:
        """A callback that fails ends its own request, and no other."""
        try:
            self._deliver(event)
        except Exception:
            self.cancel()
            logging.getLogger("tercel").exception("the callback of a request failed")

    def cancel(self) -> None:
        """Takes no lock, so a destructor may call it."""
        self.is_cancelled = True


class Scheduler:
    """Any thread may submit. Jobs get their events on the scheduler's thread."""

    def __init__(self, generator: Handle) -> None:
        self.generator = generator
        self._lock = threading.Lock()
        self._arrivals: list[Job] = []
        self._running: dict[int, Job] = {}
        self._thread: threading.Thread | None = None
        _schedulers.add(self)

    def submit(self, job: Job) -> None:
        with self._lock:
            self._arrivals.append(job)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._work, name="tercel-generator", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        """Ends every job, also in the middle of a compilation. Nothing can run afterwards."""
        library.tercel_context_set_cancelled(library.tercel_generator_context(self.generator), True)
        if thread := self._thread:
            thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                arrivals, self._arrivals = self._arrivals, []
                if not arrivals and not self._running:
                    self._thread = None
                    return
            for job in arrivals:
                self._admit(job)
            for number in [number for number, job in self._running.items() if job.is_cancelled]:
                library.tercel_generator_cancel(self.generator, number)
                self._running.pop(number).deliver(Cancelled("the request is cancelled"))
            if self._running:
                self._step()

    def _admit(self, job: Job) -> None:
        number = ctypes.c_int64()
        try:
            library.tercel_generator_submit(self.generator, job.request, number)
        except Exception as error:
            job.accepted.set_exception(error)
        else:
            self._running[number.value] = job
            job.accepted.set_result(None)

    def _step(self) -> None:
        try:
            library.tercel_generator_step(self.generator)
        except Exception as error:
            while self._running:
                self._running.popitem()[1].deliver(error)
        for pointer in items(library.tercel_generator_token, self.generator):
            made = pointer.contents
            job = self._running.pop(made.request) if made.finish else self._running[made.request]
            job.deliver(Event(made.token, _FINISH_REASONS[made.finish], made.reused_tokens))


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """The driver must not shut down under a step."""
    for scheduler in list(_schedulers):
        scheduler.stop()
