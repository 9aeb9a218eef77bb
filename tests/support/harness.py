"""Runs the built commands, and writes small models and cases."""

import fcntl
import functools
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("TERCEL_BUILD", "build")
MODELS = ROOT / os.environ.get("TERCEL_MODELS", ".tools/models")
DIGITS = ROOT / "examples/digits.onnx"
# Starts the reason of a skip that no installation could avoid. With --no-skips, any other skip is a failure.
INAPPLICABLE = "not on this machine"
node = helper.make_node


def run(*words, timeout=600, **settings):
    words = [str(word) for word in words]
    return subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=timeout, **settings)


def succeeded(done):
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def build_with(folder, settings, targets):
    """Another build of the project, without optimisation unless the settings ask for it."""
    definitions = [f"-D{setting}" for setting in ("CMAKE_BUILD_TYPE=None", "CMAKE_RULE_MESSAGES=OFF", *settings)]
    succeeded(run("cmake", "-S", ROOT, "-B", folder, *definitions))
    succeeded(run("cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", *targets, timeout=1800))
    return folder


def build_once(name, settings, targets):
    """The same, kept in the main build's folder, for which pytest's workers take turns."""
    with (BUILD / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build_with(BUILD / name, settings, targets)


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is missing: see tools/install_test_tools.sh")


def assert_refused(done, *words, status=1):
    """The command ended in good order, with a message that holds each of the words."""
    assert done.returncode == status, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    for word in words:
        assert str(word) in done.stderr


def tercel(*words, **settings):
    return run(BUILD / "tercel", *words, **settings)


def tercel_json(*words):
    return json.loads(succeeded(tercel(*words, "--json")))


def on_backend(backend, *words):
    """A backend is "cpu", "cuda", or a target whose kernels run in the interpreter."""
    if "_" in backend:
        return run(BUILD / "tercel-checked", *words, "--provider=interpreter", f"--target={backend}")
    return tercel(*words, f"--provider={backend}", "--option=threads=2")


@functools.cache
def gpu_backends():
    """["cuda"] on a machine with a GPU."""
    built = (BUILD / "tercel").exists()
    return ["cuda"] if built and tercel_json("devices")["auto"] == "cuda" else []


def needs_gpu(has_one, what="an NVIDIA GPU"):
    return pytest.mark.skipif(not has_one, reason=f"{INAPPLICABLE}: it needs {what}")


def slow(*values, when=True):
    """A parameter set that runs only with --full."""
    return pytest.param(*values, marks=[pytest.mark.full] if when else [])


def port(name, array, shape=None):
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape if shape is None else shape)


def make_model(nodes, inputs, outputs, constants=None, opset=21):
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = {member.domain: 1 for member in nodes} | {"": opset}
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()], ir_version=10
    )


def save(model, path, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **settings)
    return path


def write_data_set(folder, inputs, outputs, number=0):
    data = folder / f"test_data_set_{number}"
    data.mkdir(parents=True, exist_ok=True)
    for prefix, arrays in (("input", inputs), ("output", outputs)):
        for index, array in enumerate(arrays):
            onnx.save_tensor(numpy_helper.from_array(np.asarray(array)), data / f"{prefix}_{index}.pb")


@dataclass
class Case:
    """Nodes, with inputs and expected outputs by name. `shapes` overrides what the model declares."""

    nodes: list
    inputs: dict
    outputs: dict
    constants: dict | None = None
    opset: int = 21
    shapes: dict | None = None

    def model(self):
        inputs, outputs = (
            [port(name, np.asarray(array), (self.shapes or {}).get(name)) for name, array in arrays.items()]
            for arrays in (self.inputs, self.outputs)
        )
        return make_model(self.nodes, inputs, outputs, self.constants, self.opset)

    def write(self, folder):
        save(self.model(), folder / "model.onnx")
        write_data_set(folder, self.inputs.values(), self.outputs.values())
        return folder


def identity(array, name="x", output="y", shape=None):
    return Case(
        [node("Identity", [name], [output])],
        {name: array},
        {output: array},
        opset=25,
        shapes={name: shape, output: shape},
    )
