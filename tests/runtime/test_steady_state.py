"""Warming up, memory limits, outputs that stay on the device, idleness and data races."""

import os
import platform
import sys

import numpy as np
import pytest

import tercel
from tests.support.harness import DIGITS, ROOT, gpu_backends, make_model, node, port, run, succeeded

on_each_provider = pytest.mark.parametrize("provider", ["cpu", *gpu_backends()])


def images(count):
    return np.random.default_rng(count).random((count, 1, 8, 8), np.float32)


def doubler(provider):
    x = np.zeros(1, np.float32)
    model = make_model([node("Add", ["x", "x"], ["y"])], [port("x", x, ["n"])], [port("y", x, ["n"])])
    return tercel.InferenceSession(model.SerializeToString(), providers=[provider])


@on_each_provider
def test_a_warmed_shape_compiles_allocates_and_records_nothing(provider):
    session = tercel.InferenceSession(DIGITS, providers=[provider], specialize="eager")
    binding, stages = session.io_binding(), []
    binding.warm_up({"image": (5, 1, 8, 8)}, lambda *stage: stages.append(stage))
    assert stages[0] == ("warm-up", 0, 1) and stages[-1] == ("warm-up", 1, 1)
    before = binding.report("counters")
    binding.bind_cpu_input("image", images(5))
    session.run_with_iobinding(binding)
    after = binding.report("counters")
    assert all(after[key] == before[key] > 0 for key in ("compilations", "allocations", "recordings"))


@on_each_provider
def test_warming_up_leaves_state_alone_and_can_be_cancelled(provider):
    session = doubler(provider)
    binding, state = session.io_binding(), session.to_device(np.ones(3, np.float32))
    with pytest.raises(tercel.InvalidArgument, match="input 'x' needs a bound value"):
        binding.warm_up()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    with pytest.raises(tercel.Cancelled):
        binding.warm_up(progress=lambda *_: True)
    with pytest.raises(ZeroDivisionError):
        binding.warm_up(progress=lambda _, done, total: total / done)
    with pytest.raises(tercel.InvalidArgument, match="rank 1"):
        binding.warm_up({"x": (2, 2)})
    for _ in range(3):
        binding.warm_up()
        binding.warm_up({"x": (9,)})
        binding.start()
        binding.wait()
    assert state.numpy().tolist() == [8, 8, 8]


@on_each_provider
def test_taken_outputs_feed_back_and_are_never_overwritten(provider):
    session = doubler(provider)
    binding = session.io_binding(outputs="device")
    binding.bind_output("y")
    with pytest.raises(tercel.InvalidArgument, match="no finished run"):
        binding.get_outputs()
    values = [session.to_device(np.ones(2, np.float32))]
    for _ in range(4):
        binding.bind_ortvalue_input("x", values[-1])
        session.run_with_iobinding(binding)
        values += binding.get_outputs()
    values[-2].update_inplace([0, 0])
    session.run_with_iobinding(binding)
    assert [value.numpy()[0] for value in values + binding.get_outputs()] == [1, 2, 4, 0, 16, 0]


@on_each_provider
def test_memory_is_capped_and_trimmed(provider):
    session = tercel.InferenceSession(DIGITS, providers=[provider], specialize="off")

    def held_after(binding, *batches):
        for batch in batches:
            binding.warm_up({"image": (batch, 1, 8, 8)})
        return binding.report("counters")["held_bytes"]

    needed = held_after(session.io_binding(), 110)
    assert held_after(session.io_binding(), 100, 110) > needed  # room to grow
    capped = session.io_binding(memory_limit=needed + needed // 50)
    assert held_after(capped, 100, 110) <= needed + needed // 50
    with pytest.raises(tercel.Error, match="memory_limit"):
        held_after(capped, 200)
    assert held_after(capped, 110) == needed
    capped.trim()
    assert held_after(capped) == 0


def test_an_idle_session_uses_no_processor():
    program = f"""
import time, numpy, tercel
session = tercel.InferenceSession({str(DIGITS)!r}, threads=4)
session.run(None, {{"image": numpy.ones((256, 1, 8, 8), "f4")}})
time.sleep(0.2)
before = time.process_time()
time.sleep(0.5)
print(time.process_time() - before)"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python"), "OPENBLAS_NUM_THREADS": "1"}
    assert float(succeeded(run(sys.executable, "-c", program, env=environment))) < 0.02


@pytest.mark.full
def test_threads_are_free_of_races(tmp_path):
    """ThreadSanitizer, on the CPU provider, the interpreter and the stand-in driver."""
    tests = ["test_pool", "test_session_runs", "tests/fake_cuda/test_cuda_session"]
    succeeded(run("cmake", "-S", ROOT, "-B", tmp_path, "-DTERCEL_TESTS=ON", "-DCMAKE_C_FLAGS=-fsanitize=thread -g1"))
    targets = [test.split("/")[-1] for test in tests]
    succeeded(run("cmake", "--build", tmp_path, "--parallel", os.cpu_count(), "--target", *targets, timeout=1800))
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1 allocator_may_return_null=1"}
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    prefix = fixed if run(*fixed, "true").returncode == 0 else []
    for test in tests:
        assert succeeded(run(*prefix, tmp_path / test, env=environment)).endswith(" 0 failed\n")
