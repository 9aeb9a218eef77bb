"""Corners of ONNX where runtimes tend to go wrong. Expected values come from numpy or are worked out in place."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.harness import Case, node

INT64 = np.iinfo(np.int64)
PITFALLS = {}


def pitfall(*variants):
    def register(make):
        for index, variant in enumerate(variants or [()]):
            PITFALLS[f"{make.__name__}{index}"] = lambda variant=variant: make(*variant)
        return make

    return register


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).uniform(0.5, 2, shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def single(op, operands, result, opset=21, **attributes):
    """An operand that is None is left out."""
    inputs = {f"in{index}": np.asarray(value) for index, value in enumerate(operands) if value is not None}
    names = [f"in{index}" if f"in{index}" in inputs else "" for index in range(len(operands))]
    return Case([node(op, names, ["out"], **attributes)], inputs, {"out": result}, opset=opset)


@pitfall(((3, 70001), [1, -3], 0), ((70001, 2), [70000], 0), ((3, 4, 5), -2, 1), ((2, 6), [[-6, 5]], -1))
def gather(shape, indices, axis):
    data = noise(*shape)
    return single("Gather", [data, np.int64(indices)], data.take(indices, axis), axis=axis)


@pitfall((INT64.max, INT64.min, -2), (-3, INT64.max, 1), (INT64.min, INT64.max, 3), (2, 5, INT64.max), (5, 2, 1))
def slice_at_the_limits(start, end, step):
    data = noise(3, 7)
    return single("Slice", [data, ints(start), ints(end), ints(1), ints(step)], data[:, start:end:step])


@pitfall(((5, 0), (0, 9)), ((2, 33, 0), (0, 40)), ((0, 8), (8, 3)), ((4, 8), (8, 0)))
def empty_product(left, right):
    a, b = noise(*left), noise(*right)
    return single("MatMul", [a, b], a @ b)


@pitfall(("MatMul",), ("Conv",))
def fp32_keeps_its_low_bits(op):
    """Rounding the operand to tf32's ten bits would give zeros."""
    data, weight = (1 + noise(1, 64, 8, 64) * 2**-13).astype(np.float32), np.eye(64, dtype=np.float32)
    nodes = [node(op, ["x", "w"], ["same"]), node("Sub", ["same", "one"], ["y"])]
    constants = {"w": weight if op == "MatMul" else weight[:, :, None, None], "one": np.float32(1)}
    return Case(nodes, {"x": data}, {"y": data - 1}, constants)


@pitfall(([0, 3, 0, 2],), ([0, 0],), ([1, 2, 3] * 23,))
def concat_of_empty_or_many_parts(widths):
    parts = [noise(2, width) + index for index, width in enumerate(widths)]
    return single("Concat", parts, np.concatenate(parts, 1), axis=1)


@pitfall((3, 7), (8, 3), (1, 4))
def resize_takes_pixel_centres(size, new_size):
    row = noise(size)
    expected = np.interp((np.arange(new_size) + 0.5) * size / new_size - 0.5, np.arange(size), row).astype(np.float32)
    operands = [row.reshape(1, 1, 1, -1), None, None, ints(1, 1, 1, new_size)]
    return single("Resize", operands, expected.reshape(1, 1, 1, -1), mode="linear")


@pitfall(("MaxPool", np.max), ("AveragePool", np.mean))
def no_window_starts_in_the_padding(op, pool):
    row = -noise(7)
    expected = np.float32([pool(row[max(start, 0) : start + 2]) for start in (-1, 1, 3, 5)])
    attributes = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    return single(op, [row[None, None]], expected[None, None], opset=22, **attributes)


@pitfall(("SAME_UPPER", 0), ("SAME_LOWER", 1))
def transposed_convolution_crops_the_right_end(auto_pad, start):
    row, taps, spread = noise(5), noise(4), np.zeros(13, np.float32)
    spread[::3] = row
    expected = np.convolve(spread, taps)[start : start + 15]
    operands = [row[None, None], taps[None, None]]
    return single("ConvTranspose", operands, expected[None, None], strides=[3], auto_pad=auto_pad)


