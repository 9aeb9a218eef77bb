"""Checks and times a decoder whose weights take twice its memory budget, beside the rate of the bus."""

import ctypes
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.cases import Case
from bench.command import Tercel
from bench.studies.quantized import SIZES, cuda_caller
from bench.subject import NATIVE
from bench.timing import Contender
from zoo.decoder import Builder, Noise, decoder

UPLOAD_BYTES = 256 << 20
TOKENS = {"token": (1, 63), "prefill": (512, 0)}


def upload_rate() -> float:
    """Bytes a microsecond from page-locked memory, by the CUDA driver's own copy."""
    call, host, device, size = cuda_caller(), ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(UPLOAD_BYTES)
    call("cuMemHostAlloc", ctypes.byref(host), size, 0)
    call("cuMemAlloc_v2", ctypes.byref(device), size)
    microseconds = Contender([lambda: call("cuMemcpyHtoD_v2", device, host, size)]).microseconds(0.2)
    call("cuMemFree_v2", device)
    call("cuMemFreeHost", host)
    return UPLOAD_BYTES / microseconds


def run(settings: Namespace) -> bool:
    flags = (f"--provider={settings.provider}", *(f"--option={text}" for text in settings.option))
    tercel, passed = Tercel(settings.tercel, flags, settings.timeout), True
    sizes = replace(SIZES[settings.decoder], layers=settings.layers)
    rate = upload_rate() if settings.provider == "cuda" else settings.rate * 1000
    print(f"host to device: {rate / 1000:.1f} GB/s")
    times = f"{'forbidden us':>14}{'resident us':>13}{'streamed us':>13}"
    print(f"{'row':10}{'weights MB':>11}{'copied MB':>11}{times}{'of rate':>9}  bits")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        noise = Noise(Path(folder), sizes.width, sizes.width * sizes.vocabulary)
        for name in settings.rows:
            builder = Builder(noise, False)
            case = Case(builder.save(name, decoder(builder, sizes, *TOKENS[name])), Path(folder) / name)
            case.write(builder.inputs, {})
            table = 2 * sizes.width * sizes.vocabulary  # the embeddings stay on the host, and are not copied
            budgets: list[list[str]] = [[], [f"--option=memory_budget={(builder.product_bytes + table) // 2}"]]
            runs = [pool.submit(tercel.outputs, case, NATIVE, "fp16", *budget) for budget in budgets]
            first, second = (outputs.result() for outputs in runs)
            is_same = all(np.isfinite(first[port]).all() and (first[port] == second[port]).all() for port in first)
            timing = "--io=device", f"--runs={settings.runs}", "--warmup=2"
            budgets.append(["--option=weight_budget=100%"])  # which forbids streaming
            resident, streamed, bare = (tercel.measure("bench", case, NATIVE, "fp16", *timing, *b) for b in budgets)
            if failure := resident.get("failure") or streamed.get("failure") or bare.get("failure"):
                raise RuntimeError(failure)
            copied = streamed["streamed_bytes"] - table
            verdict = "same" if is_same else "DIFFER"
            print(
                f"{name:10}{streamed['weight_bytes'] / 1e6:11.0f}{copied / 1e6:11.0f}{bare['p50_us']:14.0f}"
                f"{resident['p50_us']:13.0f}{streamed['p50_us']:13.0f}"
                f"{copied / streamed['p50_us'] / rate:9.0%}  {verdict}",
                flush=True,
            )
            passed &= is_same
    return passed
