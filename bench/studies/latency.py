"""How steady latency is: tails, pacing, background compilation, idleness and random shapes. Each part runs alone."""

import faulthandler
import gc
import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import tercel
from bench.compare import obtain
from bench.studies import endurance
from bench.studies.endurance import Finding, open_session
from zoo import control_flow
from zoo.models import MODELS, Array, Sizes, make_inputs

Call = Callable[[], None]
SIZES = {"batch": 1, "length": 128}
TIMED = ("resnet50", "bert")
WARMUP_SECONDS, HERTZ, KEEP_WARM_MS, UNSEEN_SHAPE_US, STALL_US = 0.2, 30, 5, 300, 15


def _bind(session: tercel.InferenceSession, binding: tercel.IOBinding, inputs: dict[str, Array], io: str) -> Call:
    for name, array in inputs.items():
        if io == "device":
            binding.bind_ortvalue_input(name, session.to_device(array))
        else:
            binding.bind_cpu_input(name, array)
    return partial(session.run_with_iobinding, binding)


def _times(call: Call, count: int, period: float = 0) -> Array:
    times, due = np.empty(count), time.perf_counter()
    for index in range(count):
        if period:
            time.sleep(max((due := due + period) - time.perf_counter(), 0))
        start = time.perf_counter()
        call()
        times[index] = time.perf_counter() - start
    return times * 1e6


def _warmed(call: Call) -> Call:
    deadline = time.perf_counter() + WARMUP_SECONDS
    call()
    while time.perf_counter() < deadline:
        call()
    return call


def _percentiles(times: Array) -> dict[str, float]:
    places = {"p50": 50, "p99": 99, "p99.9": 99.9, "max": 100}
    return {key: float(np.percentile(times, place, method="inverted_cdf")) for key, place in places.items()}


def _host_stalls(seconds: float) -> Finding:
    """A thread that does nothing but read the clock. A longer run meets more of its stalls than an empty graph does."""
    stalls, last = [], time.perf_counter()
    end = last + seconds
    while last < end:
        now = time.perf_counter()
        if (now - last) * 1e6 > STALL_US:
            stalls.append((now - last) * 1e6)
        last = now
    return Finding(
        f"host stalls over {STALL_US} us", {"a second": len(stalls) / seconds, "max": max(stalls, default=0)}
    )


