"""What must stay right however long or hard the library is driven: results across threads, and memory."""

import contextlib
import os
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tercel
from zoo.models import MODELS, Array, make_inputs
from zoo.reference import ERROR_BOUNDS, Reference, relative_l2

DIGITS = Path(__file__).parents[2] / "examples/digits.onnx"
THREADS, SHAPES_A_THREAD, RUNS_A_SHAPE = 8, 3, 25
FLAT_MEGABYTES = 4  # allocators take memory in steps of a few megabytes
MEMORY_ERROR = 6


@dataclass(frozen=True)
class Finding:
    name: str
    figures: dict[str, float]
    is_met: bool | None = None  # None where there is no target

    def show(self, seconds: float) -> None:
        verdict = {None: "", True: "ok", False: "MISSED"}[self.is_met]
        figures = (f"{key} {value:.{6 if abs(value) >= 1000 else 3}g}" for key, value in self.figures.items())
        print(f"[{seconds:5.1f} s] {verdict:6} {self.name:36} {', '.join(figures)}", flush=True)


def open_session(settings: Namespace, model: Path | bytes, **options: object) -> tercel.InferenceSession:
    given = dict(option.split("=", 1) for option in settings.option)
    return tercel.InferenceSession(model, providers=[(settings.provider, {"precision": "fp16", **options, **given})])


class _Shape:
    """Two sets of inputs, which take turns in the same memory, with their right results."""

    def __init__(self, reference: Reference, seed: int) -> None:
        sizes = {"batch": 1 + seed % 2, "length": 3 + seed}
        self.feeds = [make_inputs(MODELS["minilm"].inputs, sizes, 2 * seed + turn) for turn in range(2)]
        self.expected = [reference.run(feed)["last_hidden_state"] for feed in self.feeds]
        self.inputs = {name: array.copy() for name, array in self.feeds[0].items()}
        self.output = np.empty_like(self.expected[0])
        self.accepted = [b"", b""]

    def bind(self, binding: tercel.IOBinding) -> None:
        for name, array in self.inputs.items():
            binding.bind_ortvalue_input(name, tercel.OrtValue.ortvalue_from_numpy(array))
        binding.bind_output("last_hidden_state", "cpu", 0, np.float32, self.output.shape, self.output.ctypes.data)

    def is_right(self, run: Callable[[], None], turn: int) -> bool:
        for name, array in self.inputs.items():
            array[...] = self.feeds[turn][name]
        run()
        result = self.output.tobytes()
        if result != self.accepted[turn] and relative_l2(self.output, self.expected[turn]) <= ERROR_BOUNDS["fp16"]:
            self.accepted[turn] = result
        return result == self.accepted[turn]


def _count_wrong(session: tercel.InferenceSession, shapes: list[_Shape], runs: int) -> int:
    binding, wrong = session.io_binding(), 0
    for index in range(runs):
        shape = shapes[index // RUNS_A_SHAPE % len(shapes)]
        if index % RUNS_A_SHAPE == 0:
            shape.bind(binding)
        wrong += not shape.is_right(lambda: session.run_with_iobinding(binding), index % 2)
    return wrong


def threads_beside_torch(settings: Namespace, path: Path, runs: int) -> Finding:
    import torch

    session, reference = open_session(settings, path), Reference(path, threads=1)
    shapes = [_Shape(reference, seed) for seed in range(THREADS * SHAPES_A_THREAD)]
    ones = torch.ones(512, 512, device="cuda" if torch.cuda.is_available() else "cpu")
    products = wrong_products = 0
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(_count_wrong, session, shapes[thread::THREADS], runs) for thread in range(THREADS)]
        while not all(job.done() for job in jobs):
            products += 1
            factor = products % 7
            wrong_products += not bool((ones * factor @ ones == len(ones) * factor).all())
            time.sleep(0.001)
    wrong = sum(job.result() for job in jobs)
    figures = {"wrong": wrong, "PyTorch products": products, "wrong products": wrong_products}
    return Finding(f"minilm, {THREADS} threads x {runs} runs", dict(figures), not wrong and not wrong_products)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _megabytes() -> Array:
    """Resident on the host, and in use on the whole GPU."""
    import torch

    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return np.array([resident_megabytes(), (total - free) / 2**20])


def _growth(name: str, repeat: Callable[[int], None], count: int) -> Finding:
    _megabytes()
    repeat(max(count // 10, 64))
    before = _megabytes()
    repeat(count)
    host, device = map(float, _megabytes() - before)
    return Finding(name, {"host MB gained": host, "device MB gained": device}, max(host, device) <= FLAT_MEGABYTES)


def _images(count: int) -> Array:
    return np.random.default_rng(0).random((count, 1, 8, 8), np.float32)


def memory_over_runs(settings: Namespace, runs: int) -> Finding:
    session = open_session(settings, DIGITS)
    binding, inputs = session.io_binding(), [session.to_device(_images(batch)) for batch in range(32, 0, -1)]

    def repeat(count: int) -> None:
        for index in range(count):
            binding.bind_ortvalue_input("image", inputs[index % len(inputs)])
            session.run_with_iobinding(binding)

    return _growth(f"{runs} runs of changing shapes", repeat, runs)


def memory_over_sessions(settings: Namespace, sessions: int) -> Finding:
    feed = {"image": _images(1)}

    def repeat(count: int) -> None:
        list(pool.map(lambda _: open_session(settings, DIGITS).run(None, feed), range(count)))

    with ThreadPoolExecutor(4) as pool:
        return _growth(f"{sessions} sessions", repeat, sessions)


def _take_all_memory(session: tercel.InferenceSession) -> list[tercel.OrtValue]:
    provider = next(
        item
        for item in tercel.get_devices()["providers"]
        if session.get_providers()[0].lower().startswith(item["name"])
    )
    left, taken = max(device["memory_bytes"] for device in provider["devices"]), []
    for size in (1 << 30, 1 << 24):
        with contextlib.suppress(tercel.Error):
            while left >= size:
                taken.append(session.empty([size], np.uint8))
                left -= size
    return taken


def out_of_memory(settings: Namespace) -> Finding:
    """Fills the GPU. The host's memory is not ours to fill, so there a limit stands in."""
    is_cpu = settings.provider == "cpu"
    session = open_session(settings, DIGITS, memory_limit=is_cpu << 20)
    small, large = {"image": _images(4)}, {"image": _images(1 << 17)}
    before, code = session.run(None, small)[0], 0
    taken = [] if is_cpu else _take_all_memory(session)
    try:
        session.run(None, large)
    except tercel.Error as error:
        code = error.code
    taken.clear()
    has_survived = np.array_equal(session.run(None, small)[0], before)
    return Finding(
        "out of memory", {"error code": code, "survived": has_survived}, code == MEMORY_ERROR and has_survived
    )
