"""Waits until the GPU has finished what other processes left on it."""

import time
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

import tercel
from bench.tercel_contender import settled
from bench.timing import Call

# A GPU gives each busy process slices of a millisecond or more, for which even the shortest kernel waits.
PROMPT_SECONDS, PROMPT_CALLS = 5e-4, 20
PATIENCE_SECONDS = 10


def shortest_call(provider: str) -> Call:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    session = tercel.InferenceSession(model.SerializeToString(), providers=[provider])
    return settled(session, {"x": np.ones(1, np.float32)}, provider)[1]


def wait_until_idle(call: Call, clock: Callable[[], float] = time.perf_counter) -> float:
    """Returns the seconds that it waited. `call` is that of `shortest_call`."""
    first, prompt = clock(), 0
    while prompt < PROMPT_CALLS:
        if (start := clock()) > first + PATIENCE_SECONDS:
            raise TimeoutError("another process keeps the GPU busy")
        call()
        prompt = prompt + 1 if clock() - start < PROMPT_SECONDS else 0
    return clock() - first
