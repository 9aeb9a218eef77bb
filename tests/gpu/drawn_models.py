"""Draws small networks of large GEMMs, convolutions and attentions from a seed, and evaluates them in PyTorch."""

import math
import random

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def convolve(x, w, b=None, *, strides, pads, dilations, group):
    rank = len(strides)
    x = functional.pad(x, [pads[axis + end] for axis in reversed(range(rank)) for end in (0, rank)])
    return getattr(functional, f"conv{rank}d")(x, w, b, strides, 0, dilations, group)


def convolve_transposed(x, w, b=None, *, strides, pads, group):
    return getattr(functional, f"conv_transpose{len(strides)}d")(x, w, b, strides, pads[: len(strides)], 0, group)


def pool(x, *, kernel_shape, strides, pads):
    return getattr(functional, f"max_pool{len(strides)}d")(x, kernel_shape, strides, pads[: len(strides)])


def resize(x, _, scales, mode):
    return functional.interpolate(x, None, scales.tolist()[2:], "bilinear" if (mode, x.ndim) == ("linear", 4) else mode)


OPERATORS = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "MatMul": torch.matmul,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Gelu": functional.gelu,
    "Where": torch.where,
    "And": torch.logical_and,
    "Conv": convolve,
    "ConvTranspose": convolve_transposed,
    "Resize": resize,
    "MaxPool": pool,
    "DepthToSpace": lambda x, blocksize, mode: functional.pixel_shuffle(x, blocksize),
    "DequantizeLinear": lambda w, scales, axis, block_size: w * scales.repeat_interleave(block_size, 0)[: len(w)],
    "Neg": torch.neg,
    "Elu": functional.elu,
    "Unsqueeze": lambda x, axes: x.unsqueeze(int(axes)),
    "ReduceSum": lambda x, axes, keepdims: x.sum(axes.tolist(), keepdim=bool(keepdims)),
    "ScatterND": lambda x, places, updates: x.index_put(tuple(places.to(x.device).unbind(-1)), updates),
    "Div": torch.div,
    "Sqrt": torch.sqrt,
    "ReduceMax": lambda x, axes: x.amax(axes.tolist(), keepdim=True),
    "Softmax": lambda x: x.softmax(-1),
    "Transpose": lambda x, perm: x.permute(perm),
    "Reshape": lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Slice": lambda x, start, end, axis, step: x.movedim(int(axis), 0)[start:end:step].movedim(0, int(axis)),
    "ReduceMean": lambda x, axes: x.mean(axes.tolist(), keepdim=True),
    "LayerNormalization": lambda x, gain, shift: functional.layer_norm(x, gain.shape, gain, shift),
    "GroupNormalization": lambda x, gain, shift, num_groups: torch.group_norm(x, num_groups, gain, shift),
}


