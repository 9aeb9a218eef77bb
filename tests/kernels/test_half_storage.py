"""Values that a float16 model casts to float32 stay in half storage, and GEMMs on them use half tensor cores."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.harness import Case, gpu_backends, node, on_backend, succeeded

random = np.random.default_rng(0)


def halves(*shape):
    return random.standard_normal(shape).astype(np.float16)


def widen(name):
    return node("Cast", [name], [f"wide_{name}"], to=TensorProto.FLOAT)


def widened_product():
    """The results lie beyond float16's range."""
    x, w = halves(70, 100) * 300, halves(100, 72) * 300
    nodes = [widen("x"), widen("w"), node("Neg", ["wide_x"], ["n"]), node("MatMul", ["n", "wide_w"], ["y"])]
    return Case(nodes, {"x": x}, {"y": (-x.astype(np.float64) @ w).astype(np.float32)}, {"w": w})


def inexact_product():
    """A float32 literal that no half holds is among the operand's values."""
    x, w, fill = halves(70, 64), halves(64, 72), np.float32(1e6 + 1)
    nodes = [widen("x"), widen("w"), node("Max", ["wide_x", "fill"], ["m"]), node("MatMul", ["m", "wide_w"], ["y"])]
    y = np.maximum(x.astype(np.float64), fill) @ w
    return Case(nodes, {"x": x}, {"y": y.astype(np.float32)}, {"w": w, "fill": fill})


def rotated_siblings():
    """Two projections are cast to float32, and one of them is rotated as in RoPE."""
    x, q, k = (np.rint(halves(*shape)) for shape in ((96, 64), (64, 32), (64, 32)))
    nodes = [
        *(each for name in "qk" for each in (node("MatMul", ["x", f"w{name}"], [name]), widen(name))),
        node("Split", ["wide_q"], ["low", "high"], axis=1, num_outputs=2),
        node("Neg", ["high"], ["negated"]),
        node("Concat", ["negated", "low"], ["rotated"], axis=1),
        node("Split", ["wide_k"], ["first", "second"], axis=1, num_outputs=2),
        node("Concat", ["second", "first"], ["swapped"], axis=1),
        node("Sum", ["rotated", "wide_q", "swapped"], ["y"]),
    ]
    a, b = (x.astype(np.float32) @ w for w in (q, k))
    y = np.concatenate([-a[:, 16:], a[:, :16]], 1) + a + np.roll(b, 16, 1)
    return Case(nodes, {"x": x}, {"y": y}, {"wq": q, "wk": k})


CASES = {case.__name__: case() for case in (widened_product, inexact_product, rotated_siblings)}


@pytest.mark.parametrize("backend", ["sm_90", "sm_75", *gpu_backends()])
@pytest.mark.parametrize("name", CASES)
def test_results_have_the_accuracy_of_float32(tmp_path, name, backend):
    succeeded(on_backend(backend, "test", CASES[name].write(tmp_path), "--relative-l2=2e-6"))


@pytest.mark.parametrize(("name", "steps"), [("widened_product", "map matmul"), ("rotated_siblings", "matmul map")])
def test_only_halves_are_stored(tmp_path, name, steps):
    plan = succeeded(on_backend("sm_90", "inspect", CASES[name].write(tmp_path) / "model.onnx", "--code"))
    assert set(re.findall(r"b\d+: (?:temporary|weight) (\w+)", plan)) == {"float16"}
    assert re.findall(r"step \d+: (\w+)", plan) == steps.split()
