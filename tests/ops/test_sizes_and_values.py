"""Operators over the settings, sizes and values that ONNX's own cases leave out."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from tests.support.text_models import agree, ints, normal, open_model, parse


def one_node(op, inputs, outputs=("y",), opset=22, constants=None, **attributes):
    """The inputs come first, then the constants. Every size of an input is symbolic."""
    constants = constants or {}
    model = parse("g () => () {}", opset, **constants)
    model.graph.node.append(helper.make_node(op, [*inputs, *constants], outputs, **attributes))
    for name, value in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, [None] * value.ndim))
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
    return model


def agree_on(op, shapes, **settings):
    feeds = [{"x": normal(*shape)} for shape in shapes]
    agree(one_node(op, feeds[0], **settings), *feeds)


def apply(op, *values, **settings):
    feed = {f"x{i}": value for i, value in enumerate(values)}
    return open_model(one_node(op, feed, **settings)).run(None, feed)[0]


FUNCTIONS = {
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_composed_functions_keep_their_digits(op, dtype):
    near_one = 1 + np.outer([-1, 1], np.logspace(-7, 0, 200)).ravel()
    magnitudes = np.concatenate([np.logspace(-30, 38, 2000), np.linspace(0, 4, 2001), near_one, [89, np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[op](x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(apply(op, x), expected, rtol=8 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


NARROW_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_every_half_rounds_to_narrow_floats(name, saturate):
    dtype = np.dtype(getattr(ml_dtypes, name))
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)].astype(np.float32)[1:]
    to = helper.np_dtype_to_tensor_dtype(dtype)
    nodes = f"n = Cast<to = {to}, saturate = {saturate}>(x) y = Cast<to = 1>(n)"
    (y,) = open_model(parse(f"g (float[n] x) => (float[n] y) {{ {nodes} }}", 24)).run(None, {"x": x})
    largest = float(ml_dtypes.finfo(dtype).max)
    expected = (np.clip(x, -largest, largest) if saturate else x).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(y, expected)


def test_integer_powers_are_exact():
    base, exponent = ints(3, -7, 2, -1, -1, 0, 5, 1, 0), ints(39, 21, 62, 1001, -3, 64, -2, -8, 0)
    assert apply("Pow", base, exponent).tolist() == [3**39, -(7**21), 2**62, -1, -1, 0, 0, 1, 1]


def test_half_norms_do_not_overflow():
    x = np.tile(np.float16([900, -900]), (2, 40_000))
    np.testing.assert_array_equal(apply("LayerNormalization", x, np.ones(80_000, np.float16)), np.sign(x))
    np.testing.assert_array_equal(apply("ReduceMean", np.abs(x)), [[900]])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_at_every_size(step):
    for start, end in itertools.product([-(2**63), -9, -2, 0, 3, 2**63 - 2], repeat=2):
        constants = {"start": ints(start), "end": ints(end), "axes": ints(0), "steps": ints(step)}
        agree_on("Slice", [[5], [1], [12], [3], [0]], constants=constants)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(0, 2, 1, 0), (3, 11, 0, 7)])
def test_pads_may_exceed_the_data(mode, pads):
    session = open_model(one_node("Pad", {"x": normal(1, 1)}, constants={"pads": ints(*pads)}, mode=mode))
    for x in [normal(3, 4), normal(1, 2), normal(9, 20)]:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.pad(x, [pads[::2], pads[1::2]], mode))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_negative_pads_cut(mode):
    agree_on("Pad", [[5, 6], [7, 9]], constants={"pads": ints(-1, 2, 1, -2)}, mode=mode)


IMAGES = [[2, 4, 9, 8], [1, 4, 12, 13], [3, 4, 7, 7]]
WINDOWS = [
    {"strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"strides": [1, 2], "dilations": [2, 3], "pads": [1, 1, 0, 1]},
    {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"strides": [3, 2], "auto_pad": "SAME_LOWER"},
    {"strides": [4, 3], "auto_pad": "VALID"},
]


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("window", WINDOWS)
def test_convolutions(window, group):
    agree_on("Conv", IMAGES, constants={"w": normal(8, 4 // group, 3, 2), "b": normal(8)}, group=group, **window)


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("window", [*WINDOWS, {"strides": [3, 2], "dilations": [2, 2], "output_padding": [2, 1]}])
def test_transposed_convolutions(window, group):
    agree_on(
        "ConvTranspose", IMAGES, constants={"w": normal(4, 3, 3, 2), "b": normal(3 * group)}, group=group, **window
    )


@pytest.mark.parametrize("window", [*WINDOWS, {**WINDOWS[0], "ceil_mode": 1}])
@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("MaxPool", {"outputs": ["y", "i"]}),
        ("MaxPool", {"outputs": ["y", "i"], "storage_order": 1}),
        ("AveragePool", {}),
        ("LpPool", {"p": 3}),
    ],
)
def test_pools(op, settings, window):
    agree_on(op, IMAGES, kernel_shape=[3, 2], **settings, **window)


def test_counted_pads_are_zeros():
    # ONNX Runtime is no reference here: it miscounts where the pads of an axis differ.
    x = normal(2, 4, 9, 8)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)])
    expected = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2, ::3].mean((4, 5))
    actual = apply("AveragePool", x, kernel_shape=[3, 2], count_include_pad=1, **WINDOWS[0])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [13, 11], "pads": [6, 5, 4, 3]},
        {"kernel_shape": [10, 12], "pads": [2, 3, 1, 0], "strides": [2, 3], "ceil_mode": 1},
        {"kernel_shape": [7, 5], "strides": [7, 5]},
    ],
    ids=["overlapping", "strided", "apart"],
)
def test_pools_that_take_one_axis_at_a_time(op, window):
    agree_on(op, [(1, 3, 21, 40), (2, 3, 14, 17)], opset=21, **window)


@pytest.mark.parametrize("settings", [{}, {"exclusive": 1}, {"reverse": 1}], ids=str)
def test_short_scan_across_channels(settings):
    x = normal(2, 5, 30, 40)
    agree(one_node("CumSum", {"x": x}, constants={"axis": np.array(1)}, **settings), {"x": x})


def test_max_roi_pool():
    regions = np.float32([[0, 0, 0, 15, 17], [1, 3, 5, 9, 7], [1, 12, 10, 40, 40], [0, 6, 6, 2, 2]])
    agree_on("MaxRoiPool", IMAGES[::2], opset=21, constants={"r": regions}, pooled_shape=[3, 2], spatial_scale=0.5)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_its_opset(op, opset):
    agree_on(op, IMAGES, opset=opset, axis=1)
