"""Operators at the shapes and types for which there are methods of their own."""

import itertools
import re

import numpy as np
import pytest

from tests.support.harness import on_backend, save, succeeded
from tests.support.one_node import Call, Weight, for_each, integers, normal, on_each_backend
from tests.support.text_models import open_model, parse

on_instruction_sets = pytest.mark.parametrize("isa", [None, "portable"])


@pytest.fixture
def result_of(monkeypatch, isa):
    if isa:
        monkeypatch.setenv("TERCEL_CPU_ISA", isa)
    return lambda call: open_model(call.model()).run(None, call.feed)[0]


@on_instruction_sets
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int32, np.int64])
@pytest.mark.parametrize("shape", [(3, 5, 1100), (2, 1, 9), (7, 2, 3)])
def test_running_totals_along_each_axis(result_of, dtype, shape):
    x = integers(np.int8, *shape, below=2).astype(dtype)
    for axis, reverse, exclusive, op in itertools.product(range(3), (0, 1), (0, 1), ("CumSum", "CumProd")):
        terms = 1 - 2 * x if op == "CumProd" else x
        lines = np.moveaxis(terms, axis, 0)[:: -1 if reverse else 1]
        if exclusive:
            lines = np.concatenate([np.full_like(lines[:1], op == "CumProd"), lines[:-1]])
        totals = (np.cumprod if op == "CumProd" else np.cumsum)(lines, 0, dtype)[:: -1 if reverse else 1]
        call = Call(op, terms, Weight(np.int64(axis)), opset=26, reverse=reverse, exclusive=exclusive)
        np.testing.assert_array_equal(result_of(call), np.moveaxis(totals, 0, axis))


@on_instruction_sets
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("columns", [1, 5, 16, 40, 64, 3100])
def test_bytes_in_rows_of_any_length(result_of, dtype, columns):
    functions = {"Add": np.add, "Sub": np.subtract, "Min": np.minimum, "Max": np.maximum, "Less": np.less}
    functions |= {"Mul": np.multiply, "LessOrEqual": np.less_equal}
    x = integers(dtype, 9, columns)
    for z in integers(dtype, columns), integers(dtype, 9, 1):
        for op, function in {**functions, "Equal": np.equal, "BitwiseXor": np.bitwise_xor}.items():
            np.testing.assert_array_equal(result_of(Call(op, z, x)), function(z, x))
        np.testing.assert_array_equal(result_of(Call("Where", z > 9, z, x)), np.where(z > 9, z, x))
    for op, function in {"Abs": np.abs, "Sign": np.sign}.items():
        np.testing.assert_array_equal(result_of(Call(op, x)), function(x))
    for to, kind in {2: np.uint8, 3: np.int8, 9: bool}.items():
        np.testing.assert_array_equal(result_of(Call("Cast", x, to=to)).view(np.uint8), x.astype(kind).view(np.uint8))


@on_instruction_sets
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("columns", [5, 7, 67, 300, 3075])
def test_extremes_of_rows(result_of, dtype, columns):
    x = integers(np.int8, 9, columns).astype(dtype) // 2
    x[0, -1], x[1, 0], x[2, -2] = 127, 127, np.nan if x.dtype.kind == "f" else 126
    for op, function in {"ReduceMax": np.max, "ReduceMin": np.min}.items():
        np.testing.assert_array_equal(result_of(Call(op, x, Weight(np.array([1])), keepdims=0)), function(x, 1))
    for largest in 0, 1:
        got = result_of(Call("TopK", x, Weight(np.array([3])), largest=largest, outputs=2))
        np.testing.assert_array_equal(got, np.sort(x)[:, :: 1 - 2 * largest][:, :3])


@on_instruction_sets
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint32, np.int64, np.uint64, np.float64])
@pytest.mark.parametrize("columns", [3, 70])
def test_scatters_combine_every_type(result_of, dtype, columns):
    x, updates = (integers(np.int8, rows, columns).astype(dtype) for rows in (5, 12))
    rows = integers(np.int64, 12, 1, below=5)
    for reduction, function in {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}.items():
        wanted = x.copy()
        function.at(wanted, rows[:, 0], updates)
        np.testing.assert_array_equal(result_of(Call("ScatterND", x, rows, updates, reduction=reduction)), wanted)


@on_instruction_sets
@pytest.mark.parametrize("shape", [(90, 70), (3, 4000), (4000, 1)])
def test_triangles(result_of, shape):
    x = integers(np.uint8, *shape)
    for k, upper in itertools.product((-2, 0, 50), (0, 1)):
        got = result_of(Call("Trilu", x, Weight(np.int64(k)), upper=upper))
        np.testing.assert_array_equal(got, (np.triu if upper else np.tril)(x, k))


