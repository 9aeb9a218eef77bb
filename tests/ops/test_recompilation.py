"""No operator compiles anew for each size: ONNX's node cases, with each size of their inputs growing in turn."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tercel
from tests.support.conformance import DATA, KNOWN_FAILURES
from tests.support.text_models import context_report, normal, open_model, parse

GROWTH = range(3, 9)
# The operators that are specialised on a size, which in nearly every case belongs to a network and not to its data.
SPECIALIZED = {
    "Attention": "the number and size of heads",
    "FlexAttention": "the number and size of heads",
    "CausalConvWithState": "channels and window",
    "Conv": "the window",
    "ConvInteger": "the window",
    "ConvTranspose": "channels and window",
    "Det": "the size of the matrix",
    "RNN": "the hidden size",
    "STFT": "the frame length",
    "Resize": "the ratio of the sizes, with antialias or a kept aspect ratio",
}


def compilations(session):
    return context_report(session, "counters")["compilations"]


def open_case(case):
    model = onnx.load(case / "model.onnx")
    if len(model.graph.node) > 1 or not all(port.type.HasField("tensor_type") for port in model.graph.input):
        return None, {}
    feed = {}
    for index, port in enumerate(model.graph.input):
        feed[port.name] = numpy_helper.to_array(onnx.load_tensor(case / f"test_data_set_0/input_{index}.pb"))
        for axis, size in enumerate(port.type.tensor_type.shape.dim):
            size.dim_param = f"{port.name}_{axis}"
    for port in model.graph.output:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    return model, feed


def grown(x, size, extra):
    """Short integer vectors are settings, such as a shape, and keep their length."""
    is_setting = x.ndim == 1 and x.dtype == np.int64
    return x if is_setting else np.resize(x, [n + extra if n == size else n for n in x.shape])


def compiles_for_each(model, feed, size):
    """Sizes that the operator refuses compile nothing."""
    session = open_model(model)
    for extra in GROWTH:
        with contextlib.suppress(tercel.Error):
            session.run(None, {name: grown(x, size, extra) for name, x in feed.items()})
    return compilations(session) >= len(GROWTH) - 1


def test_growing_sizes_reuse_variants():
    found, tried = {}, set()
    for case in sorted((DATA / "node").iterdir()):
        model, feed = (None, {}) if f"node/{case.name}" in KNOWN_FAILURES else open_case(case)
        if not model or any(x.dtype.kind not in "biuf" or x.size > 1 << 14 for x in feed.values()):
            continue
        tried.add(op := model.graph.node[0].op_type)
        for size in {n for x in feed.values() for n in x.shape}:
            if compiles_for_each(model, feed, size):
                found.setdefault(op, []).append((case.name, size))
    assert len(tried) > 150
    assert {op: cases for op, cases in found.items() if op not in SPECIALIZED} == {}
    assert all("antialias" in name or "_not_" in name for name, _ in found["Resize"])


@pytest.mark.parametrize("scale", [0.6, 0.7, 1 / 300, 1 / 41, 1.3, 0.123457, 2.71828])
def test_resize_by_any_scale(scale):
    model = parse('g (float[n] x) => (float[] y) { y = Resize<mode="linear">(x, , scale) }', scale=np.float32([scale]))
    session = open_model(model)
    for size in [*range(300, 1300), 3000, 30000]:
        [y] = session.run(None, {"x": np.zeros(size, np.float32)})
        assert len(y) == int(np.float32(size) * np.float32(scale))
    assert compilations(session) <= 8


def test_dft_of_any_length():
    nodes = "y = DFT<onesided=1>(x)  n = Shape<start=1, end=2>(x)  m = Squeeze(n)  z = DFT<inverse=1, onesided=1>(y, m)"
    session = open_model(
        parse(f"g (float[2,n,1] x) => (float[] y, float[] z, float[] w) {{ {nodes} w = HannWindow(m) }}")
    )
    for length in [30, 7, 64, 333, 512, 600, 777, 1009, 1024]:
        x = normal(2, length, 1)
        y, z, window = session.run(None, {"x": x})
        np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.rfft(np.float64(x[..., 0])), atol=1e-4)
        np.testing.assert_allclose(z, x, atol=1e-5)
        np.testing.assert_allclose(window, np.hanning(length + 1)[:-1], atol=3e-7)
    assert compilations(session) == 2


def test_trim_drops_the_variants_not_used_lately():
    session = open_model(parse("g (float[n,m] x) => (float[] y) { y = Det(x) }"))
    for size in 2, 3, 4, 2, 3:
        session.run(None, {"x": normal(size, size)})
    session.trim()
    session.run(None, {"x": normal(3, 3)})
    session.trim()
    for size, expected in (3, 3), (2, 4), (4, 5):
        session.run(None, {"x": normal(size, size)})
        assert compilations(session) == expected
