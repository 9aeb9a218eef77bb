"""The kernel for a few queries on a KV cache in place, with its prologues, against the CPU on separate caches."""

import sys
from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.runtime.test_shared_buffers import RANDOM, check_steps, normal, steps_of
from tests.support.harness import BUILD, ROOT, gpu_backends, needs_gpu, run, slow, succeeded, tercel_json
from tests.support.wgpu import needs_wgpu, on_wgpu

MODEL = """({half}[{batch},1,{width}] qkv, {element}[{cache}] a, {element}[{cache}] b,
    int32[{batch}] last, int64[n] mask,
    {half}[{room},{angles}] cos, {half}[{room},{angles}] sin, {half}[{size}] gain, {half}[{heads}] sink,
    float[{kv_heads},1,{size}] scales)
    => ({half}[] y, {element}[] next_a, {element}[] next_b) {{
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
    half: str = "float16"  # of the other tensors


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
    "bfloat16": Layer(8, 2, 64, (300, 21), element="bfloat16", half="bfloat16"),
    "float32": Layer(4, 2, 32, (600, 21), element="float", half="float"),
    "float32_wide": Layer(10, 1, 64, (70,), element="float", half="float"),
    "float32_int8": Layer(4, 2, 48, (90,), QUANTIZED + "8", SCALED, element="int8", half="float"),
    "int8": Layer(4, 2, 128, (300, 20), QUANTIZED + "8", SCALED, element="int8"),
    "int4": Layer(4, 2, 64, (1100,), QUANTIZED + "4", SCALED, element="uint8"),
    "float8": Layer(4, 2, 64, (50, 270), QUANTIZED + "8", SCALED, element="float8e4m3fn"),
}

CUDA_LAYERS = [name for name, layer in LAYERS.items() if layer.half != "float"]
NARROW_LAYERS = [name for name, layer in LAYERS.items() if layer.size <= 128]  # which Vulkan and WebGPU decode
PLAIN_LAYERS = [name for name in NARROW_LAYERS if name != "bfloat16"]  # without cooperative matrices
SMALL_LAYERS = ["norms", "batch", "long", "int4", "float32"]  # which fit WebGPU's default limits

SCALE_BITS = {"int8": 6, "uint8": 2}


def dtype_of(name):
    return helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name.upper()))


def cache_of(layer, shape):
    element = dtype_of(layer.element)
    if layer.element in SCALE_BITS:
        return RANDOM.integers(0, 256, shape).astype(element)
    is_held = np.arange(shape[2])[:, None] < np.reshape(layer.held, (-1, 1, 1, 1))
    return np.where(is_held, normal(*shape), np.nan).astype(element)


def check_layer(name, provider, **options):
    """Unused rows hold NaN, and the second token meets the row that the first has left."""
    layer = LAYERS[name]
    half = dtype_of(layer.half)
    batch, room = len(layer.held), max(layer.held) + 30
    shape = batch, layer.kv_heads, room, layer.size // (2 if layer.element == "uint8" else 1)
    angles = int(layer.size * layer.rotated) // 2
    width = (layer.heads + 2 * layer.kv_heads) * layer.size
    sizes = {"batch": batch, "room": room, "width": width, "angles": angles, "cache": ",".join(map(str, shape))}
    held = np.int32(layer.held)
    caches = {cache: cache_of(layer, shape) for cache in "ab"}
    phases = normal(room, angles)
    feed = {"cos": np.cos(phases).astype(half), "sin": np.sin(phases).astype(half), "mask": np.ones(room - 3, np.int64)}
    feed |= {"gain": (1 + normal(layer.size) / 8).astype(half), "sink": normal(layer.heads, dtype=half)}
    feed["scales"] = np.exp2(np.round(normal(layer.kv_heads, 1, layer.size) / 2) - SCALE_BITS.get(layer.element, 0))
    feeds = [feed | {"qkv": normal(batch, 1, width, dtype=half), "last": held + step} for step in range(2)]
    coarseness = {"float": 1 / 256, "float16": 1, "bfloat16": 8}[layer.half]
    binding = check_steps(MODEL.format(**layer._asdict(), **sizes), caches, feeds, provider, options, coarseness)
    names = [kernel["name"] for segment in binding.report("plan")["segments"] for kernel in segment["kernels"]]
    assert names[-1].startswith("attention_decoding"), names
    assert ("scatter" in steps_of(binding)) == (layer.element != layer.half), names
    if layer.element != layer.half:  # there is no dequantised copy
        assert binding.report("plan")["arena_bytes"] < caches["a"].nbytes / 2


@needs_gpu(gpu_backends())
@pytest.mark.parametrize("target", ["", "sm_86"])
def test_on_a_card(target):
    for name in CUDA_LAYERS:
        check_layer(name, "cuda", **({"target": target} if target else {}))


def has_nv2():
    providers = tercel_json("devices")["providers"] if gpu_backends() else []
    return any(device["target"] == "nv2" for provider in providers for device in provider["devices"][:1])


@needs_gpu(has_nv2())
@pytest.mark.parametrize("target", ["plain", "khr", "nv2"])
def test_on_a_card_through_vulkan(target):
    for name in PLAIN_LAYERS if target == "plain" else NARROW_LAYERS:
        check_layer(name, "vulkan", target=target)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        *((target, ["norms", "batch"]) for target in ("sm_90a", "khr_32", "best_32", "plain_8")),
        *(slow(target, CUDA_LAYERS) for target in ("sm_90a", "sm_86", "sm_120")),
        *(slow(target, NARROW_LAYERS) for target in ("khr_32", "khr_64", "best_32")),
        *(slow(target, PLAIN_LAYERS) for target in ("plain_1", "plain_16", "plain_32")),
    ],
)
def test_in_the_interpreter(target, names, monkeypatch):
    monkeypatch.setenv("TERCEL_LIBRARY", str(BUILD / "libtercel-checked.so"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT}")
    code = f"import {__name__} as t\nfor name in {names}: t.check_layer(name, 'interpreter', target={target!r})"
    succeeded(run(sys.executable, "-c", code))


@needs_wgpu
@pytest.mark.parametrize("limits", ["default", "subgroups=1"])
def test_on_webgpu(limits):
    """The longer caches take a second launch for the merge."""
    code = f"import {__name__} as t\nfor name in t.SMALL_LAYERS: t.check_layer(name, 'webgpu', limits={limits!r})"
    succeeded(on_wgpu("-c", code, program=sys.executable))