@pitfall(("Mod", np.mod), ("Add", np.add), ("Max", np.maximum), ("Greater", np.greater))
def int64_uses_every_bit(op, function):
    a, b = ints(2**62 + 12345, -(2**57) - 3, 2**53 + 1, 2**32), ints(1000003, 2**33 + 1, 2**53, -7)
    return single(op, [a, b], function(a, b))


@pitfall((np.int64, 30000), (np.int32, 150))
def integer_to_a_fractional_power(dtype, most):
    """Whole roots must not fall short, nor their neighbours reach them."""
    roots, limit = np.unique(np.geomspace(2, most, 100).astype(np.int64)), np.iinfo(dtype).max
    powers = [(roots**4, 0.25, roots), (roots**2, 1.5, roots**3), (roots**3 - 1, 1, roots**3 - 1)]
    powers += [
        (roots**2 * 49 - 1, 0.5, roots * 7 - 1),
        (roots, -1e-9, 0 * roots),
        (roots, 70.5, np.full_like(roots, limit)),
    ]
    powers += [(roots**4, 0.625, (roots.astype(np.float64) ** 2.5).astype(np.int64)), (roots % 2, 0.3, roots % 2)]
    bases, results = (np.concatenate([power[side] for power in powers]).astype(dtype) for side in (0, 2))
    exponents = np.repeat(np.float32([power[1] for power in powers]), len(roots))
    return single("Pow", [bases, exponents], results)


@pitfall((-np.inf, 0), (-3e38, 1))
def a_mask_of_constants_reaches_infinity(hidden, shown):
    """A shader compiler may take every float for finite, and simplify accordingly."""
    flags = np.arange(8) > 3
    nodes = [
        node("Where", ["flags", "hidden", "shown"], ["mask"]),
        node("Cast", ["mask"], ["half"], to=TensorProto.FLOAT16),
        node("Abs", ["half"], ["size"]),
    ]
    halves, constants = np.float16(np.where(flags, -np.inf, shown)), {"hidden": hidden, "shown": shown}
    constants = {name: np.float32(value) for name, value in constants.items()}
    return Case(nodes, {"flags": flags}, {"half": halves, "size": abs(halves)}, constants)


@pitfall()
def infinity_does_not_cancel():
    x, flags = np.float32([np.inf, -np.inf, np.nan, 2]), np.zeros(4, np.bool_)
    nodes = [
        node("Cast", ["flags"], ["zeros"], to=TensorProto.FLOAT),
        node("Mul", ["x", "zeros"], ["masked"]),
        node("Mul", ["x", "zero"], ["scaled"]),
        node("Sub", ["x", "x"], ["difference"]),
        node("Div", ["x", "x"], ["quotient"]),
    ]
    lost = np.float32([np.nan, np.nan, np.nan, 0])
    outputs = {"masked": lost, "scaled": lost, "difference": lost, "quotient": lost + 1}
    return Case(nodes, {"x": x, "flags": flags}, outputs, {"zero": np.float32(0)})


@pitfall(("Sin", np.sin), ("Cos", np.cos))
def large_angles_keep_their_accuracy(op, function):
    angles = np.geomspace(1, 1e5, 500).astype(np.float32)
    nodes = [node(op, ["x"], ["found"]), node("Sub", ["found", "exact"], ["error"]), node("Abs", ["error"], ["size"])]
    nodes.append(node("Less", ["size", "bound"], ["y"]))
    inputs = {"x": angles, "exact": function(angles.astype(np.float64)).astype(np.float32)}
    return Case(nodes, inputs, {"y": angles > 0}, {"bound": np.float32(3e-7)})


@pitfall(("LayerNormalization",), ("RMSNormalization",))
def fp16_norm_does_not_overflow(op):
    data = np.tile(np.float16([3000, -3000]), (3, 48))
    return single(op, [data, np.full(96, 2, np.float16)], np.sign(data) * 2, opset=23)


