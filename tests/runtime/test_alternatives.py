"""Once its sizes are seen to vary, a GEMM has a few tile configurations, and each run takes one by its sizes alone."""

import ctypes
import sys

import numpy as np
import pytest

import tercel
from tests.support import product_cases
from tests.support.engines import STAND_IN
from tests.support.harness import BUILD, ROOT, gpu_backends, run, slow, succeeded
from tests.support.product_cases import integers
from tests.support.text_models import context_report
from zoo.reference import Reference

# The first is so large that its kernel does not suit the others.
ROWS = 22000, 700, 130, 2900, 330, 1400
IMAGES = [(6, 64, 140, 150), (2, 64, 30, 40), (2, 64, 60, 70), (2, 64, 9, 11), (2, 64, 23, 30), (2, 64, 45, 50)]


def linear():
    nodes, _, constants = product_cases.linear(1, 384, 512, residual=True)
    constants["w"][constants["w"] == 0] = 2  # so that float32 weights are split into halves
    return (
        nodes,
        [{"x": integers(rows, 512) * (np.arange(512) % 4 == 1), "r": integers(rows, 384)} for rows in ROWS],
        constants,
    )


CASES = {"linear": linear, "conv": lambda: product_cases.conv(IMAGES, (96, 64, 3, 3), pads=[1] * 4)}


def open_and_vary(case, provider, **options):
    session = tercel.InferenceSession(product_cases.serialized(*case), providers=[(provider, options)])
    for feed in case[1][:2]:
        session.run(None, feed)
        session.settle()
    return session


def gemm_of_last_run(session):
    kernels = context_report(session, "plan")["segments"][0]["kernels"]
    return next(kernel["name"] for kernel in kernels if kernel["step"] in ("matmul", "conv"))


def check_results(name, provider, target, precision):
    case = CASES[name]()
    session = open_and_vary(case, provider, target=target, precision=precision)
    reference, names = Reference(product_cases.serialized(*case), threads=1).session, set()
    for feed in case[1][1:]:
        assert np.array_equal(session.run(None, feed)[0], reference.run(None, feed)[0])
        names.add(gemm_of_last_run(session))
    session.settle()
    assert len(names) >= context_report(session, "counters")["compilations"] >= 2, names


def check_graphs():
    """The session holds eight recordings, so each later size rebinds the oldest."""
    case, driver = linear(), ctypes.CDLL("libcuda.so.1")
    session = open_and_vary(case, "cuda", precision="fp16")

    def count_calls(rows):
        names = b"cuLaunchKernel", b"cuGraphExecKernelNodeSetParams_v2", b"cuGraphInstantiateWithFlags"
        before = [driver.fake_cuda_calls(name) for name in names]
        session.run(None, {"x": integers(rows, 512), "r": integers(rows, 384)})
        return [driver.fake_cuda_calls(name) > count for name, count in zip(names, before, strict=True)]

    for rows in range(150, 142, -1):
        count_calls(rows)
    assert count_calls(141) == [False, True, False]
    few = gemm_of_last_run(session)
    assert count_calls(2800) == [True, False, False]
    assert gemm_of_last_run(session) != few
    assert count_calls(2800) == [False, False, True]
    assert count_calls(2800) == [False, False, False]


def call(monkeypatch, text):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT}", prepend=":")
    succeeded(run(sys.executable, "-c", f"import tests.runtime.test_alternatives as t; t.{text}"))


SETTINGS = [(name, *mode) for name in CASES for mode in (("sm_90", "fp16"), ("sm_90", "fp32"), ("sm_86", "fp16"))]


@pytest.mark.parametrize(
    ("provider", "name", "target", "precision"),
    [
        *(slow("interpreter", *setting, when=setting != SETTINGS[0]) for setting in SETTINGS),
        *((gpu, *setting) for gpu in gpu_backends() for setting in SETTINGS),
    ],
)
def test_sizes_choose_among_kernels_that_are_all_exact(monkeypatch, provider, name, target, precision):
    if provider == "interpreter":
        monkeypatch.setenv("TERCEL_LIBRARY", str(BUILD / "libtercel-checked.so"))
    call(monkeypatch, f"check_results({name!r}, {provider!r}, {target!r}, {precision!r})")


def test_another_kernel_is_launched_singly_until_its_size_returns(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN))
    monkeypatch.setenv("FAKE_CUDA_ARCHITECTURE", "90")
    call(monkeypatch, "check_graphs()")
