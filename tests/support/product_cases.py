"""Matmuls, convolutions and attention that reach every path of the GPU generators, in ONNX's test layout.

Usage: python -m tests.support.product_cases DIR. Products hold small integers, so their results are exact at any
precision; they go to DIR/exact. The others go to DIR/close.
"""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from zoo.reference import Reference

node = helper.make_node
random = np.random.default_rng(0)


def integers(*shape):
    return random.integers(-1, 2, shape).astype(np.float32)


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def linear(rows, columns, depth, residual=False):
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["q"])]
    nodes.append(node("Add", ["q", "r"], ["y"]) if residual else node("Relu", ["q"], ["y"]))
    feeds = {"x": integers(rows, depth)} | ({"r": integers(rows, columns)} if residual else {})
    return nodes, [feeds], {"w": integers(depth, columns), "b": integers(columns)}


def matmul(*shape_pairs):
    return [node("MatMul", ["a", "b"], ["y"])], [{"a": integers(*a), "b": integers(*b)} for a, b in shape_pairs], {}


def gated(rows, columns, depth, form="halves", shown=False):
    """Two projections, one of which gates the other. With `shown`, the gate is also needed afterwards."""
    nodes, _, constants = linear(1, 2 * columns, depth)
    if form == "siblings":
        nodes = [node("MatMul", ["x", "u"], ["gate"]), node("MatMul", ["x", "v"], ["value"])]
        constants = {"u": integers(depth, columns), "v": integers(depth, columns)}
    elif form == "halves":
        nodes[-1] = node("Split", ["q"], ["value", "gate"], axis=1, num_outputs=2)
    else:
        nodes[-1:] = [node("Slice", ["q", name + "0", "end", "axis", "step"], [name]) for name in ("gate", "value")]
        numbers = {"gate0": 0, "value0": 1, "end": 2 * columns, "axis": 1, "step": 2}
        constants |= {name: np.int64([number]) for name, number in numbers.items()}
    nodes += [node("Relu", ["gate"], ["open"]), node("Mul", ["open", "value"], ["g" if shown else "y"])]
    if shown:
        nodes += [node("ReduceMax", ["gate"], ["top"]), node("Add", ["g", "top"], ["y"])]
    return nodes, [{"x": integers(m, depth)} for m in rows], constants


def gated_conv():
    nodes, runs, constants = conv([(2, 16, 9, 11)], (48, 16, 3, 3), pads=[1, 1, 1, 1])
    nodes[-1:] = [node("Split", ["c"], ["a", "g"], axis=1, num_outputs=2), node("Mul", ["a", "g"], ["m"])]
    return [*nodes, node("Transpose", ["m"], ["y"], perm=[0, 2, 3, 1])], runs, constants


def matmul_by_heads(batches, heads, shared=False):
    """The operands lie as [batch, position, head, channel]. With `shared`, all heads have the same B."""
    nodes = [
        node("Transpose", ["a"], ["q"], perm=[0, 2, 1, 3]),
        node("Transpose", ["b"], ["k"], perm=[0, 2, 3, 1]),
        node("MatMul", ["q", "k"], ["y"]),
    ]
    return (
        nodes,
        [{"a": integers(n, 70, heads, 64), "b": integers(n, 40, 1 if shared else heads, 64)} for n in batches],
        {},
    )


def growing_linear():
    nodes, _, constants = linear(1, 96, 320)
    return nodes, [{"x": integers(rows, 320)} for rows in (70, 1, 200)], constants