@pitfall()
def fp16_norm_spelt_out_does_not_overflow():
    data = np.tile(np.float16([900, -900]), (2, 32))
    nodes = [
        node("Mul", ["x", "x"], ["squares"]),
        node("ReduceMean", ["squares"], ["mean"], axes=[1]),
        node("Sqrt", ["mean"], ["root"]),
        node("Div", ["x", "root"], ["y"]),
    ]
    return Case(nodes, {"x": data}, {"y": np.sign(data)}, opset=17)


@pitfall(("Softmax", 2**-13), ("ReduceSum", 8192), ("ReduceMean", 1))
def fp16_sum_goes_past_2048(op, value):
    data = np.ones((1, 8192), np.float16)
    return single(op, [data], np.full(data.shape if op == "Softmax" else (1, 1), value, np.float16))


@pitfall(("Tanh", [-1, -1, 1, 1]), ("Sigmoid", [0, 0, 1, 1]), ("Erf", [-1, -1, 1, 1]), ("Softplus", [0, 0, 200, 3e38]))
def activation_saturates(op, values):
    return single(op, [np.float32([-3e38, -200, 200, 3e38])], np.float32(values))


@pitfall(((70000, 2),), ((2, 70000),), ((66000, 2, 1, 1),))
def batch_norm_beyond_a_grid_dimension(shape):
    data, gain = noise(*shape), noise(shape[1])
    expected = (data + 1) / 2 * gain.reshape(-1, *[1] * (len(shape) - 2))
    operands = [data, gain, 0 * gain, np.full_like(gain, -1), np.full_like(gain, 3.5)]
    return single("BatchNormalization", operands, expected, epsilon=0.5)


@pitfall(("AveragePool", np.mean), ("MaxPool", np.max))
def explicit_padding_counts_in_a_pool(op, pool):
    data = -noise(1, 2, 6)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(data, [(0, 0), (0, 0), (2, 1)]), 4, 2)
    nodes = [node("Pad", ["x", "pads"], ["padded"]), node(op, ["padded"], ["y"], kernel_shape=[4])]
    return Case(nodes, {"x": data}, {"y": pool(windows, 3)}, {"pads": ints(0, 0, 2, 0, 0, 1)})


@pitfall((np.int64,), (np.bool_,), (np.float16,))
def round_trip_cast_loses_what_it_should(through):
    data = np.float32([0, 2.9, -2.9, 1000.3])
    nodes = [
        node("Cast", ["x"], ["narrow"], to=helper.np_dtype_to_tensor_dtype(np.dtype(through))),
        node("Cast", ["narrow"], ["back"], to=TensorProto.FLOAT),
        node("Sub", ["x", "back"], ["y"]),
    ]
    return Case(nodes, {"x": data}, {"y": data - data.astype(through).astype(np.float32)})


@pitfall((True,), (False,))
def rank_depends_on_the_branch(flatten):
    data = noise(2, 3, 4)
    branches = {
        name: helper.make_graph([step], name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])
        for name, step in (
            ("then_branch", node("Flatten", ["x"], ["then_branch"])),
            ("else_branch", node("Abs", ["x"], ["else_branch"])),
        )
    }
    nodes = [node("If", ["flatten"], ["chosen"], **branches), node("Neg", ["chosen"], ["y"])]
    return Case(nodes, {"flatten": np.array(flatten), "x": data}, {"y": -(data.reshape(2, 12) if flatten else data)})


@pitfall(([1, 5],), (["rows", "rows"],), ([10],))
def declared_output_shape_is_only_a_hint(declared):
    data = noise(2, 5)
    return Case([node("Neg", ["x"], ["y"])], {"x": data}, {"y": -data}, shapes={"x": ["rows", 5], "y": declared})


@pitfall(((2, 9001), np.int64), ((1, 10240), np.float32), ((301, 3), np.int32), ((260, 16), np.float16))
def scan_of_long_or_many_lines(shape, dtype):
    data = noise(*shape).round().astype(dtype)
    return single("CumSum", [data, np.int64(1)], data.cumsum(1, dtype))


