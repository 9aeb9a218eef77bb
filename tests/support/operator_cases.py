"""Cases in ONNX's test layout for the corners of operators that ONNX's own cases leave out.

The expected values come from exact arithmetic, from ONNX's reference implementation or from ONNX Runtime.
"""

import itertools
import json
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

from tests.support.harness import Case, node
from tests.support.loop_cases import cells, loops, selections
from tests.support.one_node import Call, Weight, integers, normal, reference

NAN, INF = np.nan, np.inf
# These formats index tables of thousands of bytes, which Tercel does not hold.
GRID_FORMATS = [name for name in GGUF_FORMATS if name.startswith(("gguf:iq1", "gguf:iq2", "gguf:iq3"))]


def expecting(call, *outputs):
    shapes = {name: [None] * x.ndim for name, x in call.feed.items()}
    results = dict(zip(call.node.output, outputs, strict=True))
    return Case([call.node], call.feed, results, call.weights, call.opset, shapes)


def as_reference(op, *inputs, **attributes):
    call = Call(op, *inputs, opset=29, **attributes)
    with np.errstate(all="ignore"):
        return expecting(call, *ReferenceEvaluator(call.model()).run(None, call.feed))


def as_onnxruntime(call):
    return expecting(call, *reference(call.model()).run(None, call.feed))


def experimental():
    image = normal(2, 3, 6, 7)
    for op, attributes in [
        ("Affine", {"alpha": 1.5, "beta": -2.0}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [3, 4]}),
        ("ImageScaler", {"scale": 0.25, "bias": [1.0, -2.0, 3.0]}),
        ("ParametricSoftplus", {"alpha": 0.5, "beta": 3.0}),
        ("Scale", {"scale": -3.0}),
        ("ScaledTanh", {"alpha": 1.7, "beta": 0.6}),
        ("ThresholdedRelu", {"alpha": 0.3}),
    ]:
        yield as_onnxruntime(Call(op, image, opset=7, **attributes))
    for across, variance in itertools.product([0, 1], repeat=2):
        settings = {"across_channels": across, "normalize_variance": variance}
        yield as_onnxruntime(Call("MeanVarianceNormalization", image, opset=7, **settings))
    yield as_onnxruntime(Call("DynamicSlice", image, np.int64([1, -4]), np.int64([99, -1]), np.int64([1, 3]), opset=9))
    yield as_onnxruntime(Call("DynamicSlice", image, np.int32([1]), np.int32([2]), opset=9))


def packing():
    groupings = [{"bits": bits} for bits in (1, 3, 7, 8)]
    groupings += [{"radix": radix, "group_size": size} for radix, size in [(3, 5), (5, 13), (200, 5), (3, 39)]]
    for index, grouping in enumerate(groupings):
        codes = integers(np.uint8, 2, 45, 3, below=grouping.get("radix") or 2 ** grouping["bits"])
        word = [TensorProto.UINT32, TensorProto.UINT8][index % 3 == 1]
        packed = as_reference("Pack", codes, axis=1, output_type=word, **grouping)
        yield packed
        yield expecting(Call("Unpack", packed.outputs["y0"], np.int64(45), opset=29, axis=-2, **grouping), codes)


def gguf():
    for name in sorted(set(GGUF_FORMATS) - set(GRID_FORMATS)):
        elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
        blocks = integers(np.uint8, 12, size)
        if name == "gguf:mxfp4":
            blocks[:, 0] = np.arange(10, 250, 20)
        yield as_reference("DequantizePacked", blocks.ravel(), format=name, shape=[4, 3 * elements])


def float6():
    x = np.append(np.arange(-32, 32, 1 / 32), [1e9, -INF, 0.03]).astype(np.float32)
    for dtype in (ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn):
        element, narrow = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), x.astype(dtype)
        yield expecting(Call("Cast", x, opset=28, to=element), narrow)
        yield expecting(Call("Cast", narrow, opset=28, to=TensorProto.FLOAT), narrow.astype(np.float32))
        yield as_reference("QuantizeLinear", x, Weight(np.float32(2)), output_dtype=element)
        yield as_reference("DequantizeLinear", Weight(narrow), np.float32(0.5))


