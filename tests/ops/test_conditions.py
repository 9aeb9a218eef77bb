"""On CUDA, an If or a Loop whose condition comes from data is a conditional region of one segment."""

import threading
import time

import numpy as np
import pytest

import tercel
from tests.support import count_cases, loop_cases
from tests.support.count_cases import segments_compiled
from tests.support.harness import gpu_backends, needs_gpu, on_backend, slow, succeeded
from tests.support.one_node import normal
from tests.support.random_graphs import write_case
from tests.support.text_models import parse

BACKENDS = ["sm_90", *gpu_backends()]
SIGN = "total = ReduceSum<keepdims=0>(x)  is_up = Greater(total, none)"


def branch(condition, then, otherwise):
    """The two bodies make t and e."""
    return f"If({condition})<then_branch=a () => (t) {{ {then} }}, else_branch=b () => (e) {{ {otherwise} }}>"


def loop(inputs, step, shown=""):
    """`step` makes `next` from `h`. The loop goes on while that is small."""
    test = "size = Abs(next)  most = ReduceMax<keepdims=0>(size)  more = Less(most, limit)"
    ports = f"(int64 i, bool c, h) => (bool more, next{shown and ', ' + shown})"
    return f"Loop<body=b {ports} {{ {step} {test} }}>({inputs})"


GROW = "next = Mul(h, factor)"
WHOLE = {
    "if": f"{SIGN}  y = {branch('is_up', 'p = MatMul(x, w)  t = Tanh(p)', 'e = Neg(x)')}",
    "constant branch": f"{SIGN}  y = {branch('is_up', 't = Identity(w)', 'e = Mul(w, total)')}",
    "index in the branch not taken": f"{SIGN}  at = Where(is_up, first, far)  "
    f"y = {branch('is_up', 't = Gather(x, at)', 'e = Gather(x, first)')}",
    "nested": f"{SIGN}  y = "
    + branch(
        "is_up",
        "big = Less(limit, total)  t = If(big)<then_branch=c () => (u) { u = Sin(x) }, "
        "else_branch=d () => (v) { v = Cos(x) }>",
        "e = Abs(x)",
    ),
    "nothing or some": f"{SIGN}  y = {branch('is_up', 't = Constant<value=float[0,80]{}>()', 'e = Neg(x)')}",
    "while": "y = " + loop("endless, go, x", GROW),
    "at most": "y = " + loop("five, go, x", GROW),
    "as many as rows": "n = Shape<end=1>(x)  m = Squeeze(n)  y = " + loop("m, go, x", GROW),
    "perhaps never": f"{SIGN}  at = Where(is_up, first, far)  y = "
    + loop("five, is_up, x", "row = Gather(x, at)  next = Add(h, row)"),
    "scan output": "last, y = " + loop("many, go, x", f"{GROW}  shown = Sin(next)", "shown"),
    "if in a loop": "y = "
    + loop(
        "many, go, x",
        "s = ReduceSum<keepdims=0>(h)  up = Greater(s, none)  next = "
        + branch("up", "t = Mul(h, factor)", "e = Neg(h)"),
    ),
    "loops in an if": f"{SIGN}  y = "
    + branch(
        "is_up",
        "t = " + loop("endless, go, x", GROW),
        'e = Loop<body=f (int64 j, bool d, g) => (bool d, k) { k = Cos(g) }>(five, "", x)',
    ),
}
# The host decides these.
PARTED = {
    "other shapes": f"{SIGN}  y = {branch('is_up', 't = Concat<axis=0>(x, x)', 'e = Neg(x)')}",
    "nothing or a bad index": f"{SIGN}  at = Where(is_up, far, first)  y = "
    + branch("is_up", "t = Constant<value=float[0]{}>()", "e = Gather(x, at)"),
    "a bad constant index in the branch not taken": f"{SIGN}  never = Less(total, total)  y = "
    + branch("never", "t = Gather(w, far)", "e = Gather(x, first)"),
    "a count as an index if it is small": "up = Greater(x, none)  at = NonZero(up)  n = Size(at)  few = Less(n, many)  "
    + f"y = {branch('few', 't = Gather(w, n)', 'e = Gather(x, first)')}",
    "a size as an index in a loop that never runs": f"{SIGN}  never = Less(total, total)  n = Size(x)  v = "
    + loop("five, never, x", "row = Gather(w, n)  next = Add(h, row)")
    + "  y = Neg(v)",
    "a host step in a branch": f"{SIGN}  u = Sin(x)  v = "
    + branch("is_up", "s = Optional(u)  t = OptionalGetElement(s)", "e = Neg(u)")
    + "  y = Add(u, v)",
    "an endless scan output": "last, v = "
    + loop("endless, go, x", f"{GROW}  shown = Sin(next)", "shown")
    + "  y = Neg(v)",
}
NUMBERS = {"none": np.float32(0), "limit": np.float32(60), "factor": np.float32(1.5), "go": True}
NUMBERS |= {"first": 0, "far": 999, "five": 5, "many": 40, "endless": 2**63 - 1}


def model_of(nodes):
    return parse(f"g (float[N,80] x) => (y) {{ {nodes} }}", w=normal(80, 80, scale=0.1), **NUMBERS)


def write(folder, nodes):
    feeds = [normal(5, 80, scale=0.1) + shift for shift in (0.1, -0.1, 50)] + [normal(7, 80) + 1, normal(7, 80) - 1]
    return count_cases.write(folder, model_of(nodes), [{"x": x} for x in feeds])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", WHOLE)
def test_one_variant_serves_every_condition(backend, name, tmp_path):
    assert segments_compiled(backend, write(tmp_path, WHOLE[name])) == (1, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PARTED)
def test_what_cannot_be_a_region_ends_the_segment(backend, name, tmp_path):
    assert segments_compiled(backend, write(tmp_path, PARTED[name]))[0] > 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seeds", [range(8), slow(range(8, 100))], ids=str)
def test_random_graphs_as_bodies_that_may_be_skipped(backend, seeds, tmp_path):
    for seed in seeds:
        write_case(tmp_path / str(seed), seed)
        loop_cases.wrap_in_loop(tmp_path / str(seed), lambda index, seed=seed: (index + seed) % 3)
        loop_cases.start_loop_by_data(tmp_path / str(seed))
    succeeded(on_backend(backend, "test", tmp_path, "--quiet", "--option=specialize=off"))


@needs_gpu(gpu_backends())
@pytest.mark.parametrize("name", ["if in a loop", "loops in an if"])
def test_without_graphs_the_host_tests_the_conditions(name, tmp_path):
    succeeded(on_backend("cuda", "test", write(tmp_path, WHOLE[name]), "--option=replay=off"))


@needs_gpu(gpu_backends())
@pytest.mark.parametrize("options", [{}, {"wait": "sleep"}], ids=str)
def test_cancelling_ends_an_endless_loop_on_the_device(options):
    session = tercel.InferenceSession(model_of(WHOLE["while"]).SerializeToString(), providers=[("cuda", options)])
    ends, never = ({"x": np.full((3, 80), value, np.float32)} for value in (1, 0))
    expected, run_options = session.run(None, ends), tercel.RunOptions()
    threading.Timer(0.1, setattr, (run_options, "terminate", True)).start()
    start = time.monotonic()
    with pytest.raises(tercel.Error, match="cancel"):
        session.run(None, never, run_options)
    assert 0.05 < time.monotonic() - start < 1
    np.testing.assert_equal(session.run(None, ends), expected)