def block_quantized(rows, columns, depth, bits, block, zeros=None, siblings=1):
    """MatMulNBits, with `zeros` None, "packed" or "float". Siblings share their input, and so are merged."""
    blocks, nodes, constants = -(-depth // block), [], {}
    for i in range(siblings):
        constants[f"w{i}"] = random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8)
        constants[f"s{i}"] = random.choice(np.float32([0.5, 1, -1, 2]), columns * blocks)
        if zeros == "packed":
            constants[f"z{i}"] = random.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8)
        elif zeros:
            constants[f"z{i}"] = random.integers(0, 32, columns * blocks).astype(np.float32) / 2
        names = ["x", f"w{i}", f"s{i}"] + [f"z{i}"] * bool(zeros)
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        nodes.append(node("MatMulNBits", names, [f"p{i}"], domain="com.microsoft", **sizes))
    nodes.append(node("Sum", [f"p{i}" for i in range(siblings)], ["y"]))
    # Merged results are stored, and must stay exact as halves.
    density = 1 if siblings == 1 else 8 / depth
    return nodes, [{"x": integers(m, depth) * (random.random((m, depth)) < density)} for m in rows], constants


def block_quantized_gate(rows, columns, depth):
    nodes, runs, constants = block_quantized(rows, columns, depth, 4, 32, "packed", siblings=2)
    return [*nodes[:2], node("Relu", ["p0"], ["gate"]), node("Sub", ["gate", "p1"], ["y"])], runs, constants


def block_quantized_layer(rows, columns, depth):
    """With a batch, a bias and a residual."""
    nodes, _, constants = block_quantized([], columns, depth, 4, 32)
    nodes[-1] = node("Sum", ["p0", "b", "r"], ["y"])
    runs = [{"x": integers(2, m, depth), "r": integers(2, m, columns)} for m in rows]
    return nodes, runs, constants | {"b": integers(columns)}


def dequantized_linear(rows, columns, depth, element, scale_shape, **attributes):
    """Gemm on DequantizeLinear of weights [columns, depth] of this numpy type."""
    limits = ml_dtypes.iinfo(element)
    nodes = [
        node("DequantizeLinear", ["w", "s", "z"], ["d"], **attributes),
        node("Gemm", ["x", "d", "b"], ["y"], transB=1),
    ]
    constants = {
        "w": random.integers(limits.min, limits.max + 1, (columns, depth)).astype(element),
        "s": random.choice(np.float32([0.5, 1, 2]), scale_shape),
        "z": random.integers(limits.min, limits.max + 1, scale_shape).astype(element),
        "b": integers(columns),
    }
    return nodes, [{"x": integers(m, depth)} for m in rows], constants


def packed_cases():
    return {
        "packed_4": block_quantized([1, 3, 13, 70], 72, 1280, 4, 32),
        "packed_4_deep": block_quantized([1], 20, 9000, 4, 128, "packed"),
        "packed_4_ragged": block_quantized([2, 37], 51, 203, 4, 16, "float"),
        "packed_4_merged": block_quantized([1, 20], 40, 256, 4, 64, siblings=3),
        "packed_4_layer": block_quantized_layer([45], 200, 2304),
        "packed_2": block_quantized([1, 3, 13, 70], 72, 1536, 2, 32, "packed"),
        "packed_2_ragged": block_quantized([1, 37], 51, 203, 2, 128),
        "packed_4_gated": block_quantized_gate([1, 5, 70], 72, 256),
        "packed_8": block_quantized([4, 33], 48, 416, 8, 32, "packed"),
        "packed_tensor": dequantized_linear([1, 40], 35, 300, np.uint8, ()),
        "packed_columns": dequantized_linear([9, 130], 130, 520, np.int8, (130,), axis=0),
        "packed_blocks": dequantized_linear([1, 18], 24, 200, ml_dtypes.int4, (24, 7), axis=1, block_size=32),
    }


def quantized(name, source, zero, scale):
    """QuantizeLinear and DequantizeLinear from `source` to `name`. Returns nodes and constants."""
    parameters = [f"{name}_scale", f"{name}_zero"]
    nodes = [
        node("QuantizeLinear", [source, *parameters], [f"{name}_levels"]),
        node("DequantizeLinear", [f"{name}_levels", *parameters], [name]),
    ]
    return nodes, dict(zip(parameters, (np.float32(scale), zero), strict=True))


