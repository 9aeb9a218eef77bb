"""Uses of the Python package on WebGPU. test_webgpu.py runs each in a process whose environment names the driver."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tercel
from tests.runtime import test_kv_cache
from tests.support.harness import Case, node

ROWS = np.arange(40, dtype=np.float32).reshape(10, 4)


def open_gather(provider="webgpu", **options):
    nodes = [node("Gather", ["rows", "places"], ["taken"], "culprit"), node("Neg", ["taken"], ["y"])]
    case = Case(nodes, {"places": [0]}, {"y": ROWS}, {"rows": ROWS}, shapes={"places": ["n"], "y": ["n", 4]})
    return tercel.InferenceSession(case.model().SerializeToString(), providers=[provider], **options)


def names():
    assert "WebGpuExecutionProvider" in tercel.get_available_providers()
    assert open_gather("WebGpuExecutionProvider").get_providers()[0] == "WebGpuExecutionProvider"


def growing_cache():
    test_kv_cache.check_other_uses("webgpu", {"limits": "default"})


def growing_caches():
    test_kv_cache.check_all("webgpu", limits="default")


def threads():
    """They share the GPU, and one's bad index is not another's."""
    shared = open_gather()

    def work(number):
        session = shared if number % 2 else open_gather()
        for run in range(40):
            places = np.arange(1 + (number + run) % 9)
            if run % 7 == number:
                with pytest.raises(tercel.Error, match=r"culprit.*out of range"):
                    session.run(None, {"places": places + 10})
            np.testing.assert_array_equal(session.run(None, {"places": places})[0], -ROWS[places])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def steady_runs():
    """Commands are encoded a run ahead, and must still see new contents and new buffers."""
    session = open_gather(specialize="off")
    binding, places = session.io_binding(outputs="device"), np.zeros(3, np.int64)
    binding.bind_output("y", "webgpu")
    binding.bind_ortvalue_input("places", tercel.OrtValue.ortvalue_from_numpy(places))
    for run in range(12):
        places[:] = run % 10
        if run == 4:
            before = binding.report("counters")
        if run == 8:
            after = binding.report("counters")
            assert all(after[key] == before[key] for key in ("allocations", "recordings", "rebinds"))
        if run >= 8:
            binding.clear_binding_inputs()
            binding.bind_ortvalue_input("places", session.to_device(places))
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], -ROWS[places])


def parts_of_words():
    """A growing tensor's rows of bytes start and end anywhere, and copies must spare their neighbours."""
    row = np.zeros((3, 1), np.int8)
    case = Case([node("Neg", ["x"], ["y"])], {"x": row}, {"y": row}, shapes={"x": [3, "n"], "y": [3, "n"]})
    session = tercel.InferenceSession(case.model().SerializeToString(), providers=["webgpu"])
    for length in range(1, 8):
        expected, x = np.full((3, 7), 99, np.int8), np.arange(3 * length, dtype=np.int8).reshape(3, length)
        storage, binding = session.to_device(expected), session.io_binding()
        growing = storage.growing(1)
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", growing)
        session.run_with_iobinding(binding)
        expected[:, :length] = -x
        np.testing.assert_array_equal(storage.numpy(), expected)
        growing.update_inplace(x)
        expected[:, :length] = x
        np.testing.assert_array_equal(storage.numpy(), expected)
        np.testing.assert_array_equal(growing.numpy(), x)


def too_much_memory():
    session = open_gather(keep_warm=1)
    with pytest.raises(tercel.Error, match="out of GPU memory"):
        session.empty((1 << 50,), np.uint8)
    np.testing.assert_array_equal(session.run(None, {"places": np.array([1])})[0], -ROWS[1:2])
