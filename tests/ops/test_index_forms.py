"""On a GPU, regular indices become views and choices, odd heads are padded in the weights, and scatters take tiles."""

import json

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.product_cases import after_conv, node, normal, random

BACKENDS = ["sm_90", slow("plain_32"), *gpu_backends()]


def resized(scale, image=(1, 8, 6, 8), channels=16, then_conv=True, **attributes):
    nodes = [node("Resize", ["c", "", "scales"], ["r"], **{"mode": "linear"} | attributes)]
    nodes += [node("Conv", ["r", "w2"], ["y"]) if then_conv else node("Neg", ["r"], ["y"])]
    return after_conv([image], channels, *nodes, scales=np.float32([1, 1, scale, scale]), w2=normal(8, channels, 1, 1))


def gathered(*indices):
    return [node("Gather", ["x", "i"], ["y"], axis=1)], [{"x": normal(3, 12, 5)}], {"i": np.int64(indices)}


def assigned(shape, *ranges):
    """x[ranges] = u, between two maps."""
    indices = np.stack(np.meshgrid(*ranges, indexing="ij"), -1)
    nodes = [node("Neg", ["x"], ["a"]), node("ScatterND", ["a", "i", "u"], ["b"]), node("Abs", ["b"], ["y"])]
    return nodes, [{"x": normal(*shape), "u": normal(*indices.shape[:-1], *shape[len(ranges) :])}], {"i": indices}


def assigned_in_turn(added=None):
    """x[i] = u three times, as a traced loop writes its steps. `added` is an earlier state, or its product."""
    nodes = [node("Neg", ["x"], ["x0"])]
    nodes += [node("ScatterND", [f"x{turn}", f"i{turn}", "u"], [f"x{turn + 1}"]) for turn in range(3)]
    constants = {"i0": np.int64([[3], [7]]), "i1": np.int64([[7], [0]]), "i2": np.int64([[39], [3]])}
    if added == "product":
        nodes += [node("MatMul", ["x2", "w"], ["product"])]
        constants["w"] = normal(16, 16) / 4
    nodes += [node("Add", ["x3", added], ["y"]) if added else node("Identity", ["x3"], ["y"])]
    return nodes, [{"x": normal(40, 16), "u": normal(2, 16)}], constants


def combined(reduction, shape, axis, count, dtype=np.float32):
    updates = (*shape[:axis], count, *shape[axis + 1 :])
    feed = {"x": normal(*shape) * 9, "u": normal(*updates) * 9} if reduction != "mul" else {}
    feed = feed or {"x": normal(*shape), "u": 1 + normal(*updates) / 50}
    feed = {name: array.astype(dtype) for name, array in feed.items()}
    feed["i"] = random.integers(-shape[axis], shape[axis] - 2, updates)
    scatter = node("ScatterElements", ["x", "i", "u"], ["s"], axis=axis, reduction=reduction)
    return [scatter, node("Cast", ["s"], ["y"], to=1)], [feed], {}