def static_product(inputs, weights, zero, weight_zeros=(0,), residual=False, **attributes):
    """A Conv, or a Gemm on matrices, as a static quantiser leaves it. Scales are powers of two, so all is exact."""
    before, constants = quantized("a", "x", zero, 0.5)
    after, more = quantized("q" if residual else "y", "p", np.int8(-7) if residual else zero, 32)
    op, attributes = ("Conv", attributes) if len(weights) > 2 else ("Gemm", {"transB": 1})
    dequantize = node("DequantizeLinear", ["w", "s", "z"], ["d"], axis=0)
    nodes = [*before, dequantize, node(op, ["a", "d", "b"], ["p"], **attributes), *after]
    constants |= more | {
        "w": random.integers(-5, 6, weights, np.int8),
        "s": random.choice(np.float32([0.5, 1, 2]), weights[0]),
        "z": random.choice(np.int8(weight_zeros), weights[0]),
        "b": integers(weights[0]) * 100,
    }
    if residual:
        last, more = quantized("y", "sum", zero, 16)
        nodes, constants = [*nodes, node("Add", ["q", "a"], ["sum"]), *last], constants | more
    return nodes, [{"x": np.rint(normal(*shape) * 200) / 4} for shape in inputs], constants


def integer_matmul(a_shape, b_shape, a_type, b_type):
    """Neither the operands nor their zero points are constant."""
    nodes, constants = [], {"one": np.float32(1)}
    for name, element in (("a", a_type), ("b", b_type)):
        constants[f"{name}0"] = element(0)
        nodes += [node("QuantizeLinear", [n, "one", f"{name}0"], [f"q{n}"]) for n in (name, f"z{name}")]
    nodes += [
        node("MatMulInteger", ["qa", "qb", "qza", "qzb"], ["p"]),
        node("Cast", ["p"], ["y"], to=TensorProto.FLOAT),
    ]
    feeds = {"a": normal(*a_shape) * 80, "b": normal(*b_shape) * 20, "za": np.float32([9]), "zb": np.float32([3])}
    return nodes, [feeds], constants


def integer_cases():
    same = {"pads": [1, 1, 1, 1]}
    return {
        "int8_linear": static_product([(150, 520)], (136, 520), np.int8(0)),
        "int8_linear_ragged": static_product([(37, 203), (1, 203)], (51, 203), np.uint8(77), (-2, 3)),
        "int8_linear_deep": static_product([(16, 4096)], (32, 4096), np.uint8(128)),
        "int8_matmul": integer_matmul((2, 33, 70), (2, 70, 24), np.uint8, np.uint8),
        "int8_matmul_signed": integer_matmul((3, 5, 144), (144, 40), np.int8, np.int8),
        "int8_conv": static_product([(2, 64, 9, 9)], (64, 64, 3, 3), np.int8(-128), residual=True, **same),
        "int8_conv_shifted": static_product([(1, 24, 8, 7), (2, 24, 5, 9)], (40, 24, 3, 3), np.uint8(99), **same),
        "int8_conv_grouped": static_product([(2, 48, 7, 7)], (36, 16, 3, 3), np.int8(5), (1, -2), group=3, **same),
        "int8_conv_stem": static_product([(1, 3, 30, 30)], (32, 3, 7, 7), np.int8(3), strides=[2, 2], pads=[3] * 4),
        "int8_conv_pointwise": static_product([(1, 160, 6, 6)], (48, 160, 1, 1), np.uint8(0), (4,), strides=[2, 2]),
        "int8_conv_1d": static_product([(2, 32, 50)], (24, 32, 3), np.uint8(0), (1, 2), dilations=[2], pads=[2, 1]),
    }


def conv(images, weights, **attributes):
    nodes = [node("Conv", ["x", "w", "b"], ["c"], **attributes), node("Relu", ["c"], ["y"])]
    return nodes, [{"x": integers(*image)} for image in images], {"w": integers(*weights), "b": integers(weights[0])}


