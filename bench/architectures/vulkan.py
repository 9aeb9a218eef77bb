"""Times development architectures on Vulkan beside CUDA on the same card, and ranks the gap by kind of kernel."""

import json
import re
import statistics
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tercel
from bench.architectures.rank import Case, kind_of
from bench.architectures.runtimes import ready
from bench.architectures.trial import error_of
from bench.report.table import aligned
from bench.subject import NATIVE
from bench.timing import Call, Contender, Result
from bench.vulkan import WARM_UP_SECONDS
from zoo.reference import ERROR_BOUNDS

CUDA = "sm_86"  # of what Vulkan lacks, its kernels use only cp.async and more shared memory
MODELS_AT_ONCE = 8


def _ready(settings: Namespace, case: Case, target: str) -> tuple[tercel.IOBinding, Call]:
    session = Namespace(provider="cuda" if target == CUDA else "vulkan", option=settings.option * (target != CUDA))
    options = {} if target == NATIVE else {"target": target}
    return ready(session, case[2], dict(np.load(case[2].with_name("inputs.npz"))), **options)


def _gaps(results: Result, target: str) -> list[list[str]]:
    """What each kind of kernel adds to the ratio of the times, in the mean over the models."""
    gaps: dict[str, float] = defaultdict(float)
    for columns in results.values():
        for column, sign in ((target, 1), (CUDA, -1)):
            for segment in columns[column]["profile"]["segments"]:
                for kernel in segment["kernels"]:
                    kind = re.match(r"matmul|conv|attention|.*", kind_of(kernel))
                    gaps[kind[0] if kind else ""] += sign * kernel["microseconds"] / columns[CUDA]["us"]
    worst = sorted(gaps, key=lambda kind: -gaps[kind])[:8]
    return [["kind of kernel", f"{target} adds"], *([kind, f"{gaps[kind] / len(results):+.2f}"] for kind in worst)]


def _measure(settings: Namespace, chosen: list[Case], results: Result) -> bool:
    """The models compile side by side, and are then timed in turn."""
    targets = [CUDA, *settings.target]
    with ThreadPoolExecutor() as pool:
        jobs = [{target: pool.submit(_ready, settings, case, target) for target in targets} for case in chosen]
    is_right, is_warm = True, False
    for (row, file, model), sessions in zip(chosen, jobs, strict=True):
        name = model.parent.name
        if failures := [f"{target}: {job.exception()}" for target, job in sessions.items() if job.exception()]:
            print(f"{name}: FAILED", *failures, flush=True)
            is_right = False
            continue
        if not is_warm:
            Contender([sessions[targets[1]].result()[1]]).microseconds(WARM_UP_SECONDS)
            is_warm = True
        results[name] = {}
        expected = sessions[CUDA].result()[0].copy_outputs_to_cpu()
        for target, job in sessions.items():
            binding, call = job.result()
            if not (error := error_of(row, binding.copy_outputs_to_cpu(), expected)) <= ERROR_BOUNDS["fp" + file[1:]]:
                print(f"{name}: FAILED, as {target} differs from CUDA by {error:.2g}", flush=True)
                is_right = False
            time = Contender([call]).microseconds(settings.seconds)
            results[name][target] = {"us": time, "profile": binding.report("profile")}
        print(f"{name}:", ", ".join(f"{key} {found['us']:,.0f} us" for key, found in results[name].items()), flush=True)
    return is_right


def compare(settings: Namespace, chosen: list[Case]) -> bool:
    """True if every tier agrees with CUDA."""
    results: Result = {}
    is_right = True
    for first in range(0, len(chosen), MODELS_AT_ONCE):
        is_right &= _measure(settings, chosen[first : first + MODELS_AT_ONCE], results)
        if settings.json:
            settings.json.write_text(json.dumps(results))
    if not results:
        return False
    ratios = {name: [row[tier]["us"] / row[CUDA]["us"] for tier in settings.target] for name, row in results.items()}
    grid = [["", f"CUDA {CUDA}, us", *settings.target]]
    grid += [[name, f"{results[name][CUDA]['us']:,.0f}", *(f"{x:.2f}" for x in ratios[name])] for name in results]
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    grid.append(["geometric mean", "", *(f"{mean:.2f}" for mean in means)])
    print(aligned(grid), aligned(_gaps(results, settings.target[0])), sep="\n\n", flush=True)
    return is_right