@on_instruction_sets
def test_any_nonzero_byte_is_true(result_of):
    x, z = (integers(np.uint8, 300, below=4) for _ in range(2))
    for op, function in {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}.items():
        got = result_of(Call(op, x.view(bool), z.view(bool)))
        np.testing.assert_array_equal(got.view(np.uint8), function(x, z))


@on_instruction_sets
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_moves_of_short_rows(result_of, dtype, channels):
    x = integers(np.int8, 70, 45, channels, below=100).astype(dtype)
    for order in (2, 0, 1), (1, 0, 2):
        np.testing.assert_array_equal(result_of(Call("Transpose", x, perm=order)), x.transpose(order))
    column = x[:, :1, :1].copy()
    wide = result_of(Call("Expand", column, Weight(np.array([1, 3, 11 * channels]))))
    np.testing.assert_array_equal(wide, np.broadcast_to(column, (70, 3, 11 * channels)))


@on_instruction_sets
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_means_of_long_integers_are_exact(result_of, dtype):
    limits = np.iinfo(dtype)
    x = np.vstack([integers(dtype, 30, 7), np.array([[limits.min] * 7, [limits.max] * 7], dtype)])
    if limits.min:
        x = np.vstack([x, integers(dtype, 30, 7, below=9) - 4, (integers(dtype, 30, 7, below=9) - 4) << 31])
    means = [abs(total) // 7 * (-1 if total < 0 else 1) for total in map(sum, x.tolist())]
    assert result_of(Call("ReduceMean", x, Weight(np.array([1])), keepdims=0)).tolist() == means


def pools():
    windows = [
        ((1, 2, 300), {"kernel_shape": [101], "pads": [50, 50]}),
        ((1, 2, 301), {"kernel_shape": [49], "pads": [3, 20], "strides": [3], "ceil_mode": 1}),
        ((1, 1, 100, 90), {"kernel_shape": [45, 43], "pads": [22, 0, 22, 9]}),
        ((1, 3, 70, 50), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ((1, 3, 41, 67), {"kernel_shape": [3, 5], "pads": [2, 0, 1, 3], "strides": [2, 2], "ceil_mode": 1}),
        ((1, 2, 33, 40), {"kernel_shape": [2, 3], "pads": [1, 2, 0, 1], "dilations": [3, 2]}),
        ((1, 200, 7, 7), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ((1, 2, 4, 20, 24), {"kernel_shape": [3, 3, 3], "pads": [1] * 6}),
    ]
    return [Call(op, normal(*shape), **window) for op in ("MaxPool", "AveragePool") for shape, window in windows]


THIN_PRODUCTS = [
    Call("Conv", normal(2, 32, 9, 11), Weight(normal(32, 4, 3, 3)), group=8, pads=[1, 0, 2, 1], strides=[2, 1]),
    Call("Conv", normal(1, 24, 8, 9), Weight(normal(16, 3, 3, 5)), Weight(normal(16)), group=8, dilations=[1, 2]),
    Call("MatMul", normal(2, 400, 3), Weight(normal(3, 4))),
]
SELECTIONS = [
    Call("TopK", normal(300, 3), Weight(np.array([1])), axis=0, largest=0, outputs=2),
    Call("TopK", normal(170, 390), Weight(np.array([5])), outputs=2),
    Call(
        "ScatterElements", normal(3, 70), integers(np.int64, 3, 300, below=70), normal(3, 300), axis=1, reduction="add"
    ),
]


@on_each_backend
@for_each([*pools(), *THIN_PRODUCTS, *SELECTIONS])
def test_against_onnx_runtime(call, tmp_path, backend, symbolic):
    call.check(tmp_path, backend, symbolic)


def test_a_norm_of_transposed_axes_divides_no_index(tmp_path):
    model = parse("""norm (float[1,6,5,16] x, float[16,6,5] scale) => (float[1,6,5,16] y) {
        planes = Transpose<perm=[0,3,1,2]>(x)
        normed = LayerNormalization<axis=1>(planes, scale)
        y = Transpose<perm=[0,2,3,1]>(normed) }""")
    save(model, tmp_path / "model.onnx")
    assert not re.findall(r"div\(", succeeded(on_backend("cpu", "inspect", tmp_path / "model.onnx", "--code")))
    x, scale = normal(1, 6, 5, 16), normal(16, 6, 5)
    wanted = (x - x.mean()) / np.sqrt(x.var() + 1e-5) * scale.transpose(1, 2, 0)
    np.testing.assert_allclose(open_model(model).run(None, {"x": x, "scale": scale})[0], wanted, atol=1e-5)
