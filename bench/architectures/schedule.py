"""Runs jobs at once, each in a forked process, and gives each in turn the machine to itself while it times."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from bench.timing import Result

LONGEST_TURN = 30  # seconds


def describe(failure: BaseException) -> str:
    return f"{type(failure).__name__}: {failure}".strip()[:400]


class Link:
    """A job's connection to the schedule."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe

    def report(self, column: str, result: Result) -> None:
        self.pipe.send((column, result))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Within it every other job is suspended, so none uses the card or the processors."""
        self.pipe.send(None)
        self.pipe.recv()
        try:
            yield
        finally:
            self.pipe.send(None)


@dataclass(frozen=True)
class Job:
    row: str
    columns: tuple[str, ...]  # that it reports
    work: Callable[[Link], None]
    needs: str | None = None  # a column of the same row


def _child(job: Job, pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that signals reach a compiler's own processes too
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # an exporter that fails prints its whole graph
    try:
        job.work(Link(pipe))
    except Exception as failure:
        traceback.print_exc(limit=-3)
        pipe.send(describe(failure))
    os._exit(0)  # without waiting for the libraries to tear themselves down


class Schedule:
    """Every column of every job is recorded in the end, if only with the reason why it is missing."""

    def __init__(self, jobs: list[Job], at_once: int, deadline: float, record: Callable[[str, str, Result], None]):
        self.waiting, self.at_once, self.deadline, self.on_result = list(jobs), at_once, deadline, record
        self.running: dict[Connection, tuple[Job, BaseProcess]] = {}
        self.succeeded: dict[tuple[str, str], bool] = {}

    def run(self) -> None:
        """Starts the jobs in their order, as far as what they need is there."""
        try:
            while (self.waiting or self.running) and (left := self.deadline - time.monotonic()) > 0:
                self._start_jobs()
                for pipe in wait(list(self.running), min(left, 1))[:1]:
                    assert isinstance(pipe, Connection)
                    self._serve(pipe)
        finally:
            self._signal(signal.SIGKILL, *self.running)
            for pipe in list(self.running):
                self._end(pipe, "not finished within the time limit")
            for job in self.waiting:
                self._fail(job, "not started within the time limit")

    def _record(self, job: Job, column: str, result: Result) -> None:
        self.succeeded[job.row, column] = "failure" not in result
        self.on_result(job.row, column, result)

    def _fail(self, job: Job, reason: str) -> None:
        for column in job.columns:
            if (job.row, column) not in self.succeeded:
                self._record(job, column, {"failure": reason})

    def _start_jobs(self) -> None:
        for job in list(self.waiting):
            is_ready = self.succeeded.get((job.row, job.needs)) if job.needs else True
            if is_ready is False:
                self.waiting.remove(job)
                self._fail(job, f"there is no {job.needs}")
            elif is_ready and len(self.running) < self.at_once:
                self.waiting.remove(job)
                ours, theirs = multiprocessing.Pipe()
                process = multiprocessing.get_context("fork").Process(target=_child, args=(job, theirs))
                process.start()
                theirs.close()
                assert process.pid
                with contextlib.suppress(ProcessLookupError):
                    os.setpgid(process.pid, process.pid)  # as the child does, for either may come first
                self.running[ours] = job, process

    def _signal(self, number: int, *pipes: Connection) -> None:
        for pipe in pipes:
            if group := self.running[pipe][1].pid:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, number)

    def _end(self, pipe: Connection, reason: str = "") -> None:
        self._signal(signal.SIGKILL, pipe)
        job, process = self.running.pop(pipe)
        process.join()
        pipe.close()
        self._fail(job, reason or f"its process ended with status {process.exitcode}")

    def _serve(self, pipe: Connection) -> None:
        try:
            message = pipe.recv()
            if message is None:
                self._give_turn(pipe)
            elif isinstance(message, str):
                self._end(pipe, message)
            else:
                self._record(self.running[pipe][0], *message)
        except (EOFError, ConnectionError):
            self._end(pipe)

    def _give_turn(self, pipe: Connection) -> None:
        others = [other for other in self.running if other is not pipe]
        self._signal(signal.SIGSTOP, *others)
        try:
            pipe.send(None)
            if pipe.poll(max(0, min(LONGEST_TURN, self.deadline - time.monotonic()))):
                pipe.recv()
            else:
                self._end(pipe, "its timing did not finish in time")
        finally:
            self._signal(signal.SIGCONT, *others)
