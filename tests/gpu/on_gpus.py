"""Runs ONNX's cases, the pitfalls, the product cases and the checks of device_sessions.py on every real GPU provider.

Usage: python -m tests.gpu.on_gpus [FOLDER...]

Processes run side by side, with many cases each. The table counts a case as refused if it needs a type that the device
lacks, and as late if the time ran out before it. Only a table without failed or late cases gives status 0.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.conformance import (
    CASES,
    DATA,
    KNOWN_FAILURES,
    with_exact_results,
)
from tests.support.harness import (
    BUILD,
    ROOT,
    run,
    succeeded,
    tercel_json,
)
from tests.support.lavapipe import SMALL_DEVICE
from tests.support.pitfalls import PITFALLS

SUITES = ("sessions", "extra", "pitfalls", "onnx", "products")
SMALL_CASES_PER_PROCESS, PRODUCTS_PER_PROCESS = 128, 24
TIERS = ("plain", "khr", "nv2")
OUTCOMES = ("passed", "refused", "failed", "late")
SPOILS_THE_PROCESS = re.compile(r"CUDA: |device is lost")


@dataclass
class Row:
    provider: str
    name: str
    flags: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    results: list = field(default_factory=list)  # of (outcome, case, message)


def call(words, deadline, variables):
    """Returns the output, and how the process ended: None if it ran out of time."""
    paths = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), *sys.path]),
        "TERCEL_LIBRARY": str(BUILD / "libtercel.so"),
    }
    if time.monotonic() >= deadline:
        return "", None
    try:
        environment = os.environ | paths | {"TERCEL_CACHE_DIR": "off"} | variables
        done = run(*words, env=environment, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(errors="replace"), None
    return done.stdout, done


def ending(done):
    return " ".join([f"status {done.returncode}", *done.stderr.strip().splitlines()[-1:]])


def run_cases(row, cases, deadline):
    """After a crash or a fault of the device, a new process takes the remaining cases."""
    while cases:
        words = [BUILD / "tercel", "test", *cases, f"--provider={row.provider}", "--option=threads=2", *row.flags]
        output, done = call(words, deadline, row.variables)
        for line in re.findall(r"^(?:PASS|FAIL) .*", output, re.M):
            case, message = cases[0], line.partition(f"{cases[0]}: ")[2]
            outcome = "passed" if line.startswith("PASS") else "refused" if "the device lacks" in line else "failed"
            row.results.append((outcome, case.name, message))
            cases = cases[1:]
            if outcome == "failed" and SPOILS_THE_PROCESS.search(message):
                break
        else:
            if not done:
                row.results += [("late", case.name, "") for case in cases]
                return
            if cases:
                row.results.append(("failed", cases[0].name, ending(done)))
                cases = cases[1:]


def run_check(row, name, deadline):
    program = f"from tests.support import device_sessions; device_sessions.{name}({row.provider!r})"
    _, done = call([sys.executable, "-c", program], deadline, {})
    row.results.append(
        ("late", name, "") if not done else ("failed" if done.returncode else "passed", name, ending(done))
    )


def product_rows(provider, target):
    """Each comes with the folder of its cases."""
    settings = [("fp32", []), ("fp16", [])]
    if target == "sm_90":
        settings += [(f"fp16 {other}", [f"--target={other}"]) for other in ("sm_89", "sm_120_on_90")]
    if provider == "vulkan":
        settings += [(f"fp16 {tier}", [f"--target={tier}"]) for tier in TIERS[: TIERS.index(target)]]
        settings += [("fp16 without choice", ["--option=limits=choice=0"])] * (target == "nv2")
        settings.append(("fp16 small device", [f"--option=limits={SMALL_DEVICE}"]))
    for name, flags in settings:
        precision = name.split()[0]
        for kind, bound in (("exact", 0), ("close", 1e-5 if precision == "fp32" else 3e-3)):
            words = [*flags, f"--precision={precision}", f"--relative-l2={bound}"]
            yield Row(provider, f"{kind} {name}", words), kind
    yield Row(provider, "float8 and float4", ["--precision=fp16", "--relative-l2=0"]), "narrow"
    exact = ["--precision=tf32" if provider == "cuda" else "--precision=fp16", "--relative-l2=0"]
    yield Row(provider, "exact, last tilings", exact, {"TERCEL_TILING_RANK": "-1"}), "exact"


def cases_in(folder):
    cases = sorted(data.parent for data in folder.rglob("test_data_set_0"))
    if not cases:
        sys.exit(f"{folder} holds no case")
    return cases


def run_suites(settings, targets, scratch, pool):
    deadline, rows, jobs = time.monotonic() + settings.seconds, [], []

    def submit(row, cases, per_process):
        count = -(-len(cases) // per_process)
        jobs.extend(pool.submit(run_cases, row, cases[first::count], deadline) for first in range(count))
        rows.append(row)

    def submit_everywhere(name, cases, per_process):
        for provider in targets:
            submit(Row(provider, name), cases, per_process)

    if "products" in settings.suites:
        writing = pool.submit(run, sys.executable, "-m", "tests.support.product_cases", scratch, cwd=ROOT)
    for provider in targets if "sessions" in settings.suites else []:
        rows.append(Row(provider, "sessions"))
        on_cuda = ["beside_a_graph_capture", "outputs_beside_other_streams", "outputs_beside_a_blocking_capture"]
        checks = ["without_fallbacks", "many_in_turn", "large_outputs"]
        checks += on_cuda if provider == "cuda" else ["after_a_fork"]
        jobs += [pool.submit(run_check, rows[-1], name, deadline) for name in checks]
    for folder in settings.folders if "extra" in settings.suites else []:
        submit_everywhere(folder.name, cases_in(folder), PRODUCTS_PER_PROCESS)
    if "pitfalls" in settings.suites:
        from tests.support import operator_cases  # it needs a newer onnx than the other suites

        cases = [make().write(scratch / "pitfalls" / name) for name, make in PITFALLS.items()]
        submit_everywhere("pitfalls", cases, PRODUCTS_PER_PROCESS)
        for kind in operator_cases.KINDS:
            operator_cases.write(kind, scratch / "operators")
        submit_everywhere("operators", cases_in(scratch / "operators"), PRODUCTS_PER_PROCESS)
    if "onnx" in settings.suites:
        cases = [DATA / case for case in CASES if case not in KNOWN_FAILURES]
        cases += with_exact_results(scratch / "rounded")
        submit_everywhere("onnx", cases, SMALL_CASES_PER_PROCESS)
    if "products" in settings.suites:
        succeeded(run(sys.executable, "-m", "tests.support.narrow_float_cases", scratch / "narrow", cwd=ROOT))
        succeeded(writing.result())
        for provider, target in targets.items():
            for row, kind in product_rows(provider, target):
                submit(row, cases_in(scratch / kind), PRODUCTS_PER_PROCESS)
    for job in jobs:
        job.result()
    return sorted(rows, key=lambda row: row.provider)


def report(rows, most):
    for row in rows:
        failures = sorted(result[1:] for result in row.results if result[0] == "failed")
        for case, message in failures[:most]:
            print(f"FAIL {row.provider} {row.name}: {case}: {message.removeprefix('test_data_set_0: ')[:160]}")
        if len(failures) > most:
            print(f"FAIL {row.provider} {row.name}: and {len(failures) - most} more")
    print(" " * 32, *(f"{outcome:>7}" for outcome in OUTCOMES))
    for row in rows:
        counts = Counter(result[0] for result in row.results)
        print(f"{row.provider:6} {row.name:25}", *(f"{counts[outcome] or '':7}" for outcome in OUTCOMES))
    return not any(result[0] in ("failed", "late") for row in rows for result in row.results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("folders", type=Path, nargs="*", help="more cases, in ONNX's test layout")
    add("--providers", default="cuda,vulkan,webgpu", help="each must have a device")
    add("--suites", type=lambda text: text.split(","), default=",".join(SUITES), help="which to run")
    add("--seconds", type=float, default=90, help="the time for all of it")
    add("--most", type=int, default=8, help="the failures to show for each row")
    add("--software", action="store_true", help="accept a device that a processor imitates")
    settings = parser.parse_args()
    if unknown := set(settings.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}: the suites are {', '.join(SUITES)}")
    start, targets = time.monotonic(), {}
    devices = {provider["name"]: provider["devices"][:1] for provider in tercel_json("devices")["providers"]}
    for provider in settings.providers.split(","):
        usable = [device for device in devices.get(provider, []) if settings.software or not device["software"]]
        print(f"{provider}: {usable[0]['name'] if usable else 'FAIL, no GPU; `tercel devices` says why'}", flush=True)
        if usable:
            targets[provider] = usable[0]["target"]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = report(run_suites(settings, targets, Path(scratch), pool), settings.most)
    print(f"{time.monotonic() - start:.0f} s")
    return 0 if passed and len(targets) == len(settings.providers.split(",")) else 1


if __name__ == "__main__":
    sys.exit(main())