def products():
    yield as_reference("Gemm", normal(2, 3, 5, 4), normal(6, 5), normal(4, 1), transA=1, transB=1, alpha=0.5, beta=2.0)
    for rows, transposed in itertools.product([1, 9], [0, 1]):
        weights = Weight(normal(5, 7, 6) if transposed else normal(5, 6, 7))
        chosen = integers(np.int32, rows, 2, below=5)
        yield as_reference("GroupedMatMul", normal(rows, 6), weights, chosen, normal(5, 7), transB=transposed)


def means():
    for dtype in (np.int32, np.uint32, np.int64, np.uint64):
        limits = np.iinfo(dtype)
        x = np.concatenate([integers(dtype, 6, 37), np.full((2, 37), [[limits.max], [limits.min]], dtype)])
        exact = np.array([math.trunc(Fraction(sum(map(int, row)), 37)) for row in x], dtype)
        yield expecting(Call("ReduceMean", x, Weight(np.int64([1])), keepdims=0), exact)
    yield expecting(Call("ReduceMean", np.int64([[4, -1], [-4, 1]]), Weight(np.int64([1]))), np.int64([[1], [-1]]))
    for dtype in (np.int8, np.int64, np.uint64):
        places = integers(np.int32, 9, 3, below=4) - 1
        yield as_reference("ScatterElements", integers(dtype, 5, 3), places, integers(dtype, 9, 3), reduction="mean")
    for dtype, huge in [(np.float16, 6e4), (np.float32, 3e38)]:
        x = np.array([huge, INF, INF, 1], dtype)
        yield as_reference(
            "ScatterND", x, np.int32([[0], [0], [1], [2]]), x[[0, 0, 0, 1]] * dtype([1, 1, -1, -1]), reduction="mean"
        )
    yield as_reference("ScatterND", normal(2, 3), np.zeros((4, 0), np.int64), normal(4, 2, 3), reduction="mean")


def extremes():
    wide = np.float32([[3e30, -4e30], [3e-30, 4e-30], [0, 0], [INF, 1], [NAN, 1], [3, 4]])
    yield as_reference("ReduceL2", wide, Weight(np.int64([1])))
    yield as_reference("LpNormalization", wide)
    yield as_reference("GlobalLpPool", wide[None], p=3)
    yield as_reference("LpNormalization", np.full((2, 9), 6e4, np.float16), p=1)
    yield as_reference("LRN", np.full((1, 4, 2, 2), 500, np.float16), size=3)
    yield as_reference("LogCumSumExp", np.sort(normal(3, 300, scale=200)), axis=1)
    yield as_reference("Range", np.float16(0), np.float16(3000), np.float16(0.75))
    yield as_reference("MeanVarianceNormalization", normal(2, 3, 4), axes=[0, -1], epsilon=0.5)
    is_kept = np.arange(8) < [[3], [5]]
    for dtype in (np.float16, np.float32):
        yield as_reference("Where", is_kept, Weight(dtype(0)), Weight(dtype(-INF)))
    small = np.float32([-1e-30, -1e-9, -1e-4, -0.2, -0.3, -30, -INF, 2])
    for op in ("Elu", "Selu", "Celu", "Expm1", "Log1p"):
        yield as_reference(op, small)


def top_k():
    x = np.float32([[3, NAN, 1, 1], [NAN, INF, NAN, INF], [NAN] * 4, [2, -INF, INF, NAN]])
    rising = np.argsort(x, kind="stable")
    falling = 3 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
    for k, largest, dtype in itertools.product([1, 2], [0, 1], [np.float16, np.float32]):
        order = (falling if largest else rising)[:, :k]
        call = Call("TopK", x.astype(dtype), Weight(np.int64([k])), outputs=2, largest=largest)
        yield expecting(call, np.take_along_axis(x, order, 1).astype(dtype), order)


