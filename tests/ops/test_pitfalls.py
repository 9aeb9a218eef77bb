"""Runs the cases of support/pitfalls.py, whose expected values need no other runtime."""

import numpy as np
import pytest

from tests.support.harness import Case, gpu_backends, node, on_backend, succeeded
from tests.support.pitfalls import (
    PITFALLS,
    signed,
    softmax,
)


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
@pytest.mark.parametrize("masking", ["Where", "Add", "constant"])
def test_finite_masks_stay_finite_at_fp16(masking, backend, tmp_path):
    data, keep = signed(256, 16), np.arange(256)[:, None] < 200
    mask = np.float32(np.where(keep, 0, -1e9).repeat(256, 1))
    inputs = {"x": data} | {"Where": {"keep": keep}, "Add": {"mask": mask}, "constant": {}}[masking]
    constants = {"w": signed(16, 256, scale=0.1)}
    constants |= {"Where": {"fill": np.float32(-1e9)}, "Add": {}, "constant": {"mask": mask}}[masking]
    nodes = [
        node("MatMul", ["x", "w"], ["p"]),
        node("Where", ["keep", "p", "fill"], ["m"]) if masking == "Where" else node("Add", ["p", "mask"], ["m"]),
        node("Transpose", ["m"], ["t"]),
        node("Softmax", ["t"], ["y"], axis=0),
        node("Softmax", ["t"], ["z"], axis=1),
    ]
    scores = (data @ constants["w"] + mask).T
    outputs = {"y": np.float32(softmax(scores, 0)), "z": np.float32(softmax(scores, 1))}
    folder = Case(nodes, inputs, outputs, constants).write(tmp_path)
    succeeded(on_backend(backend, "test", folder, "--precision=fp16", "--relative-l2=3e-3"))


@pytest.mark.parametrize("backend", ["cpu", "sm_75", "sm_86", "sm_90", *gpu_backends()])
@pytest.mark.parametrize("name", PITFALLS)
def test_pitfall(name, backend, tmp_path):
    succeeded(on_backend(backend, "test", PITFALLS[name]().write(tmp_path)))