@pitfall(("add", np.add, np.float32), ("mul", np.multiply, np.int8))
def many_slices_meet_in_a_scatter(reduction, function, dtype):
    random = np.random.default_rng(0)
    data, places = noise(5, 40, 3, dtype=dtype), random.integers([-5, -40], [5, 2], (35, 20, 2))
    places[random.random((35, 20)) < 0.8] = 1
    updates, expected = random.choice([-1, 1, 3], (35, 20, 3)).astype(dtype), data.copy()
    function.at(expected, (places[..., 0], places[..., 1]), updates)
    return single("ScatterND", [data, places, updates], expected, reduction=reduction)


@pitfall()
def many_elements_meet_in_a_scatter():
    data, updates = noise(7, 2), noise(600, 2)
    places, expected = np.random.default_rng(0).integers(-7, 7, updates.shape), data.copy()
    np.add.at(expected, (places, np.arange(2)), updates)
    return single("ScatterElements", [data, places, updates], expected, reduction="add")


@pitfall(((1, 40000), (40000, 1)), ((3, 33001), (33001, 7)), ((9000, 2, 4), (9000, 4, 3)))
def product_of_extreme_proportions(left, right):
    a, b = noise(*left), noise(*right)
    return single("MatMul", [a, b], a @ b)


def signed(*shape, scale=1.0, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).normal(size=shape) * scale).astype(dtype)


def softmax(x, axis=-1):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(axis, keepdims=True), dtype=np.float64)
    return powers / powers.sum(axis, keepdims=True)


@pitfall(("ReduceMean", 1.5), ("ReduceL2", 384), ("LogSoftmax", -np.log(65536)), ("LpNormalization", 1 / 256))
def fp16_sum_in_two_stages_goes_past_65504(op, value):
    data = np.full((1, 65536), 1.5, np.float16)
    return single(op, [data], np.full((1, 1) if op.startswith("Reduce") else data.shape, value, np.float16))


@pitfall()
def fp16_partial_products_cancel():
    left, right = np.full((1, 34816), 16, np.float16), np.full((34816, 1), 16, np.float16)
    right[17408:], right[0] = -16, 17
    return single("MatMul", [left, right], np.float16([[16]]))


@pitfall()
def fp16_squares_of_a_product_do_not_overflow():
    data = np.full((20, 16), 150, np.float16)
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("ReduceL2", ["p"], ["y"], axes=[1])]
    expected = np.full((20, 1), 1200, np.float16)
    return Case(nodes, {"x": data}, {"y": expected}, {"w": 2 * np.eye(16, dtype=np.float16)}, opset=17)


@pitfall((2.0**-10, 2.0**-18, 2.0**14), (2.0**6, 2.0**11, 2.0**-12))
def fp16_weights_are_not_scaled_out_of_range(weight, scale, element):
    data, weights = np.full((20, 64), element, np.float16), np.full((64, 8), weight, np.float16)
    scales = np.float16(scale * np.arange(1, 9))
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Mul", ["p", "s"], ["y"])]
    expected = np.float16(np.float64(data) @ np.float64(weights) * np.float64(scales))
    return Case(nodes, {"x": data}, {"y": expected}, {"w": weights, "s": scales})


@pitfall()
def fp16_batch_norm_far_from_zero():
    data, ones = np.float16(signed(1, 8, 4, 4, scale=0.3) + 100), np.ones(8, np.float16)
    constants = {"gain": np.float16(noise(8)), "bias": 0 * ones, "mean": 100 * ones, "variance": ones / 8}
    expected = (np.float64(data) - 100) / np.sqrt(1 / 8 + 1e-5) * constants["gain"].reshape(8, 1, 1)
    nodes = [node("BatchNormalization", ["x", *constants], ["n"]), node("Add", ["n", "ten"], ["y"])]
    return Case(nodes, {"x": data}, {"y": np.float16(expected + 10)}, constants | {"ten": np.float16(10)})


