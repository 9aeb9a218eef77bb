"""Times `session.run` on numpy arrays whose shape changes with every call, as it does in OCR and text pipelines.

Tercel has never seen the shapes on which it is timed. ONNX Runtime has just run each, so its searches for algorithms,
which it repeats whenever a shape changes, do not count.
"""

import itertools
import random
import statistics
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.architectures import headline
from bench.architectures.schedule import Job, Link
from bench.architectures.trial import Trial
from bench.cases import Arrays
from bench.report.table import aligned
from bench.timing import Result
from zoo.architectures.table import Architecture
from zoo.models import make_inputs
from zoo.reference import ERROR_BOUNDS, relative_l2

IMAGE_MULTIPLE = 32  # which detectors need of both sides


def _feeds(trial: Trial) -> tuple[list[Arrays], list[Arrays]]:
    """Inputs to warm up on, and others to time. Each open size ranges from a quarter of the row's own to all of it."""
    sizes, count = trial.row.sizes, trial.settings.calls
    step = IMAGE_MULTIPLE if "height" in sizes else 1
    shapes = list(itertools.product(*(range(most, most // 4, -step) for most in sizes.values())))
    if len(shapes) < 2 * count:
        raise ValueError(f"its open sizes give only {len(shapes)} shapes")
    chosen = random.Random(0).sample(shapes, 2 * count)
    feeds = [make_inputs(trial.row.inputs, dict(zip(sizes, shape, strict=True))) for shape in chosen]
    return feeds[:count], feeds[count:]


def _outputs_path(trial: Trial, column: str) -> Path:
    return trial.model("f32").with_name(f"{column}.npz")


def _measure(trial: Trial, link: Link, column: str, session: Any, feeds: list[Arrays], rehearsals: int) -> None:
    times, samples = [], []
    with link.turn():
        for feed in feeds:
            for _ in range(rehearsals):
                session.run(None, feed)
            start = time.perf_counter()
            outputs = session.run(None, feed)
            times.append((time.perf_counter() - start) * 1e6)
            samples.append(outputs[0].ravel()[:: outputs[0].size // 4096 + 1].copy())
    np.savez(_outputs_path(trial, column), *samples)
    link.report(column, {"us": statistics.mean(times), "median_us": statistics.median(times), "calls_us": times})


def _export(trial: Trial, link: Link) -> None:
    if not trial.model("f32").exists():
        from zoo.architectures import build, export

        export.export(trial.row, build.seeded(trial.row, "cpu"), "f32", trial.settings.models)
    link.report("file", {})


def _in_tercel(trial: Trial, link: Link) -> None:
    from bench.architectures.runtimes import open_session

    session = open_session(trial.settings, trial.model("f32"))
    others, timed = _feeds(trial)
    for _ in range(2):  # the second round warms up what the first had compiled in the background
        for feed in others:
            held = session.run(None, feed)  # during the next run, as in the timed loop
        session.settle()
    del held
    _measure(trial, link, "tercel", session, timed, rehearsals=0)


def _in_onnxruntime(trial: Trial, link: Link) -> None:
    import onnxruntime

    provider = "CPUExecutionProvider" if trial.settings.provider == "cpu" else "CUDAExecutionProvider"
    if provider != "CPUExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(trial.model("f32"), providers=[provider], enable_fallback=0)
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"ONNX Runtime could not load {provider}")
    _, timed = _feeds(trial)
    session.run(None, timed[-1])
    _measure(trial, link, "ort", session, timed, rehearsals=2)


def _line(trial: Trial, results: Result) -> tuple[list[str], bool]:
    """ONNX Runtime uses TF32, so the two need agree only as float16 would."""
    own, peer = results["tercel"], results["ort"]
    if failure := own.get("failure") or peer.get("failure"):
        return [trial.row.name, *"-----", failure], False
    pairs = zip(*(np.load(_outputs_path(trial, column)).values() for column in ("tercel", "ort")), strict=True)
    error = float(np.max([relative_l2(*pair) for pair in pairs]))
    times = [f"{result[key]:,.0f}" for result in (own, peer) for key in ("us", "median_us")]
    return [trial.row.name, *times, f"{peer['us'] / own['us']:.2f}x", f"{error:.1g}"], error <= ERROR_BOUNDS["fp16"]


def run(settings: Namespace, rows: list[Architecture]) -> bool:
    trials = [Trial(settings, row) for row in rows]
    jobs = [Job(trial.row.name, ("file",), partial(_export, trial)) for trial in trials]
    for column, work in (("ort", _in_onnxruntime), ("tercel", _in_tercel)):
        jobs += [Job(trial.row.name, (column,), partial(work, trial), "file") for trial in trials]
    results = headline.run_jobs(settings, rows, lambda: jobs)
    lines = [_line(trial, results[trial.row.name]) for trial in trials]
    headings = ["model", "new shapes, mean us", "median", "ORT, repeated shape", "median", "gain", "difference"]
    print(aligned([headings, *(line for line, _ in lines)]), end="")
    return all(is_right for _, is_right in lines)
