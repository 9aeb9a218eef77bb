"""Sequences that are made and used up within a segment take no host step, nor do loops that only append."""

import numpy as np
import pytest

from tests.support import count_cases
from tests.support.count_cases import segments_compiled
from tests.support.harness import gpu_backends
from tests.support.one_node import normal
from tests.support.text_models import parse

NUMBERS = {"zero": 0, "one": 1, "two": 2, "four": 4, "minus": -1, "lengths": [1, 0, 5], "go": True}
TRIPS = "n = Shape<end=1>(x)  trips = Squeeze(n)  h0 = Gather(x, zero)  none = SequenceEmpty()"


def appending(start, step, trips="trips", condition=""):
    """A loop whose step makes `longer` from `list`, beside a running sum `next`."""
    body = f"row = Gather(x, i)  next = Add(h, row)  {step}  {condition or 'more = Identity(c)'}"
    return (
        f"Loop<body=b (int64 i, bool c, h, list) => (bool more, next, longer) {{ {body} }}>({trips}, go, h0, {start})"
    )


APPEND = "longer = SequenceInsert(list, next)"
WHOLE = {
    "stack": f"{TRIPS}  last, all = {appending('none', APPEND)}  y = ConcatFromSequence<axis=-1, new_axis=1>(all)",
    "concatenate": f"{TRIPS}  last, all = {appending('none', APPEND)}  y = ConcatFromSequence<axis=1>(all)",
    "two for each trip, after a first": f"{TRIPS}  first = SequenceConstruct(h0)  last, all = "
    + appending("first", "s = SequenceInsert(list, row)  t = SequenceInsert(s, next)  longer = Identity(t)")
    + "  y = ConcatFromSequence<axis=0, new_axis=1>(all)",
    "nested": f"{TRIPS}  last, all = "
    + appending(
        "none",
        "longer = Loop<body=d (int64 j, bool e, s) => (bool e, t) { k = Cast<to=1>(j)  v = Mul(next, k)  "
        "t = SequenceInsert(s, v) }>(two, go, list)",
    )
    + "  y = ConcatFromSequence<axis=0>(all)",
    "the last of a loop": f"{TRIPS}  last, all = {appending('none', APPEND)}  y = SequenceAt(all, minus)",
    "unbind": f"{TRIPS}  rows = SplitToSequence<keepdims=0>(x, one)  count = SequenceLength(rows)  last, all = "
    + appending("none", "r = SequenceAt(rows, i)  p = Mul(r, next)  longer = SequenceInsert(list, p)", "count")
    + "  y = ConcatFromSequence<axis=1, new_axis=1>(all)",
    "a tensor that grows": f"{TRIPS}  last, y = {appending('h0', 'longer = Concat<axis=-1>(list, next, row)')}",
    "a short last part": "s = SplitToSequence<axis=2>(x, four)  a = SequenceAt(s, minus)  b = SequenceAt(s, zero)  "
    "y = Concat<axis=2>(a, b)",
    "listed lengths": "s = SplitToSequence<axis=-1>(x, lengths)  t = SequenceInsert(s, x)  "
    "y = ConcatFromSequence<axis=2>(t)",
    "a position from data": "s = SplitToSequence<axis=1>(x)  m = ReduceMax<keepdims=0>(x)  i = Cast<to=7>(m)  "
    "j = Mod(i, two)  k = Sub(j, one)  y = SequenceAt(s, k)",
    "through a known branch": "s = SplitToSequence<axis=1>(x)  t = If(go)<then_branch=a () => (u) { "
    "u = SequenceInsert(s, x) }, else_branch=b () => (v) { v = Identity(s) }>  y = ConcatFromSequence<axis=1>(t)",
}
ON_THE_HOST = {
    "read in the loop": f"{TRIPS}  first = SequenceConstruct(h0)  last, all = "
    + appending("first", "p = SequenceAt(list, minus)  q = Mul(p, row)  longer = SequenceInsert(list, q)")
    + "  y = ConcatFromSequence<axis=0>(all)",
    "items of two shapes": f"{TRIPS}  last, all = "
    + appending("none", "s = SequenceInsert(list, row)  d = Concat<axis=0>(row, next)  longer = SequenceInsert(s, d)")
    + "  y = ConcatFromSequence<axis=0>(all)",
    "inserted in front": "a = Neg(x)  s = SequenceConstruct(x)  b = Sin(a)  t = SequenceInsert(s, b, zero)  "
    "y = ConcatFromSequence<axis=0>(t)",
    "used beyond a host step": "s = SplitToSequence<keepdims=0>(x, one)  a = SequenceAt(s, zero)  "
    "t = SequenceConstruct(a, a)  u = Unique(a)  v = SequenceAt(s, one)  w = ConcatFromSequence<axis=0>(t)  "
    "p = ReduceSum(u)  q = ReduceSum(w)  y = Sum(v, p, q)",
}


def write(folder, nodes):
    model = parse(f"g (float[T,2,6] x) => (y) {{ {nodes} }}", limit=np.float32(3), **NUMBERS)
    return count_cases.write(folder, model, [{"x": normal(length, 2, 6)} for length in (5, 9, 3)])


@pytest.mark.parametrize("backend", ["cpu", "sm_90", *gpu_backends()])
@pytest.mark.parametrize("name", WHOLE)
def test_one_variant_holds_the_sequence(backend, name, tmp_path):
    assert segments_compiled(backend, write(tmp_path, WHOLE[name])) == (1, 0)


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
def test_a_loop_that_data_ends_appends_on_the_device(backend, tmp_path):
    ends = "m = ReduceMax<keepdims=0>(next)  more = Less(m, limit)"
    nodes = f"{TRIPS}  last, all = {appending('none', APPEND, condition=ends)}  y = ConcatFromSequence<axis=0>(all)"
    assert segments_compiled(backend, write(tmp_path, nodes)) == (1, 0)


@pytest.mark.parametrize("backend", ["cpu", "sm_90", *gpu_backends()])
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_other_sequences_are_made_by_host_steps(backend, name, tmp_path):
    assert segments_compiled(backend, write(tmp_path, ON_THE_HOST[name]))[1] > 0