def attention(sizes, depth, width, mask=None):
    """`sizes` holds (batch, heads, queries, keys) for each run."""
    masking = {None: ("Identity", ["scaled"]), "where": ("Where", ["mask", "scaled", "fill"])}
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["s"]),
        node("Mul", ["s", "scale"], ["scaled"]),
        node(*masking.get(mask, ("Add", ["scaled", "mask"])), ["masked"]),
        node("Softmax", ["masked"], ["p"], axis=-1),
        node("MatMul", ["p", "v"], ["y"]),
    ]
    runs, constants = [], {"scale": np.float32(depth**-0.5)}
    for batch, heads, queries, keys in sizes:
        feeds = {"q": normal(batch, heads, queries, depth), "k": normal(batch, heads, keys, depth)}
        feeds["v"] = normal(batch, heads, keys, width)
        if mask == "padding":
            feeds["mask"] = (random.random((batch, 1, 1, keys)) < 0.3) * np.finfo(np.float32).min
            feeds["mask"][-1] = np.finfo(np.float32).min
        elif mask == "where":
            feeds["mask"], constants["fill"] = random.random((batch, 1, 1, keys)) < 0.7, np.float32(-1e4)
            feeds["mask"][-1] = False
            feeds["k"][np.broadcast_to(~feeds["mask"][:, :, 0], (batch, heads, keys))] = np.nan
        elif mask == "full":
            feeds["mask"] = normal(1, heads, queries, keys)
        elif mask == "causal":
            constants["mask"] = np.triu(np.full((queries, keys), -np.inf, np.float32), 1 + keys - queries)
        runs.append(feeds)
    return nodes, runs, constants


def tempered_attention(heads, length, depth):
    """Each head has a scale of its own."""
    nodes, runs, constants = attention([(2, heads, length, length)], depth, depth, "padding")
    return nodes, runs, {"scale": constants["scale"] * np.linspace(0.5, 1.5, heads, dtype=np.float32)[:, None, None]}


def tied(shape):
    return np.rint(normal(*shape) * 100)


def positions_of(selection, shapes, **constants):
    nodes = [selection, node("Cast", ["i"], ["y"], to=TensorProto.FLOAT)]
    return nodes, [{"x": tied(shape)} for shape in shapes], constants


def top_k(shapes, k, **attributes):
    return positions_of(node("TopK", ["x", "k"], ["v", "i"], **attributes), shapes, k=np.int64([k]))


def selection_cases():
    return {
        "top_k": top_k([(3, 77)], 20),
        "top_k_merged": top_k([(1500, 2)], 1500, axis=0, largest=0),
        "top_k_any_size": top_k([(2, 90), (1, 9000), (2, 1025)], 80),
        "arg_max_long": positions_of(node("ArgMax", ["x"], ["i"], axis=1), [(2, 50257)]),
        "arg_min_long": positions_of(node("ArgMin", ["x"], ["i"], axis=1, select_last_index=1), [(3, 20001)]),
    }


