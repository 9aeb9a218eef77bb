"""Runs the same programs on ONNX Runtime's CUDA provider and on Tercel's stand-ins, and compares them.

python -m bench.studies.swapped MODEL --chat FOLDER needs the packages onnxruntime-gpu and onnxruntime-genai-cuda.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tercel.compat

ROOT = Path(__file__).parents[2]
MODULE = "-m", "bench.studies.swapped"


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [*map(Path, spec.submodule_search_locations or ())] if spec else []


def output_of(words: Sequence[object], *libraries: Path) -> str:
    """The real provider takes cuDNN and cuBLAS from PyTorch's packages."""
    folders = [*libraries, *(path for root in package_folders("nvidia") for path in root.glob("*/lib"))]
    paths = os.pathsep.join([*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")])
    done = subprocess.run([*map(str, words)], env=os.environ | {"LD_LIBRARY_PATH": paths}, capture_output=True)
    if done.returncode:
        raise SystemExit(f"{words[0]} ended with {done.returncode}: {done.stderr.decode()[-2000:]}")
    return done.stdout.decode().strip()


def compare_libraries(settings: argparse.Namespace, scratch: Path) -> None:
    standin, real = Path(tercel.compat.get_library_dir()), package_folders("onnxruntime")[0] / "capi"
    for library in real.glob("libonnxruntime*.so*"):
        name = "libonnxruntime.so.1" if library.name.startswith("libonnxruntime.so") else library.name
        if not (scratch / name).exists():
            (scratch / name).symlink_to(library)
    if not (program := settings.program):
        program, headers = scratch / "program", ROOT / ".tools/onnxruntime/include/onnxruntime/core/session"
        link = f"-L{standin}", f"-Wl,-rpath-link,{standin.parents[1]}", "-lonnxruntime"
        output_of(["c++", "-O2", ROOT / "examples/onnxruntime_cuda.cpp", f"-I{headers}", *link, "-o", program])
    for folder in standin, scratch:
        print(output_of([program, settings.model], folder), flush=True)


def python_program(settings: argparse.Namespace) -> dict[str, Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(settings.model, providers=[f"{settings.provider}ExecutionProvider"])
    (port,) = session.get_inputs()
    image = np.random.default_rng(0).standard_normal([size if isinstance(size, int) else 1 for size in port.shape], "f")
    binding, device = session.io_binding(), settings.provider.lower()
    binding.bind_ortvalue_input(port.name, tensor := onnxruntime.OrtValue.ortvalue_from_numpy(image, device, 0))
    binding.bind_output(session.get_outputs()[0].name, device)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == tensor.device_name() == device
    times = []
    for _ in range(200):
        start = time.perf_counter()
        result = session.run(None, {port.name: image})[0]
        times.append(time.perf_counter() - start)
    results = [result.ravel().tolist(), binding.copy_outputs_to_cpu()[0].ravel().tolist()]
    return {"us": statistics.median(times) * 1e6, "results": results}


def genai_program(settings: argparse.Namespace) -> dict[str, Any]:
    import onnxruntime_genai as genai

    config = genai.Config(str(settings.chat))
    config.clear_providers()
    if settings.provider != "CPU":
        config.append_provider(settings.provider.lower())
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=128, min_length=128, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(list(range(3, 35)))
    logits, times = [], []
    for token in range(40, 104):  # given tokens, since one near tie would part two greedy runs
        start = time.perf_counter()
        generator.append_tokens([token])
        logits.append(generator.get_logits().ravel()[:4096].tolist())
        times.append(time.perf_counter() - start)
    for _ in range(8):
        generator.generate_next_token()
    return {"us": statistics.median(times) * 1e6, "results": logits, "tokens": generator.get_sequence(0)[-8:].tolist()}


PROGRAMS = {"python": python_program, "genai": genai_program}


def compare_programs(name: str) -> None:
    words = *MODULE, *sys.argv[1:], f"--inside={name}"
    ours, theirs = (json.loads(output_of([sys.executable, *way, *words])) for way in (("-m", "tercel.compat"), ()))
    actual, expected = np.array(ours.pop("results")), np.array(theirs.pop("results"))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"{name}: Tercel {ours}, ONNX Runtime {theirs}, relative error {error:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="with one float32 input")
    parser.add_argument("--chat", type=Path, help="a folder of onnxruntime-genai's")
    parser.add_argument("--program", type=Path, help="examples/onnxruntime_cuda.cpp, if it is built already")
    parser.add_argument("--parts", nargs="*", choices=["library", *PROGRAMS], default=["library", *PROGRAMS])
    parser.add_argument("--provider", default="CUDA", help="that the Python programs ask for")
    parser.add_argument("--inside", choices=PROGRAMS, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.inside:
        print(json.dumps(PROGRAMS[settings.inside](settings)))
        return
    for part in settings.parts:
        if part == "library":
            with tempfile.TemporaryDirectory() as scratch:
                compare_libraries(settings, Path(scratch))
        elif part != "genai" or settings.chat:
            compare_programs(part)


if __name__ == "__main__":
    main()
