"""Builds the library with sanitizers, makes seeds and runs the fuzz targets.

Usage: python -m tests.fuzz.fuzzing FOLDER [TARGET...]
"""

import argparse
import io
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.harness import ROOT, build_with, run, succeeded, tercel
from zoo.onnx_cases import cases_folder

TARGETS = sorted(path.stem.removeprefix("fuzz_") for path in (ROOT / "tests/fuzz").glob("fuzz_*.c"))
SETTINGS = ["CMAKE_C_COMPILER=clang", "TERCEL_TESTS=ON", "TERCEL_SANITIZE=ON"]
LARGEST_SEED = 4096
# Like an application's cap on memory: a larger allocation fails, and the library must then return an error.
ENVIRONMENT = {
    **os.environ,
    "ASAN_OPTIONS": "allocator_may_return_null=1:max_allocation_size_mb=32:quarantine_size_mb=32",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
ARRAYS = [
    np.arange(6, dtype=">f8").reshape(2, 3).T,
    np.arange(24, dtype=np.int16).reshape(2, 3, 4),
    np.float16(1.5),
    np.zeros((0, 2), bool),
    np.array(["a", "größe"]),
]


def models():
    """ONNX's small cases: as they are, and with their inputs as initialisers, so that those values are mutated too."""
    for path in sorted((cases_folder() / "node").glob("*/model.onnx")):
        files = sorted(path.parent.glob("test_data_set_0/input_*.pb"))
        if "expanded" in path.parent.name or sum(file.stat().st_size for file in [path, *files]) > LARGEST_SEED:
            continue
        model = onnx.load(path)
        yield model.SerializeToString()
        for port, file in list(zip(model.graph.input, files, strict=False))[1:]:
            if port.type.HasField("tensor_type"):
                model.graph.initializer.append(onnx.load_tensor(file))
                model.graph.initializer[-1].name = port.name
                model.graph.input.remove(port)
        if model.graph.initializer:
            yield model.SerializeToString()


def engines(scratch):
    for number, model in enumerate(list(models())[::20]):
        (scratch / "seed.onnx").write_bytes(model)
        flags = [
            "--provider=cpu",
            f"--precision={'fp16' if number % 2 else 'fp32'}",
            "--output",
            scratch / "seed.tercel",
        ]
        if tercel("compile", scratch / "seed.onnx", *flags).returncode == 0:
            yield (scratch / "seed.tercel").read_bytes()


def written(write, *arguments, **settings):
    file = io.BytesIO()
    write(file, *arguments, **settings)
    return file.getvalue()


def tensors():
    for array in (ARRAYS[1], np.array(["a", "größe"], object)):
        yield numpy_helper.from_array(array).SerializeToString()
        yield numpy_helper.from_list([array, array]).SerializeToString()
        yield numpy_helper.from_optional(array).SerializeToString()
    for element in ("FLOAT", "DOUBLE", "UINT64", "INT4", "BFLOAT16"):
        yield helper.make_tensor("t", getattr(onnx.TensorProto, element), [3], [1, 2, 3]).SerializeToString()


def seeds(target, scratch):
    texts = "ids=1x128 ids=2,3 batch=8 a=b=3 ids=1..8x1..512 shapes=a:1x2,b:0:3 provider=CPU cache_limit=5M threads=4"
    makers = {
        "onnx": models,
        "engine": lambda: engines(scratch),
        "cache": lambda: [b"", b"short", bytes(range(200))],
        "npy": lambda: (written(np.lib.format.write_array, np.asarray(a), (v, 0)) for a in ARRAYS for v in (1, 2, 3)),
        "npz": lambda: (written(save, a, b=ARRAYS[1]) for a in ARRAYS for save in (np.savez, np.savez_compressed)),
        "pb": tensors,
        "text": lambda: [*texts.encode().split(), rb'{"a": [1.5e3, true, null, "\u00e9\ud83d\ude00\n"]}'],
    }
    return makers[target]()


def write_seeds(target, folder, every=1):
    corpus = folder / "corpus"
    if not corpus.exists():
        corpus.mkdir(parents=True)
        for number, seed in enumerate(list(seeds(target, folder))[::every]):
            (corpus / str(number)).write_bytes(seed)
    return corpus


def fuzz(built, target, folder, *flags, timeout=600):
    """What is found is left in the folder, and the corpus grows there from one call to the next."""
    corpus = write_seeds(target, folder)
    limits = ["-timeout=60", "-malloc_limit_mb=1000000000", f"-max_len={2 * LARGEST_SEED}"]
    # libFuzzer limits peak memory, which a process inherits. So a small parent starts it, not this one.
    command = ["timeout", str(timeout or 0), built / f"tests/fuzz/fuzz_{target}", *limits, *flags, corpus]
    return run(*command, cwd=folder, env=ENVIRONMENT, timeout=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("targets", nargs="*", default=TARGETS)
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    arguments = parser.parse_args()
    built = build_with(arguments.folder / "build", [*SETTINGS, "CMAKE_C_FLAGS=-O1"], ["fuzzers"])
    for target in arguments.targets:
        done = fuzz(built, target, arguments.folder / target, f"-max_total_time={arguments.seconds}", timeout=None)
        succeeded(done)
        print(target, done.stderr.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
