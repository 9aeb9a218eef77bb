"""Turns a row into files: a model, its inputs and the expected outputs."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.rows import AttentionRow, MemoryRow, ModelRow, OperatorRow, ProductRow
from zoo.models import Array, make_inputs
from zoo.reference import Reference

Arrays = dict[str, Array]
Operator = tuple[onnx.NodeProto, Arrays, Arrays, Array]  # a node, its inputs and constants, and what it should give
CHECKED_ROWS = 512


@dataclass(frozen=True)
class Case:
    """An expected output that is smaller than the real one stands for its last elements along each axis."""

    model: Path
    folder: Path

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs.npz"

    @property
    def expected(self) -> Path:
        return self.folder / "expected.npz"

    @property
    def weights(self) -> str:
        note = self.model.parent / "weights.txt"
        return note.read_text().strip() if note.exists() else "seeded"

    def is_written(self) -> bool:
        return self.expected.exists() and self.expected.stat().st_mtime >= self.model.stat().st_mtime

    def write(self, inputs: Arrays, expected: Arrays) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        np.savez(self.inputs, allow_pickle=False, **inputs)
        np.savez(self.folder / "draft.npz", allow_pickle=False, **expected)
        (self.folder / "draft.npz").replace(self.expected)


def model_case(row: ModelRow, model: Path) -> Case:
    case = Case(model, model.parent / f"row-{row.name}")
    if not case.is_written():
        inputs = make_inputs(row.model.inputs, row.sizes)
        case.write(inputs, Reference(model).run(inputs))
    return case


def _noise(random: np.random.Generator, *shape: int, scale: float = 1) -> Array:
    return (random.standard_normal(shape, np.float32) * scale).astype(np.float16)


def _product(row: ProductRow, random: np.random.Generator) -> Operator:
    left, right = _noise(random, row.m, row.k), _noise(random, row.k, row.n, scale=1 / math.sqrt(row.k))
    product = left.astype(np.float32) @ right.astype(np.float32)
    if not row.linear:
        return helper.make_node("MatMul", ["a", "b"], ["y"]), {"a": left, "b": right}, {}, product
    constants = {"weight": right.T, "bias": _noise(random, row.n)}
    node = helper.make_node("Gemm", ["x", *constants], ["y"], transB=1)
    return node, {"x": left}, constants, product + constants["bias"]


def _attention(row: AttentionRow, random: np.random.Generator) -> Operator:
    inputs = {name: _noise(random, row.batch, row.heads, row.tokens, row.depth) for name in "qkv"}
    query, key, value = (array[-2:, -2:].astype(np.float32) for array in inputs.values())  # all heads would take long
    weights = np.exp(query @ key.swapaxes(2, 3) / math.sqrt(row.depth))
    weights = np.tril(weights) if row.causal else weights
    node = helper.make_node("Attention", list(inputs), ["y"], is_causal=int(row.causal))
    return node, inputs, {}, weights @ value / weights.sum(3, keepdims=True)


def _memory(row: MemoryRow, random: np.random.Generator) -> Operator:
    x = _noise(random, row.height, row.width).astype(np.float16 if row.precision == "fp16" else np.float32, copy=False)
    tail = x[-CHECKED_ROWS:].astype(np.float64)
    match row.operator:
        case "copy":
            return helper.make_node("Identity", ["x"], ["y"]), {"x": x}, {}, tail
        case "gather":
            rows = random.permutation(row.height)[: row.taken]
            return helper.make_node("Gather", ["x", "rows"], ["y"]), {"x": x, "rows": rows}, {}, x[rows[-CHECKED_ROWS:]]
        case "transpose":
            return helper.make_node("Transpose", ["x"], ["y"]), {"x": x}, {}, x.T[-CHECKED_ROWS:]
        case "softmax":
            return helper.make_node("Softmax", ["x"], ["y"]), {"x": x}, {}, np.exp(tail) / np.exp(tail).sum(1)[:, None]
        case "layernorm":
            constants = {name: _noise(random, row.width).astype(x.dtype) for name in ("scale", "bias")}
            normal = (tail - tail.mean(1)[:, None]) / np.sqrt(tail.var(1)[:, None] + 1e-5)
            node = helper.make_node("LayerNormalization", ["x", *constants], ["y"])
            return node, {"x": x}, constants, normal * constants["scale"] + constants["bias"]


def _operator(row: OperatorRow, random: np.random.Generator) -> Operator:
    if isinstance(row, MemoryRow):
        return _memory(row, random)
    return _product(row, random) if isinstance(row, ProductRow) else _attention(row, random)


def operator_case(row: OperatorRow, root: Path) -> Case:
    case = Case(root / row.name / "model.onnx", root / row.name)
    if case.is_written():
        return case
    node, inputs, constants, expected = _operator(row, np.random.default_rng(0))
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in inputs.items()}
    graph = helper.make_graph(
        [node],
        row.name,
        [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in inputs.items()],
        [helper.make_tensor_value_info("y", types[node.input[0]], [None] * expected.ndim)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    case.folder.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10), case.model)
    case.write(inputs, {"y": expected})
    return case
