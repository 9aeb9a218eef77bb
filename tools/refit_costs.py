"""Times tile configurations on a GPU, and refits the cost parameters of its card family to them.

    cmake --build build --target tile-probe
    python tools/refit_costs.py --target sm_90,sm_86 --seconds 55

A third of the workloads are held out of the fit. The report gives the regret before and after: how much slower the
cost model's choice is than the fastest configuration that was timed. Every prediction comes from the library's own
cost functions, through tools/refit/probe.c.
"""

import argparse
import random
import re
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

ROOT = Path(__file__).resolve().parent.parent
WORKLOAD_COUNT = 2000  # more than any run has time for; each prefix is a fair sample
CLOSING_SECONDS = 2.0  # in which the probe times the kernels that it has compiled by its deadline
FLOP_RANGE = {"f16": (2e7, 4e10), "f32": (2e7, 2e10)}  # from launch-bound to about 100 us on a large card
MAX_TENSOR_ELEMENTS = 24 << 20
PRIOR_WEIGHT = 0.1  # changing a parameter by a factor of e costs as much as one sample that is 10% off
OUTLIER_ERROR = 0.05  # relative errors beyond this count linearly, not squared
DERIVATIVE_STEP = 0.03  # in the logarithm of a parameter; wide enough to reach across the models' kinks
MAX_ITERATIONS = 40


def draw_workload(rng: random.Random) -> tuple[str, float, int]:
    """A line as in tools/refit/workload.h, its floating-point operations, and the elements of its largest tensor."""

    def size(low: int, high: int, multiple: int) -> int:
        return max(round(low * (high / low) ** rng.random() / multiple), 1) * multiple

    kind = rng.choices(["gemm", "conv", "attention", "gemm4", "grouped"], [9, 7, 3, 2, 2])[0]
    dtype = "f32" if kind in ("gemm", "conv", "grouped") and rng.random() < 0.25 else "f16"
    epilogue = rng.randrange(4)
    if kind == "attention":
        heads, queries, head_dim = (
            size(2, 256, 2),
            size(32, 4096, rng.choice([1, 64])),
            rng.choice([32, 64, 64, 80, 128]),
        )
        keys, is_causal = (queries, rng.random() < 0.35) if rng.random() < 0.75 else (size(64, 4096, 1), False)
        line = f"attention f16 {heads} {queries} {keys} {head_dim} {int(is_causal)}"
        return line, 4 * heads * queries * keys * head_dim, heads * max(queries, keys) * head_dim
    if kind == "conv":
        batch, side, multiple = rng.choice([1, 1, 1, 2, 8, 32]), size(7, 256, 1), rng.choice([16, 32, 64, 64])
        channels, window, stride = size(16, 1024, multiple), rng.choice([3, 3, 3, 3, 5]), rng.choice([1, 1, 1, 2])
        filters = max(round(channels * rng.choice([0.5, 1, 1, 2]) / 16), 1) * 16
        pixels, weights = batch * side * side, filters * channels * window * window
        line = f"conv {dtype} {batch} {side} {channels} {filters} {window} {stride} {epilogue % 3}"
        return line, 2 * pixels * weights / stride**2, max(pixels * max(channels, filters), weights)
    if kind == "grouped":
        batch, side, channels = rng.choice([1, 1, 8, 32]), size(7, 96, 1), size(32, 1024, 32)
        width, window = rng.choice([(1, 7), (1, 7), (1, 9), (1, 13), (1, 31), (2, 3), (4, 3), (8, 3)])
        stride, elements = rng.choice([1, 2]) if width == 1 else 2, batch * side * side * channels
        line = f"grouped {dtype} {batch} {side} {channels} {channels} {window} {stride} {epilogue % 3}"
        return f"{line} {channels // width}", 2 * elements * width * (window / stride) ** 2, elements
    if kind == "gemm4":
        m, n, k = size(16, 1024, 1), size(512, 12288, 128), size(512, 12288, 128)
    else:
        multiple = rng.choice([16, 64, 64, 128])
        m, n, k = size(32, 32768, rng.choice([1, 64])), size(32, 6144, multiple), size(32, 6144, multiple)
    return f"{kind} {dtype} {m} {n} {k} {epilogue}", 2 * m * n * k, max(m * n, m * k, n * k)


def workloads(seed: int, count: int) -> list[str]:
    rng = random.Random(seed)
    lines: dict[str, None] = {}
    while len(lines) < count:
        line, flops, elements = draw_workload(rng)
        least, most = FLOP_RANGE[line.split()[1]]
        if least <= flops <= most and elements <= MAX_TENSOR_ELEMENTS:
            lines[line] = None
    return list(lines)