def messages(reduction, nodes, edges, *width, by_slices=False):
    """A graph network's sum over edges. One node has half of them, and some have none."""
    places = random.integers(-nodes, nodes - 3, (edges, 1)) * random.integers(0, 2, (edges, 1))
    feed = {"x": normal(nodes, *width), "u": normal(edges, *width), "i": places - (places // 3 == -1) * 3}
    if by_slices:
        return [node("ScatterND", ["x", "i", "u"], ["y"], reduction=reduction)], [feed], {}
    spread = [node("Shape", ["u"], ["shape"]), node("Expand", ["i", "shape"], ["all"])]
    return [*spread, node("ScatterElements", ["x", "all", "u"], ["y"], reduction=reduction)], [feed], {}


def attention(heads, size, normalizes=False, is_packed=False, tokens=(20,)):
    width, nodes = heads * size, []
    constants = {"heads": np.int64([0, 0, -1, size]), "rows": np.int64([0, 0, width]), "scale": np.float32(size**-0.5)}
    for name in ["all"] if is_packed else "qkv":
        columns = width * (3 if is_packed else 1)
        constants |= {f"w{name}": normal(16, columns) / 4, f"b{name}": normal(columns)}
        nodes += [node("MatMul", ["x", f"w{name}"], [f"{name}0"]), node("Add", [f"b{name}", f"{name}0"], [f"{name}1"])]
        nodes += [node("Reshape", [f"{name}1", "heads"], [f"{name}2"])]
    nodes += [node("Split", ["all2"], ["q2", "k2", "v2"], axis=2, num_outputs=3)] if is_packed else []
    for name, order in zip("qkv", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True):
        nodes += [node("LpNormalization" if normalizes and name != "v" else "Identity", [f"{name}2"], [f"{name}3"])]
        nodes += [node("Transpose", [f"{name}3"], [name], perm=order)]
    nodes += [
        node("MatMul", ["q", "k"], ["products"]),
        node("Mul", ["products", "scale"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "v"], ["o"]),
        node("Transpose", ["o"], ["t"], perm=[0, 2, 1, 3]),
        node("Reshape", ["t", "rows"], ["r"]),
        node("MatMul", ["r", "wo"], ["y"]),
    ]
    return nodes, [{"x": normal(2, count, 16)} for count in tokens], constants | {"wo": normal(width, 8)}


def any_above():
    nodes = [node("Greater", ["x", "limit"], ["g"]), node("Cast", ["g"], ["c"], to=7), node("ReduceMax", ["c"], ["m"])]
    runs = [{"x": np.float32(np.arange(40_000) == place)} for place in (-1, 39_999)]
    return [*nodes, node("Cast", ["m"], ["y"], to=1)], runs, {"limit": np.float32(0.5)}


def thin_concat():
    nodes = [node("Sigmoid", ["c"], ["s"]), node("Concat", ["c", "s", "c"], ["all"], axis=1)]
    return after_conv([(1, 8, 12, 16)], 7, *nodes, node("Conv", ["all", "w2"], ["y"]), w2=normal(8, 21, 3, 3))


def with_flow():
    nodes = [node("Relu", ["c"], ["r"]), node("Conv", ["r", "w1"], ["d"]), node("Conv", ["c", "w2"], ["e"])]
    nodes += [node("Concat", ["d", "flow"], ["tail"], axis=1), node("Concat", ["e", "tail"], ["all"], axis=1)]
    weights = {"w1": normal(8, 16, 1, 1), "w2": normal(24, 16, 1, 1), "w3": normal(8, 34, 3, 3)}
    nodes, (feed,), constants = after_conv([(1, 8, 9, 7)], 16, *nodes, node("Conv", ["all", "w3"], ["y"]), **weights)
    return nodes, [feed | {"flow": normal(1, 2, 9, 7)}], constants


# Each case, whether any kernel may take indices from data, and its steps after the first if they matter.
CASES = {
    "doubled": (resized(2), False, "matmul map matmul"),
    "doubled_in_strips": (resized(2, (1, 8, 34, 32), 256), False, "matmul map matmul"),
    "tripled_cubic": (resized(3, mode="cubic"), False, None),
    "enlarged_planes": (resized(8, channels=3, then_conv=False), False, "matmul map"),
    "enlarged_asymmetric": (resized(4, coordinate_transformation_mode="asymmetric"), False, None),
    "halved": (resized(0.5, (1, 8, 12, 16)), False, "matmul map matmul"),
    "quartered_nearest": (resized(0.25, (1, 8, 16, 16), mode="nearest"), False, None),
    "aligned_corners": (resized(2, coordinate_transformation_mode="align_corners"), True, None),
    "every_third": (gathered(1, 4, 7, 10), False, None),
    "clamped": (gathered(0, 0, 3, 6, 9, 11), False, None),
    "nearly_regular": (gathered(1, 4, 7, 11, 10), True, None),
    "from_the_end": (gathered(-2, -1, 0, 1), True, None),
    "assigned_rows": (assigned((9, 16), range(2, 7)), False, ""),
    "assigned_block": (assigned((2, 6, 10), range(2), range(1, 4), range(3, 10)), False, ""),
    "assigned_plane": (assigned((3, 6, 10), [1], range(6)), False, ""),
    "assigned_alternately": (assigned((9, 16), range(0, 9, 2)), False, ""),
    "assigned_odd_columns": (assigned((3, 16), range(3), range(1, 16, 2)), False, ""),
    "assigned_with_steps": (assigned((7, 14), range(2, 7, 2), range(1, 14, 3)), False, ""),
    "assigned_backwards": (assigned((9, 16), range(8, -1, -2)), True, None),
    "assigned_in_turn": (assigned_in_turn(), True, "scatter scatter scatter"),
    "assigned_in_turn_and_read": (assigned_in_turn("x2"), True, None),
    "assigned_in_turn_and_multiplied": (assigned_in_turn("product"), True, None),
    "summed_rows": (combined("add", (20, 6), 0, 600), True, "scatter"),
    "largest_in_rows": (combined("max", (3, 50), 1, 700), True, "scatter"),
    "least_integers": (combined("min", (2, 9, 3), 1, 520, np.int32), True, "scatter map"),
    "product": (combined("mul", (30,), 0, 600), True, "scatter"),
    "summed_by_sorting": (combined("add", (50,), 0, 8200), True, None),
    "summed_messages": (messages("add", 900, 8203, 16), True, None),
    "largest_messages": (messages("max", 40, 8208, 2, 8, by_slices=True), True, None),
    "largest_of_int64": (combined("max", (2, 9), 1, 300, np.int64), True, None),
    "summed_bytes": (combined("add", (7,), 0, 300, np.int8), True, None),
    "odd_heads": (attention(3, 10), False, "matmul attention matmul"),
    "odd_heads_of_any_length": (attention(4, 15, tokens=(20, 33)), False, None),
    "packed_odd_heads": (attention(4, 6, is_packed=True), False, "matmul attention matmul"),
    "normalized_odd_heads": (attention(2, 12, normalizes=True), False, None),
    "any_above": (any_above(), False, None),
    "with_flow": (with_flow(), False, "matmul matmul matmul conv"),
    "thin_concat": (thin_concat(), False, None),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("precision", "bound"), [("fp16", 3e-3), slow("fp32", 1e-5)])
@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_the_reference(tmp_path, name, backend, precision, bound):
    product_cases.write(tmp_path, *CASES[name][0])
    succeeded(on_backend(backend, "test", tmp_path, f"--precision={precision}", f"--relative-l2={bound}"))


@pytest.mark.parametrize("name", [name for name in CASES if "in_turn" in name])
def test_the_cpu_assigns_in_turn(tmp_path, name):
    product_cases.write(tmp_path, *CASES[name][0])
    succeeded(on_backend("cpu", "test", tmp_path, "--relative-l2=1e-5"))


@pytest.mark.parametrize("name", [name for name in CASES if "any_length" not in name])
def test_plans(tmp_path, name):
    case, has_indices, steps = CASES[name]
    product_cases.write(tmp_path, *case)
    flags = "--precision=fp16", "--json", "--code"
    report = json.loads(succeeded(on_backend("sm_90", "inspect", tmp_path / "model.onnx", *flags)))
    assert (" bind " in report["code"]["segments"][0]["plan"]) == has_indices
    if steps is not None:
        assert [kernel["step"] for kernel in report["plan"]["segments"][0]["kernels"]][1:] == steps.split()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["summed_rows", "assigned_rows", "assigned_alternately", "largest_messages"])
def test_an_index_past_the_end_is_reported(tmp_path, backend, name):
    nodes, (feed,), constants = case = CASES[name][0]
    product_cases.write(tmp_path, *case)
    feed, constants = ({key: x + 6 if key == "i" else x for key, x in own.items()} for own in (feed, constants))
    (tmp_path / "model.onnx").write_bytes(product_cases.serialized(nodes, [feed], constants))
    np.savez(tmp_path / "feed.npz", **feed)
    done = on_backend(backend, "run", tmp_path / "model.onnx", "--input", tmp_path / "feed.npz")
    assert done.returncode and "out of range" in done.stderr


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
@pytest.mark.parametrize("count", [17, 512, 3000])
def test_colliding_updates_are_added_in_their_order(tmp_path, backend, count):
    product_cases.write(tmp_path, *combined("add", (9, 2), 0, count))
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0"))
