"""Expressions that the CPU computes in one kernel give what their operators give one by one."""

import itertools
import math

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.harness import Case, node, succeeded, tercel, tercel_json
from tests.support.integer_gemm import exact_sums, quantize
from tests.support.one_node import integers, normal

pytestmark = pytest.mark.parametrize("isa", ["avx512", "avx2", "portable"], indirect=True)
NUMBERS = {"half": np.float32(0.5), "one": np.float32(1), "root": np.float32(2**0.5), "three": np.float32(3)}
WIDTHS = [3, 24, 300]
ZEROS = [np.uint8(0), np.uint8(131), np.uint8(40), np.int8(0), np.int8(-128), np.int8(7)]


def check(cases, tmp_path, rtol=0, atol=0):
    folders = [case.write(tmp_path / str(index)) for index, case in enumerate(cases)]
    report = succeeded(tercel("test", *folders, "--provider=cpu", f"--rtol={rtol}", f"--atol={atol}"))
    assert report.endswith(f"{len(folders)} passed, 0 failed\n")


def steps(*lines):
    """Each line is a result, an operator and its inputs."""
    return [node(op, inputs, [result]) for result, op, *inputs in map(str.split, lines)]


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


GATE = ("scaled Div x root", "erf Erf scaled", "gate Add erf one")
ACTIVATIONS = [
    (["y Gelu x"], gelu),
    ([*GATE, "whole Mul x gate", "y Mul whole half"], gelu),
    ([*GATE, "halved Mul half gate", "y Mul x halved"], gelu),
    ([*GATE, "whole Mul x gate", "y Mul whole three"], lambda x: 6 * gelu(x)),
    ([*GATE, "halved Mul x half", "whole Mul halved gate", "y Mul whole half"], lambda x: gelu(x) / 2),
    (["gate Sigmoid x", "y Mul gate x"], lambda x: x / (1 + np.exp(-x))),
    (["gate Sigmoid x", "whole Mul gate x", "y Mul whole half"], lambda x: x / (2 + 2 * np.exp(-x))),
    (["y LeakyRelu x"], lambda x: np.where(x < 0, x * 0.01, x)),
    (["y PRelu x three"], lambda x: np.where(x < 0, x * 3, x)),
    (["y HardSwish x"], lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
]


def test_activations_have_the_accuracy_of_float32(isa, tmp_path):
    values = np.float32([np.inf, -np.inf, np.nan, 1e30, -1e30, 1e-30, *np.linspace(-9, 9, 5994)])
    cases = []
    for (lines, function), width in itertools.product(ACTIVATIONS, WIDTHS):
        x, bias = values.reshape(-1, width), normal(width, scale=0.01)
        with np.errstate(all="ignore"):
            y = np.float32(function(np.float64(x + bias)))
        cases.append(Case(steps("x Add input bias", *lines), {"input": x}, {"y": y}, NUMBERS | {"bias": bias}))
    check(cases, tmp_path, 3e-7, 1e-6)


def test_sums_are_requantised_with_ties_to_even(isa, tmp_path):
    """One sum in fourteen is a tie, and the reciprocal of 14 is inexact."""
    cases = []
    for width, zero, clips in itertools.product(WIDTHS, ZEROS, [False, True]):
        a, b = integers(np.uint8, 53, 4, below=16), integers(np.int8, 4, width) // 8
        scales, bias, a_zero = np.float32(1 + np.arange(width) % 3), np.float32(integers(np.int8, width)), 9 * clips
        x = np.float32(exact_sums(a, b, a_zero) * scales + bias)
        lines = [
            "real_a DequantizeLinear a one a_zero",
            "real_b DequantizeLinear b scales",
            "sums MatMul real_a real_b",
        ]
        lines += ["x Add sums bias", "clipped Clip x low high" if clips else "clipped Identity x"]
        lines += ["levels QuantizeLinear clipped step zero", "y DequantizeLinear levels one zero"]
        numbers = {"a_zero": np.uint8(a_zero), "step": np.float32(14), "low": np.float32(-21), "high": np.float32(500)}
        y = np.float32(quantize(x.clip(-21, 500) if clips else x, np.float32(14), zero)) - zero
        constants = NUMBERS | numbers | {"b": b, "scales": scales, "bias": bias, "zero": zero}
        cases.append(Case(steps(*lines), {"a": a}, {"y": y}, constants))
    check(cases, tmp_path)


FUNCTIONS_OF_LEVELS = [
    (["x Add real_a real_b"], np.add),
    (["x Mul real_a real_b"], np.multiply),
    (["sum Add real_a real_b", "x Relu sum"], lambda a, b: np.maximum(a + b, 0)),
    (["x Sub real_a real_b"], np.subtract),
    (["x HardSwish real_a"], lambda a, b: a * np.clip(a * np.float32(1 / 6) + np.float32(0.5), 0, 1)),
    (
        ["gate QuantizeLinear real_a three zero", "real DequantizeLinear gate half zero", "x Mul real real_a"],
        lambda a, b: np.rint(a / np.float32(3)) * np.float32(0.5) * a,
    ),
]


def test_functions_of_levels_round_as_their_operators_do(isa, tmp_path):
    cases = []
    for (lines, function), width in itertools.product(FUNCTIONS_OF_LEVELS, WIDTHS):
        a, b = integers(np.uint8, 3000 // width, width), integers(np.uint8, 3000 // width, 1 if width == 24 else width)
        numbers = {
            "a_scale": np.float32(0.125),
            "b_scale": np.float32(0.3),
            "step": np.float32(0.7),
            "zero": np.uint8(131),
        }
        x = function((np.float32(a) - 131) * numbers["a_scale"], np.float32(b) * numbers["b_scale"])
        lines = ["real_a DequantizeLinear a a_scale zero", "real_b DequantizeLinear b b_scale", *lines]
        nodes = steps(*lines, "y QuantizeLinear x step zero")
        cases.append(
            Case(nodes, {"a": a, "b": b}, {"y": quantize(x, numbers["step"], numbers["zero"])}, NUMBERS | numbers)
        )
    check(cases, tmp_path)


POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
SELECTIONS = [
    [node("MaxPool", ["real_a"], ["x"], **POOL)],
    [node("Concat", ["real_a", "real_b"], ["x"], axis=1)],
    [node("Concat", ["real_b", "real_a"], ["both"], axis=3), node("MaxPool", ["both"], ["x"], **POOL)],
    steps("x Pad real_a pads three"),
    steps("x Pad real_b pads"),
    steps("x ReduceMax real_b axes"),
    steps("x ReduceMin real_b axes"),
    [*steps("square Mul real_b real_b"), node("Concat", ["real_a", "square"], ["x"], axis=1)],
]


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-7)], ids=repr)
def test_pools_concats_and_pads_of_levels_give_what_their_operators_do(isa, zero, tmp_path):
    """`a` is quantised as the result is, and `b` has another scale, which is negative."""
    numbers = {"step": np.float32(0.7), "zero": zero, "b_scale": np.float32(-0.3), "three": NUMBERS["three"]}
    numbers |= {"pads": np.int64([0, 0, 1, 2, 0, 0, 3, 0]), "axes": np.int64([2])}
    inputs, cases = {name: integers(zero.dtype.type, 2, 20, 13, 11) for name in "ab"}, []
    for selection in SELECTIONS:
        nodes = steps("real_a DequantizeLinear a step zero", "real_b DequantizeLinear b b_scale zero") + selection
        model = Case(nodes, inputs, {"x": np.float32(0)}, numbers).model()
        (x,) = ReferenceEvaluator(model).run(None, inputs)
        y = quantize(x, numbers["step"], zero)
        cases.append(Case(nodes + steps("y QuantizeLinear x step zero"), inputs, {"y": y}, numbers))
    check(cases, tmp_path)


def test_a_quantised_max_pool_stores_no_floats(isa, tmp_path):
    lines = ["real_x DequantizeLinear x half", "real_w DequantizeLinear w half", "sums Conv real_x real_w"]
    nodes = steps(*lines, "levels QuantizeLinear sums three", "real DequantizeLinear levels three")
    nodes += [node("MaxPool", ["real"], ["pooled"], **POOL), *steps("y QuantizeLinear pooled three")]
    inputs, outputs = {"x": integers(np.uint8, 1, 8, 40, 40)}, {"y": np.zeros((1, 32, 19, 19), np.uint8)}
    Case(nodes, inputs, outputs, NUMBERS | {"w": integers(np.int8, 32, 8, 3, 3)}).write(tmp_path)
    (segment,) = tercel_json("profile", tmp_path / "model.onnx", "--provider=cpu")["segments"]
    stored = [buffer["type"] for kernel in segment["kernels"] for buffer in kernel["buffers"] if buffer["written"]]
    assert set(stored) == {"uint8"}