def measure(settings: argparse.Namespace, target: str, seconds: float, path: Path) -> None:
    """The samples reach a draft as they are timed, and replace those of an earlier run only if this one has some."""
    compiling = max(seconds - CLOSING_SECONDS, seconds / 2)
    command = [settings.probe, "measure", settings.provider, target, str(compiling), str(settings.flush_mb)]
    lines = (
        settings.workloads.read_text().splitlines() if settings.workloads else workloads(settings.seed, WORKLOAD_COUNT)
    )
    text = "".join(" ".join(line.split()) + "\n" for line in lines if line.strip())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    with draft.open("w") as output:
        try:
            if subprocess.run(
                command, input=text, stdout=output, text=True, timeout=seconds + CLOSING_SECONDS
            ).returncode:
                print(f"{target}: the probe failed", file=sys.stderr)
        except subprocess.TimeoutExpired:
            print(f"{target}: the probe was stopped at the time limit", file=sys.stderr)
    whole_lines = draft.read_text().split("\n")[:-1]
    if len(whole_lines) <= 2:
        draft.unlink()
        sys.exit(f"{target}: nothing was measured")
    draft.write_text("\n".join(whole_lines) + "\n")
    draft.replace(path)


@dataclass
class Samples:
    card: str
    target: str
    workloads: list[str]
    keys: list[str]
    nanoseconds: Floats


def read_samples(path: Path) -> Samples:
    try:
        card, target, *lines = path.read_text().strip().splitlines()
        names, keys, times = zip(*(line.split("\t") for line in lines), strict=True)
        return Samples(card, target, list(names), list(keys), np.array(times, dtype=np.float64))
    except (OSError, ValueError) as error:
        sys.exit(f"{path} cannot be read as samples: {error}")


@dataclass
class CostModel:
    family: str
    parameters: Floats
    predict: Callable[[Floats], Floats]  # the nanoseconds of each sample under these parameters


@contextmanager
def cost_model(probe: Path, samples: Samples) -> Iterator[CostModel]:
    with subprocess.Popen([probe, "predict", samples.target], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        requests, replies = process.stdin, process.stdout
        assert requests and replies

        def predict(parameters: Floats) -> Floats:
            requests.write(parameters.tobytes())
            requests.flush()
            return np.frombuffer(replies.read(samples.nanoseconds.nbytes))

        lines = "".join(f"{name}\t{key}\n" for name, key in zip(samples.workloads, samples.keys, strict=True))
        requests.write(f"{lines}\n".encode())
        requests.flush()
        header = replies.readline().decode().split()
        if not header:
            sys.exit("the probe refused the samples")
        yield CostModel(header[0], np.frombuffer(replies.read(int(header[1]))), predict)


Groups = dict[str, NDArray[np.intp]]  # the numbers of each workload's samples


def group_samples(samples: Samples, is_usable: NDArray[np.bool_]) -> Groups:
    numbers: dict[str, list[int]] = {}
    for number in np.flatnonzero(is_usable):
        numbers.setdefault(samples.workloads[number], []).append(int(number))
    return {name: np.array(group) for name, group in numbers.items() if len(group) > 1}


def is_held_out(workload: str) -> bool:
    return zlib.crc32(workload.encode()) % 3 == 0


def fit(model: CostModel, measured: Floats, groups: Groups) -> Floats:
    """Levenberg-Marquardt on the logarithms of the parameters, which keeps them positive."""
    numbers = np.concatenate(list(groups.values()))
    owner = np.repeat(np.arange(len(groups)), [len(group) for group in groups.values()])
    times = measured[numbers]
    # Errors are relative, and matter less the further a configuration is from being the fastest.
    weight = np.array([measured[group].min() for group in groups.values()])[owner] / times**2

    def residuals(logs: Floats) -> Floats:
        error = model.predict(model.parameters * np.exp(logs))[numbers] - times
        # Only differences within a workload decide a choice, so each has a free offset.
        offset = np.bincount(owner, error * weight**2) / np.bincount(owner, weight**2)
        relative = (error - offset[owner]) * weight
        return np.concatenate([relative / (1 + (relative / OUTLIER_ERROR) ** 2) ** 0.25, PRIOR_WEIGHT * logs])

    logs, identity, damping = np.zeros(len(model.parameters)), np.eye(len(model.parameters)), 0.1
    current = residuals(logs)
    for _ in range(MAX_ITERATIONS):
        differences = [residuals(logs + step) - residuals(logs - step) for step in identity * DERIVATIVE_STEP]
        jacobian = np.array(differences) / (2 * DERIVATIVE_STEP)
        while damping < 1e4:
            moved = logs - np.linalg.solve(jacobian @ jacobian.T + damping * identity, jacobian @ current)
            trial = residuals(moved)
            if trial @ trial < current @ current:
                break
            damping *= 4
        else:
            break
        has_converged = trial @ trial > 0.9999 * (current @ current)
        logs, current, damping = moved, trial, damping / 3
        if has_converged:
            break
    return np.array([float(f"{value:.4g}") for value in model.parameters * np.exp(logs)])


def regrets(predicted: Floats, measured: Floats, groups: Groups) -> Floats:
    """For each workload, the time of the model's choice over the best time."""
    return np.array([measured[group[predicted[group].argmin()]] / measured[group].min() for group in groups.values()])


def mean_regret(ratios: Floats) -> float:
    return float(np.exp(np.log(ratios).mean()) - 1)


def report(title: str, before: Floats, after: Floats, measured: Floats, groups: Groups) -> None:
    for kind in [*sorted({name.split()[0] for name in groups}), "all"]:
        chosen = {name: group for name, group in groups.items() if kind in ("all", name.split()[0])}
        old, new = regrets(before, measured, chosen), regrets(after, measured, chosen)
        means, worst = (
            f"{mean_regret(old):6.1%} -> {mean_regret(new):6.1%}",
            f"{old.max() - 1:6.1%} -> {new.max() - 1:6.1%}",
        )
        print(f"  {title:9}{kind:10}{len(chosen):9}   {means}   {worst}")


def parameter_names(source: Path) -> list[str]:
    """The designators of the fields of CostParameters, in order."""
    header = (source / "cost_parameters.h").read_text()
    bodies = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL))
    members = re.findall(r"^  (\w+) (\w+);", bodies["CostParameters"], re.MULTILINE)
    return [
        f".{model}.{name}" for kind, model in members for name in re.findall(r"^  double (\w+);", bodies[kind], re.M)
    ]


