"""Times the way from a file to the first result, each in a process of its own, and checks that engines travel."""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from bench.cases import Case, model_case
from bench.compare import obtain
from bench.rows import ModelRow, select
from bench.timing import Result
from bench.workers import ROOT, Worker
from zoo.reference import ERROR_BOUNDS

PRECISION, LARGE_WIDTH = "fp16", 5632
COLUMNS = {"total_ms": ".0f", "cpu_s": ".2f", "read_ms": ".0f", "compile_ms": ".0f", "run_ms": ".0f"}
COLUMNS |= {"driver_ms": ".0f", "peak_mb": ".0f", "kept_mb": ".0f", "error": ".1e"}


@dataclass(frozen=True)
class Start:
    model: str
    inputs: str
    expected: str
    options: dict[str, str]
    cores: int = 0
    watches_memory: bool = False
    environment: dict[str, str] = field(default_factory=dict)


def _large_case(folder: Path, gigabytes: float) -> Case:
    """A chain of products in float32. Every layer has its own copy of one random matrix."""
    folder.mkdir()
    random = np.random.default_rng(0)
    weight = random.standard_normal((LARGE_WIDTH, LARGE_WIDTH), np.float32) / np.float32(LARGE_WIDTH**0.5)
    x = y = random.standard_normal((1, LARGE_WIDTH), np.float32)
    count = int(np.ceil(gigabytes * 1e9 / weight.nbytes))
    ends = [[helper.make_tensor_value_info(f"v{at}", onnx.TensorProto.FLOAT, x.shape)] for at in (0, count)]
    graph = helper.make_graph([], "large", ends[0], ends[1])
    with open(folder / "data", "wb") as file:
        for layer in range(count):
            tensor = graph.initializer.add(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="data")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            graph.node.append(helper.make_node("MatMul", [f"v{layer}", tensor.name], [f"v{layer + 1}"]))
            weight.tofile(file)
            y = y @ weight
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    case = Case(folder / "model.onnx", folder)
    case.write({"v0": x}, {f"v{count}": y})
    return case


