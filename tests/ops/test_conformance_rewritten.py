"""ONNX's node cases again, with every size symbolic and with every input a constant.

The first takes each operator through the algebra of sizes; the second through evaluation and folding while compiling.
"""

import re
import shutil

import onnx
import pytest

from tests.support.conformance import DATA, KNOWN_FAILURES
from tests.support.harness import on_backend


def with_symbolic_sizes(model, _data):
    for port in model.graph.input:
        for axis, size in enumerate(port.type.tensor_type.shape.dim):
            size.dim_param = f"{port.name}_{axis}"


def with_constant_inputs(model, data):
    for index, port in enumerate(model.graph.input):
        path = data / f"input_{index}.pb"
        tensor = onnx.load_tensor(path)
        tensor.name = port.name
        model.graph.initializer.append(tensor)
        path.unlink()
    del model.graph.input[:]


@pytest.mark.parametrize("rewrite", [with_symbolic_sizes, with_constant_inputs])
def test_node_cases(tmp_path, rewrite):
    count = 0
    for case in (DATA / "node").iterdir():
        model = onnx.load(case / "model.onnx")
        if f"node/{case.name}" in KNOWN_FAILURES or not all(p.type.HasField("tensor_type") for p in model.graph.input):
            continue
        folder = shutil.copytree(case, tmp_path / case.name)
        rewrite(model, folder / "test_data_set_0")
        onnx.save(model, folder / "model.onnx")
        count += 1
    done = on_backend("cpu", "test", "--quiet", tmp_path)
    assert re.findall(r"^FAIL.*", done.stdout, re.MULTILINE) == []
    assert done.stdout.endswith(f"{count} passed, 0 failed\n")
