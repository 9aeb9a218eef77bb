"""A new shape runs at once on a GPU: it waits neither for kernels that suit it better nor for its graph."""

import ctypes
import logging
import sys
from logging.handlers import BufferingHandler

import numpy as np
import pytest

import tercel
from tests.support.engines import STAND_IN
from tests.support.harness import BUILD, ROOT, gpu_backends, needs_gpu, run, succeeded
from tests.support.one_node import reference
from tests.support.text_models import context_report, normal, parse

LSTM = "g (float[2,n,8] x) => (float[] y) { y = LSTM<hidden_size=8>(x, w, r) }"
WIDE_RNN = "g (float[3,n,8] x) => (float[] y) { y = RNN<hidden_size=900>(x, w, r) }"
PRODUCT = "g (float[n,64] x) => (float[] y) { y = MatMul(x, w) }"
# Each is first compiled for the first shape.
MODELS = {
    "rows of a recurrent cell": (parse(LSTM, w=normal(1, 32, 8) / 4, r=normal(1, 32, 8) / 8), (2, 3, 8), (2, 140, 8)),
    "rounds of a team": (parse(WIDE_RNN, w=normal(1, 900, 8) / 4, r=normal(1, 900, 900) / 30), (3, 2, 8), (3, 11, 8)),
    "few rows after many": (parse(PRODUCT, w=normal(64, 32)), (80, 64), (3, 64)),
}


def check(name, provider):
    model, first, second = MODELS[name]
    log, logger = BufferingHandler(100), logging.Logger("tercel")
    logger.addHandler(log)
    tercel.set_logger(logger)

    def open_session(specialize):
        options = {"target": "sm_90", "specialize": specialize}
        return tercel.InferenceSession(model.SerializeToString(), providers=[(provider, options)])

    for specialize, in_background in ("lazy", [False, True]), ("off", [False, False]):
        session = open_session(specialize)
        log.flush()
        for shape in first, second, second, first:
            feed = {"x": normal(*shape)}
            np.testing.assert_allclose(session.run(None, feed)[0], reference(model).run(None, feed)[0], atol=2e-5)
            session.settle()
        messages = [record.getMessage() for record in log.buffer if record.getMessage().startswith("compiled")]
        assert ["suit them better" in message for message in messages] == in_background, messages

    session = open_session("lazy")
    for shape in first, second:
        session.warm_up({"x": shape})
    warm = context_report(session, "counters")
    session.run(None, {"x": normal(*second)})
    assert all(context_report(session, "counters")[key] == warm[key] for key in ("compilations", "recordings"))


@pytest.mark.parametrize("provider", ["interpreter", *gpu_backends()])
@pytest.mark.parametrize("name", MODELS)
def test_a_run_does_not_wait_for_better_kernels(name, provider, monkeypatch):
    if provider == "interpreter":
        monkeypatch.setenv("TERCEL_LIBRARY", str(BUILD / "libtercel-checked.so"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT}", prepend=":")
    succeeded(
        run(sys.executable, "-c", f"from tests.runtime.test_new_shapes import check; check({name!r}, {provider!r})")
    )


LAYERS = 20
STACK = parse(
    "g (float[n,64] x0) => (float[] y) {"
    + "".join(f" p{i} = MatMul(x{i}, w)  x{i + 1} = Tanh(p{i})" for i in range(LAYERS))
    + f" y = Neg(x{LAYERS}) }}",
    w=normal(64, 64) / 8,
)


def stack_with_no_spare_recording():
    session = tercel.InferenceSession(STACK.SerializeToString(), providers=[("cuda", {"specialize": "off"})])
    for rows in range(300, 200, -10):
        session.run(None, {"x0": normal(rows, 64)})
    return session


def count_driver_calls():
    session, driver = stack_with_no_spare_recording(), ctypes.CDLL("libcuda.so.1")
    # Each of the first shapes got a graph, but only after its launches.
    assert driver.fake_cuda_calls(b"cuGraphInstantiateWithFlags") >= 8 > driver.fake_cuda_calls(b"cuGraphLaunch")
    names = b"cuLaunchKernelEx", b"cuGraphExecKernelNodeSetParams_v2", b"cuGraphLaunch"
    for expected in [LAYERS - 1, 0, 0], [0, LAYERS, 1], [0, 0, 1]:
        before = [driver.fake_cuda_calls(name) for name in names]
        session.run(None, {"x0": normal(155, 64)})
        counts = [driver.fake_cuda_calls(name) - count for name, count in zip(names, before, strict=True)]
        assert counts == expected, counts


def test_only_the_second_run_of_a_shape_updates_its_graph(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN))
    monkeypatch.setenv("FAKE_CUDA_ARCHITECTURE", "90")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT}", prepend=":")
    succeeded(run(sys.executable, "-c", "import tests.runtime.test_new_shapes as t; t.count_driver_calls()"))


@needs_gpu(gpu_backends())
def test_cuda_gives_the_same_bits_with_and_without_the_graph():
    session = stack_with_no_spare_recording()
    for rows in 155, 101, 155, 299:
        feed = {"x0": normal(rows, 64)}
        first, second, third = (session.run(None, feed)[0] for _ in range(3))
        np.testing.assert_allclose(first, reference(STACK).run(None, feed)[0], atol=2e-5)
        assert np.array_equal(first, second) and np.array_equal(first, third)
