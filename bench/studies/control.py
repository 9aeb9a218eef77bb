"""Recurrent layers, loops and detectors, beside cuDNN and ONNX Runtime. Times are in microseconds."""

import itertools
import json
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import tercel
from bench.studies.endurance import Finding, open_session, resident_megabytes
from bench.timing import Call, Contender
from zoo import control_flow, export
from zoo.control_flow import noise, picture
from zoo.models import MODELS, Array
from zoo.reference import ERROR_BOUNDS, Reference, relative_l2

Feed = dict[str, Array]
SIZES, BATCHES, STEPS = (64, 128, 256, 512, 1024), (1, 8, 64), 100
DETECTORS = {"faster_rcnn": 800, "yolo": 640, "yolo_filtered": 640}  # with the side of their pictures
LSTM_US, READY_US, NEW_LENGTH_US, SPEEDUP, CPU_RATIO, FLAT_MEGABYTES = 800, 1e6, 100, 2, 1.1, 50


def _timed(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def _matched_share(results: list[Array], expected: list[Array]) -> float:
    """Of the rows of a detector's first output. Rounding may change which of two close boxes survives."""
    found, wanted = (x[0].reshape(-1, x[0].shape[-1]) for x in (results, expected))
    matched = np.isclose(found[:, None], wanted, rtol=1e-3, atol=1e-2).all(2).any(0)
    return float(matched.sum() / max(len(found), len(wanted)))


class Control:
    def __init__(self, settings: Namespace) -> None:
        self.settings = settings
        self.device = "cpu" if settings.provider == "cpu" else "cuda"

    def exported(self, name: str, *arguments: int) -> Path:
        path = Path(self.settings.models, "control", "-".join([name, *map(str, arguments)]) + ".onnx")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".draft").write_bytes(getattr(control_flow, name)(*arguments))
            path.with_suffix(".draft").rename(path)
        return path

    def _open(self, model: Path | bytes, **options: object) -> tercel.InferenceSession:
        return open_session(self.settings, model, **{"precision": "fp32", **options})

    def _time(self, call: Call) -> float:
        return Contender([call]).microseconds(self.settings.seconds)

    def _bound(self, session: tercel.InferenceSession, x: Array, outputs: str) -> tuple[tercel.IOBinding, Call]:
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", session.to_device(x))
        for port in session.get_outputs():
            binding.bind_output(port.name, "cpu" if outputs == "host" else self.device)
        session.run_with_iobinding(binding)
        return binding, partial(session.run_with_iobinding, binding)

    def _in_torch(self, op: str, x: Array, layers: int = 1, directions: int = 1) -> float:
        """With cuDNN's default, which allows TF32."""
        import torch

        layer = getattr(torch.nn, op)(x.shape[2], x.shape[2], layers, bidirectional=directions == 2).to(self.device)
        tensor = torch.from_numpy(x).to(self.device)

        def call() -> None:
            layer(tensor)
            if tensor.is_cuda:
                torch.cuda.synchronize()

        with torch.inference_mode():
            call()
            return self._time(call)

    def _in_onnxruntime(self, model: Path | bytes, x: Array) -> tuple[float, float]:
        """At its default, which allows TF32: with the input on the device, and from NumPy to NumPy."""
        import torch  # noqa: F401 (it loads the CUDA libraries)

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        provider = f"{self.device.upper()}ExecutionProvider"
        session = onnxruntime.InferenceSession(model, options, [provider])
        if provider not in session.get_providers():
            raise RuntimeError(f"this ONNX Runtime has no {provider}")
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x, self.device))

        def call() -> None:
            for port in session.get_outputs():
                binding.bind_output(port.name)
            session.run_with_iobinding(binding)

        call()
        return self._time(call), self._time(partial(session.run, None, {"x": x}))

    def lstm(self) -> Iterator[Finding]:
        model, x = control_flow.recurrent("LSTM", 256, 2, 2), noise(400, 1, 256)
        self._open(control_flow.empty()).run(None, {"x": noise(1)})  # starts the driver
        ready = _timed(lambda: self._open(model, cache="off").run(None, {"x": x}))
        binding, call = self._bound(self._open(model, specialize="eager"), x, "device")
        error = relative_l2(binding.copy_outputs_to_cpu()[0], Reference(model).run({"x": x})["y"])
        own = self._time(call)
        figures = {"Tercel": own, "cuDNN": self._in_torch("LSTM", x, 2, 2), "ready": ready, "error": error}
        is_met = own <= LSTM_US and ready <= READY_US and error <= ERROR_BOUNDS["fp32"]
        yield Finding("LSTM, 2 layers, both ways, 400 steps", figures, is_met)

    def sweep(self) -> Iterator[Finding]:
        """The target is for TF32, as that is what cuDNN runs. Results are checked in float32."""

        def prepare(op: str, size: int, batch: int) -> tuple[Array, Call, Call, float]:
            model, x = control_flow.recurrent(op, size), noise(STEPS, batch, size)
            (checked, exact_call), (_, call) = (
                self._bound(self._open(model, specialize="eager", precision=kind), x, "device")
                for kind in ("fp32", "tf32")
            )
            expected = Reference(model, threads=1).run({"x": x[:, -1:].copy()})["y"]
            return x, exact_call, call, relative_l2(checked.copy_outputs_to_cpu()[0][:, -1:], expected)

        cases, speedups = list(itertools.product(("LSTM", "GRU"), SIZES, BATCHES)), []
        with ThreadPoolExecutor() as pool:
            prepared = list(pool.map(lambda case: prepare(*case), cases))
        for (op, size, batch), (x, exact_call, call, error) in zip(cases, prepared, strict=True):
            exact, own, peer = self._time(exact_call), self._time(call), self._in_torch(op, x)
            speedups.append(peer / own)
            figures = {"fp32": exact, "tf32": own, "cuDNN": peer, "speedup": peer / own, "error": error}
            yield Finding(f"{op} {size}, batch {batch}", figures, own <= peer and error <= ERROR_BOUNDS["fp32"])
        mean = statistics.geometric_mean(speedups)
        yield Finding("sweep", {"geometric mean": mean, "least": min(speedups)}, mean >= SPEEDUP)

    def _beside_onnxruntime(
        self, name: str, model: Path | bytes, x: Array, judge: Callable[[list[Array], list[Array]], tuple[float, bool]]
    ) -> Iterator[Finding]:
        """The target is for TF32, as that is what the peer runs. Results are checked in float32."""
        with ThreadPoolExecutor() as pool:
            wanted = pool.submit(lambda: list(Reference(model).run({"x": x}).values()))
            exact, session = pool.map(lambda kind: self._open(model, precision=kind), ("fp32", "tf32"))
            (checked, exact_call), (binding, call) = pool.map(lambda s: self._bound(s, x, "host"), (exact, session))
            for _ in range(20):
                call(), exact_call()
            exact.settle(), session.settle()  # type: ignore[func-returns-value]
        measure, is_right = judge(checked.copy_outputs_to_cpu(), wanted.result())
        before = binding.report("counters")["replays"]
        call()
        figures = {"replays": binding.report("counters")["replays"] - before, judge.__name__[1:]: measure}
        session.run(None, {"x": x})
        own, own_host = self._time(call), self._time(partial(session.run, None, {"x": x}))
        peer, peer_host = self._in_onnxruntime(model, x)
        figures |= {"fp32": self._time(exact_call), "tf32": own, "peer": peer, "speedup": peer / own}
        figures |= {"tf32 from host": own_host, "peer from host": peer_host}
        yield Finding(name, figures, is_right and peer >= SPEEDUP * own)

    def loops(self) -> Iterator[Finding]:
        def _error(results: list[Array], expected: list[Array]) -> tuple[float, bool]:
            return (error := relative_l2(results[0], expected[0])), error <= ERROR_BOUNDS["fp32"]

        yield from self._beside_onnxruntime("Keras LSTM", control_flow.keras_lstm(128), noise(1, STEPS, 128), _error)
        yield from self._beside_onnxruntime("fixed point", control_flow.fixed_point(256), noise(1, 256), _error)

    def detectors(self) -> Iterator[Finding]:
        def _matched(results: list[Array], expected: list[Array]) -> tuple[float, bool]:
            return (share := _matched_share(results, expected)), share >= 0.95

        for name, side in DETECTORS.items():
            yield from self._beside_onnxruntime(name, self.exported(name, side), picture(side)[None], _matched)

    def _new_lengths(self, most: int) -> list[int]:
        return [int(n) + 2 for n in np.random.default_rng(0).permutation(most)[: self.settings.lengths]]

    def lengths(self) -> Iterator[Finding]:
        """Each length runs twice in a row: new, then seen."""
        session, longest = self._open(control_flow.recurrent("LSTM", 256, 2, 2)), self.settings.lengths + 2
        x = noise(longest, 1, 256)
        session.run(None, {"x": x})
        calls = (partial(session.run, None, {"x": x[:n]}) for n in self._new_lengths(self.settings.lengths))
        extra = [_timed(call) - _timed(call) for call in calls]
        figures = {"extra p50": float(np.median(extra)), "extra p99": float(np.percentile(extra, 99))}
        yield Finding(f"LSTM, {len(extra)} new lengths", figures, figures["extra p50"] <= NEW_LENGTH_US)
        floor = self._tail(self._open(control_flow.empty()), noise(1))
        detector = self._open(self.exported("yolo", 640)), picture(640)[None]
        for name, case in {"LSTM": (session, noise(400, 1, 256)), "yolo": detector}.items():
            p50, p99 = self._tail(*case)
            limit = 1.1 * p50 + floor[1] - floor[0]
            yield Finding(f"{name}, tail", {"p50": p50, "p99": p99, "p99 limit": limit}, p99 <= limit)

    def _tail(self, session: tercel.InferenceSession, x: Array) -> Any:
        call = self._bound(session, x, "host")[1]
        self._time(call)
        session.settle()
        self._time(call)
        return np.percentile([_timed(call) for _ in range(self.settings.lengths)], [50, 99])

    def cpu(self) -> Iterator[Finding]:
        """One thread, and a new length on every call. The two runtimes take turns, and processor time counts."""
        state = np.zeros((1, 1, 128), np.float32)
        voice = {"style": noise(1, 256, scale=0.1), "speed": np.ones(1, np.float32)}
        # With how to make the inputs of a length, and the most lengths to run.
        models: dict[str, tuple[Callable[[], Path], Callable[[int], Feed], int]] = {
            "text recogniser": (
                lambda: self.exported("text_recogniser"),
                lambda n: {"x": noise(1, 1, 32, n + 8)},
                1000,
            ),
            "Silero": (
                lambda: export.make(MODELS["silero_vad_16k_sequence"], self.settings.exporter, self.settings.models),
                lambda n: {"input": noise(n, 576, scale=0.1), "h": state, "c": state},
                1000,
            ),
            "Kokoro": (
                lambda: Path(export.download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")),
                lambda n: {"input_ids": np.pad(43 + np.arange(n) * 7 % 26, 1)[None], **voice},
                30,
            ),
        }
        for name, (obtain, feed, most) in models.items():
            try:
                path = obtain()
            except export.Unavailable as reason:
                yield Finding(f"{name} is left out: {reason}"[:100], {})
                continue
            runners = tercel.InferenceSession(path, providers=[("cpu", {"threads": 1})]), Reference(path, 1).session
            lengths, seconds, gained = self._new_lengths(most), [0.0, 0.0], 0.0
            for runner in runners:
                runner.run(None, feed(most + 2))
            for inputs, index in ((inputs, index) for inputs in map(feed, lengths) for index in range(2)):
                resident, start = resident_megabytes(), time.process_time()
                runners[index].run(None, inputs)
                seconds[index] += time.process_time() - start
                gained += 0 if index else resident_megabytes() - resident
            own, peer = (total / len(lengths) * 1e6 for total in seconds)
            figures = {"Tercel": own, "peer": peer, "ratio": own / peer, "MB gained": gained}
            yield Finding(f"{name}, CPU", figures, own <= CPU_RATIO * peer and gained <= FLAT_MEGABYTES)


def run(settings: Namespace) -> bool:
    """True if every target is met."""
    started, control = time.monotonic(), Control(settings)
    if settings.export:
        for name, side in DETECTORS.items():
            control.exported(name, side)
        return True
    findings: list[Finding] = []
    for finding in itertools.chain.from_iterable(getattr(control, part)() for part in settings.parts):
        findings.append(finding)
        finding.show(time.monotonic() - started)
        if settings.json:
            text = json.dumps([vars(finding) for finding in findings], indent=1, default=lambda number: number.item())
            settings.json.write_text(text + "\n")
    return all(finding.is_met is not False for finding in findings)
