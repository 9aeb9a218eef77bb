"""The cases of the sweep. Each is a few nodes in ONNX's text syntax that compute `y`, and inputs that can grow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zoo.models import Array

Inputs = Callable[[int], dict[str, Array]]


@dataclass(frozen=True)
class Case:
    name: str
    nodes: str
    inputs: Inputs  # of the factor by which the work grows
    constants: Mapping[str, Any] = field(default_factory=dict)
    bound: float = 1e-4  # on the relative error


def _random() -> np.random.Generator:
    return np.random.default_rng(0)


def normal(*shape: int, dtype: Any = np.float32, scale: float = 1) -> Array:
    return (np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)


def whole(limit: int, *shape: int, dtype: Any = np.int64) -> Array:
    return _random().integers(0, limit, shape).astype(dtype)


def image(channels: int = 64, height: int = 56, width: int = 56, dtype: Any = np.float32) -> Inputs:
    return lambda n: {"x": normal(1, channels, height * n, width, dtype=dtype)}


def _rows(rows: int, *rest: int, dtype: Any = np.float32, scale: float = 1) -> Inputs:
    return lambda n: {"x": normal(rows * n, *rest, dtype=dtype, scale=scale)}


def _line(*shape: int, dtype: Any = np.float32) -> Inputs:
    return lambda n: {"x": normal(*shape[:-1], shape[-1] * n, dtype=dtype)}


def _pair(dtype: Any) -> Inputs:
    return lambda n: {"x": whole(1000, 256 * n, 768, dtype=dtype), "z": whole(99, 256 * n, 768, dtype=dtype) + 1}


def _bytes(*shape: int) -> Inputs:
    return lambda n: {"x": whole(256, *shape[:-2], shape[-2] * n, shape[-1], dtype=np.uint8)}


def weights(*shape: int, dtype: Any = np.float32) -> Array:
    return normal(*shape, dtype=dtype, scale=float(np.prod(shape[1:])) ** -0.5)


def _boxes(count: int, extent: float, side: float) -> Array:
    corners = _random().uniform(0, extent, (count, 2))
    return np.hstack([corners, corners + _random().uniform(2, side, (count, 2))]).astype(np.float32)


def floats(*values: float) -> Array:
    return np.array(values, np.float32)


IMAGE, TOKENS, VOCABULARY = image(), _rows(256, 768), _line(1, 151936)
ONE, CHANNELS = np.float32(1), np.abs(normal(64)) + np.float32(0.5)
LEVELS = {"s": np.float32(0.05), "zu": np.uint8(120), "zi": np.int8(0), "t": np.float32(4)}


def one(operator: str, inputs: Inputs, attributes: str = "", tag: str = "", bound: float = 1e-4, **given: Any) -> Case:
    """One node on all the inputs, and then on the constants. A constant of None is an input that is left out."""
    operands = [*inputs(0 if inputs in (IMAGE, TOKENS) else 1), *('""' if v is None else k for k, v in given.items())]
    node = f"y = {operator}{f'<{attributes}>' if attributes else ''}({', '.join(operands)})"
    name = f"{operator.split('.')[-1]}-{tag}".rstrip("-")
    return Case(name, node, inputs, {key: value for key, value in given.items() if value is not None}, bound)


def _maps() -> list[Case]:
    plain = "Relu Sigmoid Tanh Erf Exp Sin Cos Tan Atan Sinh Asinh Floor Round Sign Reciprocal IsNaN Softplus Softsign"
    activations = "Gelu HardSwish HardSigmoid LeakyRelu Elu Selu Celu Mish ThresholdedRelu Shrink"
    cases = [one(name, IMAGE if name in ("Relu", "Gelu") else TOKENS) for name in f"{plain} {activations}".split()]
    cases += [Case(name, f"a = Sigmoid(x) y = {name}(a)", TOKENS) for name in ("Log", "Sqrt", "Asin", "Atanh")]
    for kind in (np.float32, np.float16, np.float64, np.int32, np.int64):
        names = ("Add", "Div", "Max", "Less") if kind != np.float16 else ("Add",)
        cases += [one(name, _pair(kind), tag=kind.__name__, bound=1e-3) for name in names]
    doubles = _rows(256, 768, dtype=np.float64)
    cases += [one(name, doubles, tag="float64") for name in ("Abs", "Exp", "Tanh", "Relu", "Softmax")]
    casts = {"float16": 10, "int64": 7, "bool": 9, "float64": 11, "int8": 3}
    cases += [one("Cast", TOKENS, f"to={code}", name) for name, code in casts.items()]
    return [
        *cases,
        one("Cast", _bytes(1, 3, 224, 224), "to=1", "from-uint8"),
        one("Mod", _pair(np.int64), tag="int64"),
        one("Pow", lambda n: {"x": whole(1000, 256 * n, 768), "z": np.array([3])}, tag="int64"),
        one("Mod", _pair(np.float32), "fmod=1"),
        one("BitwiseAnd", _pair(np.uint8), tag="uint8"),
        one("Not", lambda n: {"x": normal(256 * n, 768) > 0}),
        one("Pow", TOKENS, tag="cube", e=np.float32(3)),
        Case("Pow", "a = Abs(x) y = Pow(a, e)", TOKENS, {"e": np.float32(0.3)}),
        one("Clip", IMAGE, low=np.float32(0), high=np.float32(6)),
        one("PRelu", IMAGE, slope=CHANNELS.reshape(-1, 1, 1)),
        one("Mul", _rows(65536, 3), tag="short-rows", z=normal(3)),
        one("Where", lambda n: {"c": normal(256 * n, 768) > 0, "x": normal(256 * n, 768)}, z=ONE),
        one("RandomNormalLike", TOKENS, bound=np.inf),
        one("RandomUniformLike", TOKENS, bound=np.inf),
    ]


def _reductions() -> list[Case]:
    shapes = {"rows": (TOKENS, [1]), "columns": (TOKENS, [0]), "all": (TOKENS, [0, 1]), "channels": (IMAGE, [1])}
    shapes |= {"short-rows": (_rows(50000, 4), [1]), "pixels": (IMAGE, [2, 3])}
    cases = [one(f"Reduce{op}", x, tag=tag, axes=on) for op in ("Sum", "Max") for tag, (x, on) in shapes.items()]
    cases += [one(f"Reduce{op}", TOKENS, axes=[1]) for op in ("Mean", "L1", "L2", "LogSumExp", "Prod")]
    axes = {"vocabulary": (VOCABULARY, 1), "rows": (TOKENS, 1), "channels": (image(21, 128, 128), 1)}
    for tag, (x, axis) in {**axes, "short-rows": (_rows(20000, 10), 1)}.items():
        cases += [one(name, x, f"axis={axis}", tag) for name in ("ArgMax", "Softmax", "LogSoftmax")]
        cases += [Case(f"TopK-{tag}", f"y, i = TopK<axis={axis}>(x, k)", x, {"k": [5]})]
        cases += [one("CumSum", x, tag=tag, axis=np.int64(axis))]
    integers = _rows(256, 768, dtype=np.int64, scale=100)
    return [
        *cases,
        one("ReduceSum", integers, tag="int64", axes=[1]),
        one("CumSum", integers, tag="int64", axis=np.int64(1)),
        one("Hardmax", TOKENS),
        Case("TopK-many", "y, i = TopK(x, k)", _line(1, 25200), {"k": [1000]}),
        Case("TopK-sort", "y, i = TopK(x, k)", _rows(32, 1000), {"k": [1000]}),
        one("LayerNormalization", TOKENS, scale=normal(768), bias=normal(768)),
        one("LayerNormalization", _rows(6000, 32), tag="short-rows", scale=normal(32), bias=normal(32)),
        one("RMSNormalization", TOKENS, scale=normal(768)),
        one("BatchNormalization", IMAGE, scale=CHANNELS, bias=CHANNELS, mean=CHANNELS, variance=CHANNELS),
        one("InstanceNormalization", IMAGE, scale=CHANNELS, bias=CHANNELS),
        one("GroupNormalization", IMAGE, "num_groups=8", scale=CHANNELS, bias=CHANNELS),
        one("LpNormalization", TOKENS),
        one("MeanVarianceNormalization", IMAGE),
        one("LRN", image(64, 14), "size=5"),
    ]


def _windows() -> list[Case]:
    windows = {
        "2x2": (IMAGE, "kernel_shape=[2,2], strides=[2,2]"),
        "3x3-by-2": (image(64, 112, 112), "kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]"),
        "3x3": (IMAGE, "kernel_shape=[3,3], pads=[1,1,1,1]"),
        "13x13": (image(128, 20, 20), "kernel_shape=[13,13], pads=[6,6,6,6]"),
        "7x7-by-7": (IMAGE, "kernel_shape=[7,7], strides=[7,7]"),
        "1d": (_line(1, 64, 4000), "kernel_shape=[4], strides=[4]"),
        "3d": (lambda n: {"x": normal(1, 16, 8 * n, 32, 32)}, "kernel_shape=[2,2,2], strides=[2,2,2]"),
    }
    same = "pads=[1,1,1,1]"
    return [
        *(one(name, x, text, tag) for name in ("MaxPool", "AveragePool") for tag, (x, text) in windows.items()),
        Case("MaxPool-indices", f"m, y = MaxPool<{windows['2x2'][1]}>(x)", IMAGE),
        Case("MaxUnpool", f"m, i = MaxPool<{windows['2x2'][1]}>(x) y = MaxUnpool<{windows['2x2'][1]}>(m, i)", IMAGE),
        one("MaxPool", _bytes(1, 64, 56, 56), windows["3x3-by-2"][1], "uint8"),
        one("LpPool", IMAGE, windows["2x2"][1]),
        one("GlobalAveragePool", image(1024, 7, 7)),
        one("GlobalMaxPool", IMAGE),
        one("Conv", image(64, 28, 28), same, "3x3", w=weights(64, 64, 3, 3)),
        one("Conv", image(64, 28, 28), tag="1x1", w=weights(128, 64, 1, 1)),
        one("Conv", image(3, 64, 224), "strides=[2,2], pads=[3,3,3,3]", "stem", w=weights(32, 3, 7, 7)),
        one("Conv", IMAGE, same, "one-output", w=weights(1, 64, 3, 3)),
        one("Conv", image(1, 224, 224), "pads=[2,2,2,2]", "one-channel", w=weights(1, 1, 5, 5)),
        one("Conv", IMAGE, f"group=64, {same}", "depthwise", w=weights(64, 1, 3, 3)),
        one("Conv", image(64, 28, 28), "group=64, pads=[4,4,4,4]", "depthwise-9x9", w=weights(64, 1, 9, 9)),
        one("Conv", image(3, 224, 224), "group=3, pads=[2,2,2,2]", "blur", w=weights(3, 1, 5, 5)),
        one("Conv", image(128, 28, 28), f"group=32, {same}", "grouped", w=weights(128, 4, 3, 3)),
        one("Conv", _line(1, 64, 1000), "dilations=[3], pads=[9,9]", "1d", w=weights(64, 64, 7)),
        one("Conv", _line(1, 256, 300), "group=256, pads=[15,15]", "1d-depthwise", w=weights(256, 1, 31)),
        one("Conv", lambda n: {"x": normal(1, 16, 4 * n, 24, 24)}, tag="3d", w=weights(16, 16, 3, 3, 3)),
        one("ConvTranspose", image(64, 14, 28), f"strides=[2,2], {same}", w=weights(64, 32, 4, 4)),
        one("ConvTranspose", _line(1, 128, 200), "strides=[8], pads=[4,4]", "1d", w=weights(128, 64, 16)),
        one("ConvTranspose", image(64, 28, 28), "strides=[2,2], group=64", "depthwise", w=weights(64, 1, 4, 4)),
        one("ConvTranspose", image(64, 28, 28), f"strides=[2,2], {same}", "to-colours", w=weights(64, 3, 4, 4)),
        one("ConvTranspose", image(8, 56, 56), "strides=[2,2]", "gaps", w=weights(8, 8, 1, 1)),
        one("Col2Im", _rows(1, 768, 196), "strides=[16,16]", "patches", image=[224, 224], block=[16, 16]),
        one("Col2Im", _rows(1, 288, 784), same, "overlapping", image=[28, 28], block=[3, 3]),
    ]


def _sampling() -> list[Case]:
    def grid(n: int) -> dict[str, Array]:
        return {"x": normal(1, 32, 64, 64), "at": normal(1, 64 * n, 64, 2, scale=0.5)}

    def regions(n: int) -> dict[str, Array]:
        return {"x": normal(1, 64, 50, 50), "r": _boxes(20 * n, 30, 20), "i": np.zeros(20 * n, np.int64)}

    def numbered(n: int) -> dict[str, Array]:
        return {"x": normal(1, 64, 50, 50), "r": np.pad(_boxes(20 * n, 30, 20), ((0, 0), (1, 0)))}

    def deformed(n: int) -> dict[str, Array]:
        return {"x": normal(1, 32, 14 * n, 28), "w": weights(32, 32, 3, 3), "offset": normal(1, 18, 14 * n, 28)}

    def detections(n: int) -> dict[str, Array]:
        return {"b": _boxes(2000 * n, 600, 60)[None], "s": normal(1, 20, 2000 * n)}

    small, bins = image(32, 40, 40), "output_height=7, output_width=7"
    scales = {"up": floats(1, 1, 2, 2), "odd": floats(1, 1, 1.5, 1.5), "down": floats(1, 1, 0.5, 0.5)}
    return [
        *(
            one("Resize", small if tag != "down" else IMAGE, f'mode="{mode}"', f"{mode}-{tag}", roi=None, scales=by)
            for mode in ("nearest", "linear", "cubic")
            for tag, by in scales.items()
            if (mode, tag) != ("cubic", "down")  # which ONNX Runtime refuses between transposes
        ),
        one("Resize", image(3, 240, 320), 'mode="linear", antialias=1', "antialias", roi=None, by=scales["down"]),
        *(one("GridSample", grid, f'mode="{mode}"', mode) for mode in ("linear", "nearest", "cubic")),
        one("GridSample", grid, 'padding_mode="reflection"', "reflection"),
        one("RoiAlign", regions, bins),
        one("RoiAlign", regions, f"{bins}, sampling_ratio=2", "two-samples"),
        one("MaxRoiPool", numbered, "pooled_shape=[7,7]"),
        one("DeformConv", deformed, "pads=[1,1,1,1]"),
        one("NonMaxSuppression", detections, most=[100], overlap=floats(0.5)),
        one("NonMaxSuppression", detections, tag="threshold", most=[100], overlap=floats(0.5), least=floats(2)),
    ]


def _movement() -> list[Case]:
    def table(**indices: Callable[[int], Array]) -> Inputs:
        return lambda n: {"x": normal(256 * n, 768), **{name: make(n) for name, make in indices.items()}}

    def shuffled(n: int) -> Array:
        return _random().permuted(np.tile(np.arange(768), (256 * n, 1)), axis=1)

    scattered = table(i=shuffled, u=lambda n: normal(256 * n, 768))
    slices = table(i=lambda n: _random().permutation(256 * n)[::2, None].copy(), u=lambda n: normal(128 * n, 768))
    halves: dict[str, Any] = {"starts": [0, 0], "ends": [1 << 30] * 2, "axes": [2, 3], "steps": [2, 2]}
    pads = [0, 0, 3, 3, 0, 0, 3, 3]
    return [
        one("Transpose", TOKENS),
        one("Transpose", _rows(256, 12, 64), "perm=[1,0,2]", "heads"),
        one("Transpose", _rows(224, 224, 3), "perm=[2,0,1]", "to-planes"),
        one("Transpose", image(3, 224, 224), "perm=[0,2,3,1]", "to-pixels"),
        one("Transpose", _bytes(512, 768), tag="uint8"),
        one("Transpose", _rows(256, 768, dtype=np.int64), tag="int64"),
        Case("Concat", "a = Neg(x) y = Concat<axis=1>(x, a, x)", IMAGE),
        Case("Concat-last", "y = Concat<axis=1>(x, x, x)", _rows(50000, 2)),
        Case("Split", "a, b = Split<axis=1, num_outputs=2>(x) y = Add(a, b)", IMAGE),
        one("Slice", IMAGE, tag="strided", **halves),
        one("Slice", TOKENS, tag="reversed", starts=[-1], ends=[-(1 << 30)], axes=[1], steps=[-1]),
        *(one("Pad", IMAGE, f'mode="{mode}"', mode, pads=pads) for mode in ("constant", "reflect", "edge", "wrap")),
        one("Tile", _rows(250, 100), repeats=[4, 8]),
        one("Tile", _rows(5000, 4), tag="short-rows", repeats=[1, 16]),
        one("Expand", _rows(256, 1), shape=[1, 768]),
        one("DepthToSpace", IMAGE, "blocksize=2"),
        one("DepthToSpace", IMAGE, 'blocksize=2, mode="CRD"', "CRD"),
        one("SpaceToDepth", IMAGE, "blocksize=2"),
        one("Trilu", _rows(1, 512, 512)),
        one("Gather", table(i=lambda n: whole(256 * n, 256 * n)), tag="rows"),
        one("Gather", table(i=lambda _: whole(768, 500)), "axis=1", "columns"),
        one("GatherElements", table(i=shuffled), "axis=1"),
        one("GatherND", table(i=lambda n: whole(256, 20000 * n, 2))),
        one("ScatterElements", scattered, "axis=1"),
        one("ScatterElements", scattered, 'axis=1, reduction="max"', "max"),
        one("ScatterND", slices),
        one("ScatterND", slices, 'reduction="add"', "add"),
        one("OneHot", lambda n: {"x": whole(1000, 200 * n)}, depth=[1000], values=floats(0, 1)),
        one("NonZero", lambda n: {"x": normal(256 * n, 768) > 1}),
        one("Compress", lambda n: {"x": normal(1000 * n, 3, 49), "c": np.arange(3) != 1}, "axis=1", "middle"),
        one("Compress", table(c=lambda n: normal(256 * n) > 0), "axis=0"),
        one("Unique", lambda n: {"x": whole(1000, 10000 * n)}),
        one("ReverseSequence", lambda n: {"x": normal(100, 8 * n, 256), "lengths": whole(100, 8 * n) + 1}),
    ]


def _products() -> list[Case]:
    def both(*shape: int, dtype: Any = np.float32) -> Inputs:
        return lambda n: {"x": normal(n, *shape, dtype=dtype), "z": normal(n, *shape, dtype=dtype).swapaxes(-1, -2)}

    def heads(n: int) -> dict[str, Array]:
        return {name: normal(n, 6, 128, 64) for name in "qkv"}

    def nibbles(rows: int, level: int) -> Case:
        text = f"K=1024, N=1024, bits=4, block_size=32, accuracy_level={level}"
        packed, scales = whole(256, 1024, 32, 16, dtype=np.uint8), np.abs(normal(1024, 32))
        tag = f"{rows}-rows-level-{level}"
        return one(
            "com.microsoft.MatMulNBits", _rows(rows, 1024), text, tag, 3e-2 if level else 1e-4, w=packed, s=scales
        )

    def quantized(name: str, node: str, inputs: Inputs, **constants: Any) -> Case:
        nodes = f"a = DequantizeLinear(x, s, zu) {node} y = QuantizeLinear(b, t, zu)"
        return Case(f"QDQ-{name}", nodes, inputs, LEVELS | constants, 2e-2)

    def small(*shape: int) -> Array:  # ONNX Runtime saturates on larger weights where it has only AVX2
        return (whole(127, *shape) - 63).astype(np.int8)

    picture, conv = _bytes(1, 64, 28, 28), "v = DequantizeLinear(w, s, zi) b = Conv<pads=[1,1,1,1], group={}>(a, v)"
    cells = {"LSTM": 4 * 128, "GRU": 3 * 128, "RNN": 128}
    return [
        *(one("MatMul", _rows(rows, 512), tag=f"{rows}-rows", w=weights(512, 512)) for rows in (1, 8, 64)),
        one("MatMul", _rows(2000, 256), tag="one-column", w=weights(256, 1)),
        one("MatMul", both(12, 64, 64), tag="batched"),
        one("MatMul", both(5000, 4, 4), tag="tiny"),
        one("MatMul", _rows(512, 256, dtype=np.float64), tag="float64-thin", w=normal(256, 3, dtype=np.float64)),
        *(one("MatMul", both(128, 128, dtype=kind), tag=kind.__name__) for kind in (np.float64, np.int32, np.int64)),
        one("MatMul", _rows(64, 512, dtype=np.float16), "", "float16", 2e-3, w=weights(512, 512, dtype=np.float16)),
        one("Gemm", _rows(64, 512), "transB=1", w=weights(512, 512), bias=normal(512)),
        one("Einsum", both(12, 64, 64), 'equation="bhij,bhkj->bhik"'),
        one("Det", _rows(1000, 4, 4), bound=1e-3),
        one("Attention", heads),
        *(nibbles(rows, level) for rows in (1, 32) for level in (0, 4)),
        one("MatMulInteger", _bytes(64, 512), w=small(512, 512), zero=LEVELS["zu"]),
        one("ConvInteger", picture, "pads=[1,1,1,1]", w=whole(128, 64, 64, 3, 3, dtype=np.uint8), zero=LEVELS["zu"]),
        one("QuantizeLinear", TOKENS, s=LEVELS["s"], zero=LEVELS["zu"]),
        one("DequantizeLinear", _bytes(256, 768), s=LEVELS["s"], zero=LEVELS["zu"]),
        Case("DynamicQuantizeLinear", "y, s, z = DynamicQuantizeLinear(x)", TOKENS, bound=1e-3),
        quantized("Conv", conv.format(1), picture, w=small(64, 64, 3, 3)),
        quantized("depthwise", conv.format(64), _bytes(1, 64, 56, 56), w=small(64, 1, 3, 3)),
        quantized("Add", "b = Add(a, a)", _bytes(256, 768)),
        quantized("Sigmoid", "b = Sigmoid(a)", _bytes(256, 768)),
        *(
            one(name, _rows(50, 1, 128), "hidden_size=128", w=weights(1, size, 128), r=weights(1, size, 128))
            for name, size in cells.items()
        ),
        one("DFT", _rows(32, 512, 1), bound=1e-3),
        one("STFT", lambda n: {"x": normal(1, 8000 * n, 1)}, bound=1e-3, step=np.int64(160), window=normal(512)),
    ]


def cases() -> list[Case]:
    return [*_maps(), *_reductions(), *_windows(), *_sampling(), *_movement(), *_products()]
