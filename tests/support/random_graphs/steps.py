"""The steps that grow a graph. Each takes the graph and a float tensor, adds nodes, and returns a float tensor."""

import math

import numpy as np
from onnx import TensorProto

from .graph import fixed, is_fixed, require

SMALL = (1, 2, 3, 4, 5, 7, 8)
MEDIUM = (1, 3, 8, 13, 16, 24, 33, 64)
LARGE = (1, 7, 32, 65, 96, 128, 130, 200, 264)
HUGE = (5, 513, 1024, 2056, 4099)
EPSILON = 1 / 256  # a smaller one lets a norm blow up the rounding errors of a constant row


def random_tensor(g, rank=None):
    rank = g.pick(0, 1, 2, 2, 3, 3, 4, 4, 5) if rank is None else rank
    lengths = {1: [HUGE], 2: g.pick([LARGE, LARGE], [SMALL, HUGE]), 3: [SMALL, MEDIUM, LARGE]}.get(rank)
    lengths = lengths or ([SMALL] * 3 + [MEDIUM] * 2)[5 - rank :]
    g.random.shuffle(lengths)
    return g.floats([g.size(*choices) for choices in lengths], is_constant=False)


def any_axis(g, x):
    require(x.rank)
    return g.random.randrange(-x.rank, x.rank)


def some_axes(g, x):
    require(x.rank)
    return g.random.sample(range(x.rank), g.random.randint(1, x.rank))


