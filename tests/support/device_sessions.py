"""Checks of a GPU provider's life in a process. Each runs in a process of its own, on a real or a software device."""

import ctypes
import logging.handlers
import os
import signal
import time
import traceback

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


def without_fallbacks(provider):
    """A check of the device that fails by mistake costs only speed, so no comparison of results would show it."""
    logger, handler = logging.Logger("tercel", logging.WARNING), logging.handlers.BufferingHandler(1000)
    logger.addHandler(handler)
    tercel.set_logger(logger)
    check_product(open_product(provider, cache="off"), 3)
    assert not handler.buffer, [record.getMessage() for record in handler.buffer]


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


def _pool():
    from tercel import _pinned

    pool = _pinned.PinnedOutputs(open_product("cuda")._handle)

    def take(megabytes):
        """An array and its page-locked alias, or None."""
        arrays = pool.empty((megabytes << 20,), np.dtype(np.uint8))
        return arrays if isinstance(arrays, list) else None

    def settled(megabytes):
        for _ in range(2):
            take(megabytes)
            pool.settle()
        return take(megabytes)

    return take, settled


def outputs_across_a_fork():
    """Neither process sees what the other does to an array, or what later runs do once the parent has dropped it."""
    _, settled = _pool()
    array, alias = settled(1)
    alias.fill(3)
    assert array.ctypes.data != alias.ctypes.data and (array == 3).all()
    in_a_child(array.fill, 4)
    assert (array == 3).all()
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        os.read(reader, 1)
        os._exit(int((array != 3).any()))
    array[:1000] = 5
    del array, alias
    array, alias = settled(1)
    alias.fill(6)
    os.write(writer, b"!")
    assert (array == 6).all() and os.waitpid(child, 0)[1] == 0


def outputs_that_are_held_through_the_next_run():
    """Such a program needs two blocks of its largest size, and one miss brings both."""
    take, settled = _pool()
    held = settled(1)
    larger = settled(4)
    assert held and larger and take(4)


def outputs_beyond_the_pinned_limit():
    """Small blocks give way to a larger one that then fits, and to no other."""
    from tercel import _pinned

    _pinned.MOST_BYTES = 8 << 20
    take, settled = _pool()
    small, large = settled(1)[0].ctypes.data, settled(4)
    held = settled(1)
    assert held[0].ctypes.data == small and large
    address = settled(1)[0].ctypes.data
    assert not settled(4)
    assert take(1)[0].ctypes.data == address
    del held
    assert settled(4)


def _settled_on_large_outputs(provider):
    session, inputs = open_product(provider), [np.full((100_000, 8), turn, np.float32) for turn in range(4)]
    for x in inputs * 2:
        session.run(None, {"x": x})
        session.settle()
    return session, inputs


def outputs_beside_other_streams(provider):
    """A copy that waits on a busy stream keeps the values of its array, though that is dropped and runs go on."""
    import torch

    (session, inputs), copies = _settled_on_large_outputs(provider), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for x in inputs:
            torch.cuda._sleep(50_000_000)
            (y,) = session.run(None, {"x": x})
            assert not y.flags.owndata and not torch.from_numpy(y).is_pinned()
            copies.append(torch.from_numpy(y).cuda(non_blocking=True))
            del y
    torch.cuda.synchronize()
    for x, copy in zip(inputs, copies, strict=True):
        np.testing.assert_array_equal(copy.cpu().numpy(), x @ WEIGHT)


def outputs_beside_a_blocking_capture(provider):
    """Any use of the legacy default stream would end the capture of a blocking stream with an error."""
    session, inputs = _settled_on_large_outputs(provider)
    driver, context, stream, graph = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_void_p() for _ in range(3))
    assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) and not driver.cuCtxPushCurrent_v2(context)
    assert not driver.cuStreamCreate(ctypes.byref(stream), 0) and not driver.cuStreamBeginCapture_v2(stream, 0)
    held = [session.run(None, {"x": x})[0] for x in inputs]
    session.settle()  # more blocks are locked during the capture
    assert not driver.cuStreamEndCapture(stream, ctypes.byref(graph))
    assert not held[0].flags.owndata
    for x, y in zip(inputs, held, strict=True):
        np.testing.assert_array_equal(y, x @ WEIGHT)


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