def write_record(source: Path, family: str, parameters: Floats, origin: str) -> Path:
    """Writes the family's parameters under `source`, which is src/target, and points its record at them."""
    symbol, path, table = f"{family.upper()}_COSTS", source / "costs" / f"{family}.c", source / "family.c"
    rows = "".join(
        f"    {name} = {value:g},\n" for name, value in zip(parameter_names(source), parameters, strict=True)
    )
    path.write_text(
        f"// Written by tools/refit_costs.py from the samples of {origin}.\n"
        f'#include "target/cost_parameters.h"\n\nconst CostParameters {symbol} = {{\n{rows}}};\n'
    )
    text, declaration = table.read_text(), f"extern const CostParameters {symbol};\n"
    if declaration not in text:
        text = text.replace("extern const", f"{declaration}extern const", 1)
    table.write_text(re.sub(rf'("{family}",\s+)&?\w+', rf"\1&{symbol}", text))
    return path


def refit(settings: argparse.Namespace, path: Path) -> None:
    samples = read_samples(path)
    measured = samples.nanoseconds
    with cost_model(settings.probe, samples) as model:
        before = model.predict(model.parameters)
        is_usable = np.isfinite(before) & (measured > 0)
        groups = group_samples(samples, is_usable)
        print(f"{path.name}: {samples.card}, family {model.family}; {len(measured)} samples of {len(groups)} workloads")
        if not is_usable.all():
            print(f"  {np.sum(~is_usable)} samples have no time or are not candidates in this build, and are left out")
        held_out = {name: group for name, group in groups.items() if is_held_out(name)}
        fitted = {name: group for name, group in groups.items() if name not in held_out}
        if not held_out or not fitted:
            sys.exit(f"{path} has too few workloads for a fit; measure for longer")
        parameters = fit(model, measured, fitted)
        after = model.predict(parameters)
    print(f"  {'':19}workloads   mean regret        worst regret")
    report("fitted", before, after, measured, fitted)
    report("held out", before, after, measured, held_out)
    if not settings.write:
        return
    if mean_regret(regrets(after, measured, held_out)) >= mean_regret(regrets(before, measured, held_out)):
        print("  the record stays as it is, since the fit is no better on the held-out workloads")
    else:
        print(f"  wrote {write_record(settings.source, model.family, parameters, f'{path.stem} on {samples.card}')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--target", default="native", help="targets, separated by commas; native is the card's own")
    add("--provider", default="cuda")
    add("--seconds", type=float, default=0, help="for measuring all the targets; 0 fits the stored samples")
    add("--samples", type=Path, default=ROOT / "tools/refit/samples", help="the folder with a file for each target")
    add("--write", action="store_true", help="store the fit in the source, if it lowers the held-out regret")
    add("--no-fit", action="store_true", help="only measure")
    add("--seed", type=int, default=1, help="of the workloads")
    add("--workloads", type=Path, help="a file of workloads (see tools/refit/workload.h) in place of the seeded ones")
    add("--flush-mb", type=int, default=64, help="read before each run to flush L2, so it should exceed that")
    add("--probe", type=Path, default=ROOT / "build/tile-probe")
    add("--source", type=Path, default=ROOT / "src/target", help="the folder that --write changes")
    settings = parser.parse_args()
    if not settings.probe.exists():
        parser.error(f"{settings.probe} is missing: run `cmake --build build --target tile-probe`")
    paths = {target: settings.samples / f"{target}.tsv" for target in map(str.strip, settings.target.split(","))}
    end = time.monotonic() + settings.seconds
    for done, (target, path) in enumerate(paths.items() if settings.seconds > 0 else ()):
        measure(settings, target, max(end - time.monotonic(), 0) / (len(paths) - done), path)
    for path in () if settings.no_fit else paths.values():
        refit(settings, path)


if __name__ == "__main__":
    main()
