"""Times Tercel and its peers alike: from Python, by the wall clock from call to completion."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Call = Callable[[], object]
Result = dict[str, Any]  # holds "failure" if the step failed
WARMUP_SHARE = 0.25


def _durations(call: Call, seconds: float, most: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (len(times) < most and time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def least_seconds(calls: list[Call], seconds: float, clock: Callable[[], float], rounds: int = 2) -> list[float]:
    """The shortest time of each call. They take turns, twice each so that the second finds its data in the caches."""
    least, deadline = [float("inf")] * len(calls), clock() + seconds
    while (rounds := rounds - 1) >= 0 or clock() < deadline:
        for i, call in enumerate(calls):
            for _ in range(2):
                start = clock()
                call()
                least[i] = min(least[i], clock() - start or least[i])  # a virtual processor's clock may stand still
    return least


@dataclass
class Contender:
    """One way to run a row. Each of `calls` does the whole work and waits for it; the fastest counts."""

    calls: list[Call]
    facts: Result = field(default_factory=dict)
    tokens: int = 0  # that a call generates. Such a call is long enough to need no warm-up
    profile: Callable[[], Result] = dict

    def microseconds(self, seconds: float, most: int = 20000) -> float:
        medians, each = [], seconds / len(self.calls)
        for call in self.calls:
            if not self.tokens:
                _durations(call, each * WARMUP_SHARE, most)
            medians.append(statistics.median(_durations(call, each * (1 - WARMUP_SHARE), most)))
        return min(medians) * 1e6 / max(self.tokens, 1)


def generating(generate: Callable[[], Iterator[int]], tokens: int) -> Contender:
    return Contender([lambda: list(generate())], tokens=tokens)
