"""ONNX's own test data, at its own tolerances: all of it on each real device, and in the kernel interpreter."""

import functools
import re
import zlib

import pytest

from tests.support.conformance import CASES, DATA, KNOWN_FAILURES, ROUNDED_ON_GPUS, with_exact_results
from tests.support.harness import gpu_backends, on_backend, slow, succeeded

CARDS = ("sm_75", "sm_86", "sm_90")
CASES_PER_PROCESS = 32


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
