"""python -m bench.vulkan: checks each Vulkan tier on a real GPU, and times single products on the device.

Checks run side by side, and print their totals and what fails.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from . import seeding
from .onnx_cases import cases_folder
from .subject import ERROR_BOUNDS
from .suite import Array

ROOT = Path(__file__).parent.parent
SMALL_DEVICE = "--option=limits=int64=0,float16=0,narrow=0,subgroups=0,threads=256,shared=16384,groups=7,arguments=32"
LINEARS = [(4096, 4096, 4096), (4, 128, 128)]
WARM_UP_SECONDS = 0.5  # an idle card takes some tenths of a second to raise its clocks for Vulkan
Check = tuple[str, int | None, list[object]]  # its name, the rank of its tilings, and the words of `tercel test`


@dataclass(frozen=True)
class Runner:
    tercel: Path
    deadline: float

    def call(self, *words: object, rank: int | None = None) -> str:
        """Returns all that the command printed, also if it fails or runs out of time."""
        environment = os.environ | ({} if rank is None else {"TERCEL_TILING_RANK": str(rank)})
        seconds = max(self.deadline - time.monotonic(), 0.1)
        command = [str(word) for word in (self.tercel, *words, "--provider=vulkan", "--cache=off")]
        try:
            done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=seconds)
        except subprocess.TimeoutExpired as late:
            partial = (late.stdout or b"").decode(errors="replace")
            return f"{partial}\nFAIL out of time, after {partial.count('PASS ')} passed"
        return done.stdout + done.stderr + (f"\nFAIL signal {-done.returncode}" if done.returncode < 0 else "")


def _checks(folder: Path, tiers: list[str], models: list[Path]) -> list[Check]:
    lines = (ROOT / "tests/known_failures.txt").read_text().splitlines()
    known = {line.split(": ")[0] for line in lines}
    nodes = [case for case in sorted((cases_folder() / "node").iterdir()) if f"node/{case.name}" not in known]
    exact, close = folder / "exact", folder / "close"
    checks: list[Check] = []
    for tier in tiers:
        half = [f"--target={tier}", "--precision=fp16"]
        ranks = [None] if tier == "plain" else [None, -1]
        checks += [(f"{tier} products", rank, [exact, *half, "--relative-l2=0"]) for rank in ranks]
        checks.append((f"{tier} attention", None, [close, *half, "--relative-l2=3e-3"]))
        checks += [(f"{tier} {model.name}", None, [model, *half, "--relative-l2=1e-2"]) for model in models]
    checks.append(("fp32 products and models", None, [exact, close, *models, "--relative-l2=1e-4"]))
    checks.append(("small device", None, [exact, close, SMALL_DEVICE, "--precision=fp16", "--relative-l2=3e-3"]))
    return checks + [(f"{tier} node tests", None, [*nodes, f"--target={tier}"]) for tier in tiers]


def _check(runner: Runner, checks: list[Check]) -> bool:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outputs = list(pool.map(lambda check: runner.call("test", *check[2], rank=check[1]), checks))
    for (name, rank, _), output in zip(checks, outputs, strict=True):
        lines = [
            re.sub(r"\S*/", "", line)[:150] for line in output.splitlines() if line and not line.startswith("PASS")
        ]
        print(f"{name}{f' rank {rank}' if rank else ''}:", *lines[-1:])
        print(*(f"  {line}\n" for line in lines[:-1][:4]), sep="", end="", flush=True)
    return all(output.rstrip().endswith(" 0 failed") for output in outputs)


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
    session = tercel.InferenceSession(_linear(len(x), weights, bias), providers=[("vulkan", {"target": tier})])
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
    passes = [*(_time(halves, expected, tier, "fp16") for tier in tiers), _time(singles, expected, "plain", "fp32")]
    if find_spec("torch") and rows == depth:
        print(f"  fp32 cuBLAS: {_time_cublas(sides)}", flush=True)
    return all(passes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("stripped", type=Path, nargs="*", help="stripped models to check too")
    add("--tercel", type=Path, default=ROOT / "build/tercel", help="the command to call")
    add("--tiers", default="plain,khr,nv2", help="which to use")
    add("--check-seconds", type=float, default=60, help="for all checks; 0 leaves them out")
    add("--no-times", action="store_true", help="leave the timings out")
    settings = parser.parse_args()
    tiers, passed = settings.tiers.split(","), True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if settings.check_seconds:
            subprocess.run([sys.executable, ROOT / "tests/product_cases.py", folder], check=True)
            models = [seeding.fill_case(file, folder / "models").parent for file in settings.stripped]
            passed = _check(
                Runner(settings.tercel, time.monotonic() + settings.check_seconds),
                _checks(folder, tiers, models),
            )
    sys.path.insert(0, str(ROOT / "python"))
    os.environ.setdefault("TERCEL_LIBRARY", str(settings.tercel.absolute().with_name("libtercel.so")))
    for sides in [] if settings.no_times else LINEARS:
        passed &= _time_linear(sides, tiers)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