def exact_cases():
    return selection_cases() | {
        "linear": linear(128, 192, 512),
        "linear_residual": linear(197, 160, 384, residual=True),
        "linear_ragged": linear(37, 51, 203),
        "linear_one_row": linear(1, 1000, 576),
        "linear_few_rows": linear(7, 50, 2600, residual=True),
        "linear_very_deep": linear(2, 48, 40000),
        "linear_shallow": linear(300, 24, 16),
        "linear_many_tiles": linear(4500, 512, 72),
        "linear_growing": growing_linear(),
        "linear_odd_columns": linear(150, 333, 72, residual=True),
        "linear_columns_in_pairs": linear(1500, 1026, 24, residual=True),
        "gated": gated([130], 96, 64),
        "gated_siblings": gated([70, 1, 3], 40, 136, "siblings"),
        "gated_one_row": gated([1], 52, 264),
        "gated_interleaved": gated([33], 25, 40, "interleaved"),
        "gated_and_shown": gated([20], 32, 600, shown=True),
        "gated_conv": gated_conv(),
        "matmul_tiny_batched": matmul(((4, 1100, 6, 9), (1, 1100, 9, 8))),
        "matmul_by_heads": matmul_by_heads([2, 3], 3),
        "matmul_shared_by_heads": matmul_by_heads([2], 3, shared=True),
        "matmul": matmul(((130, 264), (264, 136))),
        "matmul_batched": matmul(((3, 2, 33, 72), (3, 2, 72, 40))),
        "matmul_broadcast": matmul(((3, 1, 20, 64), (1, 2, 64, 30))),
        "matmul_any_size": matmul(((9, 17), (17, 5)), ((70, 150), (150, 66))),
        "transposed": ([node("Transpose", ["x"], ["y"], perm=[0, 3, 1, 2])], [{"x": integers(2, 6, 10, 76)}], {}),
        "conv": conv([(1, 64, 14, 14)], (96, 64, 3, 3), pads=[1, 1, 1, 1]),
        "conv_strided": conv([(3, 40, 13, 17)], (24, 40, 3, 2), strides=[2, 3], pads=[1, 0, 2, 1]),
        "conv_dilated": conv([(2, 16, 12, 12)], (33, 16, 3, 3), dilations=[2, 3], pads=[2, 3, 2, 3]),
        "conv_pointwise_strided": conv([(1, 128, 14, 14)], (64, 128, 1, 1), strides=[2, 2]),
        "conv_stem": conv([(1, 3, 40, 40)], (64, 3, 7, 7), strides=[2, 2], pads=[3, 3, 3, 3]),
        "conv_grouped": conv([(2, 48, 9, 9)], (36, 16, 3, 3), group=3, pads=[1, 1, 1, 1]),
        "conv_depthwise": conv([(2, 24, 11, 11)], (24, 1, 3, 3), group=24, strides=[2, 2], pads=[1, 1, 1, 1]),
        "conv_3d": conv([(2, 12, 5, 6, 7)], (10, 6, 2, 3, 3), group=2, strides=[2, 1, 2], pads=[1, 0, 1, 0, 1, 1]),
        "conv_1d": conv([(1, 80, 150)], (48, 80, 3), strides=[2], pads=[1, 1]),
        "conv_any_size": conv([(1, 16, 9, 8), (2, 16, 15, 20)], (32, 16, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1]),
    }


def decoder_row():
    """A norm and a gate, each of which makes the only row of a product."""
    nodes = [
        node("LayerNormalization", ["x", "gain"], ["n"]),
        node("MatMul", ["n", "up"], ["u"]),
        node("Split", ["u"], ["gate", "value"], axis=1, num_outputs=2),
        node("Sigmoid", ["gate"], ["open"]),
        node("Mul", ["open", "value"], ["gated"]),
        node("MatMul", ["gated", "down"], ["d"]),
        node("Add", ["d", "x"], ["y"]),
    ]
    constants = {"gain": normal(200), "up": normal(200, 2400) / 14, "down": normal(1200, 200) / 35}
    return nodes, [{"x": normal(rows, 200)} for rows in (1, 3, 1)], constants


def after_conv(images, channels, *nodes, **constants):
    """The nodes take `c`, which is stored channels-last."""
    constants["w"] = normal(channels, images[0][1], 1, 1)
    return [node("Conv", ["x", "w"], ["c"]), *nodes], [{"x": normal(*image) + 1} for image in images], constants


def instance_norm(images, channels, offset=0):
    nodes = [node("Add", ["c", "offset"], ["o"]), node("InstanceNormalization", ["o", "gain", "shift"], ["y"])]
    constants = {"offset": np.float32(offset), "gain": normal(channels), "shift": normal(channels)}
    return after_conv(images, channels, *nodes, **constants)


def group_norm(images, channels, groups):
    """As PyTorch exports it."""
    nodes = [
        node("Reshape", ["c", "by_groups"], ["g"]),
        node("InstanceNormalization", ["g", "gain", "shift"], ["n"]),
        node("Shape", ["c"], ["shape"]),
        node("Reshape", ["n", "shape"], ["y"]),
    ]
    constants = {"by_groups": np.int64([0, groups, -1]), "gain": normal(groups), "shift": normal(groups)}
    return after_conv(images, channels, *nodes, **constants)


