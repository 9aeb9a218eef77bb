"""Checks of a GPU provider's life in a process. Each runs in a process of its own, on a real or a software device."""

import os
import signal
import time
import traceback
from unittest import mock

import numpy as np

import tercel
from tests.support.harness import Case, node

DEVICE_ERROR = 5
WEIGHT = np.arange(64, dtype=np.float32).reshape(8, 8)


def open_product(provider, **options):
    product = [node("MatMul", ["x", "w"], ["y"])]
    case = Case(product, {"x": WEIGHT}, {"y": WEIGHT}, {"w": WEIGHT}, shapes={"x": ["n", 8], "y": ["n", 8]})
    return tercel.InferenceSession(case.model().SerializeToString(), providers=[provider], **options)


def check_product(session, rows):
    x = np.arange(rows * 8, dtype=np.float32).reshape(rows, 8) % 5
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x @ WEIGHT)


def many_in_turn(provider, count=100):
    """No session outlives its turn, so each makes a new device. Some drivers can be loaded only about thirty times."""
    for turn in range(count):
        check_product(open_product(provider), 1 + turn % 3)


def large_outputs(provider, computes=True):
    """On CUDA they lie in page-locked blocks, each of which is used again once the last view of it is gone."""
    session, kept, addresses = open_product(provider), [], []
    for turn in range(16):
        x = np.full((20_000 + turn, 8), turn, np.float32)
        (y,) = session.run(None, {"x": x})
        if computes:
            np.testing.assert_array_equal(y, x @ WEIGHT)
        addresses += [] if y.flags.owndata else [y.ctypes.data]
        if turn % 4 == 3:
            y[:] = -turn
            kept.append((y[5:9].T, -turn))
        session.settle()
    assert len(addresses) > len(set(addresses)) > 3 if provider == "cuda" else not addresses
    in_a_child(kept[-1][0].fill, 7)
    del session, y
    assert all((view == value).all() for view, value in kept)


def outputs_wait_for_the_default_stream():
    """Another library's asynchronous copy may still be reading the array that was dropped."""
    from tercel import _pinned

    pool, byte = _pinned.PinnedOutputs(open_product("cuda")._handle), np.dtype(np.uint8)
    with mock.patch.object(_pinned, "library", wraps=_pinned.library) as library:
        for _ in range(2):
            pool.empty((1 << 20,), byte)
            pool.settle()
        library.tercel_session_synchronize.assert_not_called()
        assert not pool.empty((1 << 20,), byte).flags.owndata
        library.tercel_session_synchronize.assert_called_once_with(pool._session, _pinned.DEFAULT_STREAM)


def outputs_beyond_the_pinned_limit():
    """Small blocks give way to a larger one that then fits, and to no other."""
    from tercel import _pinned

    _pinned.MOST_BYTES = 8 << 20
    pool, byte = _pinned.PinnedOutputs(open_product("cuda")._handle), np.dtype(np.uint8)

    def settled(megabytes):
        for _ in range(2):
            pool.empty((megabytes << 20,), byte)
            pool.settle()
        return pool.empty((megabytes << 20,), byte)

    small, large = settled(1).ctypes.data, settled(4)
    held = settled(1)
    assert held.ctypes.data == small and not large.flags.owndata
    other = settled(1)
    address = other.ctypes.data
    del other
    assert settled(4).flags.owndata
    assert pool.empty((1 << 20,), byte).ctypes.data == address
    del held
    assert not settled(4).flags.owndata


def serve_or_refuse(provider):
    """In a forked child the provider works, or it names the fork as the cause and `auto` takes another."""
    try:
        session = open_product(provider)
    except tercel.Error as error:
        if error.code != DEVICE_ERROR or "forked after its parent had used" not in str(error):
            raise
        print(f"refused in the child: {error}", flush=True)
        session = open_product("auto")
        assert not session.get_providers()[0].lower().startswith(provider)
    check_product(session, 3)


def in_a_child(work, *arguments):
    """Fails with the child's exception or signal. A child that hangs is ended by an alarm."""
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        status = 1
        try:
            signal.alarm(60)
            work(*arguments)
            status = 0
        except BaseException:
            os.write(writer, traceback.format_exc().encode())
        finally:
            os._exit(status)
    os.close(writer)
    with open(reader) as pipe:
        failure = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, f"the child ended with status {status}: {failure.strip() or signal.strsignal(abs(status))}"


def after_a_fork(provider):
    check_product(open_product(provider), 2)
    in_a_child(serve_or_refuse, provider)
    check_product(open_product(provider), 4)


def beside_a_graph_capture(provider):
    """While PyTorch captures in the global mode, Tercel compiles in the background, keeps warm, opens and closes."""
    import torch

    session = open_product(provider, keep_warm=1)
    numbers, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    check_product(session, 5)
    with torch.cuda.graph(graph):
        numbers += 1
        for _ in range(20):
            check_product(session, 5)
        session.settle()
        time.sleep(0.05)
        check_product(open_product(provider), 7)
        numbers *= 2
    for _ in range(2):
        graph.replay()
    assert numbers.tolist() == [6] * 8
    binding = session.io_binding()
    binding.bind_cpu_input("x", WEIGHT[:5])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], WEIGHT[:5] @ WEIGHT)
    assert binding.report("plan")["segments"][0]["specialized"], "the compilation in the background failed"