class Startup:
    def __init__(self, settings: Namespace, scratch: Path) -> None:
        self.settings, self.scratch = settings, scratch
        self.options = {"provider": settings.provider, "cache": "off"}
        self.options |= dict(option.split("=", 1) for option in settings.option)
        self.results: dict[str, Result] = {}

    def run(self) -> bool:
        rows = [row for row in select(self.settings.rows) if isinstance(row, ModelRow)]
        print(f"{'':42}", *(f"{key:>10}" for key in COLUMNS), " kernels made/cache/engine", flush=True)
        with ThreadPoolExecutor() as pool:
            large = self.settings.gigabytes and pool.submit(
                _large_case, self.scratch / "large", self.settings.gigabytes
            )
            starts = list(pool.map(self._prepare, rows))
            checks = {name: start for _, untimed in starts for name, start in untimed.items()}
            for name, result in zip(checks, pool.map(self._measure, checks.values()), strict=True):
                self._note(name, {key: value for key, value in result.items() if key not in COLUMNS or key == "error"})
        for timed, _ in starts:
            for name, start in timed.items():
                self._note(name, self._measure(start))
        if large:
            case = large.result()
            start = Start(str(case.model), str(case.inputs), str(case.expected), self.options, watches_memory=True)
            self._note(f"{self.settings.gigabytes:g} GB in fp32: cold", self._measure(start))
        for row in rows if self.settings.torch_compile else []:
            self._note(f"{row.name}: torch.compile, cold", self._time_torch(row))
        return not any("failure" in result for result in self.results.values())

    def _call(self, words: list[object], environment: dict[str, str]) -> str:
        environment = {**os.environ, "CUDA_CACHE_DISABLE": "1", "PYTHONPATH": str(ROOT / "python"), **environment}
        timeout = self.settings.timeout
        done = subprocess.run(list(map(str, words)), cwd=ROOT, env=environment, capture_output=True, timeout=timeout)
        if done.returncode:
            raise RuntimeError(f"status {done.returncode}: {done.stderr.decode(errors='replace')[-300:].strip()}")
        return done.stdout.decode()

    def _prepare(self, row: ModelRow) -> tuple[dict[str, Start], dict[str, Start]]:
        """Writes the row's engines and fills its cache. Returns the starts to time, and those only to check."""
        case = model_case(row, obtain(self.settings, row.model).absolute())
        shapes = ",".join(f"{name}:{'x'.join(map(str, array.shape))}" for name, array in np.load(case.inputs).items())
        own = {"precision": PRECISION, "shapes": shapes}
        cached = own | {"cache": str(self.scratch / f"{row.name}-cache")}
        engine, portable = (self.scratch / f"{row.name}-{kind}.tercel" for kind in ("parts", "portable"))
        for path, options, environment in (
            (engine, cached, {}),
            (portable, own | {"provider": "auto"}, {"CUDA_VISIBLE_DEVICES": ""}),
        ):
            flags = [f"--option={key}={value}" for key, value in (self.options | options).items()]
            self._call([self.settings.tercel.absolute(), "compile", case.model, "-o", path, *flags], environment)

        def start(model: Path, options: dict[str, str], cores: int = 0, **environment: str) -> Start:
            return Start(
                str(model), str(case.inputs), str(case.expected), self.options | options, cores, False, environment
            )

        timed = {
            "cold": start(case.model, own),
            "cold, 4 cores": start(case.model, own, 4),
            "cold, no PTX library": start(case.model, own, TERCEL_CUDA_ASSEMBLER="off"),
            "kernel cache": start(case.model, cached),
            "engine": start(engine, {"device_parts": "on"}),
            "engine, 4 cores": start(engine, {"device_parts": "on"}, 4),
        }
        untimed = {
            "engine made without a GPU": start(portable, {}),
            "engine on the CPU": start(engine, {"provider": "cpu"}),
            "engine as for sm_86": start(engine, {"target": "sm_86", "device_parts": "on"}),
        }
        return {f"{row.name}: {k}": v for k, v in timed.items()}, {f"{row.name}: {k}": v for k, v in untimed.items()}

    def _measure(self, start: Start) -> Result:
        words: list[object] = [sys.executable, "-m", "bench.studies.first_result", json.dumps(asdict(start))]
        try:
            result: Result = json.loads(self._call(words, start.environment))
        except (RuntimeError, subprocess.TimeoutExpired) as failure:
            return {"failure": str(failure)[-400:]}
        return result if result["error"] <= ERROR_BOUNDS[PRECISION] else result | {"failure": "wrong results"}

    def _time_torch(self, row: ModelRow) -> Result:
        folder = str(self.scratch / f"{row.name}-torch")
        cold = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        os.environ.update(cold, TORCHINDUCTOR_COMPILE_THREADS=str(len(os.sched_getaffinity(0))))
        request = {"row": row.name, "name": "compile", "precision": PRECISION, "case": []}
        with closing(Worker("peers.pytorch", self.settings, 300)) as worker:
            worker.ask(step="load", **request)
            began = time.perf_counter()
            outcome = worker.ask(step="prepare", **request)
            total_ms = (time.perf_counter() - began) * 1e3
        return outcome if "failure" in outcome else {"total_ms": total_ms}

    def _note(self, name: str, result: Result) -> None:
        self.results[name] = result
        cells = ("" if result.get(key) is None else format(result[key], form) for key, form in COLUMNS.items())
        kernels = "{made}/{from_cache}/{from_engine}".format(**result["kernels"]) if "kernels" in result else ""
        print(f"{name:42}", *(f"{cell:>10}" for cell in cells), "", kernels, result.get("failure", ""), flush=True)
        if self.settings.json:
            self.settings.json.write_text(json.dumps(self.results, indent=1) + "\n")


def run(settings: Namespace) -> bool:
    settings.models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.models) as scratch:
        return Startup(settings, Path(scratch).absolute()).run()
