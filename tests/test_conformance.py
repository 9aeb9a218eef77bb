"""ONNX's own test data, at its own tolerances: all of it on each real device, and in the kernel interpreter."""

import functools
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest

from bench.onnx_cases import SETS, cases_folder
from harness import gpu_backends, on_backend, slow, succeeded, write_data_set

DATA = cases_folder()
CASES = [f"{group}/{case.name}" for group in SETS for case in sorted((DATA / group).iterdir())]
LINES = (Path(__file__).parent / "known_failures.txt").read_text().splitlines()
KNOWN_FAILURES = dict(line.split(": ", 1) for line in LINES if line and not line.startswith("#"))
ROUNDED_ON_GPUS = {case for case, reason in KNOWN_FAILURES.items() if reason.startswith("on tensor cores")}
CARDS = ("sm_75", "sm_86", "sm_90")
CASES_PER_PROCESS = 32


def with_exact_results(folder):
    """Copies of the cases in ROUNDED_ON_GPUS that expect float64's result, rounded once, at ONNX's tolerances."""
    for case in sorted(ROUNDED_ON_GPUS):
        inputs = [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted((DATA / case).glob("*/input*"))]
        q, k, v = (array.astype(float) for array in inputs)
        weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]))
        if "causal" in case:
            weights = np.tril(weights)
        write_data_set(folder / case, inputs, [(weights @ v / weights.sum(3, keepdims=True)).astype(np.float16)])
        shutil.copy(DATA / case / "model.onnx", folder / case)
        yield folder / case


def interpreted():
    """Every case on every card; without --full, a fixed quarter of the cases, each on one card."""
    for index, card in enumerate(CARDS):
        yield from (slow(card, case, when=zlib.crc32(case.encode()) % (4 * len(CARDS)) != index) for case in CASES)


@functools.cache
def verdicts(backend, cases):
    """The line that one process prints for each of the cases. There are none if it crashes."""
    done = on_backend(backend, "test", *(DATA / case for case in cases))
    found = re.finditer(rf"^(?:PASS|FAIL) {re.escape(str(DATA))}/([^:\n]+).*", done.stdout, re.MULTILINE)
    crashed = done.returncode not in (0, 1)
    assert not crashed or len(cases) > 1, f"status {done.returncode}\n{done.stderr[-4000:]}"
    return {} if crashed else {line[1]: line[0] for line in found}


@pytest.fixture(scope="module")
def batches(request):
    """For each selected test, the neighbouring cases that share its process."""
    selected = {}
    for item in request.session.items:
        if getattr(item, "function", None) is test_case:
            selected.setdefault(item.callspec.params["backend"], []).append(item.callspec.params["case"])
    return {
        (backend, case): tuple(cases[first : first + CASES_PER_PROCESS])
        for backend, cases in selected.items()
        for first in range(0, len(cases), CASES_PER_PROCESS)
        for case in cases[first : first + CASES_PER_PROCESS]
    }


@pytest.mark.parametrize(
    ("backend", "case"), [*((backend, case) for backend in ["cpu", *gpu_backends()] for case in CASES), *interpreted()]
)
def test_case(batches, backend, case):
    verdict = verdicts(backend, batches[backend, case]).get(case) or verdicts(backend, (case,))[case]
    if case in ROUNDED_ON_GPUS and backend != "cpu":
        succeeded(on_backend(backend, "test", DATA / case, "--rtol=2e-3"))
        if verdict.startswith("FAIL"):
            pytest.xfail(KNOWN_FAILURES[case])
    if case not in KNOWN_FAILURES or case in ROUNDED_ON_GPUS:
        assert verdict.startswith("PASS"), verdict
        return
    assert verdict.startswith("FAIL"), "it passes now: remove it from known_failures.txt"
    pytest.xfail(KNOWN_FAILURES[case])


def test_known_failures_name_real_cases():
    assert set(KNOWN_FAILURES) <= set(CASES)


@pytest.mark.parametrize("backend", ["cpu", *gpu_backends(), *CARDS])
def test_rounded_cases_against_their_exact_results(backend, tmp_path):
    succeeded(on_backend(backend, "test", *with_exact_results(tmp_path)))
