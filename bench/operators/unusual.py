"""Cases of the sweep with other types than float32, tiny last axes, inner axes and broadcasts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.operators.table import CHANNELS, IMAGE, TOKENS, Case, Inputs, floats, image, normal, one, weights, whole
from zoo.models import Array

KINDS = (np.uint8, np.int32, np.int64, np.float16, np.float64, np.bool_)


def of_kind(kind: Any, *shape: int) -> Array:
    return (
        normal(*shape, dtype=kind)
        if np.dtype(kind).kind == "f"
        else whole(2 if kind is np.bool_ else 100, *shape, dtype=kind)
    )


def _typed(kind: Any, rows: int, *rest: int, **others: Callable[[int], Array]) -> Inputs:
    return lambda n: {"x": of_kind(kind, rows * n, *rest), **{name: make(n) for name, make in others.items()}}


def _shaped(rows: int, *rest: int) -> Inputs:
    return _typed(np.float32, rows, *rest)


def _moves_of(kind: Any) -> list[Case]:
    tag, table, picture = np.dtype(kind).name, _typed(kind, 256, 768), _typed(kind, 1, 16, 112, 112)
    cases = [
        one("Transpose", picture, "perm=[0,2,3,1]", f"pixels-{tag}"),
        one("Transpose", _typed(kind, 224, 224, 3), "perm=[2,0,1]", f"planes-{tag}"),
        Case(f"Concat-{tag}", "y = Concat<axis=1>(x, x)", table),
        one("Slice", table, tag=f"alternate-{tag}", starts=[1], ends=[768], axes=[1], steps=[2]),
        one("Tile", _typed(kind, 250, 100), tag=tag, repeats=[4, 8]),
        one("Expand", _typed(kind, 256, 1), tag=tag, shape=[1, 768]),
        one("Pad", picture, tag=tag, pads=[0, 0, 1, 1, 0, 0, 1, 1]),
        one("Gather", _typed(kind, 256, 768, i=lambda n: whole(256 * n, 256 * n)), tag=f"rows-{tag}"),
        one("Gather", _typed(kind, 256, i=lambda n: whole(256, 200000 * n)), tag=f"table-{tag}"),
    ]
    if kind is not np.bool_:
        cases += [
            Case(
                f"Where-{tag}",
                "y = Where(c, x, z)",
                _typed(kind, 256, 768, c=lambda n: normal(256 * n, 768) > 0),
                {"z": kind(1)},
            )
        ]
    return [*cases, one("Cast", table, "to=1", f"{tag}-to-float32"), one("Cast", table, "to=6", f"{tag}-to-int32")]


def _arithmetic_of(kind: Any) -> list[Case]:
    tag, table, bound = np.dtype(kind).name, _typed(kind, 256, 768), 5e-3
    reductions = ("ReduceMax",) if kind is np.uint8 else ("ReduceMax", "ReduceSum", "ReduceMean")
    return [
        *(one(name, table, tag=f"{axis}-{tag}", bound=bound, axes=[axis]) for name in reductions for axis in (0, 1)),
        one("ArgMax", table, "axis=1", tag),
        one("Clip", table, tag=tag, low=kind(1), high=kind(6)),
        one("Mul", table, tag=f"row-{tag}", bound=bound, z=of_kind(kind, 768)),
        one("Equal", table, tag=tag, z=kind(1)),
        one("Abs", table, tag=f"of-{tag}"),
    ]


def _types() -> list[Case]:
    doubles, halves, longs, flags = (_typed(kind, 256, 768) for kind in (np.float64, np.float16, np.int64, np.bool_))
    return [
        *(case for kind in KINDS for case in _moves_of(kind)),
        *(case for kind in KINDS[:-1] for case in _arithmetic_of(kind)),
        *(
            one(name, doubles, tag="float64")
            for name in ("Sigmoid", "Sin", "Floor", "Round", "Reciprocal", "LogSoftmax")
        ),
        *(Case(f"{name}-float64", f"a = Abs(x) y = {name}(a)", doubles) for name in ("Log", "Sqrt")),
        one("Pow", doubles, tag="square-float64", e=np.float64(2)),
        one("LayerNormalization", doubles, tag="float64", scale=normal(768, dtype=np.float64)),
        one("CumSum", doubles, tag="float64", axis=np.int64(0)),
        one("MaxPool", image(dtype=np.float64), "kernel_shape=[2,2], strides=[2,2]", "float64"),
        *(one(name, halves, tag="float16", bound=5e-3) for name in ("Softmax", "Gelu", "Tanh")),
        *(one(name, longs, tag="int64") for name in ("Sign", "Neg", "Trilu")),
        one("Pow", longs, tag="int64", e=np.int64(2)),
        one("Div", longs, tag="constant-int64", by=np.int64(7)),
        one("Mod", _typed(np.int32, 256, 768), tag="constant-int32", by=np.int32(7)),
        one("BitShift", _typed(np.uint8, 256, 768), 'direction="RIGHT"', "uint8", by=np.uint8(2)),
        Case("TopK-float16", "y, i = TopK(x, k)", _typed(np.float16, 1, 150000), {"k": [50]}),
        one("Less", _typed(np.uint32, 256, 768), tag="uint32", z=np.uint32(7)),
        one("Div", _typed(np.uint32, 256, 768), tag="uint32", by=np.uint32(7)),
        one("Max", _typed(np.uint64, 256, 768), tag="uint64", z=np.uint64(7)),
        Case("TopK-int64", "y, i = TopK(x, k)", longs, {"k": [5]}),
        *(one(name, flags, z=of_kind(np.bool_, 768)) for name in ("And", "Xor")),
        one("Add", _typed(np.uint8, 256, 768), tag="uint8", z=of_kind(np.uint8, 768)),
        one("Max", _typed(np.uint8, 256, 768), tag="uint8", z=of_kind(np.uint8, 768)),
        Case(
            "Resize-uint8",
            'y = Resize<mode="nearest">(x, "", by)',
            _typed(np.uint8, 1, 3, 240, 320),
            {"by": floats(1, 1, 2, 2)},
        ),
    ]


def _shapes() -> list[Case]:
    def beside(first: tuple[int, ...], second: tuple[int, ...]) -> Inputs:
        return lambda n: {
            "x": normal(first[0] * n, *first[1:]),
            "z": normal(second[0] * (n if second[0] > 1 else 1), *second[1:]),
        }

    broadcasts = {
        "outer": ((512, 1), (1, 512)),
        "column": ((256, 768), (256, 1)),
        "short-column": ((60000, 3), (60000, 1)),
    }
    broadcasts_3d = {
        "middle": ((64, 1, 64), (64, 64, 1)),
        "pairs": ((300, 1, 2), (1, 300, 2)),
        "alternate": ((16, 1, 16, 1, 4), (1, 16, 1, 16, 4)),
    }
    inner = {
        "middle": (_shaped(64, 48, 64), 1),
        "middle-of-2": (_shaped(100, 1000, 2), 1),
        "axis-of-2": (_shaped(100, 2, 1000), 1),
    }
    inner |= {"last-of-2": (_shaped(100000, 2), 1), "first-of-3": (_shaped(65536, 3), 0)}
    cases = [one("Sub", beside(*pair), tag=tag) for tag, pair in (broadcasts | broadcasts_3d).items()]
    for tag, (x, axis) in inner.items():
        cases += [one(name, x, tag=tag, bound=1e-3, axes=[axis]) for name in ("ReduceMean", "ReduceMin", "ReduceL2")]
        cases += [one(name, x, f"axis={axis}", tag, 1e-3) for name in ("ArgMin", "Softmax")]
        cases += [one("CumSum", x, "reverse=1, exclusive=1", tag, 1e-3, axis=np.int64(axis))]
        cases += [Case(f"TopK-{tag}", f"y, i = TopK<axis={axis}>(x, k)", x, {"k": [1]})]
    cube = _shaped(16, 24, 20, 28)
    orders = ("0,1,3,2", "0,2,1,3", "3,2,1,0", "1,3,0,2", "2,0,3,1")
    return [
        *cases,
        *(one("Transpose", cube, f"perm=[{order}]", order.replace(",", "")) for order in orders),
        one("Transpose", _shaped(20000, 3, 3), "perm=[0,2,1]", "tiny"),
        one("Transpose", _shaped(300, 300, 2), "perm=[1,0,2]", "pairs"),
        one("ReduceMean", _shaped(8, 197, 768), tag="tokens", axes=[1]),
        one("ReduceSum", cube, tag="apart", axes=[0, 2]),
        one("ReduceSum", cube, tag="odd-axes", axes=[1, 3]),
        one("ArgMax", TOKENS, "axis=1, select_last_index=1", "last"),
        Case("TopK-half", "y, i = TopK(x, k)", _shaped(4, 20000), {"k": [10000]}),
        Case("TopK-smallest", "y, i = TopK<largest=0>(x, k)", _shaped(256, 768), {"k": [100]}),
        one("LayerNormalization", _shaped(50000, 4), tag="rows-of-4", bound=1e-3, scale=normal(4)),
        one("LayerNormalization", _shaped(1, 64, 56, 56), "axis=1", "images", scale=normal(64, 56, 56)),
        one("LpNormalization", IMAGE, "axis=1", "channels"),
        one("BatchNormalization", _shaped(3000, 64), tag="rows", s=CHANNELS, b=CHANNELS, m=CHANNELS, v=CHANNELS),
        one("InstanceNormalization", _shaped(1, 64, 3000), tag="1d", scale=normal(64), bias=normal(64)),
        one("Slice", _shaped(50000, 4), tag="one-column", starts=[1], ends=[2], axes=[1]),
        one("Slice", _shaped(8400, 84), tag="four-columns", starts=[0], ends=[4], axes=[1]),
        one("Slice", _shaped(65536, 3), tag="swapped", starts=[-1], ends=[-9], axes=[1], steps=[-1]),
        one("Slice", TOKENS, tag="thirds", starts=[0], ends=[768], axes=[1], steps=[3]),
        one("Gather", _shaped(50000, 4), "axis=1", "swapped", i=[1, 0, 3, 2]),
        one("Gather", _typed(np.float32, 5000, 3, i=lambda n: whole(5000, 50000 * n)), tag="short-rows"),
        one("GatherElements", _typed(np.float32, 256, 768, i=lambda n: whole(256, 256 * n, 768)), tag="first-axis"),
        one(
            "GatherND", _typed(np.float32, 8, 500, 64, i=lambda n: whole(500, 8 * n, 300, 1)), "batch_dims=1", "batched"
        ),
        one(
            "ScatterElements",
            _typed(
                np.float32, 500, 64, i=lambda n: whole(500, 3000 * n, 1).repeat(64, 1), u=lambda n: normal(3000 * n, 64)
            ),
            'reduction="add"',
            "segments",
        ),
        one("Pad", _shaped(65536, 3), tag="short-rows", pads=[0, 0, 0, 1]),
        one("Pad", _shaped(16, 16000), 'mode="reflect"', "1d-reflect", pads=[0, 200, 0, 200]),
        one("Pad", image(256, 14, 14), 'mode="edge"', "small-edge", pads=[0, 0, 1, 1, 0, 0, 1, 1]),
        one("Expand", _shaped(50000, 1), tag="short-rows", shape=[1, 4]),
        one("Tile", _shaped(50000, 1, 2), tag="pairs", repeats=[1, 2, 1]),
        Case("Concat-columns", "y = Concat<axis=1>(x, x, x, x)", _shaped(50000, 1)),
        Case("Concat-many", f"y = Concat<axis=1>({', '.join('x' * 40)})", _shaped(256, 20)),
        Case("Sum-many", f"y = Sum({', '.join('x' * 8)})", TOKENS),
        one("Trilu", _shaped(3000, 8, 8), tag="small"),
        one("DepthToSpace", image(27, 80, 80), 'blocksize=3, mode="CRD"', "by-3"),
        one("MaxPool", IMAGE, "kernel_shape=[3,3], dilations=[2,2], ceil_mode=1, strides=[3,3]", "dilated"),
        one("MaxPool", _shaped(1, 64, 4000), "kernel_shape=[101], pads=[50,50]", "1d-long"),
        one("AveragePool", _shaped(1, 64, 4000), "kernel_shape=[25], pads=[12,12]", "1d-long"),
        one("AveragePool", image(512, 7, 7), "kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1", "small"),
        one("AveragePool", IMAGE, "kernel_shape=[1,56]", "strip"),
        one("Resize", _shaped(1, 64, 1000), 'mode="linear"', "1d", roi=None, by=floats(1, 1, 3)),
        one("Resize", _shaped(1, 8, 8, 24, 24), 'mode="linear"', "3d", roi=None, by=floats(1, 1, 2, 2, 2)),
        one("Resize", image(21, 16, 16), 'mode="linear"', "by-8", roi=None, by=floats(1, 1, 8, 8)),
        one("MatMul", _shaped(60000, 3), tag="points", w=weights(3, 3)),
        one("Einsum", beside((256, 768), (256, 768)), 'equation="ij,ij->i"', "dots"),
        one("Einsum", _shaped(100, 48, 48), 'equation="bii->bi"', "diagonal"),
        one("QuantizeLinear", IMAGE, "axis=1", "channels", 1e-2, s=np.abs(normal(64)) / 9, zero=np.zeros(64, np.int8)),
        *(one(name, TOKENS) for name in ("IsInf", "Cosh", "Ceil", "Neg", "EyeLike", "Dropout")),
    ]


def _found_at_random() -> list[Case]:
    """One of each kind that drawn cases have shown to be slow."""

    def pool(name: str, tag: str, x: Inputs, side: int, stride: int, rank: int = 2) -> Case:
        return one(
            name, x, f"kernel_shape={[side] * rank}, strides={[stride] * rank}, pads={[side // 2] * 2 * rank}", tag
        )

    def scattered(kind: Any, *indices: int) -> Inputs:
        return _typed(
            kind, 600, 250, i=lambda n: whole(250, 600 * n, *indices), u=lambda n: of_kind(kind, 600 * n, 250)
        )

    bytes_ = _typed(np.int8, 256, 768)
    return [
        pool("MaxPool", "few-channels", image(4, 137, 154), 7, 2),
        pool("MaxPool", "17x17", image(32, 57, 55), 17, 3),
        pool("MaxPool", "small-cubes", _shaped(1, 512, 5, 4, 4), 4, 2, 3),
        pool("MaxPool", "float16", _typed(np.float16, 1, 8, 103, 128), 7, 2),
        pool("AveragePool", "small-strided", _shaped(1, 512, 16, 19), 5, 2),
        one("Pad", _shaped(224, 224, 3), 'mode="reflect"', "pixels", pads=[3, 3, 0, 3, 3, 0]),
        one("Pad", _typed(np.uint8, 10, 1153, 13), 'mode="edge"', "edge-uint8", pads=[2, 1, 0, 0, 8, 0]),
        one("Pad", _shaped(10, 1875, 8), tag="outer-axes", pads=[3, 8, 0, 4, 1, 0]),
        Case("Concat-short-int64", "y = Concat<axis=1>(x, x, x, x)", _typed(np.int64, 16000, 3)),
        one("Tile", _shaped(3750, 8), tag="both-axes", repeats=[7, 7]),
        one("Transpose", _typed(np.uint8, 4687, 16, 2), "perm=[1,0,2]", "byte-pairs"),
        one("ScatterND", scattered(np.int8, 1), 'reduction="max"', "int8"),
        one("ScatterElements", scattered(np.int64, 250), 'axis=1, reduction="add"', "int64"),
        one("Softmax", _shaped(11538, 13), "axis=0", "narrow-columns"),
        one("Softmax", _shaped(128, 128, 21), tag="pixels"),
        one("ReduceSum", _typed(np.float64, 4600, 32), tag="short-float64", axes=[1]),
        Case("TopK-int32", "y, i = TopK(x, k)", _typed(np.int32, 1, 150000), {"k": [20]}),
        one("Sign", bytes_, tag="int8"),
        one("Cast", bytes_, "to=9", "int8-to-bool"),
        Case("Cast-unsigned", "a = Abs(x) y = Cast<to=12>(a)", TOKENS),
        one("Trilu", _typed(np.bool_, 10, 15000), tag="bool"),
        one("Unique", _typed(np.int8, 20000), tag="int8"),
        one("Unique", lambda n: {"x": whole(30, 5000 * n, 2)}, "axis=0", "rows"),
    ]


def cases() -> list[Case]:
    return [*_types(), *_shapes(), *_found_at_random()]
