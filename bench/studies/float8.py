"""Times a float8 GEMM beside cuBLASLt's, and a decoder whose linear layers are float8 beside its float16 twin."""

import json
import subprocess
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bench.cases import Case
from bench.command import Tercel
from bench.studies.quantized import SIZES
from bench.subject import NATIVE
from bench.timing import Contender
from zoo.decoder import Builder, Noise, decoder
from zoo.models import Array
from zoo.reference import relative_l2

FLOAT8 = ml_dtypes.float8_e4m3fn
ACTIVATION_SCALE, LARGEST = 0.03, 448


class Float8Builder(Builder):
    """Puts a quantise and a dequantise before both operands of each linear layer, as a quantiser does."""

    def _rounded(self, x: str, scale: float) -> str:
        # Further initialisers would move the weights along the noise, away from those of the float16 twin.
        rule = [
            self.add("Constant", value=numpy_helper.from_array(np.array(*of)))
            for of in ((scale, np.float16), (0, FLOAT8))
        ]
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *rule), *rule)

    def linear(self, x: str, depth: int, columns: int) -> str:
        weights = self._rounded(self.weight("weights", depth, columns), (3 / min(depth, columns)) ** 0.5 / LARGEST)
        return self.add("MatMul", self._rounded(x, ACTIVATION_SCALE), weights)


def write_gemm(folder: Path, left: Array, right: Array, scale: float) -> list[str]:
    """A model of left @ right.T * scale ** 2, and the words that give it to the command."""
    nodes = [helper.make_node("DequantizeLinear", [name, "scale"], [f"real_{name}"]) for name in "ab"]
    nodes.append(helper.make_node("Gemm", ["real_a", "real_b"], ["y"], transB=1))
    constants = [numpy_helper.from_array(right, "b"), numpy_helper.from_array(np.array(scale, np.float16), "scale")]
    source = helper.make_tensor_value_info("a", TensorProto.FLOAT8E4M3FN, left.shape)
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT16, None)
    graph = helper.make_graph(nodes, "gemm", [source], [result], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), folder / "gemm.onnx")
    onnx.save_tensor(numpy_helper.from_array(left), folder / "a.pb")
    return [str(folder / "gemm.onnx"), f"--input=a={folder / 'a.pb'}", "--precision=fp16"]


def time_gemm(settings: Namespace, tercel: Tercel, folder: Path) -> bool:
    import torch

    from bench.peers.pytorch import captured, waited

    size, scale, random = settings.size, 1 / 256, np.random.default_rng(0)
    left, right = ((32 * random.standard_normal((size, size), np.float32)).astype(FLOAT8) for _ in "ab")
    words = write_gemm(folder, left, right, scale)
    a, b = (torch.from_numpy(x.view(np.uint8)).cuda().view(torch.float8_e4m3fn) for x in (left, right))
    exact, factor = (a.double() @ b.double().T * scale**2).cpu().numpy(), torch.tensor(scale, device="cuda")

    def report(name: str, microseconds: float, result: Array) -> float:
        error = relative_l2(result, exact)
        print(f"{name:28}{microseconds:11.1f}{2e-6 * size**3 / microseconds:9.0f}{error:10.1e}", flush=True)
        return error

    def command(*more: str) -> str:
        return subprocess.check_output([tercel.executable, *more, *words, *tercel.flags], text=True)

    print(f"{f'GEMM of {size} cubed':28}{'median us':>11}{'TFLOP/s':>9}{'error':>10}")
    command("run", f"--output-dir={folder}")
    timing = json.loads(command("bench", "--json", "--io=device", f"--runs={settings.runs}"))
    error = report("Tercel", timing["p50_us"], np.load(folder / "y.npy"))
    for name, is_fast in (("cuBLASLt", False), ("cuBLASLt, fast accumulation", True)):

        def multiply(is_fast: bool = is_fast) -> torch.Tensor:
            return torch._scaled_mm(a, b.T, factor, factor, out_dtype=torch.float16, use_fast_accum=is_fast)

        microseconds = Contender([waited(captured(multiply))]).microseconds(1, settings.runs)
        report(name, microseconds, multiply().cpu().numpy())
    return error < 0.01


def time_decoder(settings: Namespace, tercel: Tercel, folder: Path) -> bool:
    sizes = replace(SIZES[settings.decoder], layers=settings.layers, vocabulary=512)
    noise, cases = Noise(folder, sizes.width, sizes.width * sizes.hidden), {}
    for name, kind in (("float16", Builder), ("float8", Float8Builder)):
        builder = kind(noise, False)
        logits = decoder(builder, sizes, settings.tokens, 0)
        builder.outputs = []
        cases[name] = Case(builder.save(name, logits), folder / name)
        cases[name].write(builder.inputs, {})
    with ThreadPoolExecutor() as pool:
        logits16, logits8 = pool.map(lambda case: tercel.outputs(case, NATIVE, "fp16").popitem()[1], cases.values())
    print(f"{f'{sizes.layers} layers, {settings.tokens} tokens':28}{'median us':>11}{'kernels':>9}")
    times = {}
    for name, case in cases.items():
        result = tercel.measure("bench", case, NATIVE, "fp16", "--io=device", f"--runs={settings.runs // 4}")
        if "failure" in result:
            raise RuntimeError(result["failure"])
        times[name] = result["p50_us"]
        print(f"{name:28}{times[name]:11.1f}{result['kernels']:9}", flush=True)
    distance = relative_l2(logits8, logits16)
    print(f"float8 is {times['float16'] / times['float8']:.2f} times as fast; its logits differ by {distance:.1e}")
    return distance < 0.2


def run(settings: Namespace) -> bool:
    flags = (f"--provider={settings.provider}", *(f"--option={text}" for text in settings.option))
    tercel, rows = Tercel(settings.tercel, flags, settings.timeout), {"gemm": time_gemm, "decoder": time_decoder}
    with tempfile.TemporaryDirectory() as folder:
        kept = settings.keep or Path(folder)
        kept.mkdir(parents=True, exist_ok=True)
        passed = [rows[name](settings, tercel, kept) for name in settings.rows]
    return all(passed)
