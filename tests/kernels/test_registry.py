"""The table of generators: its contract with the planner, and the example that the docs add to it."""

import json
import re

import pytest

from tests.support import product_cases
from tests.support.harness import ROOT, on_backend, run, succeeded
from tests.support.product_cases import integers, node


@pytest.mark.parametrize("target", ["sm_90", "sm_75", "khr_32", "nv2_32"])
@pytest.mark.parametrize("rank", [None, "-1"])
def test_every_family_runs_a_prologue_inside_its_gemv(target, rank, tmp_path, monkeypatch):
    if rank:
        monkeypatch.setenv("TERCEL_TILING_RANK", rank)
    nodes = [node("Mul", ["x", "gate"], ["row"]), node("MatMul", ["row", "w"], ["y"])]
    product_cases.write(tmp_path, nodes, [{"x": integers(1, 64), "gate": integers(1, 64)}], {"w": integers(64, 40)})
    report = succeeded(on_backend(target, "inspect", tmp_path / "model.onnx", "--json", "--precision=fp16"))
    (segment,) = json.loads(report)["plan"]["segments"]
    (kernel,) = segment["kernels"]
    assert kernel["name"].startswith("matmul_gemv")
    succeeded(on_backend(target, "test", tmp_path, "--precision=fp16", "--rtol=0", "--atol=0"))


def test_the_documented_generator_compiles(tmp_path):
    (listing,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/adding-a-kernel.md").read_text(), re.DOTALL)
    (tmp_path / "naive.c").write_text(listing)
    includes = [f"-I{ROOT / folder}" for folder in ("include", "src", "util")]
    succeeded(run("cc", "-std=c11", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", *includes, tmp_path / "naive.c"))
