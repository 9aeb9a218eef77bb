"""No primitive may loop long in few threads, or spend many on little, whatever its tensors' proportions.

Each is compiled for a long-thin, a square and a short-wide matrix, and judged by its launches without running. A
launch takes as many steps as one thread makes accesses, times the waves in which a card gets through its threads.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.harness import BUILD, make_model, node, run, save, succeeded

ELEMENTS, CARD_THREADS = 1 << 22, 1 << 16
SHAPES = [(rows, ELEMENTS // rows) for rows in (1, 4, 64, 2048, 1 << 16, 1 << 20, ELEMENTS)] + [
    (3, 1398101),
    (1398101, 3),
]
FLOAT, INT64, BYTE = TensorProto.FLOAT, TensorProto.INT64, TensorProto.UINT8
# The steps allowed, where touching each element once takes 64. Sorting compares each element some hundreds of times.
STREAMING, SORTING = 64 * 16, 64 * 1200


def one(op, *inputs, outputs=1, **attributes):
    """An input is a shape of floats, a type and a shape, or a constant array."""
    names = [f"x{place}" for place in range(len(inputs))]
    constants = {name: value for name, value in zip(names, inputs, strict=True) if isinstance(value, np.ndarray)}
    typed = {
        name: given if isinstance(given[-1], tuple) else (FLOAT, given)
        for name, given in zip(names, inputs, strict=True)
        if name not in constants
    }
    results = [f"y{place}" for place in range(outputs)]
    ports = [helper.make_tensor_value_info(name, *typed[name]) for name in typed]
    return make_model(
        [node(op, names, results, **attributes)],
        ports,
        map(helper.make_empty_tensor_value_info, results),
        constants,
        23,
    )


def ints(*values):
    return np.array(values, np.int64)


def along(axis, r, c):
    x, length = (r, c), (r, c)[axis]
    halved = (max(r // 2, 1), c) if axis == 0 else (r, max(c // 2, 1))
    yield "gather_one", one("Gather", x, (INT64, (1,)), axis=axis)
    yield "gather_all", one("Gather", x, (INT64, (length,)), axis=axis)
    yield "gather_bytes", one("Gather", (BYTE, x), (INT64, (length,)), axis=axis)
    yield "gather_elements", one("GatherElements", x, (INT64, x), axis=axis)
    yield "scatter", one("ScatterElements", x, (INT64, x), x, axis=axis)
    yield "scatter_add", one("ScatterElements", x, (INT64, x), x, axis=axis, reduction="add")
    yield "concat", one("Concat", x, x, halved, axis=axis)
    yield "reverse", one("Slice", x, ints(-1), ints(-length - 1), ints(axis), ints(-1))
    yield "pad", one("Pad", x, ints(1 - axis, axis, 0, 0), mode="edge")
    yield "sum", one("ReduceSum", x, ints(axis))
    yield "argmax", one("ArgMax", x, axis=axis)
    yield "softmax", one("Softmax", x, axis=axis)
    yield "cumsum", one("CumSum", x, np.array(axis), exclusive=axis)
    yield "topk_sort", one("TopK", x, ints(min(2, length)), axis=axis, outputs=2)


def sweep(r, c):
    x = (r, c)
    for axis in (0, 1):
        yield from ((f"{name}_{axis}", model) for name, model in along(axis, r, c))
    yield "transpose", one("Transpose", x)
    yield "broadcast", one("Add", (r, 1), (1, c))
    yield "tile", one("Tile", (1, c), ints(r, 1))
    yield "gather_nd", one("GatherND", x, (INT64, (r, 1)))
    yield "scatter_nd", one("ScatterND", x, (INT64, (r, 1)), x)
    yield "scatter_nd_add", one("ScatterND", x, (INT64, (r, 1)), x, reduction="add")
    yield "sum_all", one("ReduceSum", x)
    yield "norm", one("LayerNormalization", x, (c,))
    yield "pool", one("GlobalAveragePool", (1, r, c))
    yield "window", one("MaxPool", (1, r, c), kernel_shape=[min(c, 3)])
    yield "matrix_vector", one("MatMul", x, (c, 1))
    yield "vector_matrix", one("MatMul", (1, r), x)
    yield "dots", one("MatMul", (r, 1, c), (r, c, 1))


def launches(models, target, folder):
    """Each model's kernels, with their steps."""
    paths = [save(model, folder / f"{number}.onnx") for number, model in enumerate(models)]
    found = [[] for _ in paths]
    for line in succeeded(run(BUILD / "list-launches", target, "fp32", *paths)).splitlines():
        number, kernel, threads, accesses = line.split()
        found[int(number)].append((kernel, -(-int(threads) // CARD_THREADS) * int(accesses)))
    return found


@pytest.mark.parametrize("target", ["sm_86", "plain_1"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_work_is_spread(shape, target, tmp_path):
    models = dict(sweep(*shape))
    slow = {}
    for name, kernels in zip(models, launches(models.values(), target, tmp_path), strict=True):
        assert kernels
        allowed = SORTING if name.startswith(("topk", "scatter_add", "scatter_nd_add")) else STREAMING
        slow |= {f"{name} {kernel}": steps for kernel, steps in kernels if steps > allowed}
    assert slow == {}
