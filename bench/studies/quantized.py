"""Checks and times quantised models beside their float16 twins: linear layers, a 7B-shaped decoder and ResNet-50."""

import ctypes
import json
import logging
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from bench.cases import Case
from bench.command import Tercel
from bench.subject import NATIVE
from bench.timing import Call, Contender, Result
from zoo import export, seeding
from zoo.decoder import Builder, Decoder, Noise, decoder, linear_chain
from zoo.models import MODELS, make_inputs
from zoo.reference import Reference

COPY_BYTES = 1 << 30
CHAIN = 8
LINEAR_ROWS = 1, 8, 32, 128, 512
INT8_BOUND = 0.05  # one activation that rounds the other way moves many in the layers after it
SIZES = {"7b": Decoder(), "tiny": Decoder(2, 128, 352, 4, 512)}


@dataclass(frozen=True)
class Prepared:
    timed: Case
    checked: Case | None = None  # the same kernels, in a model that ONNX Runtime gets through quickly
    weight_bytes: int = 0  # given where reading them bounds the time
    bound: float = 0


def cuda_caller() -> Callable[..., None]:
    """Calls the driver's functions by name, in the first card's context."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    return call


def copy_bandwidth(provider: str) -> float:
    """Bytes read and written a microsecond by the driver's own copy, or on the CPU by numpy's."""
    if provider == "cpu":
        array = np.ones((2, COPY_BYTES // 16), np.uint8)
        return array.nbytes / Contender([lambda: np.copyto(array[0], array[1])]).microseconds(0.3)
    call, start = cuda_caller(), ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(start), ctypes.c_size_t(2 * COPY_BYTES))
    call("cuMemsetD8_v2", start, 1, ctypes.c_size_t(2 * COPY_BYTES))
    copy: Call = partial(
        call, "cuMemcpyDtoD_v2", ctypes.c_uint64(start.value + COPY_BYTES), start, ctypes.c_size_t(COPY_BYTES)
    )
    wait: Call = partial(call, "cuCtxSynchronize")
    microseconds = Contender([lambda: (copy(), wait())]).microseconds(0.3)
    call("cuMemFree_v2", start)
    return 2 * COPY_BYTES / microseconds


class Rows:
    def __init__(self, settings: Namespace, folder: Path) -> None:
        self.settings, self.folder, self.sizes = settings, folder, SIZES[settings.decoder]
        self.makers: dict[str, Callable[[str], Prepared]] = {}
        for form, packed in (("fp16", False), ("q4", True)):
            self.makers |= {f"linear-{form}-{rows}": partial(self._linear, packed, rows) for rows in LINEAR_ROWS}
            self.makers[f"token-{form}"] = partial(self._decoder, packed, 1, 63)
            self.makers[f"prefill-{form}"] = partial(self._decoder, packed, 512, 0)
        self.makers["linear-fp16-1-tiled"] = partial(self._linear, False, 1)
        self.makers |= {f"resnet50-{form}": partial(self._resnet, form == "int8") for form in ("fp16", "int8")}
        self.noise = Noise(folder, self.sizes.width, self.sizes.width * self.sizes.vocabulary)

    def _case(self, name: str, packed: bool, build: Callable[[Builder], str], checked: bool) -> tuple[Case, int]:
        builder = Builder(self.noise, packed)
        case = Case(builder.save(name, build(builder)), self.folder / name)
        case.write(builder.inputs, Reference(case.model, optimize=False).run(builder.inputs) if checked else {})
        return case, builder.product_bytes

    def _linear(self, packed: bool, rows: int, name: str) -> Prepared:
        chain = partial(linear_chain, rows=rows, width=self.sizes.width, hidden=4 * self.sizes.width, count=CHAIN)
        case, size = self._case(name, packed, chain, False)
        return Prepared(case, weight_bytes=size if rows <= 16 else 0)

    def _decoder(self, packed: bool, tokens: int, past: int, name: str) -> Prepared:
        model = partial(decoder, tokens=tokens, past=past)
        case, size = self._case(name, packed, partial(model, sizes=self.sizes), False)
        small = partial(model, sizes=replace(self.sizes, layers=1, vocabulary=512))
        return Prepared(case, self._case(f"{name}-check", packed, small, True)[0], size if tokens == 1 else 0)

    @cached_property
    def resnet(self) -> Path:
        model, settings = MODELS["resnet50"], self.settings
        if settings.stripped:
            return seeding.fill(
                settings.stripped / f"{model.folder(settings.exporter)}.npz", settings.models / "filled"
            )
        return export.make(model, settings.exporter, settings.models)

    def _resnet(self, quantized: bool, name: str) -> Prepared:
        from onnxruntime import quantization

        images = partial(make_inputs, MODELS["resnet50"].inputs)
        case = Case(self.folder / f"{name}.onnx" if quantized else self.resnet, self.folder / name)
        inputs = images({"batch": 32})
        if not quantized:
            case.write(inputs, {})
            return Prepared(case)
        batches = iter([images({"batch": 4}, 1)])
        logging.disable(logging.WARNING)
        reader = Namespace(get_next=lambda: next(batches, None))
        quantization.quantize_static(self.resnet, case.model, reader, per_channel=True)
        last = {port: array[-4:] for port, array in inputs.items()}
        case.write(inputs, Reference(case.model, optimize=False).run(last))
        return Prepared(case, case, bound=INT8_BOUND)


def _check(tercel: Tercel, row: Prepared, target: str) -> Result:
    result = tercel.check(row.checked, target, "fp16", partial=True) if row.checked else {}
    return {"relative_l2": result["relative_l2"]} if result.get("relative_l2", 1) <= row.bound else result


def _line(name: str, row: Prepared, result: Result, bandwidth: float) -> str:
    line = f"{name:28}"
    if "p50_us" in result:
        share = f"{row.weight_bytes / result['p50_us'] / bandwidth:.0%}" if row.weight_bytes else ""
        line += f"{result['p50_us']:11.1f}{share:>9}{result['kernels']:9}{result['load_ms'] / 1000:8.1f}"
    error = f"{result['relative_l2']:10.1e}" if "relative_l2" in result else ""
    return f"{line}{error} {result.get('failure', '')}".rstrip()


def _time(settings: Namespace, tercel: Tercel, name: str, row: Prepared, target: str) -> Result:
    flags = ["--option=gemv=off"] if name.endswith("-tiled") else []
    result = tercel.measure("bench", row.timed, target, "fp16", "--io=device", f"--runs={settings.runs}", *flags)
    if settings.profile:
        result["profile"] = tercel.measure("profile", row.checked or row.timed, target, "fp16", *flags)
    return result


def run(settings: Namespace) -> bool:
    flags = (f"--provider={settings.provider}", *(f"--option={text}" for text in settings.option))
    tercel, start, results = Tercel(settings.tercel, flags, settings.timeout), time.monotonic(), {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        rows = Rows(settings, Path(folder))
        names = [name for name in rows.makers if any(fnmatch(name, pattern) for pattern in settings.rows)]
        if any(name.startswith("resnet") for name in names):
            _ = rows.resnet  # before two threads want it
        prepared = dict(zip(names, pool.map(lambda name: rows.makers[name](name), names), strict=True))
        jobs = [(name, target) for target in settings.target for name in names]
        checks = list(pool.map(lambda job: _check(tercel, prepared[job[0]], job[1]) if settings.check else {}, jobs))
        bandwidth = copy_bandwidth(settings.provider)
        print(f"copy: {bandwidth / 1000:.0f} GB/s; a linear row is {CHAIN} products")
        print(f"{'row':28}{'median us':>11}{'of copy':>9}{'kernels':>9}{'load s':>8}{'error':>10}")
        for (name, target), check in zip(jobs, checks, strict=True):
            label = name if target == NATIVE else f"{name} {target}"
            results[label] = _time(settings, tercel, name, prepared[name], target) | check
            print(_line(label, prepared[name], results[label], bandwidth), flush=True)
            if settings.json:
                settings.json.write_text(json.dumps({"copy_gb_per_second": bandwidth / 1000, "rows": results}))
    print(f"{time.monotonic() - start:.0f} s in all")
    return bool(results) and not any("failure" in result for result in results.values())