class Latency:
    def __init__(self, settings: Namespace) -> None:
        self.settings = settings
        self.inputs = {name: make_inputs(MODELS[name].inputs, SIZES) for name in TIMED} | {
            "empty": {"x": np.ones(1, np.float32)}
        }
        names = [*TIMED] * bool({"tails", "paced", "background", "idle"} & set(settings.parts))
        wanted = names + ["minilm"] * bool({"shapes", "threads"} & set(settings.parts))
        with ThreadPoolExecutor(len(MODELS) if settings.stripped else 1) as pool:  # exporters are not reentrant
            paths = pool.map(lambda name: obtain(settings, MODELS[name]), wanted)
            self.paths: dict[str, Path] = dict(zip(wanted, paths, strict=True))
        with ThreadPoolExecutor() as pool:
            self.sessions = dict(zip(names, pool.map(self._open_fixed, names), strict=True))
        self.sessions["empty"] = open_session(settings, control_flow.empty())

    def _count(self, full: int) -> int:
        return max(round(full * float(self.settings.scale)), 3)

    def _open_fixed(self, name: str) -> tercel.InferenceSession:
        shapes = ",".join(f"{key}:{'x'.join(map(str, array.shape))}" for key, array in self.inputs[name].items())
        return open_session(self.settings, self.paths[name], shapes=shapes)

    def _call(self, name: str, io: str) -> Call:
        session = self.sessions[name]
        return _warmed(_bind(session, session.io_binding(outputs=io), self.inputs[name], io))

    def _against_floor(self, label: str, io: str, runs: int, period: float, **margins: float) -> Iterator[Finding]:
        floor = _percentiles(_times(self._call("empty", io), runs, period))
        yield Finding(f"empty, {label}", floor)
        for name in TIMED:
            own = _percentiles(_times(self._call(name, io), runs, period))
            limits = {key: own["p50"] * (1 + margin) + floor[key] - floor["p50"] for key, margin in margins.items()}
            is_met = all(own[key] <= limit for key, limit in limits.items())
            yield Finding(f"{name}, {label}", own | {f"{key} limit": limit for key, limit in limits.items()}, is_met)

    def tails(self) -> Iterator[Finding]:
        yield _host_stalls(self.settings.scale)
        for io in ("host", "device"):
            yield from self._against_floor(f"{io} I/O", io, self._count(20_000), 0, **{"p99": 0.05, "p99.9": 0.15})

    def paced(self) -> Iterator[Finding]:
        yield from self._against_floor(f"{HERTZ} Hz, host I/O", "host", self._count(150), 1 / HERTZ, p99=0.25)

    def background(self) -> Iterator[Finding]:
        """From a shape's second run until its specialised variant has taken over."""
        session = open_session(self.settings, self.paths["bert"], specialize="lazy")
        binding = session.io_binding(outputs="device")
        call = _bind(session, binding, self.inputs["bert"], "device")
        call()
        times: list[float] = []
        while binding.report("counters")["compilations"] < 2:
            times.extend(_times(call, 20))
        times.extend(_times(call, 2))
        yield Finding("bert, while compiling", {"runs": len(times)} | _percentiles(np.array(times)))

    def idle(self) -> Iterator[Finding]:
        """Any session with keep_warm warms the card for the others."""
        seconds = 10 * self.settings.scale
        for period in (0, KEEP_WARM_MS):
            warmer = open_session(self.settings, control_flow.empty(), keep_warm=period)
            call = self._call("resnet50", "device")
            usual, before = float(np.median(_times(call, self._count(100)))), time.process_time()
            time.sleep(seconds)
            busy = (time.process_time() - before) / seconds * 100
            figures = {"first run": float(_times(call, 1)[0]), "p50": usual, "idle CPU %": busy}
            yield Finding(f"resnet50, {seconds:g} s idle, keep_warm {period}", figures, None if period else busy < 1)
            del warmer

    def shapes(self) -> Iterator[Finding]:
        """Each shape runs twice in a row: unseen, then seen."""
        inputs, session = MODELS["minilm"].inputs, open_session(self.settings, self.paths["minilm"])
        binding, random = session.io_binding(outputs="device"), np.random.default_rng(0)
        for corner in ((8, 512), (1, 1), (1, 512), (8, 1)):
            binding.warm_up({spec.name: corner for spec in inputs})
        compiled, costs = binding.report("counters")["compilations"], []
        for number in random.choice(8 * 512, min(self._count(1000), 8 * 512), replace=False):
            sizes: Sizes = {"batch": int(number) // 512 + 1, "length": int(number) % 512 + 1}
            unseen, seen = _times(_bind(session, binding, make_inputs(inputs, sizes), "host"), 2)
            costs.append(unseen - seen)
        compiled = binding.report("counters")["compilations"] - compiled
        figures = {f"extra {key}": value for key, value in _percentiles(np.array(costs)).items()}
        is_met = not compiled and figures["extra p99"] <= UNSEEN_SHAPE_US
        yield Finding(f"minilm, {len(costs)} unseen shapes", figures | {"compilations": compiled}, is_met)

    def threads(self) -> Iterator[Finding]:
        yield endurance.threads_beside_torch(self.settings, self.paths["minilm"], self._count(10_000))

    def memory(self) -> Iterator[Finding]:
        yield endurance.memory_over_runs(self.settings, self._count(100_000))
        yield endurance.memory_over_sessions(self.settings, self._count(1000))

    def exhaustion(self) -> Iterator[Finding]:
        yield endurance.out_of_memory(self.settings)


def _findings(latency: Latency, part: str) -> Iterator[Finding]:
    try:
        yield from getattr(latency, part)()
    except tercel.Error as error:
        yield Finding(f"{part} failed: {error}", {}, False)


def run(settings: Namespace) -> bool:
    """True if every target is met. Times are in microseconds."""
    started, latency = time.monotonic(), Latency(settings)
    findings: list[Finding] = []
    gc.disable()  # a collection would pass for a spike
    for part in settings.parts:
        gc.collect()
        faulthandler.dump_traceback_later(settings.timeout, exit=True)
        for finding in _findings(latency, part):
            findings.append(finding)
            finding.show(time.monotonic() - started)
        faulthandler.cancel_dump_traceback_later()
        if settings.json:
            settings.json.write_text(json.dumps([vars(finding) for finding in findings], indent=1) + "\n")
    return all(finding.is_met is not False for finding in findings)
