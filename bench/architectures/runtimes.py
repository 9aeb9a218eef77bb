"""The jobs that read the ONNX files: Tercel's, and ONNX Runtime's."""

import os
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime

import tercel
from bench.architectures.schedule import Link, describe
from bench.architectures.trial import Trial
from bench.cases import Arrays
from bench.peers.ort import bound
from bench.tercel_contender import settled, shapes_of
from bench.timing import Call, Result


def open_session(settings: Namespace, model: Path, **options: str) -> tercel.InferenceSession:
    given = dict(option.split("=", 1) for option in settings.option)
    return tercel.InferenceSession(model, providers=[(settings.provider, options | given)])


def ready(settings: Namespace, model: Path, inputs: Arrays, **options: str) -> tuple[tercel.IOBinding, Call]:
    """With default settings but for the shapes, so the file's types decide the precision."""
    return settled(open_session(settings, model, shapes=shapes_of(inputs), **options), inputs, settings.provider)


def in_tercel(trial: Trial, link: Link, column: str, file: str, **options: str) -> None:
    binding, call = ready(trial.settings, trial.model(file), trial.inputs(file), **options)
    version = {"version": binding.report("plan")["device"]}
    link.report(column, version | trial.measure(link, binding.copy_outputs_to_cpu(), call))


def first_result(trial: Trial, link: Link, column: str, file: str) -> None:
    """From a process that has not yet loaded the driver, with Tercel's cache and the driver's off."""
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    inputs = trial.inputs(file)
    with link.turn():
        start = time.perf_counter()
        session = open_session(trial.settings, trial.model(file), cache="off")
        outputs = session.run(None, inputs)
        seconds = time.perf_counter() - start
    link.report(column, {"seconds": seconds, "error": trial.error(outputs)})


def _ort_session(trial: Trial, file: str, provider: str, options: dict[str, int]) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = 1 if options else 0
    for size, count in trial.row.sizes.items():
        settings.add_free_dimension_override_by_name(size, count)
    return onnxruntime.InferenceSession(trial.model(file), settings, providers=[(provider, options)], enable_fallback=0)


def _ort_variant(trial: Trial, link: Link, file: str, provider: str, **options: int) -> Result:
    session = _ort_session(trial, file, provider, options)
    binding = bound(session, provider, trial.inputs(file))
    call = partial(session.run_with_iobinding, binding)
    for _ in range(4):  # the first runs search and capture
        call()
    return trial.measure(link, binding.copy_outputs_to_cpu(), call)


def in_onnxruntime(trial: Trial, link: Link, column: str, file: str) -> None:
    """Reports the best variant so far, as a capture that fails may spoil the process. float32 is its default, TF32."""
    provider = "CPUExecutionProvider" if trial.settings.provider == "cpu" else "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError(f"this ONNX Runtime has no {provider}")
    variants: dict[str, dict[str, int]] = {"plain": {}}
    if provider != "CPUExecutionProvider":
        onnxruntime.preload_dlls()
        layouts = (0, 1) if b"\x22\x04Conv" in trial.model(file).read_bytes() else (0,)  # a node's op_type
        variants = {
            f"graph={graph} nhwc={nhwc}": {"enable_cuda_graph": graph, "prefer_nhwc": nhwc}
            for graph in (0, 1)
            for nhwc in layouts
        }
    results: dict[str, Result] = {}
    for name, options in variants.items():
        try:
            results[name] = _ort_variant(trial, link, file, provider, **options)
        except Exception as failure:  # its errors have no common base
            results[name] = {"failure": describe(failure)}
        best = min(results.values(), key=lambda result: result.get("us", float("inf")))
        facts = {"version": f"ONNX Runtime {onnxruntime.__version__}", "variants": results}
        if len(results) < len(variants):
            facts["note"] = f"only {len(results)} of {len(variants)} variants were tried"
        link.report(column, best | facts)