def spatial_cases():
    gate = [node("GlobalAveragePool", ["c"], ["p"]), node("Mul", ["c", "p"], ["y"])]
    return {
        "instance_norm": instance_norm([(2, 8, 48, 48)], 16),
        "instance_norm_any_size": instance_norm([(1, 8, 47, 51), (2, 8, 5, 3)], 12),
        "group_norm": group_norm([(2, 8, 9, 7), (1, 8, 4, 12)], 40, 4),
        "group_norm_long": group_norm([(1, 8, 96, 90)], 8, 2),
        "group_norm_long_any_size": group_norm([(1, 8, 91, 93), (2, 8, 6, 7)], 8, 2),
        "instance_norm_far_from_zero": instance_norm([(1, 8, 50, 50)], 8, offset=30),
        "group_norm_few_pixels": group_norm([(1, 8, 17, 19)], 40, 4),
        "squeeze_and_excite": after_conv([(1, 8, 56, 56)], 24, *gate),
        "max_over_pixels": after_conv([(2, 8, 50, 47)], 16, node("GlobalMaxPool", ["c"], ["y"])),
    }


def close_cases():
    return spatial_cases() | {
        "decoder_row": decoder_row(),
        "attention": attention([(1, 3, 128, 128)], 64, 64),
        "attention_padded": attention([(2, 2, 50, 77)], 32, 32, "padding"),
        "attention_biased": attention([(1, 2, 70, 130)], 40, 24, "full"),
        "attention_causal": attention([(1, 2, 100, 100)], 128, 128, "causal"),
        "attention_tempered": tempered_attention(3, 49, 32),
        "attention_one_query": attention([(1, 9, 1, 300)], 64, 64),
        "attention_many_keys": attention([(1, 2, 7, 2100)], 16, 48, "padding"),
        "attention_growing": attention([(1, 3, 1, 1500), (1, 3, 1, 9), (1, 3, 1, 700)], 64, 64),
        "attention_shared_keys": attention([(2, 8, 150, 1030)], 32, 48, "causal"),
        "attention_wide": attention([(1, 1, 20, 90)], 256, 256),
        "attention_many_heads": attention([(9, 32, 130, 70)], 16, 16),
        "attention_long": attention([(1, 18, 200, 300)], 80, 128, "causal"),
        "attention_long_padded": attention([(3, 24, 130, 260)], 64, 64, "padding"),
        "attention_long_keys": attention([(1, 2, 70, 1100)], 64, 48, "causal"),
        "attention_replaced": attention([(2, 2, 50, 77), (2, 1, 3, 1100), (2, 36, 130, 130)], 64, 64, "where"),
        "attention_any_size": attention([(2, 3, 40, 40), (1, 3, 5, 333), (3, 3, 90, 1)], 64, 64, "padding"),
    }


def declared_input(name, runs):
    sizes = zip(*(feeds[name].shape for feeds in runs), strict=True)
    shape = [seen[0] if len(set(seen)) == 1 else "_".join(map(str, seen)) for seen in sizes]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(runs[0][name].dtype), shape)


def serialized(nodes, runs, constants):
    inputs = [declared_input(name, runs) for name in runs[0]]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "case", inputs, [output], weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def write(folder, nodes, runs, constants):
    model = serialized(nodes, runs, constants)
    session = Reference(model, threads=1, optimize=False).session  # fusions would round quantised activations
    for number, feeds in enumerate(runs):
        data = folder / f"test_data_set_{number}"
        data.mkdir(parents=True, exist_ok=True)
        for kind, arrays in (("input", feeds.values()), ("output", session.run(None, feeds))):
            for index, array in enumerate(arrays):
                (data / f"{kind}_{index}.pb").write_bytes(numpy_helper.from_array(array).SerializeToString())
    (folder / "model.onnx").write_bytes(model)


def write_all(root):
    for kind, cases in (("exact", exact_cases() | packed_cases() | integer_cases()), ("close", close_cases())):
        for name, case in cases.items():
            write(root / kind / name, *case)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
