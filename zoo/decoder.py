"""Large models with seeded weights, in float16 or 4 bits, that take a moment to make.

Every weight is a stretch of one file of noise. No two start at the same byte, so each gets its own device memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from zoo.conversions import MICROSOFT
from zoo.models import Array

BLOCK = 32
NOISE_FILE = "noise.bin"
SPACING = 256  # bytes from the start of one weight to that of the next
MOST_WEIGHTS = 1024


@dataclass(frozen=True)
class Decoder:
    """The defaults are the sizes of Llama 2 7B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    heads: int = 32
    vocabulary: int = 32000


class Noise:
    """Holds float16 weights that keep a row of `width` at its size, and the levels and scales of 4-bit ones."""

    def __init__(self, folder: Path, width: int, largest: int) -> None:
        random, count = np.random.default_rng(0), largest + MOST_WEIGHTS * SPACING
        spread = math.sqrt(3 / width)
        # Repeating a stretch of prime length is quick, and still gives every row other numbers.
        parts = {
            "weights": (random.uniform(-spread, spread, 1_000_003).astype(np.float16), count),
            "scales": (random.uniform(-spread / 4, spread / 4, 100_003).astype(np.float16), count // BLOCK),
            "levels": (random.integers(0, 256, 1_000_003, np.uint8), count // 2),
        }
        self.folder, self.starts = folder, {}
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / NOISE_FILE, "wb") as file:
            for part, (stretch, length) in parts.items():
                self.starts[part] = file.tell()
                for done in range(0, total := length + MOST_WEIGHTS * SPACING, stretch.size):
                    file.write(stretch[: total - done].data)
                file.write(bytes(-file.tell() % SPACING))


class Builder:
    def __init__(self, noise: Noise, packed: bool) -> None:
        self.noise, self.packed = noise, packed
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: dict[str, Array] = {}
        self.outputs: list[str] = []
        self.product_bytes = 0  # of the weights that a run reads in full
        self.random = np.random.default_rng(1)

    def add(self, op: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        names = [f"{op}_{len(self.nodes)}{'_' * index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        self.outputs += names[1:]
        return names[0]

    def constant(self, array: Array) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def input(self, array: Array) -> str:
        name = f"input_{len(self.inputs)}"
        self.inputs[name] = array
        return name

    def normal(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32).astype(np.float16)

    def weight(self, part: str, *shape: int) -> str:
        number, element = len(self.constants), TensorProto.UINT8 if part == "levels" else TensorProto.FLOAT16
        tensor = TensorProto(name=f"{part}_{number}", data_type=element, dims=shape, data_location=TensorProto.EXTERNAL)
        offset, length = self.noise.starts[part] + number * SPACING, math.prod(shape) * (1 if part == "levels" else 2)
        for key, value in (("location", NOISE_FILE), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        self.constants.append(tensor)
        return tensor.name

    def linear(self, x: str, depth: int, columns: int) -> str:
        if not self.packed:
            self.product_bytes += 2 * depth * columns
            return self.add("MatMul", x, self.weight("weights", depth, columns))
        blocks = depth // BLOCK
        self.product_bytes += columns * blocks * (BLOCK // 2 + 2)
        weights = self.weight("levels", columns, blocks, BLOCK // 2), self.weight("scales", columns * blocks)
        return self.add("MatMulNBits", x, *weights, domain=MICROSOFT, K=depth, N=columns, bits=4, block_size=BLOCK)

    def norm(self, x: str, width: int) -> str:
        return self.add("RMSNormalization", x, self.constant(1 + self.normal(width) / 8))

    def save(self, name: str, result: str, open_ports: Sequence[onnx.ValueInfoProto] = ()) -> Path:
        ports = [*open_ports] + [
            helper.make_tensor_value_info(port, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for port, array in self.inputs.items()
        ]
        outputs = [helper.make_tensor_value_info(port, TensorProto.FLOAT16, None) for port in (result, *self.outputs)]
        graph = helper.make_graph(self.nodes, name, ports, outputs, self.constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
        path = self.noise.folder / f"{name}.onnx"
        path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())
        return path


def linear_chain(b: Builder, rows: int, width: int, hidden: int, count: int) -> str:
    """Products that take turns to widen and narrow. Together their weights are too large to stay in a cache."""
    x = b.input(b.normal(rows, width) / 8)
    for _ in range(count // 2):
        x = b.linear(b.linear(x, width, hidden), hidden, width)
    return x


@dataclass(frozen=True)
class ChatShape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    normalizes_heads: bool = False


LLAMA_1B = ChatShape(16, 2048, 8192, 32, 8, 64, 128256)
LLAMA_8B = ChatShape(32, 4096, 14336, 32, 8, 128, 128256)
QWEN_600M = ChatShape(28, 1024, 3072, 16, 8, 128, 151936, normalizes_heads=True)


def chat_model(folder: Path, shape: ChatShape, packed: bool, context: int = 4096) -> tuple[Path, int]:
    """A graph as onnxruntime-genai's builder writes it for CUDA, and the bytes of weights that a token reads."""
    b = Builder(Noise(folder, shape.width, shape.width * max(shape.vocabulary, 2 * shape.hidden)), packed)
    width, size = shape.width, shape.head_size
    cache: list[int | str] = ["batch", shape.kv_heads, "past", "head_size"]
    ports = [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])]
    ports.append(helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]))
    one = b.constant(np.array([1]))
    last = b.add("Sub", b.add("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = b.add("Gather", b.add("Shape", "attention_mask"), b.constant(np.array(1)))
    lengths = [b.add("Cast", length, to=TensorProto.INT32) for length in (last, total)]
    angles = np.arange(context)[:, None] * 1e4 ** (-np.arange(0, size, 2) / size)
    rotation = [b.constant(wave(angles).astype(np.float16)) for wave in (np.cos, np.sin)]

    def gain(count: int) -> str:
        return b.constant(1 + b.normal(count) / 8)

    def add_and_norm(x: str, update: str) -> tuple[str, str]:
        normalized = b.add("SkipSimplifiedLayerNormalization", x, update, gain(width), domain=MICROSOFT, epsilon=1e-6)
        b.nodes[-1].output.extend(["", "", f"{normalized}_sum"])
        return f"{normalized}_sum", normalized

    x = b.add("Gather", b.weight("weights", shape.vocabulary, width), "input_ids")
    h, presents = b.norm(x, width), []
    for layer in range(shape.layers):
        pasts = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value")]
        presents += [f"present.{layer}.{kind}" for kind in ("key", "value")]
        ports += [helper.make_tensor_value_info(name, TensorProto.FLOAT16, cache) for name in pasts]
        norms = [""] * 5 + [gain(size), gain(size)] if shape.normalizes_heads else []
        qkv = b.linear(h, width, (shape.heads + 2 * shape.kv_heads) * size)
        heads = {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads, "do_rotary": 1}
        h = b.add("GroupQueryAttention", qkv, "", "", *pasts, *lengths, *rotation, *norms, domain=MICROSOFT, **heads)
        b.nodes[-1].output.extend(presents[-2:])
        x, h = add_and_norm(x, b.linear(h, shape.heads * size, width))
        gate, up = b.linear(h, width, shape.hidden), b.linear(h, width, shape.hidden)
        h = b.add("Mul", b.add("Mul", gate, b.add("Sigmoid", gate)), up)
        x, h = add_and_norm(x, b.linear(h, shape.hidden, width))
    b.linear(h, width, shape.vocabulary)
    b.nodes[-1].output[0], b.outputs = "logits", presents
    return b.save("model", "logits", ports), b.product_bytes


def decoder(b: Builder, sizes: Decoder, tokens: int, past: int) -> str:
    """The logits of the last of `tokens`, after `past` others whose keys and values are inputs."""
    width, depth, total = sizes.width, sizes.width // sizes.heads, past + tokens
    angles = np.arange(total)[:, None] * 1e4 ** (-np.arange(0, depth, 2) / depth)
    rotation = [b.constant(wave(angles).astype(np.float16)) for wave in (np.cos, np.sin)]
    lengths = b.constant(np.array([total - 1], np.int32)), b.constant(np.array(total, np.int32))
    ids = b.input(b.random.integers(0, sizes.vocabulary, (1, tokens)))
    x = b.norm(b.add("Gather", b.weight("weights", sizes.vocabulary, width), ids), width)
    heads = {"num_heads": sizes.heads, "kv_num_heads": sizes.heads, "do_rotary": 1}
    for _ in range(sizes.layers):
        h = b.norm(x, width)
        projections = [b.linear(h, width, width) for _ in "qkv"]
        cache = [b.input(b.normal(1, sizes.heads, past, depth)) if past else "" for _ in "kv"]
        h = b.add(
            "GroupQueryAttention", *projections, *cache, *lengths, *rotation, outputs=3, domain=MICROSOFT, **heads
        )
        x = b.add("Add", x, b.linear(h, width, width))
        h = b.norm(x, width)
        gate, up = b.linear(h, width, sizes.hidden), b.linear(h, width, sizes.hidden)
        h = b.add("Mul", b.add("Mul", gate, b.add("Sigmoid", gate)), up)
        x = b.add("Add", x, b.linear(h, sizes.hidden, width))
    last = b.add("Slice", x, *(b.constant(np.array([value])) for value in (tokens - 1, tokens, 1)))
    return b.linear(b.norm(last, width), width, sizes.vocabulary)