def partner(g, x):
    """A tensor that broadcasts to x's shape: an earlier one where there is such."""
    earlier = [
        y
        for y in g.results
        if y.rank <= x.rank and all(b in (a, fixed(1)) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
    ]
    if earlier and g.chance(0.5):
        return g.pick(*earlier)
    return g.floats([g.pick(size, size, fixed(1)) for size in x.shape[g.random.randint(0, x.rank) :]])


def unary(g, x):
    smooth = "Abs Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Neg Relu Sigmoid Sin Softplus Softsign Tanh"
    if g.chance(0.8):
        return g.node(g.pick(*smooth.split()), x)
    if g.chance(0.3):
        return g.node("Clip", x, g.scalar(-0.5), g.scalar(1.25))
    return g.node(g.pick("Sqrt", "Log", "Reciprocal"), g.node("Add", g.node("Abs", x), g.scalar(0.5)))


def binary(g, x):
    y = partner(g, x)
    if g.chance(0.15):
        return g.node("Div", x, g.node("Add", g.node("Mul", y, y), g.scalar(1)))
    return g.node(g.pick("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max"), *g.random.sample([x, y], 2))


def select(g, x):
    a, b = partner(g, x), partner(g, x)
    require(a.is_exact and b.is_exact)
    condition = g.node(g.pick("Less", "GreaterOrEqual", "Equal"), a, b)
    return g.node("Where", condition, x, partner(g, x))


def through_integers(g, x):
    require(x.is_exact)
    to = g.pick(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)
    y = g.node("Cast", g.node("Abs" if to == TensorProto.UINT8 else g.pick("Floor", "Round", "Identity"), x), to=to)
    y = g.node(g.pick("Add", "Mod", "Div"), y, g.constant(3, y.dtype))
    return g.node("Cast", g.pick(transpose, concat_with_itself)(g, y), to=TensorProto.FLOAT)


def transpose(g, x):
    require(x.rank > 1)
    return g.node("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


def reshape(g, x):
    """Merges two axes or splits one, with the new shape computed as exporters do."""
    require(x.rank and not x.is_ever_empty)
    axis = g.random.randrange(x.rank)
    factors = [n for n in range(2, 17) if all(length % n == 0 for length in x.shape[axis])]
    splits = bool(factors) and g.chance(0.6)
    middle = g.random.sample([-1, g.pick(*factors)], 2) if splits else [-1]
    parts = [g.node("Shape", x, end=axis)] if axis else []
    parts.append(g.constant(middle))
    if (rest := axis + 2 - splits) < x.rank:
        parts.append(g.node("Shape", x, start=rest))
    return g.node("Reshape", x, g.node("Concat", *parts, axis=0))


def expand(g, x):
    axis = g.random.randint(0, x.rank)
    y = g.node("Unsqueeze", x, g.constant([axis]))
    return g.node("Expand", y, g.constant([g.pick(*SMALL) if i == axis else 1 for i in range(y.rank)]))


def tile(g, x):
    require(x.rank)
    return g.node("Tile", x, g.constant([g.pick(1, 1, 2, 3) for _ in range(x.rank)]))


def slice_(g, x):
    axes = some_axes(g, x)[:2]
    ranges = [(0, 5, 1), (1, 2**62, 1), (0, -1, 1), (-3, 2**62, 1), (0, 2**62, 2), (1, 99, 3), (-1, -(2**62), -1)]
    starts, ends, steps = zip(*(g.pick(*ranges, (-2, 0, -2), (8, 24, 1)) for _ in axes), strict=True)
    y = g.node("Slice", x, *map(g.constant, (starts, ends, axes, steps)))
    require(g.may_be_empty or not y.is_ever_empty)
    return y


def split(g, x):
    axis = any_axis(g, x)
    require(all(length and length % 2 == 0 for length in x.shape[axis]))
    a, b = g.node("Split", x, axis=axis, num_outputs=2, outputs=2)
    return g.node("Mul", a, g.node("Sigmoid", b)) if g.chance(0.5) else g.node("Concat", g.node("Neg", b), a, axis=axis)


def concat_with_itself(g, x):
    return g.node("Concat", x, x, axis=any_axis(g, x))


def concat(g, x):
    axis, parts = any_axis(g, x), [x]
    for _ in range(g.pick(1, 1, 2, 4)):
        shape = x.shape
        shape[axis] = g.size(*SMALL)
        parts.append(unary(g, x) if g.chance(0.3) else g.floats(shape))
    return g.node("Concat", *g.random.sample(parts, len(parts)), axis=axis)


def resize(g, x):
    require(x.rank == 4 and not x.is_ever_empty)
    lengths = g.constant([g.pick(*SMALL, 16, 20) for _ in range(2)])
    sizes = g.node("Concat", g.node("Shape", x, end=2), lengths, axis=0)
    return g.node("Resize", x, None, None, sizes, mode="linear", coordinate_transformation_mode="asymmetric")


def shuffle_pixels(g, x):
    require(x.rank == 4 and not x.is_ever_empty)
    if all(length % 4 == 0 for length in x.shape[1]) and g.chance(0.6):
        return g.node("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
    require(all(length % 2 == 0 for length in x.shape[2] + x.shape[3]))
    return g.node("SpaceToDepth", x, blocksize=2)


def in_double(g, x):
    require(not g.is_half)
    wide = g.node("Cast", x, to=TensorProto.DOUBLE)
    y = g.node("Mul", wide, g.constant(0.3, np.float64))
    if x.rank:
        y = g.node("Sub", wide, g.node("ReduceSum", y, g.constant(some_axes(g, x))))
    return g.node("Cast", y, to=TensorProto.FLOAT)


def pad(g, x):
    require(x.rank and not x.is_ever_empty)
    mode = g.pick("constant", "constant", "reflect", "edge", "wrap")
    room = [3 if mode in ("constant", "edge") else min(min(size) - 1, 3) for size in x.shape]
    pads = g.constant([g.pick(0, g.random.randint(0, most)) for most in room * 2])
    return g.node("Pad", x, pads, *[g.scalar(g.pick(0, 1.5))] * (mode == "constant"), mode=mode)


def gather(g, x):
    require(not x.is_ever_empty)
    axis = any_axis(g, x)
    if g.chance(0.7):
        shape = [g.size(*SMALL) for _ in range(g.pick(0, 1, 1, 2))]
        require(all(map(min, shape)))
        return g.node("Gather", x, g.indices(shape, x.shape[axis]), axis=axis)
    shape = x.shape
    shape[axis] = fixed(g.pick(*SMALL))
    return g.node("GatherElements", x, g.indices(shape, x.shape[axis]), axis=axis)


def scatter(g, x):
    require(not x.is_ever_empty)
    axis, shape = any_axis(g, x), x.shape
    reduction = g.pick("none", "add", "max")
    shape[axis] = fixed(1 if reduction == "none" else g.pick(*SMALL))
    return g.node(
        "ScatterElements", x, g.indices(shape, x.shape[axis]), g.floats(shape), axis=axis, reduction=reduction
    )


def reduce(g, x):
    operator = g.pick("Sum", "Sum", "Mean", "Mean", "Max", "Min", "L2", "LogSumExp", "SumSquare")
    require(operator == "Sum" or not x.is_ever_empty)
    keeps = g.chance(0.6)
    y = g.node("Reduce" + operator, x, g.constant(some_axes(g, x)), keepdims=int(keeps))
    return g.node(g.pick("Sub", "Mul"), x, y) if keeps and g.chance(0.5) else y


def order(g, x):
    require(x.is_exact and not x.is_ever_empty)
    axis = any_axis(g, x)
    if g.chance(0.5):
        places = g.node(g.pick("ArgMax", "ArgMin"), x, axis=axis, select_last_index=g.pick(0, 1))
    else:
        count = g.constant([g.random.randint(1, min(x.shape[axis]))])
        places = g.node("TopK", x, count, axis=axis, largest=g.pick(0, 1), outputs=2)[1]
    return g.node("GatherElements", g.floats(x.shape), places, axis=axis)


def cumulative_sum(g, x):
    require(not x.is_ever_empty)
    small = g.node("Mul", x, g.scalar(1 / 8))
    return g.node("CumSum", small, g.constant(any_axis(g, x)), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


def softmax(g, x):
    require(not x.is_ever_empty)
    return g.node(g.pick("Softmax", "LogSoftmax"), x, axis=g.pick(-1, any_axis(g, x)))


def normalize(g, x):
    require(x.rank > 1 and not x.is_ever_empty)
    kind = g.pick("layer", "layer", "root mean square", "instance", "batch")
    if kind == "layer":
        axis = g.pick(-1, -1, -2)
        return g.node(
            "LayerNormalization", x, g.floats(x.shape[axis:]), g.floats(x.shape[axis:]), axis=axis, epsilon=EPSILON
        )
    if kind == "root mean square":
        mean = g.node("ReduceMean", g.node("Pow", x, g.scalar(2)), g.constant([-1]))
        return g.node("Div", x, g.node("Sqrt", g.node("Add", mean, g.scalar(EPSILON))))
    require(x.rank > 2)
    gain, bias = (g.floats(x.shape[1:2], is_constant=True) for _ in range(2))
    if kind == "instance":
        return g.node("InstanceNormalization", x, gain, bias, epsilon=EPSILON)
    variance = g.leaf(x.shape[1:2], lambda shape, _: np.float32(g.numbers.uniform(0.5, 2, shape)), True)
    return g.node("BatchNormalization", x, gain, bias, g.floats(x.shape[1:2], is_constant=True), variance)


def window(g, x):
    """The attributes of a window that fits x."""
    require(3 <= x.rank <= 5 and not x.is_ever_empty)
    side = g.pick(1, 2, 3, 3, 3, 5, 7)
    kernel = [g.pick(side, side, side, 1, 2) for _ in x.shape[2:]]
    pads = [g.pick(k // 2, k // 2, 0) for k in kernel * 2]
    dilations = [g.pick(1, 1, 1, 2) for _ in kernel]
    for i, size in enumerate(x.shape[2:]):
        require(min(size) + pads[i] + pads[i + len(kernel)] > (kernel[i] - 1) * dilations[i])
    return {
        "kernel_shape": kernel,
        "pads": pads,
        "dilations": dilations,
        "strides": [g.pick(1, 1, 2, 3) for _ in kernel],
    }


def pool(g, x):
    attributes = window(g, x)
    kind = g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    if kind.startswith("Global"):
        return g.node(kind, x)
    if kind == "AveragePool":
        attributes.update(count_include_pad=g.pick(0, 1), dilations=[1] * (x.rank - 2))
    return g.node(kind, x, **attributes)


def convolve(g, x):
    attributes = window(g, x)
    require(is_fixed(x.shape[1]))
    channels = x.shape[1][0]
    groups = g.pick(1, 1, 1, channels, math.gcd(channels, 4))
    features = groups * (g.pick(1, 1, 2, 8) if groups > 1 else g.pick(*MEDIUM, 72, 136))
    kernel = attributes["kernel_shape"]
    transposes = g.chance(0.15) and min(map(min, x.shape[2:])) > 1
    shape = [channels, features // groups] if transposes else [features, channels // groups]
    scale = (channels // groups * math.prod(kernel)) ** -0.5
    weights = g.floats(list(map(fixed, shape + kernel)), scale, g.chance(0.85))
    bias = [g.floats([fixed(features)], is_constant=g.chance(0.85))] if g.chance(0.7) else []
    return g.node("ConvTranspose" if transposes else "Conv", x, weights, *bias, group=groups, **attributes)


def multiply(g, x):
    require(x.rank)
    depth, columns = x.shape[-1], g.size(*g.pick(MEDIUM, LARGE))
    scale = max(*depth, 1) ** -0.5
    if x.rank == 2 and g.chance(0.3) and min(*depth, *columns, *x.shape[0]):
        weights = g.floats([columns, depth], scale)
        return g.node("Gemm", x, weights, g.floats([columns]), transB=1, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, 2.0))
    batch = [g.pick(size, fixed(1)) for size in x.shape[:-2]] if g.chance(0.4) else []
    if x.rank > 1 and g.chance(0.2):
        return g.node("MatMul", g.floats([*batch, columns, x.shape[-2]], max(*x.shape[-2], 1) ** -0.5), x)
    if g.chance(0.3):
        swap = [*range(len(batch)), len(batch) + 1, len(batch)]
        return g.node("MatMul", x, g.node("Transpose", g.floats([*batch, columns, depth], scale), perm=swap))
    return g.node("MatMul", x, g.floats([*batch, depth, columns], scale))


def einsum(g, x):
    """Sums over some axes with another tensor, which shares more of them and brings one of its own."""
    require(1 < x.rank < 5 and not x.is_ever_empty)
    shared = some_axes(g, x)
    summed = shared[: g.pick(1, 1, 2)]
    own = g.size(*MEDIUM)
    require(min(own))
    y = g.floats([*(x.shape[axis] for axis in shared), own], math.prod(max(x.shape[axis]) for axis in summed) ** -0.5)
    kept = ["abcd"[axis] for axis in range(x.rank) if axis not in summed] + ["z"]
    g.random.shuffle(kept)
    equation = f"{'abcd'[: x.rank]},{''.join('abcd'[axis] for axis in shared)}z->{''.join(kept)}"
    return g.node("Einsum", x, y, equation=equation)


def with_epilogue(product):
    """A product, and what models put after one."""

    def step(g, x):
        y = product(g, x)
        for _ in range(g.pick(1, 2, 3)):
            y = g.pick(unary, binary, binary, normalize, transpose, split)(g, y)
        return y

    return step


def siblings(g, x):
    """Products of one input with several weights, which may be merged."""
    require(x.rank > 1 and is_fixed(x.shape[-1]) and not x.is_ever_empty)
    parts = []
    for _ in range(g.pick(2, 3)):
        columns = fixed(g.pick(*MEDIUM))
        y = g.node("MatMul", x, g.floats([x.shape[-1], columns], x.shape[-1][0] ** -0.5, True))
        parts.append(g.node("Add", y, g.floats([columns], is_constant=True)) if g.chance(0.6) else unary(g, y))
    return g.node("Concat", *parts, axis=-1)


def attend(g, x):
    """Attention from x, of [batch, tokens, features], to itself or to other tokens."""
    require(x.rank == 3 and is_fixed(x.shape[2]) and not x.is_ever_empty)
    heads, depth = g.pick(1, 2, 3), g.pick(5, 8, 16, 32, 40, 64, 64, 128)
    source = x if g.chance(0.6) else g.floats([x.shape[0], g.size(*LARGE), x.shape[2]], is_constant=False)
    require(not source.is_ever_empty)

    def project(tokens, perm):
        weights = g.floats([x.shape[2], fixed(heads * depth)], x.shape[2][0] ** -0.5, True)
        split_heads = g.node("Reshape", g.node("MatMul", tokens, weights), g.constant([0, 0, heads, depth]))
        return g.node("Transpose", split_heads, perm=perm)

    queries = g.node("Mul", project(x, [0, 2, 1, 3]), g.scalar(depth**-0.5))
    scores = g.node("MatMul", queries, project(source, [0, 2, 3, 1]))
    mask = g.pick("none", "bias", "causal")
    if mask == "bias":
        scores = g.node("Add", scores, partner(g, scores))
    if mask == "causal":
        floor = g.node("Expand", g.scalar(-16), g.node("Shape", scores, start=2))
        scores = g.node("Add", scores, g.node("Trilu", floor, g.constant(1)))
    mixed = g.node("MatMul", g.node("Softmax", scores, axis=-1), project(source, [0, 2, 1, 3]))
    return g.node("Reshape", g.node("Transpose", mixed, perm=[0, 2, 1, 3]), g.constant([0, 0, -1]))


def random_image(g):
    sides = [g.size(1, 4, 7, 8, 14, 17) for _ in range(g.pick(1, 2, 2, 2, 2, 3))]
    return g.floats([g.size(1, 1, 2, 3), fixed(g.pick(*MEDIUM, 64, 72)), *sides], is_constant=False)


def random_tokens(g):
    return g.floats([g.size(1, 1, 2, 3), g.size(*LARGE), fixed(g.pick(*MEDIUM))], is_constant=False)


def long_axis(g):
    shape = g.pick([1, 70001], [2, 36864], [36000, 3], [1, 2, 192, 200], [1, 65536, 1])
    return g.floats(list(map(fixed, shape)), is_constant=False)


def large_product(g):
    if g.chance(0.4):
        return attend(g, g.floats([g.size(23, 34), g.size(33, 64, 65, 130, 200), fixed(16)], 0.5, False))
    if g.chance(0.5):
        depth, columns = fixed(g.pick(24, 64, 200, 456)), fixed(g.pick(256, 264, 520))
        x = g.floats([g.size(1, 3), g.size(1100, 1536, 3001), depth], is_constant=False)
        return g.node("MatMul", x, g.floats([depth, columns], 0.5 * depth[0] ** -0.5))
    return convolve(g, g.floats([g.size(2, 5), fixed(g.pick(3, 32, 64)), g.size(56, 75), g.size(64, 97)], 0.5, False))


MOVES = [transpose, transpose, reshape, reshape, expand, tile, slice_, slice_, split, concat, pad, gather, scatter]
MAPS = [unary, unary, binary, binary, binary, select, through_integers, in_double]
ROWS = [reduce, reduce, reduce, softmax, normalize, normalize, order, cumulative_sum]

# How a graph starts, and the steps that may follow.
THEMES = [
    (random_tensor, MAPS + MOVES),
    (random_tensor, MAPS + MOVES + ROWS * 2),
    (random_tensor, MAPS + MOVES + ROWS + [multiply, multiply, with_epilogue(multiply), einsum, siblings] * 4),
    (
        random_image,
        MAPS * 2
        + MOVES
        + ROWS
        + [convolve, convolve, with_epilogue(convolve), pool] * 10
        + [resize, shuffle_pixels] * 3,
    ),
    (random_tokens, MAPS + MOVES + ROWS + [attend, attend, attend, with_epilogue(multiply), siblings] * 6),
]
LARGE_THEME = (large_product, MAPS + ROWS + [transpose])
EDGE_THEMES = {
    "magnitudes": THEMES[1:4],
    "long axes": [(long_axis, [reduce, reduce, softmax, normalize, transpose, unary])],
    "non-finite": THEMES,
    "ties": [(random_tensor, [order, order, order, select, through_integers, transpose, reduce])],
}
