"""Fills stripped models and checks Tercel against ONNX Runtime on each, many at a time."""

import os
import subprocess
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatch
from pathlib import Path

from zoo import seeding
from zoo.models import Model, model_of
from zoo.reference import error_bound

THREADS = 4


def _test(settings: Namespace, model: Model, case: Path, precision: str) -> tuple[bool, str]:
    flags = [f"--provider={settings.provider}", f"--precision={precision}", f"--option=threads={THREADS}"]
    flags += [f"--relative-l2={error_bound(model, precision)}", *(f"--option={text}" for text in settings.option)]
    start = time.monotonic()
    try:
        words = [settings.tercel, "test", case, *flags]
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=settings.timeout)
    except subprocess.TimeoutExpired:
        return False, f"no result after {settings.timeout:g} s"
    verdict = done.stdout.partition("\n")[0].partition(f"{case}: ")[2]
    if done.returncode:
        return False, verdict or f"status {done.returncode} {done.stderr.strip()}"
    return True, f"{verdict.split()[-1]} in {time.monotonic() - start:.1f} s"


def _check(settings: Namespace, stripped: Path) -> tuple[bool, str]:
    model = model_of(stripped)
    try:
        case = seeding.fill_case(stripped, settings.models / "filled", THREADS).parent
    except Exception as cause:  # ONNX Runtime's errors have no common base
        return False, f"{stripped.stem:30} has no reference: {cause}"
    precisions = [name for name in settings.check if name == "fp32" or not model.discrete]
    results = {name: _test(settings, model, case, name) for name in precisions}
    verdicts = " | ".join(f"{name} {text:20}" for name, (_, text) in results.items())
    weights = (case / "weights.txt").read_text().strip()
    return all(passed for passed, _ in results.values()), f"{stripped.stem:30} {weights:10} {verdicts}"


def run(settings: Namespace) -> bool:
    files = sorted(settings.stripped.glob("*.npz"))
    files = [file for file in files if any(fnmatch(file.stem, pattern) for pattern in settings.only)]
    files.sort(key=seeding.weight_count, reverse=True)
    failed = 0
    with ProcessPoolExecutor(settings.jobs or os.cpu_count()) as pool:
        for future in as_completed([pool.submit(_check, settings, file) for file in files]):
            passed, line = future.result()
            failed += not passed
            print("PASS" if passed else "FAIL", line.rstrip(), flush=True)
    print(f"{len(files) - failed} passed, {failed} failed")
    return bool(files) and not failed