@pitfall(("Div", np.divide, 0), ("Mul", np.multiply, np.inf), ("Mul", np.multiply, 2.0**126))
def extreme_scale_of_a_product(op, function, extreme):
    data, weights = np.float32([[1, 1], [-1, -1]]) / 64, np.float32([[8, 8], [-4, -4]])
    scales = np.float32([extreme, 2])
    with np.errstate(divide="ignore"):
        expected = function(data @ weights, scales)
    nodes = [node("MatMul", ["x", "w"], ["p"]), node(op, ["p", "s"], ["y"])]
    return Case(nodes, {"x": data}, {"y": expected}, {"w": weights, "s": scales})


@pitfall(((),), ((8,),))
def product_is_rounded_by_a_large_addend(shape):
    data, addend = signed(4, 8, scale=5), np.full(shape, 3 << 22, np.float32)
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "c"], ["a"]), node("Sub", ["a", "c"], ["y"])]
    return Case(nodes, {"x": data}, {"y": data.round()}, {"w": np.eye(8, dtype=np.float32), "c": addend})


@pitfall()
def half_power_is_no_square_root():
    nodes = [node("Pow", ["x", "half"], ["p"]), node("Reciprocal", ["p"], ["y"])]
    data, expected = np.float32([-np.inf, 0, 4, -4]), np.float32([0, np.inf, 0.5, np.nan])
    return Case(nodes, {"x": data}, {"y": expected}, {"half": np.float32(0.5)})


@pitfall()
def long_sum_of_squared_distances_is_infinite():
    data = noise(1, 40000)
    data[0, 7] = np.inf
    nodes = [node("Sub", ["x", "centre"], ["d"]), node("ReduceSumSquare", ["d"], ["y"])]
    return Case(nodes, {"x": data}, {"y": np.float32([[np.inf]])}, {"centre": np.float32(1)})


@pitfall(("Max",), ("Min",))
def a_constant_nan_leaves_the_input_unread(op):
    expected = np.full(3, np.nan, np.float32)
    return Case([node(op, ["x", "nan"], ["y"])], {"x": noise(3)}, {"y": expected}, {"nan": np.float32(np.nan)})


@pitfall((3, 2, 1), (2, 3, 1), (3, 1, 2), (4, 2, 1), (4, 4, 2), (5, 2, 3))
def nan_reaches_only_its_taps_in_a_transposed_convolution(side, stride, dilation):
    row, taps = noise(5), noise(side)
    row[2] = np.nan
    expected = np.zeros(4 * stride + (side - 1) * dilation + 1, np.float32)
    for tap in range(side):
        expected[tap * dilation :: stride][:5] += row * taps[tap]
    operands = [row[None, None], taps[None, None]]
    return single("ConvTranspose", operands, expected[None, None], strides=[stride], dilations=[dilation])


KEYS = np.arange(8)
MASKS = {"causal": np.tri(8, dtype=bool), "padding": KEYS > 2, "rows": KEYS[:, None] < 6}


@pitfall(
    (np.float32, True, ("Where", "padding", -1e9)),
    (np.float16, True, ("Where", "padding", -np.inf)),
    (np.float32, True, ("Add", "causal", -2), ("Where", "padding", -1e4)),
    (np.float32, True, ("Add", "padding", -1e9)),
    (np.float32, False, ("Where", "rows", -np.inf)),
    (np.float16, False, ("Add", "rows", -np.inf)),
    (np.float16, False, ("Where", "causal", -1e4), ("Where", "padding", -1e4)),
    (np.float16, False, ("Where", "causal", -1e4), ("Add", "padding", -1e4)),
    (np.float16, False, ("Add", "padding", -65504), ("Where", "causal", -65504)),
    (np.float32, False, ("Where", "causal", -np.inf), ("Where", "rows", -1e9)),
)
def masks_of_attention_replace_or_add(dtype, has_nan_key, *masks):
    q, k, v = signed(3, 1, 1, 8, 16, scale=0.3, dtype=dtype)
    v += 2
    k[..., 0, 0] = np.nan if has_nan_key else 0
    inputs, constants, scores = {"q": q, "k": k, "v": v}, {}, np.float32(q) @ np.float32(k).swapaxes(2, 3)
    nodes = [node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]), node("MatMul", ["q", "kt"], ["s0"])]
    for i, (op, name, fill) in enumerate(masks):
        if op == "Where":
            constants[f"fill{i}"] = dtype(fill)
        mask = MASKS[name] if op == "Where" else np.where(MASKS[name], 0, fill).astype(dtype)
        (constants if name == "causal" else inputs)[name] = mask
        nodes.append(node(op, [name, f"s{i}", f"fill{i}"][: 2 + (op == "Where")], [f"s{i + 1}"]))
        scores = np.where(mask, scores, np.float32(fill)) if op == "Where" else scores + mask
    nodes += [node("Softmax", [f"s{len(masks)}"], ["p"]), node("MatMul", ["p", "v"], ["y"])]
    return Case(nodes, inputs, {"y": (softmax(scores) @ v).astype(dtype)}, constants)


