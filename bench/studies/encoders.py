"""Profiles one transformer layer at many seeded sizes, and lists the kernels that lie far below their neighbours."""

import json
import math
import random
import statistics
import tempfile
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tercel
from bench.architectures.rank import kind_of
from bench.architectures.runtimes import open_session
from bench.cases import Arrays
from bench.report.table import aligned
from bench.tercel_contender import settled, shapes_of
from bench.timing import Call, Contender, Result
from zoo.decoder import Builder, Noise

MOST_WIDTH, MOST_HIDDEN = 1536, 4096
LONG_MICROSECONDS = 20  # a shorter kernel is bound by its launch and its first wave
CLIFF_SHARE = 0.5  # of the median share of the roofline that kernels of one kind reach
SLOWER = 1.1


@dataclass(frozen=True)
class Encoder:
    batch: int
    tokens: int
    heads: int
    head: int
    hidden: int
    patch: int  # the side of an image's patches, or 0 if the input is tokens

    @property
    def width(self) -> int:
        return self.heads * self.head

    @property
    def name(self) -> str:
        return f"{self.batch}x{self.tokens}x{self.heads}x{self.head}-{self.hidden}" + f"-p{self.patch}" * (
            self.patch > 0
        )


def draw(seed: int) -> Encoder:
    rng = random.Random(seed)

    def size(low: float, high: float) -> int:
        return round(low * math.pow(high / low, rng.random()))

    head, patch = rng.choice([32, 48, 64, 64, 64, 72, 80, 128]), rng.choice([0, 0, 8, 14, 16, 16])
    heads = max(size(192, MOST_WIDTH) // head, 2)
    tokens = size(7, 25) ** 2 + 1 if patch else size(50, 2500)
    hidden = min(heads * head * rng.choice([2, 3, 4, 4]), MOST_HIDDEN)
    return Encoder(max(size(2000, 60000) // tokens, 1), tokens, heads, head, hidden, patch)


def write(noise: Noise, sizes: Encoder) -> tuple[Path, Arrays]:
    b, width = Builder(noise, False), sizes.width

    def shaped(x: str, *shape: int) -> str:
        return b.add("Reshape", x, b.constant(np.array(shape)))

    def linear(x: str, depth: int, columns: int) -> str:
        return b.add("Add", b.linear(x, depth, columns), b.constant(b.normal(columns) / 8))

    def norm(x: str) -> str:
        return b.add("LayerNormalization", x, b.constant(1 + b.normal(width) / 8), b.constant(b.normal(width) / 8))

    def batch_of(*shape: int) -> str:
        return b.input(np.repeat(b.normal(1, *shape), sizes.batch, axis=0))

    if patch := sizes.patch:
        side = math.isqrt(sizes.tokens) * patch
        weights = b.weight("weights", width, 3, patch, patch), b.constant(b.normal(width) / 8)
        x = shaped(b.add("Conv", batch_of(3, side, side), *weights, strides=[patch] * 2), 0, 0, -1)
        first = b.add("Expand", b.constant(b.normal(1, 1, width)), b.constant(np.array([sizes.batch, 1, 1])))
        x = b.add("Concat", first, b.add("Transpose", x, perm=[0, 2, 1]), axis=1)
        x = b.add("Add", x, b.constant(b.normal(1, sizes.tokens, width) / 8))
    else:
        x = batch_of(sizes.tokens, width)
    normed = norm(x)
    heads = [shaped(linear(normed, width, width), 0, 0, sizes.heads, -1) for _ in "qkv"]
    mixed = b.add("Attention", *(b.add("Transpose", part, perm=[0, 2, 1, 3]) for part in heads))
    x = b.add("Add", x, linear(shaped(b.add("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, -1), width, width))
    x = b.add("Add", x, linear(b.add("Gelu", linear(norm(x), width, sizes.hidden)), sizes.hidden, width))
    return b.save(sizes.name, norm(x)), b.inputs


def _measure(settings: Namespace, folder: Path) -> Result:
    """Every session is compiled before the first is timed."""
    noise = Noise(folder, 512, MOST_WIDTH * MOST_HIDDEN)

    def ready(sizes: Encoder) -> tuple[tercel.IOBinding, Call]:
        model, inputs = write(noise, sizes)
        return settled(open_session(settings, model, shapes=shapes_of(inputs)), inputs, settings.provider)

    chosen, results = [draw(seed) for seed in range(settings.seed, settings.seed + settings.count)], {}
    with ThreadPoolExecutor() as pool:
        prepared = list(pool.map(ready, chosen))
    for sizes, (binding, call) in zip(chosen, prepared, strict=True):
        time = Contender([call]).microseconds(settings.seconds)
        kernels = [kernel for segment in binding.report("profile")["segments"] for kernel in segment["kernels"]]
        results[sizes.name] = {"microseconds": time, "kernels": kernels}
    return results


def cliffs(results: Result) -> list[list[str]]:
    """The long kernels that reach under half as much of their roofline as is usual for their kind."""
    kinds = defaultdict(list)
    for name, result in results.items():
        for kernel in result["kernels"]:
            if kernel["microseconds"] >= LONG_MICROSECONDS and "roofline_share" in kernel:
                kinds[kind_of(kernel)].append((name, kernel))
    lines = []
    for members in kinds.values():
        usual = statistics.median(kernel["roofline_share"] for _, kernel in members)
        lines += [
            [name, kernel["name"], f"{kernel['microseconds']:.0f}", f"{kernel['roofline_share']:.0%}", f"{usual:.0%}"]
            for name, kernel in members
            if kernel["roofline_share"] < CLIFF_SHARE * usual
        ]
    return lines


def run(settings: Namespace) -> bool:
    """True if there is no cliff, and no layer is slower than it was."""
    with tempfile.TemporaryDirectory() as folder:
        results = _measure(settings, Path(folder))
    if settings.json:
        settings.json.write_text(json.dumps(results))
    before = json.loads(settings.against.read_text()) if settings.against else {}
    ratios = {name: results[name]["microseconds"] / before[name]["microseconds"] for name in before if name in results}
    grid = [["batch x tokens x heads x head", "us", "of before"]]
    for name, result in results.items():
        grid.append([name, f"{result['microseconds']:.0f}", f"{ratios[name]:.2f}" if name in ratios else ""])
    print(aligned(grid))
    if ratios:
        mean, worst = statistics.geometric_mean(ratios.values()), max(ratios.values())
        print(f"{mean:.3f} of the time before, and at worst {worst:.2f}")
    found = cliffs(results)
    print(aligned([["layer", "kernel", "us", "of roofline", "usual"], *found]) if found else "no kernel lies far off")
    return not found and max(ratios.values(), default=0) <= SLOWER
