"""Models of any number of nodes, and what opening and running them costs.

Usage: python -m tests.support.scaling [FORM...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import helper

from tests.support.harness import BUILD, make_model, node, port, save

X = np.zeros((4, 16), np.float32)


def model_of(nodes, inputs, outputs, constants=None):
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return make_model(nodes, [port(name, X) for name in inputs], results, constants)


def weights(count, *shape):
    values = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
    return {f"w{i}": value for i, value in enumerate(values)}


def repeated(count, block, constants=None):
    """Applies block(x, y, i), a list of nodes, again and again. Its temporaries are named after y."""
    blocks = count // len(block("x", "y", 0))
    nodes = [each for i in range(blocks) for each in block(f"v{i}", f"v{i + 1}", i)]
    return model_of(nodes, ["v0"], [f"v{blocks}"], constants)


def deep_maps(count):
    return repeated(count, lambda x, y, i: [node("Add", [x, f"w{i}"], [y])], weights(count, 16))


def deep_layers(count):
    def layer(x, y, i):
        return [
            node("MatMul", [x, f"w{i}"], [f"{y}a"]),
            node("Relu", [f"{y}a"], [f"{y}b"]),
            node("Add", [x, f"{y}b"], [f"{y}c"]),
            node("Softmax", [f"{y}c"], [y]),
        ]

    return repeated(count, layer, weights(count // 4, 16, 16))


def deep_views(count):
    def shuffle(x, y, _):
        return [node("Transpose", [x], [f"{y}t"]), node("Reshape", [f"{y}t", "shape"], [y])]

    return repeated(count, shuffle, {"shape": np.array(X.shape)})


def deep_host_steps(count):
    def detour(x, y, _):
        return [
            node("SequenceConstruct", [x, x], [f"{y}s"]),
            node("SequenceErase", [f"{y}s"], [f"{y}e"]),
            node("SequenceAt", [f"{y}e", "first"], [f"{y}a"]),
            node("Abs", [f"{y}a"], [y]),
        ]

    return repeated(count, detour, {"first": np.array(0)})


def deep_constants(count):
    nodes = [node("Sin", [f"w{i}"], [f"w{i + 1}"]) for i in range(count)]
    return model_of([*nodes, node("Add", ["x", f"w{count}"], ["y"])], ["x"], ["y"], weights(1, 16))


def joined(count, branch, join, constants):
    nodes = [node(branch, ["x", f"w{i}"], [f"v{i}"]) for i in range(count)]
    names = [f"v{i}" for i in range(count)]
    return model_of(
        [*nodes, node(join, names, ["y"], **{"axis": 0} if join == "Concat" else {})], ["x"], ["y"], constants
    )


def wide_concat(count):
    return joined(count, "Mul", "Concat", weights(count, 16))


def wide_products(count):
    return joined(count, "MatMul", "Sum", weights(count, 16, 16))


def wide_ports(count):
    nodes = [node("Relu", [f"x{i}"], [f"y{i}"]) for i in range(count)]
    return model_of(nodes, [f"x{i}" for i in range(count)], [f"y{i}" for i in range(count)])


DEEP = (deep_maps, deep_layers, deep_views, deep_host_steps, deep_constants)
FORMS = {form.__name__: form for form in (*DEEP, wide_concat, wide_products, wide_ports)}
BACKENDS = {"cpu": ["--provider=cpu"], "sm_86": ["--provider=interpreter", "--target=sm_86"]}


def cost(path, backend, timeout=900):
    """Seconds of processor time and the peak in MB. A GPU's kernels are generated but not run."""
    words = ["inspect", path] if backend == "cpu" else ["compile", path, "--output", path.with_suffix(".tercel")]
    options = ["--option=threads=1", "--cache=off", *BACKENDS[backend]]
    peak = path.with_suffix(".peak")
    # Through a small parent, as a child's peak counts that of the process that it was forked from.
    command = ["time", "-f", "%M", "-o", peak, "timeout", str(timeout), BUILD / "tercel-checked", *words, *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=path.parent) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, int(peak.read_text()) / 1024


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or FORMS:
            paths = [save(FORMS[name](count), Path(folder) / f"{count}.onnx") for count in (2000, 20000)]
            for backend in BACKENDS:
                cells = ["{:.2f} s, {:.0f} MB".format(*cost(path, backend)) for path in paths]
                print("", name, backend, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
