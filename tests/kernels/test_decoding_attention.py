"""The kernel for a few queries on a KV cache in place, with its prologues, against the CPU on separate caches."""

import sys
from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.runtime.test_shared_buffers import RANDOM, check_steps, normal, steps_of
from tests.support.harness import BUILD, ROOT, gpu_backends, needs_gpu, run, slow, succeeded, tercel_json

HALF = np.float16
MODEL = """(float16[{batch},1,{width}] qkv, {element}[{cache}] a, {element}[{cache}] b,
    int32[{batch}] last, int64[n] mask,
    float16[{room},{angles}] cos, float16[{room},{angles}] sin, float16[{size}] gain, float16[{heads}] sink,
    float[{kv_heads},1,{size}] scales)
    => (float16[] y, {element}[] next_a, {element}[] next_b) {{
    keys = Size(mask) total = Cast<to=6>(keys)
    y, next_a, next_b = com.microsoft.GroupQueryAttention<num_heads={heads}, kv_num_heads={kv_heads} {attributes}>
        (qkv, "", "", a, b, last, total, {optional})
}}"""
ROTATED = 'cos, sin, "", "", "", "", ""'
QUANTIZED = ', k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL", kv_cache_bit_width='
SCALED = '"", "", "", "", "", scales, scales'


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    held: tuple[int, ...]  # by each sequence
    attributes: str = ", do_rotary=1"
    optional: str = ROTATED + ", gain, gain"
    rotated: float = 1  # the share of a head's columns
    element: str = "float16"  # of the cache


LAYERS = {
    "norms": Layer(4, 2, 32, (15,)),
    "batch": Layer(6, 2, 64, (0, 31, 200), optional=ROTATED),
    "long": Layer(2, 1, 16, (4300,)),
    "refills": Layer(1, 1, 16, (3300,)),
    "odd": Layer(14, 2, 80, (40,), ", do_rotary=1, rotary_interleaved=1"),
    "partial": Layer(2, 2, 96, (17, 3), rotated=0.5),
    "wide": Layer(16, 1, 256, (70,), ", do_rotary=1, softcap=2.0"),
    "window": Layer(12, 1, 128, (300, 2), ", local_window_size=37", '"", "", "", "", sink'),
    "many": Layer(40, 20, 16, (5, 600, 0, 9, 1, 2, 64, 7)),
    "some": Layer(9, 9, 32, (130, 47, 3)),
    "int8": Layer(4, 2, 128, (300, 20), QUANTIZED + "8", SCALED, element="int8"),
    "int4": Layer(4, 2, 64, (1100,), QUANTIZED + "4", SCALED, element="uint8"),
    "float8": Layer(4, 2, 64, (50, 270), QUANTIZED + "8", SCALED, element="float8e4m3fn"),
}

NARROW_LAYERS = [name for name, layer in LAYERS.items() if layer.size <= 128]  # which Vulkan decodes

SCALE_BITS = {"int8": 6, "uint8": 2}


def cache_of(layer, shape):
    element = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, layer.element.upper()))
    if layer.element in SCALE_BITS:
        return RANDOM.integers(0, 256, shape).astype(element)
    is_held = np.arange(shape[2])[:, None] < np.reshape(layer.held, (-1, 1, 1, 1))
    return np.where(is_held, normal(*shape), np.nan).astype(element)


def check_layer(name, provider, **options):
    """Unused rows hold NaN, and the second token meets the row that the first has left."""
    layer = LAYERS[name]
    batch, room = len(layer.held), max(layer.held) + 30
    shape = batch, layer.kv_heads, room, layer.size // (2 if layer.element == "uint8" else 1)
    angles = int(layer.size * layer.rotated) // 2
    width = (layer.heads + 2 * layer.kv_heads) * layer.size
    sizes = {"batch": batch, "room": room, "width": width, "angles": angles, "cache": ",".join(map(str, shape))}
    held = np.int32(layer.held)
    caches = {cache: cache_of(layer, shape) for cache in "ab"}
    phases = normal(room, angles)
    feed = {"cos": np.cos(phases).astype(HALF), "sin": np.sin(phases).astype(HALF), "mask": np.ones(room - 3, np.int64)}
    feed |= {"gain": 1 + normal(layer.size, dtype=HALF) / 8, "sink": normal(layer.heads, dtype=HALF)}
    feed["scales"] = np.exp2(np.round(normal(layer.kv_heads, 1, layer.size) / 2) - SCALE_BITS.get(layer.element, 0))
    feeds = [feed | {"qkv": normal(batch, 1, width, dtype=HALF), "last": held + step} for step in range(2)]
    binding = check_steps(MODEL.format(**layer._asdict(), **sizes), caches, feeds, provider, options)
    names = [kernel["name"] for segment in binding.report("plan")["segments"] for kernel in segment["kernels"]]
    assert names[-1].startswith("attention_decoding"), names
    assert ("scatter" in steps_of(binding)) == (layer.element != "float16"), names
    if layer.element != "float16":  # there is no dequantised copy
        assert binding.report("plan")["arena_bytes"] < caches["a"].nbytes / 2


@needs_gpu(gpu_backends())
@pytest.mark.parametrize("target", ["", "sm_86"])
def test_on_a_card(target):
    for name in LAYERS:
        check_layer(name, "cuda", **({"target": target} if target else {}))


def has_nv2():
    providers = tercel_json("devices")["providers"] if gpu_backends() else []
    return any(device["target"] == "nv2" for provider in providers for device in provider["devices"][:1])


@needs_gpu(has_nv2())
@pytest.mark.parametrize("target", ["khr", "nv2"])
def test_on_a_card_through_vulkan(target):
    for name in NARROW_LAYERS:
        check_layer(name, "vulkan", target=target)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        *((target, ["norms", "batch"]) for target in ("sm_90a", "khr_32", "best_32")),
        *(slow(target, list(LAYERS)) for target in ("sm_90a", "sm_86", "sm_120")),
        *(slow(target, NARROW_LAYERS) for target in ("khr_32", "best_32")),
    ],
)
def test_in_the_interpreter(target, names, monkeypatch):
    monkeypatch.setenv("TERCEL_LIBRARY", str(BUILD / "libtercel-checked.so"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT}")
    code = f"import {__name__} as t\nfor name in {names}: t.check_layer(name, 'interpreter', target={target!r})"
    succeeded(run(sys.executable, "-c", code))