@pitfall()
def attention_with_huge_scores_picks_one_key():
    q, k, v = signed(3, 1, 1, 16, 16, scale=1e5)
    nodes = [node("Attention", ["q", "k", "v"], ["y"])]
    return Case(nodes, {"q": q, "k": k, "v": v}, {"y": v[:, :, (q[0, 0] @ k[0, 0].T).argmax(1)]}, opset=23)


@pitfall()
def fp16_quotient_is_truncated_exactly():
    divisors = np.arange(1, 257, dtype=np.float16).reshape(16, 16)
    nodes = [
        node("MatMul", ["x", "w"], ["p"]),
        node("Div", ["p", "divisors"], ["quotient"]),
        node("Cast", ["quotient"], ["whole"], to=TensorProto.INT32),
        node("Cast", ["whole"], ["y"], to=TensorProto.FLOAT16),
    ]
    constants = {"w": np.eye(16, dtype=np.float16), "divisors": divisors}
    return Case(nodes, {"x": divisors}, {"y": np.ones_like(divisors)}, constants)


@pitfall()
def float64_constants_in_a_float_model():
    table, places = np.linspace(0, 1, 10).reshape(5, 2), ints(3, -1)
    nodes = [
        node("Exp", ["table"], ["powers"]),
        node("Gather", ["powers", "places"], ["rows"]),
        node("Transpose", ["rows"], ["columns"]),
        node("Cast", ["columns"], ["y"], to=TensorProto.FLOAT),
    ]
    return Case(nodes, {"places": places}, {"y": np.float32(np.exp(table)[places].T)}, {"table": table})


@pitfall((7.0,), (41.0,))
def ties_after_an_integer_product_go_to_even(half_scale):
    levels = np.arange(-128, 128, dtype=np.int8).reshape(8, 32)
    constants = {"w": np.int8(np.eye(32) * half_scale), "one": np.float32(1), "zero": np.int8(0)}
    nodes = [node("QLinearMatMul", ["x", "one", "zero", "w", "one", "zero", "scale", "zero"], ["y"])]
    expected = np.round(levels / 2).astype(np.int8)
    return Case(nodes, {"x": levels}, {"y": expected}, constants | {"scale": np.float32(2 * half_scale)})


@pitfall(("Round", 14), ("Floor", 41), ("Ceil", 7), ("Identity", 41))
def whole_quotients_after_an_integer_product_are_exact(rounding, divisor):
    levels = np.arange(-128, 128, dtype=np.int8).reshape(8, 32)
    factor = divisor // 2 if rounding == "Round" else divisor
    nodes = [
        node("MatMulInteger", ["x", "w"], ["sums"]),
        node("Cast", ["sums"], ["real"], to=TensorProto.FLOAT),
        node("Div", ["real", "divisor"], ["quotient"]),
        node(rounding, ["quotient"], ["whole"]),
        node("Clip", ["whole", "low", "high"], ["clipped"]),
        node("Cast", ["clipped"], ["y"], to=TensorProto.INT8),
    ]
    scalars = {"divisor": np.float32(divisor), "low": np.float32(-100), "high": np.float32(100)}
    expected = np.round(levels * float(factor) / divisor).clip(-100, 100).astype(np.int8)
    return Case(nodes, {"x": levels}, {"y": expected}, scalars | {"w": np.int8(np.eye(32) * factor)})
