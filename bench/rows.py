"""The rows of the benchmark: models at fixed sizes, a generation, and single operators."""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from typing import ClassVar, Literal

from zoo.models import MODELS, Model, Sizes


@dataclass(frozen=True)
class ModelRow:
    name: str
    model: Model
    sizes: Sizes = field(default_factory=dict)
    precision: str | None = None  # None leaves it to the command line


@dataclass(frozen=True)
class GenerationRow:
    """The mean time of a token, each read back before the next."""

    name: str
    model: Model
    tokens: int = 256
    precision: ClassVar = "fp16"


@dataclass(frozen=True)
class ProductRow:
    """[m, k] x [k, n]. Linear has a constant weight and a bias; both operands of MatMul are inputs."""

    linear: bool
    m: int
    n: int
    k: int
    precision: ClassVar = "fp16"

    @property
    def name(self) -> str:
        return f"{'linear' if self.linear else 'matmul'}-{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class AttentionRow:
    depth: int
    causal: bool
    tokens: int = 4096
    batch: int = 4
    heads: int = 16
    precision: ClassVar = "fp16"

    @property
    def name(self) -> str:
        return f"attention-{self.tokens}x{self.depth}{'-causal' if self.causal else ''}"


@dataclass(frozen=True)
class MemoryRow:
    """An operator on one matrix. Gather takes `taken` different rows of it."""

    operator: Literal["copy", "gather", "transpose", "softmax", "layernorm"]
    height: int = 16384
    width: int = 4096
    taken: int = 16384
    precision: str = "fp16"

    @property
    def name(self) -> str:
        return f"{self.operator}-{f'{self.taken}-of-' if self.operator == 'gather' else ''}{self.height}x{self.width}"


OperatorRow = ProductRow | AttentionRow | MemoryRow
Row = ModelRow | GenerationRow | OperatorRow
COPY = MemoryRow("copy")


def streamed_bytes(row: Row) -> int:
    """What the row reads and writes, if memory bandwidth should be its limit; otherwise 0."""
    if isinstance(row, MemoryRow) and row.taken == row.height:
        return 2 * row.height * row.width * (2 if row.precision == "fp16" else 4)
    return 2 * (row.k * row.n + row.k + row.n) if isinstance(row, ProductRow) and row.m == 1 else 0


_ONE, _SENTENCE = {"batch": 1}, {"batch": 1, "length": 128}
_RESNET, _BERT = ModelRow("resnet50", MODELS["resnet50"], _ONE), ModelRow("bert", MODELS["bert"], _SENTENCE)
_SINGLE: list[Row] = [
    _RESNET,
    ModelRow("mobilenetv2", MODELS["mobilenetv2"], _ONE),
    ModelRow("vit", MODELS["vit"], _ONE),
    _BERT,
    ModelRow("minilm", MODELS["minilm"], _SENTENCE),
    ModelRow("whisper_encoder", MODELS["whisper_encoder"]),
    ModelRow("sam_decoder", MODELS["sam_decoder"]),
    GenerationRow("smollm2-token", MODELS["smollm2_greedy"]),
]
_BATCHED: list[Row] = [
    replace(row, name=f"{row.name}-b32", sizes={**row.sizes, "batch": 32}) for row in (_RESNET, _BERT)
]
_PRECISIONS: list[Row] = [
    replace(row, name=f"{row.name}-{precision}", precision=precision)
    for precision in ("fp32", "tf32")
    for row in (_RESNET, _BERT)
]
_OPERATORS: list[Row] = [
    COPY,
    *(MemoryRow(operator) for operator in ("gather", "transpose", "softmax", "layernorm")),
    MemoryRow("gather", 4, 65536, 1, "fp32"),
    ProductRow(True, 1, 4096, 16384),
    ProductRow(True, 4, 128, 128),
    ProductRow(True, 128, 3072, 768),
    ProductRow(True, 4096, 3072, 768),
    ProductRow(True, 4096, 4096, 4096),
    ProductRow(False, 4096, 4096, 4096),
    *(AttentionRow(depth, causal) for depth in (64, 128) for causal in (False, True)),
]
_OTHERS: list[Row] = [
    ModelRow("smollm2-step", MODELS["smollm2"], {"length": 1, "past": 255}),
    ModelRow("resnet18", MODELS["resnet18"], _ONE),
    ModelRow("vit_torchvision", MODELS["vit_torchvision"], _ONE),
    ModelRow("convnext", MODELS["convnext"], _ONE),
    ModelRow("upscaler", MODELS["upscaler"]),
    *(AttentionRow(depth, False, tokens=2304) for depth in (40, 72, 88)),
]
SECTIONS = {
    "batch1": _SINGLE,
    "batch32": _BATCHED,
    "precisions": _PRECISIONS,
    "operators": _OPERATORS,
    "others": _OTHERS,
}
ROWS = {row.name: row for rows in SECTIONS.values() for row in rows}
GROUPS = {
    **SECTIONS,
    "suite": _SINGLE + _BATCHED,
    "published": _SINGLE + _BATCHED + _PRECISIONS + _OPERATORS,
    "all": list(ROWS.values()),
}


def select(patterns: list[str]) -> list[Row]:
    """Each pattern is a group, a row, or a name with wildcards."""
    chosen = {}
    for pattern in patterns:
        matches = GROUPS.get(pattern) or [row for name, row in ROWS.items() if fnmatch(name, pattern)]
        if not matches:
            raise ValueError(f"no row matches {pattern!r}; there are {', '.join([*GROUPS, *ROWS])}")
        chosen.update({row.name: row for row in matches})
    return list(chosen.values())