HALF = Fraction(1, 2)
SOURCE_OF = {
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), new - 1),
}
ROUNDINGS = {
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def nearest(transform, rounding, old, new):
    x = np.arange(math.prod(old), dtype=np.float32).reshape(old)
    picks = [
        np.clip([ROUNDINGS[rounding](SOURCE_OF[transform](i, before, after)) for i in range(after)], 0, before - 1)
        for before, after in zip(old, new, strict=True)
    ]
    settings = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    return expecting(Call("Resize", x, None, None, np.int64(new), **settings), x[np.ix_(*picks)])


def resizes():
    for transform, rounding in itertools.product(SOURCE_OF, ROUNDINGS):
        yield nearest(transform, rounding, [14, 26, 6], [23, 11, 39])
    yield nearest("half_pixel", "round_prefer_floor", [50_002], [33_333])
    scales = Weight(np.float32([1, 1, 1.5, 0.7]))
    for transform, mode in itertools.product(["align_corners", "half_pixel_symmetric"], ["nearest", "linear"]):
        yield as_reference(
            "Resize", normal(1, 2, 7, 9), None, scales, coordinate_transformation_mode=transform, mode=mode
        )
    region = np.float32([0, 0, 0.1, 0.2, 1, 1, 0.8, 0.9])
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    yield as_reference("Resize", normal(1, 2, 7, 9), region, scales, **settings)


def movement():
    yield as_reference("SpaceToDepth", normal(2, 3, 6, 9), blocksize=3, mode="CRD")
    yield as_reference("Pad", normal(3, 4), Weight(np.int64([-5, 1, 4, -2])), np.float32(7))
    for shape in ([2, 3, 7], [2, 3, 5, 7], [1, 2, 3, 5, 3]):
        window = {"kernel_shape": [2] * (len(shape) - 2), "strides": [2] * (len(shape) - 2)}
        pool = Call("MaxPool", normal(*shape), outputs=2, **window)
        yield as_onnxruntime(
            Call("MaxUnpool", *reference(pool.model()).run(None, pool.feed), np.int64(shape), **window)
        )


def moments(op, inputs, first, second, **attributes):
    """The first two moments of each element, over the draws of a loop."""
    draw = node(op, list(inputs), ["drawn"], seed=5.0, **attributes)
    value = helper.make_tensor_value_info
    body = helper.make_graph(
        [draw, node("Cast", ["drawn"], ["sample"], to=TensorProto.FLOAT)],
        "body",
        [value("trip", TensorProto.INT64, []), value("more", TensorProto.BOOL, [])],
        [value("more", TensorProto.BOOL, []), value("sample", TensorProto.FLOAT, None)],
    )
    nodes = [node("Loop", ["trips", ""], ["samples"], body=body), node("Mul", ["samples", "samples"], ["squares"])]
    nodes += [
        node("ReduceMean", [x, "axes"], [y], keepdims=0) for x, y in [("samples", "first"), ("squares", "second")]
    ]
    outputs = {"first": np.full((2, 3), first, np.float32), "second": np.full((2, 3), second, np.float32)}
    return Case(nodes, inputs, outputs, {"trips": np.int64(DRAWS), "axes": np.int64([0])})


def distributions():
    """Each power that is averaged has a standard deviation of at most 0.5."""
    like = {"x": np.full((2, 3), 0.25, np.float32)}
    yield moments("RandomUniform", {}, 1 / 2, 1 / 3, shape=[2, 3])
    yield moments("RandomUniformLike", like, 0, 1 / 12, low=-0.5, high=0.5, dtype=TensorProto.FLOAT16)
    yield moments("RandomNormal", {}, 0, 1 / 4, shape=[2, 3], scale=0.5)
    yield moments("RandomNormalLike", like, 1 / 4, 5 / 16, mean=0.25, scale=0.5)
    yield moments("Bernoulli", like, 1 / 4, 1 / 4)
    yield moments("Multinomial", {"x": np.log(np.float32([[0.2, 0.8]] * 2))}, 0.8, 0.8, sample_size=3)


DRAWS = 400
CLOSE, RELATIVE = {"rtol": 1e-4, "atol": 1e-5}, {"rtol": 1e-3, "atol": 0}
TOLERANCES = {
    **dict.fromkeys([experimental, packing, float6, products, top_k, resizes, movement], CLOSE),
    **dict.fromkeys([cells, loops, selections], CLOSE),
    **dict.fromkeys([gguf, means, extremes], RELATIVE),
    distributions: {"rtol": 0, "atol": 4.5 * 0.5 / math.sqrt(DRAWS)},
}
KINDS = {kind.__name__: kind for kind in TOLERANCES}


def write(kind, folder):
    for index, case in enumerate(KINDS[kind]()):
        written = case.write(folder / f"{kind}_{index}_{case.nodes[0].op_type}")
        (written / "data.json").write_text(json.dumps(TOLERANCES[KINDS[kind]]))
    return folder
