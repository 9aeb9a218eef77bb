"""The benchmark. Rows are made, checked and compiled at once; then the contenders of each take turns on the card."""

import json
import os
import statistics
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from bench.cases import Case, model_case, operator_case
from bench.report import table
from bench.rows import SECTIONS, GenerationRow, MemoryRow, ModelRow, OperatorRow, Row, select, streamed_bytes
from bench.subject import TUNED
from bench.timing import Result
from bench.workers import TORCH_PEERS, WEBGPU_PEER, Worker
from zoo import export, seeding
from zoo.models import Model

ROUNDS = 3
WAKE_SECONDS = 1


def obtain(settings: Namespace, model: Model) -> Path:
    if settings.stripped:
        return seeding.fill(settings.stripped / f"{model.folder(settings.exporter)}.npz", settings.models / "filled")
    return export.make(model, settings.exporter, settings.models)


@dataclass
class Entry:
    """A contender in one row. `result` is its part of the JSON."""

    worker: Worker
    row: Row
    name: str
    precision: str
    result: Result
    case: Case | None = None

    def ask(self, step: str, **limits: float) -> Result:
        """After a failure, does nothing."""
        if "failure" in self.result:
            return {}
        files = [self.case.model.absolute(), self.case.folder.absolute()] if self.case else []
        answer = self.worker.ask(
            step=step, row=self.row.name, name=self.name, precision=self.precision, case=files, **limits
        )
        if "failure" in answer:
            self.result.update(answer)
            return {}
        return answer

    def prepare(self) -> None:
        self.result.update(self.ask("prepare"))


def _waves(rows: list[Row], size: int) -> Iterator[list[Row]]:
    """Of at most `size` models each."""
    wave: list[Row] = []
    for row in rows:
        if not isinstance(row, OperatorRow) and sum(not isinstance(other, OperatorRow) for other in wave) == size:
            yield wave
            wave = []
        wave.append(row)
    yield wave


