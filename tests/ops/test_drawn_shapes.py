"""The CPU's pools and copies at seeded shapes, in both layouts and with open sizes, against numpy."""

import itertools

import numpy as np
import pytest

import tercel
from tests.support.text_models import parse

each_setting = pytest.mark.parametrize(
    ("isa", "is_open", "threads"), [(None, False, 1), (None, True, 3), ("portable", False, 3)]
)
TYPE_NAMES = {np.uint8: "uint8", np.int16: "int16", np.float32: "float", np.int64: "int64"}


@pytest.fixture
def run(monkeypatch, isa, is_open, threads):
    if isa:
        monkeypatch.setenv("TERCEL_CPU_ISA", isa)

    def run_nodes(nodes, x, open_axes, **constants):
        sizes = ",".join(f"n{i}" if is_open and i in open_axes else str(size) for i, size in enumerate(x.shape))
        model = parse(f"g ({TYPE_NAMES[x.dtype.type]}[{sizes}] x) => (y) {{ {nodes} }}", **constants)
        session = tercel.InferenceSession(model.SerializeToString(), providers=["cpu"], threads=threads)
        return session.run(None, {"x": np.ascontiguousarray(x)})[0]

    return run_nodes


def pooled(x, is_max, kernel, strides, dilations, pads):
    rank = len(kernel)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=np.nan)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, 2 + rank))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    return (np.nanmax if is_max else np.nanmean)(windows, tuple(range(-rank, 0)))


@each_setting
@pytest.mark.parametrize("seed", range(4))
def test_pools(run, seed):
    random = np.random.default_rng(seed)
    for rank, channels in itertools.product((1, 2, 3), (1, 3, 20, 70)):
        sides = [(9, 40, 20000 // channels), (3, 7, 30, 150), (2, 5, 12)][rank - 1]
        space = random.choice(sides, rank)
        dilations = random.choice([1, 1, 1, 2], rank)
        kernel = np.minimum(random.choice([1, 2, 3, 4, 5, 9, 17], rank), (space - 1) // dilations + 1)
        strides = random.choice([1, 1, 2, 2, 3, 5, 14], rank)
        pads = random.integers(0, np.tile(kernel, 2)) * random.integers(2)
        x = random.integers(-99, 9, (2, channels, *space)).astype(np.float32)
        window = f"kernel_shape={kernel.tolist()}, strides={strides.tolist()}, dilations={dilations.tolist()}"
        last, first = [0, *range(2, rank + 2), 1], [0, rank + 1, *range(1, rank + 1)]
        for op, (source, result) in itertools.product(("MaxPool", "AveragePool"), ("ff", "ll", "lf", "fl")):
            same = list(range(rank + 2))
            nodes = f"""a = Transpose<perm={first if source == "l" else same}>(x)
                b = {op}<{window}, pads={pads.tolist()}>(a)
                y = Transpose<perm={last if result == "l" else same}>(b)"""
            got = run(nodes, x.transpose(last) if source == "l" else x, {0, 2, 3} - {rank + 1 if source == "l" else 1})
            wanted = pooled(x, op == "MaxPool", kernel, strides, dilations, pads)
            np.testing.assert_allclose(got.transpose(first) if result == "l" else got, wanted, 1e-6, err_msg=nodes)


@each_setting
def test_a_pool_spreads_nan_over_its_windows_alone(run):
    x = np.zeros((1, 30, 9, 9), np.float32)
    x[0, 7, 0, 8] = np.nan
    for op in "MaxPool", "AveragePool":
        got = run(f"y = {op}<kernel_shape=[5,5], pads=[2,2,2,2]>(x)", x, {2, 3})
        assert np.argwhere(np.isnan(got)).tolist() == [[0, 7, i, j] for i in range(3) for j in range(6, 9)]


def moves(random, x):
    """Each has its nodes, their constants and the right result."""
    order, axis = random.permutation(x.ndim), int(random.integers(x.ndim))
    yield f"y = Transpose<perm={order.tolist()}>(x)", {}, x.transpose(order)
    repeats = random.choice([1, 1, 2, 3], x.ndim)
    yield "y = Tile(x, repeats)", {"repeats": repeats}, np.tile(x, repeats)
    wide = np.repeat(np.expand_dims(x, axis + 1), random.choice([2, 3, 40]), axis + 1)
    yield "a = Unsqueeze(x, at) y = Expand(a, shape)", {"at": [axis + 1], "shape": wide.shape}, wide
    yield f"y = Concat<axis={axis}>(x, x, x)", {}, np.concatenate([x] * 3, axis)
    steps = random.choice([1, 1, 2, 3, -1, -2], x.ndim)
    bounds = {"starts": np.where(steps > 0, 1, -1), "ends": steps << 30, "axes": np.arange(x.ndim), "steps": steps}
    sliced = x[tuple(slice(1 if step > 0 else None, None, step) for step in steps)]
    yield "y = Slice(x, starts, ends, axes, steps)", bounds, sliced
    for mode in "constant", "edge", "reflect", "wrap":
        pads = random.choice([0, 0, 1, 2, 9], (2, x.ndim))
        padded = np.pad(x, pads.T, mode, **({"constant_values": 7} if mode == "constant" else {}))
        constants = {"pads": pads.ravel(), "fill": x.dtype.type(7)}
        yield f'y = Pad<mode="{mode}">(x, pads, fill)', constants, padded
        yield (
            f'a = Pad<mode="{mode}">(x, pads, fill) y = Transpose<perm={order.tolist()}>(a)',
            constants,
            padded.transpose(order),
        )


@each_setting
@pytest.mark.parametrize("dtype", TYPE_NAMES)
def test_copies(run, dtype):
    random = np.random.default_rng(np.dtype(dtype).itemsize)
    for shape in (3000,), (1100, 3), (5, 700), (70, 131), (2, 400, 2), (19, 21, 37), (4, 13, 17, 6), (40, 90, 80):
        x = random.integers(0, 120, shape).astype(dtype)
        for nodes, constants, wanted in moves(random, x):
            np.testing.assert_array_equal(run(nodes, x, {0, 2}, **constants), wanted, f"{nodes} {shape} {constants}")
