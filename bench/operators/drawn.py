"""Cases of the sweep that are drawn at random: operators, types, attributes, and shapes with tiny and odd axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from bench.operators.table import Case, Inputs, floats, normal, one, weights, whole
from bench.operators.unusual import of_kind

SIDES = (1, 2, 2, 3, 3, 4, 5, 7, 8, 10, 13, 16, 17, 24, 31, 32, 49, 64, 100, 257)
FLOATS = (np.float32,) * 4 + (np.float64, np.float16)
NUMBERS = (*FLOATS, np.int32, np.int64, np.int64, np.uint8, np.int8)
ANY = (*NUMBERS, np.bool_, np.int16, np.uint32)


class Draw:
    """Each method of FAMILIES gives one case. The first axis of its first input is the one that grows."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def pick(self, choices: Sequence[Any]) -> Any:
        return choices[self.below(len(choices))]

    def word(self, words: str) -> str:
        return str(self.pick(words.split()))

    def below(self, limit: int) -> int:
        return int(self.random.integers(limit))

    def shape(self, ranks: Sequence[int] = (1, 2, 2, 3, 3, 4, 4, 5), elements: int = 150_000) -> list[int]:
        while True:
            sides = [self.pick(SIDES) for _ in range(self.pick(ranks) - 1)]
            if np.prod(sides) < elements:
                sides.insert(self.below(len(sides) + 1), int(elements / np.prod(sides)))
                return sides

    def image(self, rank: int, elements: int = 150_000) -> list[int]:
        batch, channels = self.pick((1, 1, 1, 2, 5)), self.pick((1, 3, 3, 4, 8, 17, 32, 64, 200, 512))
        side = max((elements / batch / channels) ** (1 / rank), 3)
        return [batch, channels, *(int(side * self.random.uniform(0.7, 1.4)) for _ in range(rank))]

    def tensor(self, shape: list[int], kinds: Sequence[Any], **others: Callable[[int], Any]) -> Inputs:
        kind = self.pick(kinds)
        return lambda n: {"x": of_kind(kind, *_grown(shape, n)), **{name: make(n) for name, make in others.items()}}

    def axes(self, rank: int) -> list[int]:
        return sorted(self.random.permutation(rank)[: self.pick((1, 1, 1, 2, 2, 3))].tolist())

    def unary(self) -> Case:
        real = "Relu Sigmoid Tanh Erf Exp Sin Floor Round Softplus Gelu HardSwish LeakyRelu Elu IsNaN IsInf Atan Mish"
        name = self.word(f"{real} Abs Neg Sign Abs Neg Sign")
        return one(name, self.tensor(self.shape(), FLOATS if name in real else NUMBERS))

    def cast(self) -> Case:
        to = helper.np_dtype_to_tensor_dtype(np.dtype(self.pick((*ANY, np.uint16, np.uint64))))
        inputs = self.tensor(self.shape(), ANY)
        return one("Cast", lambda n: {"x": np.abs(inputs(n)["x"])}, f"to={to}")

    def binary(self) -> Case:
        name = self.word("Add Sub Mul Div Max Min Less Equal GreaterOrEqual Where PRelu Mod BitwiseXor Pow")
        shape, kind = self.shape(), self.pick(NUMBERS[6:] if name in ("Mod", "BitwiseXor") else NUMBERS)
        keeps = self.random.random((2, len(shape))) < [[1 if name == "PRelu" else 0.85], [0.5]]
        keeps[0] |= ~keeps[1]

        def inputs(n: int) -> dict[str, Any]:
            x, z = (np.abs(of_kind(kind, *np.where(kept, _grown(shape, n), 1))) for kept in keeps)
            return {"c": z > np.median(z), "x": x, "z": z} if name == "Where" else {"x": x, "z": z // 1 % 3 + kind(1)}

        return one(name, inputs)

    def reduction(self) -> Case:
        name, shape = self.word("Sum Sum Mean Max Max Min L1 L2 SumSquare LogSumExp"), self.shape()
        kinds = NUMBERS if name in ("Max", "Min") else FLOATS if name in ("L2", "LogSumExp") else NUMBERS[:-2]
        return one(f"Reduce{name}", self.tensor(shape, kinds), axes=self.axes(len(shape)))

    def along_axis(self) -> Case:
        name = self.word("ArgMax ArgMin Softmax Softmax LogSoftmax CumSum CumSum TopK TopK LpNormalization")
        shape = self.shape()
        axis, x = self.below(len(shape)), self.tensor(shape, FLOATS if name[0] in "SL" else NUMBERS)
        if name == "CumSum":
            return one(name, x, f"reverse={self.below(2)}, exclusive={self.below(2)}", axis=np.int64(axis))
        if name == "TopK":
            count = min(self.pick((1, 2, 5, 20, 300)), shape[axis])
            return Case(name, f"y, i = TopK<axis={axis}, largest={self.below(2)}>(x, k)", x, {"k": [count]})
        return one(name, x, f"axis={axis}")

    def norm(self) -> Case:
        name, kind = self.pick(("Layer", "Instance", "Batch")), self.pick(FLOATS)
        shape = self.shape((2, 3, 4) if name != "Instance" else (3, 4))
        axis = 1 + self.below(len(shape) - 1)
        scale = np.abs(normal(*(shape[axis:] if name == "Layer" else shape[1:2]), dtype=kind)) + kind(1)
        given = dict.fromkeys("sbmv" if name == "Batch" else "sb", scale)
        return one(f"{name}Normalization", self.tensor(shape, [kind]), f"axis={axis}" * (name == "Layer"), **given)

    def transpose(self) -> Case:
        shape = self.shape((2, 3, 3, 4, 4, 5, 6))
        return one("Transpose", self.tensor(shape, ANY), f"perm={self.random.permutation(len(shape)).tolist()}")

    def slice(self) -> Case:
        shape = self.shape(elements=300_000)
        axes = self.axes(len(shape))
        steps = [self.pick((1, 1, 1, 2, 3, 5, -1, -2)) for _ in axes]
        starts = [self.below(shape[axis] // 2 + 1) if step > 0 else -1 for axis, step in zip(axes, steps, strict=True)]
        ends = [step << 30 for step in steps]
        return one("Slice", self.tensor(shape, ANY), starts=starts, ends=ends, axes=axes, steps=steps)

    def pad(self) -> Case:
        shape, mode = self.shape(), self.pick(("constant", "constant", "reflect", "edge", "wrap"))
        axes = self.axes(len(shape))
        pads = [
            min(self.pick((0, 1, 1, 2, 3, 8)), side - 1) * (i in axes) for _ in "ab" for i, side in enumerate(shape)
        ]
        return one("Pad", self.tensor(shape, ANY), f'mode="{mode}"', pads=pads)

    def repeat(self) -> Case:
        shape = self.shape(elements=30_000)
        axes = self.axes(len(shape))[:2]
        times = [self.pick((2, 3, 4, 7)) if axis in axes else 1 for axis in range(len(shape))]
        if self.below(2):
            return one("Tile", self.tensor(shape, ANY), repeats=times)
        place = 1 + self.below(len(shape))
        wanted = [self.pick((2, 3, 5, 16)), *[1] * (len(shape) - place)]
        return one("Expand", self.tensor([*shape[:place], 1, *shape[place:]], ANY), shape=wanted)

    def concat(self) -> Case:
        count = self.pick((2, 2, 3, 4, 9))
        shape = self.shape(elements=200_000 // count)
        nodes = f"y = Concat<axis={self.below(len(shape))}>({', '.join('x' * count)})"
        return Case("Concat", nodes, self.tensor(shape, ANY))

    def gather(self) -> Case:
        shape = self.shape()
        axis = self.below(len(shape))
        if self.below(2):
            count = max(int(shape[axis] * self.pick((0.3, 1, 2))), 1)
            x = self.tensor(shape, ANY, i=lambda n: whole(shape[axis], count * (1 if axis else n)))
            return one("Gather", x, f"axis={axis}")
        x = self.tensor(shape, ANY, i=lambda n: whole(shape[axis], *_grown(shape, n)))
        return one("GatherElements", x, f"axis={axis}")

    def scatter(self) -> Case:
        shape, kind = self.shape((2, 3, 4)), self.pick(NUMBERS[:5] + NUMBERS[6:])
        axis, reduction = self.below(len(shape)), self.pick(("add", "max"))

        def updates(n: int) -> Any:
            return of_kind(kind, *_grown(shape, n))

        if self.below(2):
            x = self.tensor(shape, [kind], i=lambda n: whole(shape[0] * n, shape[0] * n, 1), u=updates)
            return one("ScatterND", x, f'reduction="{reduction}"')
        x = self.tensor(shape, [kind], i=lambda n: whole(shape[axis], *_grown(shape, n)), u=updates)
        return one("ScatterElements", x, f'axis={axis}, reduction="{reduction}"')

    def window(self, shape: list[int], sides: Sequence[int]) -> tuple[list[int], str]:
        side, stride, pads = self.pick(sides), self.pick((1, 1, 2, 2, 3)), self.below(2)
        kernel = [min(side if self.below(6) else 1, extent) for extent in shape[2:]]
        return (
            kernel,
            f"kernel_shape={kernel}, strides={[stride] * len(kernel)}, pads={[k // 2 * pads for k in kernel] * 2}",
        )

    def pool(self) -> Case:
        name, shape = self.pick(("MaxPool", "AveragePool")), self.image(self.pick((1, 2, 2, 2, 2, 3)))
        text = self.window(shape, (2, 3, 3, 4, 5, 7, 9, 17) if len(shape) < 5 else (2, 3, 5))[1]
        kinds = (*FLOATS, np.uint8) if name == "MaxPool" else FLOATS
        return one(name, self.tensor(shape, kinds), text + f", count_include_pad={self.below(2)}" * (name[0] == "A"))

    def conv(self) -> Case:
        shape = self.image(self.pick((1, 2, 2, 2, 3)), 30_000)
        kernel, text = self.window(shape, (1, 2, 3, 3, 5, 7) if len(shape) < 5 else (1, 3))
        name, groups = self.pick(("Conv", "Conv", "ConvTranspose")), self.pick((1, 1, shape[1]))
        outputs = self.pick((1, 2, 3, 8, 20) if groups == 1 else (1, 1, 2))
        filters = (outputs * groups, shape[1] // groups) if name == "Conv" else (shape[1], outputs)
        return one(name, self.tensor(shape, [np.float32]), f"{text}, group={groups}", w=weights(*filters, *kernel))

    def resize(self) -> Case:
        shape, mode = self.image(2, 50_000), self.pick(("nearest", "linear", "linear", "cubic"))
        scale = self.pick((0.3, 0.5, 0.75, 1.25, 2, 2, 3, 4)[3 * (mode == "cubic") :])  # the peer refuses those
        by, is_last = [1, 1, scale, scale], mode != "cubic" and shape[1] > 1 and not self.below(3)
        shape, by = ([values[i] for i in ((0, 2, 3, 1) if is_last else range(4))] for values in (shape, by))
        x = self.tensor(shape, (np.float32, np.float32, np.uint8 if mode == "nearest" else np.float32))
        return one("Resize", x, f'mode="{mode}"', roi=None, by=floats(*by))

    def matmul(self) -> Case:
        rows, inner, columns = (self.pick(SIDES) for _ in range(3))
        batch, kind = (
            max(100_000 // ((rows + columns) * inner + rows * columns), 1),
            self.pick(NUMBERS[:5] + NUMBERS[6:8]),
        )
        if self.below(2):
            return one("MatMul", self.tensor([batch, rows, inner], [kind]), w=of_kind(kind, inner, columns))
        return one(
            "MatMul", self.tensor([batch, rows, inner], [kind], z=lambda n: of_kind(kind, batch * n, inner, columns))
        )

    def selection(self) -> Case:
        name = self.pick(("Unique", "Compress", "NonZero", "Trilu", "OneHot", "Hardmax"))
        shape = self.shape((2, 2, 3, 4), 20_000 if name in ("Unique", "OneHot") else 150_000)
        axis = self.below(len(shape))
        if name == "Unique":
            return one(name, self.tensor(shape, (np.int64, np.float32, np.int8)), f"axis={axis}" * self.below(2))
        if name == "Compress":
            return one(name, self.tensor(shape, ANY, c=lambda _: normal(shape[axis]) > -0.5), f"axis={axis}")
        if name == "OneHot":
            depth = self.pick((2, 5, 10, 21))
            indices: Inputs = lambda n: {"x": whole(depth, *_grown(shape, n))}  # noqa: E731
            return one(name, indices, f"axis={axis + 1}", depth=[depth], values=floats(0, 1))
        return one(name, self.tensor(shape, FLOATS if name == "Hardmax" else ANY), f"axis={axis}" * (name == "Hardmax"))


FAMILIES = (
    *(Draw.unary, Draw.cast, Draw.norm, Draw.slice, Draw.repeat, Draw.concat, Draw.scatter, Draw.resize, Draw.matmul),
    *(Draw.conv, Draw.selection),
    *(Draw.binary, Draw.reduction, Draw.along_axis, Draw.transpose, Draw.pad, Draw.gather, Draw.pool) * 2,
)


def _grown(shape: list[int], factor: int) -> list[int]:
    return [shape[0] * factor, *shape[1:]]


def case(seed: int) -> Case:
    """The bound is wide, since ONNX Runtime adds long rows of float32 and float16 in order."""
    draw = Draw(seed)
    made: Case = draw.pick(FAMILIES)(draw)
    return replace(made, name=f"{made.name}-{seed}", bound=1e-2)


def describe(made: Case) -> str:
    inputs = (f"{array.dtype}{list(array.shape)}" for array in made.inputs(1).values())
    constants = (f"{k}={np.asarray(v).tolist() if np.size(v) < 13 else np.shape(v)}" for k, v in made.constants.items())
    return " ".join([*inputs, made.nodes.partition("= ")[2], *constants]).replace(", ", ",")
