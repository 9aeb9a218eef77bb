"""Makes, checks and times the architectures: which jobs there are, and in what order."""

import contextlib
import importlib
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from bench.architectures.schedule import Job, Schedule
from bench.architectures.trial import Trial
from bench.timing import Result
from zoo.architectures.table import Architecture

COLUMNS = ("compile", "eager", "native", "f32", "sm_86", "ort", "ort_f32", "cold")
ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a process that has started CUDA cannot fork
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_FREEZING": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
}


def _import_once(rows: list[Architecture], columns: list[str]) -> None:
    """What each forked job would otherwise take seconds to import. A job reports the library that it misses."""
    modules = [
        "zoo.architectures.local",
        "torch.onnx._internal.exporter._core",
        "onnxscript.function_libs.torch_lib.ops",
    ]
    for module in modules + ["torch._inductor.compile_fx"] * ("compile" in columns):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for library, name in (row.source.split(".") for row in rows):
        with contextlib.suppress(ImportError, RuntimeError):
            getattr(importlib.import_module(library), name, None)


def _jobs(trials: list[Trial], columns: list[str]) -> list[Job]:
    """The long ones come first, so that the short ones fill the gaps."""
    from bench.architectures import in_pytorch, runtimes

    readers: dict[str, tuple[Callable[..., None], str]] = {
        "native": (runtimes.in_tercel, "f16"),
        "f32": (runtimes.in_tercel, "f32"),
        "ort": (runtimes.in_onnxruntime, "f16"),
        "ort_f32": (runtimes.in_onnxruntime, "f32"),
        "sm_86": (partial(runtimes.in_tercel, target="sm_86"), "f16"),
        "cold": (runtimes.first_result, "f16"),
    }
    files = sorted({file for column, (_, file) in readers.items() if column in columns}, reverse=True)
    made = ("reference", *(f"{file} file" for file in files), *["eager"] * ("eager" in columns))
    jobs = [Job(trial.row.name, made, partial(in_pytorch.make, trial, files)) for trial in trials]
    for trial in trials if "compile" in columns else ():
        jobs.append(Job(trial.row.name, ("compile",), partial(in_pytorch.compiled, trial), "reference"))
    for column, (work, file) in readers.items():
        for trial in trials if column in columns else ():
            job = partial(work, trial, column=column, file=file)
            jobs.append(Job(trial.row.name, (column,), job, f"{file} file"))
    return jobs


def run_jobs(settings: Namespace, rows: list[Architecture], list_jobs: Callable[[], list[Job]]) -> Result:
    """Returns the results by row and column. `list_jobs` is called once the environment is set."""
    start, results = time.monotonic(), {row.name: Result() for row in rows}
    report = {"settings": vars(settings), "rows": results}

    def record(row: str, column: str, result: Result) -> None:
        results[row][column] = result | {"at_s": round(time.monotonic() - start, 1)}
        figures = [f"{result[key]:.4g} {key}" for key in ("us", "seconds", "error") if key in result]
        print(
            f"[{time.monotonic() - start:5.1f} s] {row} {column}", *figures, result.get("failure", ""), file=sys.stderr
        )
        if settings.json:
            draft = settings.json.with_suffix(".draft")
            draft.write_text(json.dumps(report, indent=1, default=str) + "\n")
            draft.replace(settings.json)

    os.environ.update(ENVIRONMENT | dict(os.environ))
    settings.models.mkdir(parents=True, exist_ok=True)
    Schedule(list_jobs(), settings.at_once or len(os.sched_getaffinity(0)), start + settings.limit, record).run()
    return results


def run(settings: Namespace, rows: list[Architecture]) -> Result:
    def list_jobs() -> list[Job]:
        _import_once(rows, settings.columns)
        return _jobs([Trial(settings, row) for row in rows], settings.columns)

    return run_jobs(settings, rows, list_jobs)
