"""Checks and profiles the files of development architectures, and ranks the time lost by kind of kernel."""

import json
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.architectures.runtimes import ready
from bench.architectures.trial import error_of
from bench.report.table import aligned
from bench.subject import NATIVE
from bench.timing import Contender, Result
from zoo.architectures import files
from zoo.architectures.table import Architecture
from zoo.reference import ERROR_BOUNDS, Reference

Case = tuple[Architecture, str, Path]  # with the file's type and its path


def cases(settings: Namespace, rows: list[Architecture]) -> list[Case]:
    """Those that were made, and those that can be filled."""

    def find(row: Architecture, file: str) -> Case:
        if settings.stripped and (stripped := settings.stripped / f"{row.name}-{file}.npz").exists():
            files.fill(stripped, settings.models)
        return row, file, files.model_path(settings.models, row.name, file)

    with ThreadPoolExecutor() as pool:
        found = [pool.submit(find, row, file) for row in rows for file in settings.files]
    return [job.result() for job in found if job.result()[2].exists()]


def _options(target: str) -> dict[str, str]:
    return {} if target == NATIVE else {"target": target}


def check(settings: Namespace, chosen: list[Case]) -> bool:
    """Against ONNX Runtime on the CPU. All kernels are compiled first, which also fills the kernel cache."""

    def outputs(case: Case, target: str) -> list[np.ndarray]:
        inputs = dict(np.load(case[2].with_name("inputs.npz")))
        return ready(settings, case[2], inputs, **_options(target))[0].copy_outputs_to_cpu()

    with ThreadPoolExecutor() as pool:
        jobs = [{target: pool.submit(outputs, case, target) for target in settings.target} for case in chosen]
    is_right = True
    for (row, file, model), results in zip(chosen, jobs, strict=True):
        expected = Reference(model, optimize=file == "f32").run(dict(np.load(model.with_name("inputs.npz"))))
        for target, job in results.items():
            error = np.inf if job.exception() else error_of(row, job.result(), list(expected.values()))
            passed = error <= ERROR_BOUNDS["fp" + file[1:]]
            print(
                f"{model.parent.name} {target}: error {error:.2g}",
                "" if passed else f"FAILED {job.exception() or ''}",
                flush=True,
            )
            is_right &= passed
    return is_right


def kind_of(kernel: Result) -> str:
    """The name without its tile sizes."""
    return re.sub(r"_\d+(x\d+)+\w*", "", kernel["name"])


def _lost(kernel: Result) -> float:
    """Only CUDA has a roofline. Elsewhere all of a kernel's time counts."""
    return float(kernel["lost_microseconds" if "lost_microseconds" in kernel else "microseconds"])


def _by_work(profile: Result) -> dict[tuple[str, int, int], list[Result]]:
    groups = defaultdict(list)
    for kernel in _kernels(profile):
        groups[kernel["name"], kernel["flops"], kernel["bytes"]].append(kernel)
    return groups


def below_half_of_roofline(profiles: Result) -> list[list[str]]:
    """Counts the kernels that take over 2% of a model's time, with their equals, and last at least 5 us."""
    counts: dict[str, list[bool]] = defaultdict(list)
    for profile in profiles.values():
        for group in _by_work(profile).values():
            time, calls = (sum(kernel[key] for kernel in group) for key in ("microseconds", "calls"))
            if time > 0.02 * profile["microseconds"] and time >= 5 * calls:
                counts[kind_of(group[0])].append(2 * sum(map(_lost, group)) > time)
    lines = [[kind, str(len(slow)), str(sum(slow))] for kind, slow in sorted(counts.items())]
    return [["kind of kernel", "large kernels", "below half of roofline"], *lines]


def _kernel_lines(profile: Result, count: int) -> Iterator[list[str]]:
    """Kernels that do the same work are added up."""
    groups = _by_work(profile)
    yield ["kernel", "count", "us", "lost us", "TFLOP/s", "GB/s", "writes", "last node"]
    for (name, flops, size), group in sorted(groups.items(), key=lambda item: -sum(map(_lost, item[1])))[:count]:
        time, calls = sum(kernel["microseconds"] for kernel in group), sum(kernel["calls"] for kernel in group)
        written = [f"{port['type']}{port['shape']}".replace(" ", "") for port in group[0]["buffers"] if port["written"]]
        rates = (f"{amount * calls / max(time, 1e-3):.0f}" for amount in (flops / 1e6, size / 1e3))
        yield [
            name,
            str(calls),
            f"{time:.1f}",
            f"{sum(map(_lost, group)):.1f}",
            *rates,
            "".join(written[-1:]),
            "".join(group[0]["nodes"][-1:])[-40:],
        ]


def _kernels(profile: Result) -> list[Result]:
    return [kernel for segment in profile["segments"] for kernel in segment["kernels"]]


def ranking(profiles: Result) -> list[list[str]]:
    """Each model weighs the same, as it does in a geometric mean."""
    shares: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for model, profile in profiles.items():
        for kernel in _kernels(profile):
            shares[kind_of(kernel)][model] += _lost(kernel) / profile["microseconds"]
    grid = [["kind of kernel", "mean loss", "models", "most in"]]
    for kind, models in sorted(shares.items(), key=lambda item: -sum(item[1].values())):
        worst = ", ".join(f"{name} {models[name]:.0%}" for name in sorted(models, key=lambda name: -models[name])[:3])
        grid.append([kind, f"{sum(models.values()) / len(profiles):.1%}", str(len(models)), worst])
    return grid


def rank(settings: Namespace, chosen: list[Case]) -> bool:
    profiles, is_whole = {}, True
    for _, _, model in chosen:
        for target in settings.target:
            name = model.parent.name + f" {target}" * (target != NATIVE)
            try:
                binding, call = ready(settings, model, dict(np.load(model.with_name("inputs.npz"))), **_options(target))
            except Exception as failure:
                print(f"{name}: FAILED {failure}", flush=True)
                is_whole = False
                continue
            time = Contender([call]).microseconds(settings.seconds)
            profiles[name] = profile = binding.report("profile")
            print(f"{name}: {time:,.0f} us, {profile['kernel_count']} kernels", flush=True)
            if settings.kernels:
                print(aligned(list(_kernel_lines(profile, settings.kernels))), flush=True)
            if settings.json:
                settings.json.write_text(json.dumps(profiles))
    print(aligned(ranking(profiles)), aligned(below_half_of_roofline(profiles)), sep="\n\n")
    return is_whole