class Drawn:
    """A model whose heaviest node takes about `work` multiplications. An input's axis is a number or a size's name."""

    def __init__(self, seed, work):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.work = work * 2 ** self.random.uniform(-7, 0)
        self.dtype = self.pick(np.float16, np.float16, np.float32)
        self.is_open = self.chance(0.3)
        self.nodes, self.inputs, self.weights, self.sizes, self.notes = [], {}, {}, {}, []
        self.magnitudes, self.takes_nan, self.pads_left = {}, False, False
        self.longest_sum = 1
        family = self.pick(products, products, convolutions, convolutions, attention, attention, transformer, tangle)
        self.outputs = family(self)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, least, most):
        """Round sizes, those next to them, and any others."""
        size = least * (max(most, least) / least) ** self.random.random()
        step = self.pick(1, 1, 8, 8, 32, 64, 64, 128)
        return max(least, round(size / step) * step + self.pick(0, 0, 0, 0, 0, 1, -1) if size > step else round(size))

    def axis(self, name, size):
        self.sizes[name] = size
        return name if self.is_open else size

    def input(self, *shape, dtype=None):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (shape, dtype or self.dtype)
        return name

    def constant(self, value, dtype=None):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(value, dtype or self.dtype)
        return name

    def integers(self, *values):
        return self.constant(values, np.int64)

    def weight(self, *shape, terms=1, mean=0):
        self.longest_sum = max(self.longest_sum, terms)
        return self.constant((self.values.random(shape, np.float32) - 0.5) * (12 / terms) ** 0.5 + mean)

    def op(self, kind, *inputs, **attributes):
        self.nodes.append((kind, inputs, f"t{len(self.nodes)}", attributes))
        return self.nodes[-1][2]

    def scale_inputs(self, *exponents):
        """Gives each input a magnitude of 2^60 to such a power, or of 2^6 in halves."""
        step = self.random.uniform(-1, 1) * (60 if self.dtype == np.float32 else 6)
        self.magnitudes = {name: 2 ** (step * power) for name, power in zip(self.inputs, exponents, strict=False)}
        self.notes.append(f"magnitudes {[round(step * power) for power in exponents]}")

    def model(self):
        def port(name, shape, dtype):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

        graph = helper.make_graph(
            [helper.make_node(kind, inputs, [name], **attributes) for kind, inputs, name, attributes in self.nodes],
            "drawn",
            [port(name, *form) for name, form in self.inputs.items()],
            [port(name, None, self.dtype) for name in self.outputs],
            [numpy_helper.from_array(value, name) for name, value in self.weights.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def evaluate(self, feed, computed_in, stored_in):
        def widened(x):
            return x.to(computed_in) if x.is_floating_point() else x

        device = feed["x0"].device
        known = {
            name: torch.tensor(w, device=None if w.dtype == np.int64 else device) for name, w in self.weights.items()
        }
        known = {name: widened(x) for name, x in (known | feed).items()} | {"": None}
        for kind, inputs, name, attributes in self.nodes:
            operands = [known[source] for source in inputs]
            if kind in ("MatMul", "Conv", "ConvTranspose"):
                operands[:2] = (widened(x.to(stored_in)) for x in operands[:2])
            result = OPERATORS[kind](*operands, **attributes)
            known[name] = widened(result.to(stored_in)) if result.is_floating_point() else result
        return [known[name] for name in self.outputs]

    def __str__(self):
        return f"{self.dtype.__name__} {'open ' * self.is_open}{self.sizes} {' '.join(self.notes)}"


def activation(g, x):
    kind = g.pick(None, None, "Relu", "Gelu", "Tanh", "Swish", "Elu")
    return x if not kind else g.op("Mul", x, g.op("Sigmoid", x)) if kind == "Swish" else g.op(kind, x)


def matrix(g, depth, columns):
    if g.takes_nan or not g.chance(0.12):
        return g.weight(depth, columns, terms=depth)
    block = g.pick(32, 128)
    g.notes.append(f"int8 in blocks of {block}")
    codes = g.constant(g.values.integers(-127, 128, (depth, columns), np.int8), np.int8)
    scales = g.constant(g.values.uniform(0.5, 1.5, (-(-depth // block), columns)) / 74 / depth**0.5)
    return g.op("DequantizeLinear", codes, scales, axis=0, block_size=block)


def linear(g, x, depth, columns):
    y = g.op("MatMul", x, matrix(g, depth, columns))
    return g.op("Add", y, g.weight(columns)) if g.chance(0.6) else y


def columns_of(g, x, start, end, axis=-1, step=1):
    return g.op("Slice", x, *(g.integers(number) for number in (start, end, axis, step)))


def layer_norm(g, x, width):
    if g.chance(0.3):
        square = g.op("ReduceMean", g.op("Mul", x, x), g.integers(-1))
        y = g.op("Div", x, g.op("Sqrt", g.op("Add", square, g.constant(1e-3))))
        return g.op("Mul", y, g.weight(width, terms=16, mean=1))
    return g.op("LayerNormalization", x, g.weight(width, terms=16, mean=1), g.weight(width, terms=4))


def products(g):
    most = g.work ** (1 / 3)
    columns = g.size(1 if g.chance(0.15) else 16, 2 * most)
    depth = g.size(3 if g.chance(0.15) else 32, min(16 * most, 6e6 / columns))
    count = g.pick(1, 1, 1, 2, 3, 12)
    rows = min(g.work / columns / depth, g.work / 1000 / max(columns, depth) + 300) / count
    batch, rows = g.axis("batch", count), g.axis("rows", g.size(1 if g.chance(0.2) else int(rows / 4) + 1, rows))
    is_transposed = g.chance(0.15)
    x = g.op("Transpose", g.input(batch, depth, rows), perm=[0, 2, 1]) if is_transposed else g.input(batch, rows, depth)
    form = g.pick("weights", "weights", "weights", "input", "transposed input")
    g.notes += [f"matmul K={depth} N={columns} by {form}", "of a transpose" * is_transposed]
    g.takes_nan, g.longest_sum = g.chance(0.25), depth
    if form == "weights":
        y = g.op("MatMul", x, matrix(g, depth, columns))
    else:
        inner = g.axis("depth", depth) if g.chance(0.5) else depth
        g.inputs["x0"] = ((batch, inner, rows) if is_transposed else (batch, rows, inner), g.dtype)
        b = g.input(batch, inner, columns) if form == "input" else g.input(batch, columns, inner)
        y = g.op("MatMul", x, b if form == "input" else g.op("Transpose", b, perm=[0, 2, 1]))
        y = g.op("Mul", y, g.constant(depth**-0.5))
    if g.takes_nan:
        g.scale_inputs(1, g.pick(0.5, -1))
        return [y]
    y = activation(g, g.op("Add", y, g.weight(columns)))
    outputs = []
    for ending in g.random.sample(
        ["residual", "gate", "crop", "norm", "linear", "linear", "output", "siblings", "softmax", "pool"],
        g.pick(0, 1, 2, 3),
    ):
        g.notes.append(ending)
        if ending == "residual":
            y = g.op("Add", y, g.input(batch, rows, columns))
        elif ending == "gate" and columns > 1:
            columns //= 2
            y = g.op("Mul", columns_of(g, y, 0, columns), g.op("Sigmoid", columns_of(g, y, columns, 2 * columns)))
        elif ending == "crop" and columns > 8:
            y, columns = columns_of(g, y, 3, columns - 2), columns - 5
        elif ending == "norm" and columns > 15:
            y = layer_norm(g, y, columns)
        elif ending == "linear":
            before, columns = columns, g.size(8, min(depth, 2 * most))
            y = linear(g, y, before, columns)
        elif ending == "siblings":
            outputs += [activation(g, linear(g, y, columns, g.size(4, min(depth, most)))) for _ in range(2)]
        elif ending == "softmax":
            outputs.append(g.op("Softmax", y))
        elif ending == "pool":
            outputs.append(g.op(g.pick("ReduceMean", "ReduceMax"), y, g.integers(g.pick(1, 2))))
        elif ending == "output":
            outputs.append(y)
            y = g.op("Tanh", y)
    return [*outputs, g.op("Transpose", y, perm=[0, 2, 1]) if g.chance(0.15) else y]


def convolution(g, x, rank, channels, filters, keeps_size=False, group=None, taps=None):
    taps = taps or g.pick(1, 2, 3, 3, 3, 3, 3, 4, 5, 7)
    window = [min(taps, 3) if rank == 3 or channels * filters > 40000 * (group or 1) else taps] * rank
    if g.chance(0.1):
        window[g.random.randrange(rank)] = 1
    stride, dilation = 1 if keeps_size else g.pick(1, 1, 1, 2), g.pick(1, 1, 1, 1, 2, 3)
    common = math.gcd(channels, filters)
    if not group and g.chance(0.5 if channels == filters else 0.15):
        group = g.pick(*(n for n in (1, 2, 4, common // 16, common // 8, common // 4, common) if n and common % n == 0))
    group = group or 1
    reach = [(size - 1) * dilation for size in window]
    pads = [size // 2 for size in reach] + [size - size // 2 for size in reach]
    if g.chance(0.1):
        pads = reach + [0] * rank
    elif not keeps_size and g.chance(0.15):
        pads = [size + g.pick(0, 1, 2) for size in pads]
    strides = [g.pick(1, 2, 3) if stride > 1 and g.chance(0.2) else stride for _ in window]
    g.notes.append(f"conv {channels}>{filters} {window} s{strides} d{dilation} g{group} p{pads}")
    w = g.weight(filters, channels // group, *window, terms=channels // group * math.prod(window))
    bias = [g.weight(filters)] * (not g.takes_nan and g.chance(0.7))
    return g.op("Conv", x, w, *bias, strides=strides, pads=pads, dilations=[dilation] * rank, group=group)


def convolutions(g):
    rank, most = g.pick(1, 2, 2, 2, 2, 2, 3), min(640, g.work**0.28)
    channels, filters = g.pick(3, g.size(1, 16), *[g.size(16, most)] * 5), g.size(4, most)
    count = g.pick(1, 1, 1, 2, 3, 8)
    widest = max(channels, filters, 32)
    side = (min(g.work / 9 / widest**2, g.work / 2000 / widest + 500) / count) ** (1 / rank)
    image = [g.axis(f"side{axis}", g.size(int(side / 2) + 2, side * 1.5)) for axis in range(rank)]
    x = g.input(g.axis("batch", count), *([*image, channels] if (is_last := g.chance(0.3)) else [channels, *image]))
    if is_last:
        g.notes.append("channels last")
        x = g.op("Transpose", x, perm=[0, rank + 1, *range(1, rank + 1)])
    if g.chance(0.15):
        g.takes_nan = True
        g.scale_inputs(1.5)
        return [convolution(g, x, rank, channels, filters)]
    y, channels = activation(g, convolution(g, x, rank, channels, filters)), filters
    for ending in g.random.sample(
        [
            "conv",
            "residual",
            "branches",
            "norm",
            "up",
            "resize",
            "excite",
            "pool",
            "shuffle",
            "depthwise",
            "gate",
            "sum",
        ],
        g.pick(0, 1, 2, 3),
    ):
        g.notes.append(ending)
        filters = g.pick(channels, g.size(4, widest))
        if ending == "residual":
            y = activation(g, g.op("Add", y, convolution(g, y, rank, channels, channels, True)))
            continue
        if ending == "sum":
            group = g.pick(1, channels)
            terms = [convolution(g, y, rank, channels, channels, True, group) for _ in range(3)]
            y = g.op("Add", g.op("Add", terms[0], g.pick(y, terms[1])), terms[2])
            continue
        if ending == "branches":
            parts = [activation(g, convolution(g, y, rank, channels, filters, True)) for _ in range(2)]
            y, channels = g.op("Concat", *parts, y, axis=1), 2 * filters + channels
        elif ending == "norm":
            groups = g.pick(*(n for n in (1, 2, 8, 32) if channels % n == 0))
            y = g.op(
                "GroupNormalization", y, g.weight(channels, terms=16, mean=1), g.weight(channels), num_groups=groups
            )
            y = activation(g, y)
        elif ending == "excite":
            mean = g.op("ReduceMean", y, g.integers(*range(2, rank + 2)))
            y = g.op("Mul", y, g.op("Sigmoid", mean))
            y, channels = convolution(g, y, rank, channels, filters, True, taps=1), filters
            continue
        elif ending == "pool":
            y = g.op("MaxPool", y, kernel_shape=[3] * rank, strides=[g.pick(1, 2)] * rank, pads=[1] * 2 * rank)
        elif ending == "shuffle" and rank == 2 and channels % 4 == 0:
            y, channels = g.op("DepthToSpace", y, blocksize=2, mode="CRD"), channels // 4
        elif ending == "depthwise":
            y = activation(g, convolution(g, y, rank, channels, channels, group=channels))
        elif ending == "gate" and channels > 1:
            y, channels = convolution(g, y, rank, channels, channels, group=channels), channels // 2
            y = g.op(
                "Mul", activation(g, columns_of(g, y, 0, channels, 1)), columns_of(g, y, channels, 2 * channels, 1)
            )
        elif ending == "resize" and rank < 3:
            y = g.op("Resize", y, "", g.constant([1, 1, *[2] * rank], np.float32), mode=g.pick("nearest", "linear"))
        elif ending == "up":
            taps, group = g.pick(2, 3, 4) if rank < 3 else 2, g.pick(1, 1, 1, channels)
            filters = -(-filters // 2) if group == 1 else channels
            w, pads = g.weight(channels, filters // group, *[taps] * rank, terms=channels / group), [(taps - 1) // 2]
            y = g.op("ConvTranspose", y, w, g.weight(filters), strides=[2] * rank, pads=pads * 2 * rank, group=group)
            channels = filters
            continue
        if g.chance(0.7):
            y, channels = activation(g, convolution(g, y, rank, channels, filters)), filters
    return [y]


def attend(g, q, kt, v, shape, depth):
    """`shape` is that of the scores."""
    batch, heads, queries, keys = shape
    s = g.op("Mul", g.op("MatMul", q, kt), g.constant(depth**-0.5 * g.pick(1, 1, 4)))
    masks = ["bias", "padding", "given", "cap", *(["causal", "causal", "window", "table"] * (not g.is_open))]
    kinds = g.random.sample(masks, g.pick(0, 0, 1, 1, 1, 2))
    g.notes.append(f"attention heads={heads} depth={depth} {kinds}")
    g.pads_left = len(kinds) == 1 and g.chance(0.3)  # two masks must leave each row a key
    for kind in sorted(kinds, key=lambda kind: kind not in ("cap", "bias", "table")):
        if kind == "cap":
            s = g.op("Mul", g.op("Tanh", g.op("Mul", s, g.constant(0.125))), g.constant(8))
        elif kind == "bias":
            s = g.op("Add", s, g.input(g.pick(1, batch), g.pick(1, heads), queries, keys))
        elif kind == "table":
            s = g.op("Add", s, g.weight(heads if heads * queries * keys < 4e6 else 1, queries, keys))
        else:
            if kind in ("padding", "given"):
                seen = g.input(batch, 1, queries if kind == "given" else 1, keys, dtype=np.bool_)
            else:
                distance = np.arange(keys, dtype=np.int32) - np.arange(queries, dtype=np.int32)[:, None]
                near = distance <= max(0, keys - queries) if kind == "causal" else abs(distance) <= g.size(8, 600)
                near[:, 0] |= ~near.any(1) | (len(kinds) > 1)
                seen = g.constant(near, np.bool_)
            hidden = g.constant(g.pick(-np.inf, np.finfo(g.dtype).min))
            if g.chance(0.5):
                s = g.op("Where", seen, s, hidden)
            else:
                s = g.op("Add", s, g.op("Where", seen, g.constant(0), hidden))
    return g.op("MatMul", g.op("Softmax", s), v)


def attention(g):
    depth = g.pick(16, 24, 32, 40, 64, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 256, g.size(4, 320))
    scores = g.work / 400 + 20000
    length = g.size(int(scores**0.5 / 12) + 8, min(4000, scores**0.5))
    other = length if g.chance(0.6) else g.size(1, 2 * length)
    queries, keys = (length, other) if g.chance(0.4) else (other, length)
    pairs = max(1, int(min(scores / queries / keys, scores / 4 / max(queries, keys) / depth, 400)))
    heads = g.random.randint(1, min(pairs, 32))
    batch, queries, keys = g.axis("batch", pairs // heads), g.axis("queries", queries), g.axis("keys", keys)
    heads_first, kv_heads = g.chance(0.5), heads if g.chance(0.85) else 1

    def operand(count, rows, columns, order):
        x = g.input(batch, count, rows, columns) if heads_first else g.input(batch, rows, count, columns)
        return g.op("Transpose", x, perm=[axis if heads_first else (0, 2, 1, 3)[axis] for axis in order])

    q, kt = operand(heads, queries, depth, (0, 1, 2, 3)), operand(kv_heads, keys, depth, (0, 1, 3, 2))
    v = operand(kv_heads, keys, depth if g.chance(0.85) else g.pick(32, 64, 128), (0, 1, 2, 3))
    if g.chance(0.25):
        g.scale_inputs(1.5, -1.5, g.pick(1.5, -1.5))
    y = attend(g, q, kt, v, (batch, heads, queries, keys), depth)
    g.takes_nan = all(kind != "Where" for kind, *_ in g.nodes)  # what a hidden key holds need not have an effect
    return [y if heads_first else g.op("Transpose", y, perm=[0, 2, 1, 3])]


def transformer(g):
    depth = g.pick(26, 32, 32, 64, 64, 64, 80, 128)
    heads = g.random.randint(1, max(1, int(min(768, g.work**0.3) / depth)))
    width, count = heads * depth, g.pick(1, 1, 2, 5)
    tokens = min(g.work / 4 / width**2 / count, (g.work / 400 / heads / count) ** 0.5 + 40)
    batch, tokens = g.axis("batch", count), g.axis("tokens", g.size(int(tokens / 4) + 2, tokens))
    x = linear(g, g.input(batch, tokens, 64), 64, width)
    norms_first = g.chance(0.6)
    angles = [g.op("Tanh", g.input(1, 1, tokens, depth)) for _ in range(2)] if g.chance(0.4) else None

    def residual(x, branch):
        y = g.op("Add", x, branch(layer_norm(g, x, width) if norms_first else x))
        return y if norms_first else layer_norm(g, y, width)

    def rotate(x):
        halves = g.op("Neg", columns_of(g, x, depth // 2, depth)), columns_of(g, x, 0, depth // 2)
        return g.op("Add", g.op("Mul", x, angles[0]), g.op("Mul", g.op("Concat", *halves, axis=3), angles[1]))

    def mix_tokens(x):
        q, k, v = (g.op("Reshape", linear(g, x, width, width), g.integers(0, 0, heads, depth)) for _ in range(3))
        if g.chance(0.25):
            q, k = layer_norm(g, q, depth), layer_norm(g, k, depth)
        q, k, v = (g.op("Transpose", y, perm=[0, 2, 1, 3]) for y in (q, k, v))
        if angles:
            q, k = rotate(q), rotate(k)
        kt = g.op("Transpose", k, perm=[0, 1, 3, 2])
        y = g.op("Transpose", attend(g, q, kt, v, (batch, heads, tokens, tokens), depth), perm=[0, 2, 1, 3])
        return linear(g, g.op("Reshape", y, g.integers(0, 0, width)), width, width)

    def mix_channels(x):
        hidden = g.pick(4 * width, g.size(width, 4 * width))
        y = activation(g, linear(g, x, width, hidden))
        return linear(g, g.op("Mul", y, linear(g, x, width, hidden)) if g.chance(0.4) else y, hidden, width)

    return [residual(residual(x, mix_tokens), mix_channels)]


def tangle(g):
    """Small steps on tokens of one shape, whose results are read in any order, so that fusions meet one another."""
    g.is_open = False
    width = g.size(16, min(512, g.work**0.3))
    count, tokens = g.axis("batch", g.pick(1, 2, 3)), g.axis("tokens", g.size(16, g.work**0.33))
    shape = (count, tokens, width)
    results = [g.input(*shape)]

    def earlier():
        return results[-1] if g.chance(0.5) else g.pick(*results)

    def assign(x):
        axis, step = g.pick(1, 2), g.pick(1, 1, 2, 3)
        start, end = sorted(g.random.sample(range(shape[axis] + 1), 2))
        ranges = [*map(range, shape[:axis]), range(start, end, step)]
        if math.prod(map(len, ranges)) > 1e5:
            return x
        places = g.constant(np.stack(np.meshgrid(*ranges, indexing="ij"), -1), np.int64)
        return g.op("ScatterND", x, places, activation(g, columns_of(g, earlier(), start, end, axis, step)))

    def join(x):
        cut = g.size(1, width - 2) % (width - 1) + 1
        first = layer_norm(g, columns_of(g, x, 0, cut), cut) if cut > 15 else columns_of(g, x, 0, cut)
        return g.op("Concat", first, linear(g, earlier(), width, width - cut), axis=2)

    def crop(x):
        wide, start = linear(g, x, width, 2 * width + 8), g.pick(0, 3, 8)
        results.append(activation(g, columns_of(g, wide, width + 8, 2 * width + 8)))
        return columns_of(g, wide, start, start + width)

    def mix(x):
        y = convolution(g, g.op("Transpose", x, perm=[0, 2, 1]), 1, width, width, True, g.pick(1, width))
        return g.op("Transpose", y, perm=[0, 2, 1])

    def multiply_broadcasts(x):
        if count * tokens * width * width > 2e7:
            return x
        terms = g.op("Mul", g.op("Unsqueeze", x, g.integers(3)), g.weight(width, width, terms=width))
        return g.op("ReduceSum", terms, g.integers(2), keepdims=0)

    steps = {
        "linear": lambda x: activation(g, linear(g, x, width, width)),
        "norm": lambda x: layer_norm(g, x, width),
        "sum": lambda x: g.op("Add", x, earlier()),
        "gate": lambda x: g.op("Mul", x, g.op("Sigmoid", earlier())),
        "row gate": lambda x: g.op("Mul", x, g.op("Sigmoid", linear(g, earlier(), width, 1))),
        "centre": lambda x: g.op("Sub", x, g.op("ReduceMean", earlier(), g.integers(g.pick(1, 2)))),
        **{step.__name__: step for step in (assign, join, crop, mix, multiply_broadcasts)},
    }
    for name in g.random.choices([*steps, "linear", "linear", "assign", "norm"], k=g.random.randint(3, 10)):
        g.notes.append(name)
        results.append(steps[name](earlier()))
    used = {source for _, inputs, *_ in g.nodes for source in inputs}
    outputs = [y for y in dict.fromkeys(results) if y != "x0" and (y not in used or g.chance(0.1))]
    return outputs or [g.op("Neg", "x0")]
