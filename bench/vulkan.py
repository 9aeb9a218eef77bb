"""python -m bench.vulkan: times single products in each Vulkan tier, by the device's clock."""

import argparse
import os
import sys
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from zoo.models import Array
from zoo.reference import ERROR_BOUNDS

ROOT = Path(__file__).parent.parent
LINEARS = [(4096, 4096, 4096), (4, 128, 128)]
WARM_UP_SECONDS = 0.5  # an idle card takes some tenths of a second to raise its clocks for Vulkan


def _linear(rows: int, weights: Array, bias: Array) -> bytes:
    """Inputs and outputs pass through no conversion, so the product is the only kernel."""
    element, depth = helper.np_dtype_to_tensor_dtype(weights.dtype), weights.shape[1]
    ports = [helper.make_tensor_value_info(name, element, size) for name, size in (("x", [rows, depth]), ("y", None))]
    constants = [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(bias, "b")]
    gemm = helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1)
    graph = helper.make_graph([gemm], "linear", ports[:1], ports[1:], constants)
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10).SerializeToString()
    )


def _speed(sides: tuple[int, ...], microseconds: float) -> str:
    return f"{microseconds:.1f} us, {2e-6 * np.prod(sides) / microseconds:.1f} TFLOP/s"


def _time(operands: list[Array], expected: Array, tier: str, precision: str) -> bool:
    import tercel

    x, weights, bias = operands
    session = tercel.InferenceSession(
        _linear(len(x), weights, bias), providers=[("vulkan", {"target": tier, "limits": "choice=0"})]
    )
    binding = session.io_binding(outputs="device")
    binding.bind_ortvalue_input("x", session.to_device(x))
    binding.bind_output("y", "vulkan")
    warm_at = time.monotonic() + WARM_UP_SECONDS
    while time.monotonic() < warm_at:
        session.run_with_iobinding(binding)
    (kernel,) = binding.report("profile")["segments"][0]["kernels"]
    error = float(np.linalg.norm(binding.copy_outputs_to_cpu()[0] - expected) / np.linalg.norm(expected))
    speed = _speed((len(x), *weights.shape), kernel["microseconds"])
    print(f"  {precision} {tier}: {speed}, error {error:.0e}, {kernel['name']}", flush=True)
    return error <= ERROR_BOUNDS[precision]


def _time_cublas(sides: tuple[int, int, int]) -> str:
    import torch

    if not torch.cuda.is_available():
        return "no CUDA device"
    rows, columns, depth = sides
    operands = [torch.randn(shape, device="cuda") for shape in ((rows, depth), (columns, depth), (columns,))]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        torch.nn.functional.linear(*operands)
        mark.record()
    torch.cuda.synchronize()
    return _speed(sides, 1000 * float(np.median([start.elapsed_time(end) for start, end in pairwise(marks)])))


def _time_linear(sides: tuple[int, int, int], tiers: list[str]) -> bool:
    rows, columns, depth = sides
    print(f"Linear {rows}x{columns}x{depth}, with bias")
    random = np.random.default_rng(0)
    halves = [
        (random.standard_normal(shape, np.float32) * scale).astype(np.float16)
        for shape, scale in (((rows, depth), 1), ((columns, depth), depth**-0.5), ((columns,), 1))
    ]
    singles = [half.astype(np.float32) for half in halves]
    expected = singles[0] @ singles[1].T + singles[2]
    passes = [_time(halves, expected, tier, "fp16") for tier in tiers]
    passes += [_time(singles, expected, tier, "fp32") for tier in dict.fromkeys(["plain", *tiers])]
    if find_spec("torch") and rows == depth:
        print(f"  fp32 cuBLAS: {_time_cublas(sides)}", flush=True)
    return all(passes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--library", type=Path, default=ROOT / "build/libtercel.so", help="the library to time")
    parser.add_argument("--tiers", default="plain,khr,nv2", help="which to use")
    settings = parser.parse_args()
    sys.path.insert(0, str(ROOT / "python"))
    os.environ.setdefault("TERCEL_LIBRARY", str(settings.library.absolute()))
    passes = [_time_linear(sides, settings.tiers.split(",")) for sides in LINEARS]
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
