"""Seeded random graphs agree with ONNX Runtime, fused and unfused, on each real device and in the interpreter."""

import functools

import pytest

from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.random_graphs import HALF_TOLERANCE, write_case
from tests.support.random_graphs.graph import FIRST_EDGE_SEED

BATCH = 20
QUICK_BATCHES, ALL_BATCHES = 2, 25
BATCHES = [
    *(slow(batch, when=batch >= QUICK_BATCHES) for batch in range(ALL_BATCHES)),
    *(slow(FIRST_EDGE_SEED // BATCH + batch, when=batch > 0) for batch in range(6)),
]
MODES = {
    "fp32": [],
    "unfused": ["--option=fuse=off"],
    "fp16": ["--precision=fp16", *(f"--{name}={bound}" for name, bound in HALF_TOLERANCE.items())],
}
BACKENDS = ["cpu", *gpu_backends(), "sm_50", "sm_75", "sm_86", "sm_90"]


@pytest.fixture(scope="session")
def batch_folder(tmp_path_factory):
    @functools.cache
    def write(batch):
        folder = tmp_path_factory.mktemp("random_graphs")
        for seed in range(batch * BATCH, (batch + 1) * BATCH):
            write_case(folder / f"seed_{seed:05}", seed)
        return folder

    return write


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch", BATCHES)
def test_random_graphs(batch_folder, batch, mode, backend, monkeypatch):
    # Every other batch leaves the best tiling of each product for another one.
    monkeypatch.setenv("TERCEL_TILING_RANK", str(batch * 7 if batch % 2 else 0))
    done = on_backend(backend, "test", batch_folder(batch), "--quiet", "--option=specialize=off", *MODES[mode])
    assert succeeded(done).endswith(f"{BATCH} passed, 0 failed\n")
