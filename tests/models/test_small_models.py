"""Small networks on each backend and in each precision; and their kernels, which must assemble for each card."""

import itertools
import json
import re
import shutil

import pytest

from tests.support.harness import BUILD, gpu_backends, on_backend, run, slow, succeeded, tercel
from tests.support.small_models import NETWORKS, write_network
from zoo.reference import ERROR_BOUNDS

# The most shared memory that one block can have, in KiB, from the CUDA programming guide.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_120": 99}
PRECISIONS = [slow(precision, when=precision not in ("fp32", "fp16")) for precision in ERROR_BOUNDS]


@pytest.fixture(scope="module", params=itertools.product(NETWORKS, ("fixed", "open")), ids="-".join)
def case(request, tmp_path_factory):
    name, sizes = request.param
    return write_network(name, tmp_path_factory.mktemp(name), open_sizes=sizes == "open")


@pytest.fixture(scope="module")
def ptxas():
    found = shutil.which("ptxas")
    assert found, "ptxas is not on PATH: `make test` fetches it"
    return found


@pytest.mark.parametrize("backend", ["cpu", "sm_75", "sm_86", "sm_90", *gpu_backends()])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_agrees_with_onnxruntime(case, backend, precision):
    succeeded(on_backend(backend, "test", case, f"--precision={precision}", f"--relative-l2={ERROR_BOUNDS[precision]}"))


@pytest.mark.parametrize("card", SHARED_KIB)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_kernels_assemble(case, card, precision, ptxas, tmp_path):
    files = sorted(case.glob("*/input_*.pb"))
    flags = [f"--input=input{index}={file}" for index, file in enumerate(files)]
    flags += ["--provider=cuda", f"--target={card}", f"--precision={precision}", "--code", "--json"]
    stand_in = {"LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda"), "FAKE_CUDA_ARCHITECTURE": card.removeprefix("sm_")}
    done = tercel("inspect", case / "model.onnx", *flags, env=stand_in)
    report = json.loads(succeeded(done))
    plans, texts = (
        [k for segment in report[part]["segments"] for k in segment["kernels"]] for part in ("plan", "code")
    )
    assert plans and texts
    assert max(kernel["shared_bytes"] for kernel in plans) <= SHARED_KIB[card] * 1024
    for code in {kernel["code"] for kernel in texts}:
        (tmp_path / "kernel.ptx").write_text(code)
        architecture = f"{card}a" if card in ("sm_90", "sm_120") else card
        assembled = run(ptxas, "--verbose", f"--gpu-name={architecture}", "kernel.ptx", cwd=tmp_path)
        succeeded(assembled)
        assert all(int(size) <= SHARED_KIB[card] * 1024 for size in re.findall(r"(\d+) bytes smem", assembled.stderr))
