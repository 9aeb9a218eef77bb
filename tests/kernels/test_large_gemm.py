"""The kernels that Hopper keeps for large products are within reach, and exact."""

import json

import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.product_cases import block_quantized, linear, matmul

BACKENDS = ["sm_90", *gpu_backends()]
# The ends of kernels' names, and what makes a case that has such a tiling.
TILINGS = {
    "multicast": lambda: linear(1000, 1280, 768, residual=True),
    "multicast_persistent": lambda: matmul(((2200, 776), (776, 1000))),
    "multicast_pingpong": lambda: linear(2300, 1024, 768),
    "pingpong": lambda: linear(90000, 72, 64, residual=True),  # B stays in the stages, and quads are transposed
    "persistent_streamk": lambda: linear(1100, 1024, 900, residual=True),
    "pingpong_streamk": lambda: linear(1100, 1024, 700),
    "multicast_pingpong_streamk": lambda: linear(2304, 1024, 768),
    "4bit_persistent": lambda: block_quantized([70], 9000, 272, 4, 32),
    "4bit_split3": lambda: block_quantized([48], 130, 1400, 4, 64, "packed"),
}
STREAMED = {
    "dense": lambda: linear(12, 2056, 4096),
    "packed": lambda: block_quantized([12], 4100, 4096, 8, 128, "packed"),
}
# Several rounds with a ragged last tile, rings that wrap around, and an input that is too large for shared memory.
PERSISTENT = {
    "dense": lambda: linear(1, 4300, 1216, residual=True),
    "dense_deep": lambda: linear(5, 40, 9000),
    "packed": lambda: block_quantized([1], 9010, 1270, 4, 16, "packed"),
    "packed_8": lambda: block_quantized([1, 12], 70, 1152, 8, 128, "packed"),
    "packed_long_blocks": lambda: block_quantized([1], 2200, 768, 4, 256),
    "packed_ragged": lambda: block_quantized([1, 2], 2200, 576, 4, 32),
    "packed_deep": lambda: block_quantized([1, 3], 20, 20224, 4, 32),
}


def product_kernel(folder, *flags):
    report = succeeded(on_backend("sm_90", "inspect", folder / "model.onnx", "--json", "--precision=fp16", *flags))
    (segment,) = json.loads(report)["plan"]["segments"]
    (name,) = (kernel["name"] for kernel in segment["kernels"] if kernel["step"] == "matmul")
    return name


def require_exact(backend, folder):
    succeeded(on_backend(backend, "test", folder, "--precision=fp16", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ending", TILINGS)
def test_tiling_is_exact(ending, backend, tmp_path, monkeypatch):
    product_cases.write(tmp_path, *TILINGS[ending]())
    for rank in range(256):
        monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
        if product_kernel(tmp_path).endswith(ending):
            break
    else:
        pytest.fail(f"no kernel's name ends in {ending}")
    require_exact(backend, tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["dense", slow("packed")])
def test_few_rows_stream_large_weights(name, backend, tmp_path):
    product_cases.write(tmp_path, *STREAMED[name]())
    assert "wgmma" in product_kernel(tmp_path, "--shape=x=12x4096")
    require_exact(backend, tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PERSISTENT)
def test_persistent_gemv_is_exact(name, backend, tmp_path):
    nodes, runs, constants = PERSISTENT[name]()
    product_cases.write(tmp_path, nodes, runs, constants)
    kernel = product_kernel(tmp_path, "--shape=x={}x{}".format(*runs[0]["x"].shape))
    assert "gemv" in kernel
    assert kernel.endswith("persistent")
    require_exact(backend, tmp_path)