class Comparison:
    def __init__(self, settings: Namespace) -> None:
        self.settings, self.rows, self.started = settings, select(settings.rows), time.monotonic()
        self.results = {row.name: self._blank_result(row) for row in self.rows}
        self.workers: dict[tuple[str, str], Worker] = {}
        self.entries: dict[str, list[Entry]] = {}
        self.card = threading.Lock()

    def run(self) -> bool:
        """True if every step of Tercel's succeeded."""
        for wave in _waves(self.rows, self.settings.at_once or os.cpu_count() or 1):
            try:
                self._prepare(wave)
                self._wake_card(wave[0])
                for row in wave:
                    self._finish(row)
            finally:
                with ThreadPoolExecutor() as pool:
                    pool.map(Worker.close, self.workers.values())
                self.workers.clear()
        print(table.text(list(self.results.values())))
        return all(step.startswith("peers") for row in self.results.values() for step, _ in table.failures(row))

    def _blank_result(self, row: Row) -> Result:
        section = next(name for name, rows in SECTIONS.items() if row in rows)
        facts = {"name": row.name, "section": section, "precision": row.precision or self.settings.precision}
        return facts | {"streamed_bytes": streamed_bytes(row), "checks": {}, "tercel": {}, "profiles": {}, "peers": {}}

    def _note(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:5.1f} s] {text}\n", end="", file=sys.stderr, flush=True)

    def _save(self) -> None:
        if self.settings.json:
            report = {"settings": vars(self.settings), "rows": list(self.results.values())}
            draft = self.settings.json.with_suffix(".draft")
            draft.write_text(json.dumps(report, indent=1, default=str) + "\n")
            draft.replace(self.settings.json)

    def _peers(self, row: Row) -> list[str]:
        on_cpu, unfit = self.settings.provider == "cpu", set()
        unfit |= {"graph"} if on_cpu else set()
        unfit |= {"compile"} if isinstance(row, OperatorRow) else set()
        peers = [peer for peer in self.settings.peers if peer not in unfit]
        if isinstance(row, GenerationRow):  # eager would take many seconds, and cannot beat its own graph
            able = {*TORCH_PEERS, WEBGPU_PEER} - ({"eager"} if "graph" in peers else set())
            return [peer for peer in peers if peer in able]
        return peers

    def _enter(self, row: Row, part: str, name: str) -> Entry:
        """Operators share their processes."""
        modules = dict.fromkeys(TORCH_PEERS, "peers.pytorch") | {WEBGPU_PEER: "peers.ort_webgpu"}
        module = "tercel_contender" if part == "tercel" else modules.get(name, "peers.ort")
        key = (module, "" if isinstance(row, OperatorRow) else row.name)
        if key not in self.workers:
            timeout = self.settings.timeout + self.settings.tune if part == "tercel" else self.settings.peer_timeout
            self.workers[key] = Worker(module, self.settings, timeout)
        result = self.results[row.name]
        return Entry(self.workers[key], row, name, result["precision"], result[part].setdefault(name, {}))

    def _prepare(self, rows: list[Row]) -> None:
        settings = self.settings
        for row in rows:
            peers = [self._enter(row, "peers", peer) for peer in self._peers(row)]
            columns = [*settings.target, *([TUNED] if settings.tune and not isinstance(row, MemoryRow) else [])]
            self.entries[row.name] = [*(self._enter(row, "tercel", column) for column in columns), *peers]
        models = {row.model.name: row.model for row in rows if not isinstance(row, OperatorRow)}
        makers = ThreadPoolExecutor(len(rows) if settings.stripped else 1)  # exporters are not reentrant
        with makers, ThreadPoolExecutor(2 * len(rows)) as pool:
            paths = {name: makers.submit(obtain, settings, model) for name, model in models.items()}
            jobs = [pool.submit(self._prepare_torch, row) for row in rows]
            jobs += [pool.submit(self._prepare_tercel, row, paths) for row in rows]
        for job in jobs:
            job.result()
        self._save()

    def _prepare_torch(self, row: Row) -> None:
        entries = [entry for entry in self.entries[row.name] if entry.name in TORCH_PEERS]
        if entries and entries[0].ask("load").get("searches"):
            with self.card:
                replace(entries[0], name="eager", result={}).prepare()
        for entry in (*entries, *entries):  # twice, because a failure takes the others' state with it
            entry.prepare()
        if entries:
            self._note(f"{row.name}: PyTorch is ready")

    def _make_case(self, row: Row, paths: dict[str, Future[Path]]) -> Case:
        if isinstance(row, OperatorRow):
            return operator_case(row, self.settings.models)
        path = paths[row.model.name].result()
        return model_case(row, path) if isinstance(row, ModelRow) else Case(path, path.parent)

    def _prepare_tercel(self, row: Row, paths: dict[str, Future[Path]]) -> None:
        result = self.results[row.name]
        try:
            case = self._make_case(row, paths)
        except Exception as failure:  # the exporter's and ONNX Runtime's errors have no common base
            result["failure"] = f"{type(failure).__name__}: {failure}"
            self.entries[row.name] = [entry for entry in self.entries[row.name] if entry.name in TORCH_PEERS]
            return
        result["weights"] = case.weights
        for entry in self.entries[row.name]:
            entry.case = case
        with ThreadPoolExecutor() as pool:  # it searches for nothing on the card, and takes long to load
            pool.map(Entry.prepare, [entry for entry in self.entries[row.name] if entry.name == WEBGPU_PEER])
            self._check_early(row)

    def _check_early(self, row: Row) -> None:
        result = self.results[row.name]
        others = set(self.settings.check) - {result["precision"]} if isinstance(row, ModelRow) else set()
        # A generation is slow to check, and its products of one row leave tuning nothing to choose.
        early = result["tercel"] if isinstance(row, GenerationRow) else self.settings.target
        for entry in self.entries[row.name][: len(early)]:
            for precision in sorted(others):
                self._check(replace(entry, precision=precision, result={}))
            self._check(entry)
        self._note(f"{row.name}: Tercel is ready")

    def _check(self, entry: Entry) -> None:
        entry.prepare()
        check = entry.result.pop("check", None) or {"failure": entry.result["failure"]}
        self.results[entry.row.name]["checks"][f"{entry.name} {entry.precision}"] = check

    def _wake_card(self, row: Row) -> None:
        """Without a CUDA context, an idle card takes some tenths of a second to raise its clocks."""
        if self.settings.runs and self.settings.provider in ("vulkan", "webgpu"):
            for entry in self.entries[row.name][:1]:
                entry.ask("time", seconds=WAKE_SECONDS, most=sys.maxsize)

    def _finish(self, row: Row) -> None:
        """What searches on the card gets ready only here, where nothing else runs."""
        entries, result = self.entries[row.name], self.results[row.name]
        for entry in entries:
            if entry.name == TUNED:
                self._check(entry)
            elif not entry.result:
                entry.prepare()
        if self.settings.runs:
            self._time(entries)
        for entry in entries if self.settings.profile else ():
            if entry.name in result["tercel"]:
                result["profiles"][entry.name] = entry.ask("profile")
        self._save()
        times = (f"{entry.name} {entry.result['p50_us']:.1f} us" for entry in entries if "p50_us" in entry.result)
        self._note(f"{row.name}: {', '.join(times)}")

    def _time(self, entries: list[Entry]) -> None:
        """In short turns, there and back, so that a card which heats up or throttles does so for all."""
        seconds, most = self.settings.seconds, -(-self.settings.runs // ROUNDS)
        spent = dict.fromkeys((entry.name for entry in entries), 0.0)
        for turn in range(ROUNDS):
            for entry in entries[:: -1 if turn % 2 else 1]:
                start = time.monotonic()
                if spent[entry.name] < 2 * seconds and (
                    answer := entry.ask("time", seconds=seconds / ROUNDS, most=most)
                ):
                    entry.result.setdefault("turns_us", []).append(answer["us"])
                    entry.result["p50_us"] = statistics.median(entry.result["turns_us"])
                spent[entry.name] += time.monotonic() - start
