"""Symbolic sizes, sizes that depend on data, and where segments end."""

import numpy as np
import pytest

from tests.support.text_models import agree, context_report, ints, normal, open_model, parse

CONSTANTS = {"zero": ints(0), "one": ints(1), "minus": ints(-1), "first": np.int64(0), "second": np.int64(1)}


def model_of(inputs, outputs, nodes, **constants):
    return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", **CONSTANTS, **constants)


def compilations(session):
    return context_report(session, "counters")["compilations"]


def segments(session):
    return len(context_report(session, "plan")["segments"])


SHAPE_IDIOMS = {
    "reshape": "b = Gather(s, zero) t = Concat<axis = 0>(minus, b) y = Reshape(x, t)",
    "expand": """r = Shape(s) o = ConstantOfShape<value = int64[1] {1}>(r) t = Concat<axis = 0>(minus, minus, minus)
        e = Equal(s, t) w = Where(e, o, s) y = Expand(x, w)""",
    "scale": "d = Gather(s, minus) f = Cast<to = 1>(d) r = Sqrt(f) y = Div(x, r)",
    "symbolic scale": "d = Gather(s, one) f = Cast<to = 1>(d) r = Sqrt(f) y = Div(x, r)",
    "through floats": """d = Gather(s, one) f = Cast<to = 1>(d) h = Constant<value_float = 0.75>() p = Mul(f, h)
        q = Floor(p) e = Cast<to = 7>(q) y = Slice(x, zero, e, one)""",
    "float range": """d = Gather(s, second) f = Cast<to = 1>(d) a = Cast<to = 1>(first) b = Cast<to = 1>(second)
        y = Range(a, f, b)""",
    "product": "p = ReduceProd(s) y = Reshape(x, p)",
    "last step": "e = Constant<value_ints = [9223372036854775807]>() y = Slice(x, minus, e, one)",
}


@pytest.mark.parametrize("idiom", SHAPE_IDIOMS)
def test_shape_arithmetic_leaves_one_kernel_for_all_sizes(idiom):
    model = model_of("float[b, n, 8] x", "float[] y", f"s = Shape(x) {SHAPE_IDIOMS[idiom]}")
    session = agree(model, *({"x": normal(b, n, 8)} for b, n in [(2, 5), (3, 9), (1, 14), (4, 3)]))
    assert context_report(session, "plan")["kernel_count"] == 1
    assert compilations(session) == 1


def test_a_failed_guard_compiles_another_variant():
    model = model_of("float[n] x", "float[] y", "y = Slice(x, one, end)", end=ints(6))
    assert compilations(agree(model, *({"x": normal(n)} for n in [3, 4, 9, 12, 0, 5]))) == 3


def test_new_counts_need_no_new_variant():
    model = model_of("float[n, 3] x", "int64[] y", "r = Relu(x) y = NonZero(r)")
    session = agree(model, *({"x": normal(n, 3)} for n in [4, 9, 30, 100]))
    assert (segments(session), compilations(session)) == (2, 2)


def test_a_count_of_zero():
    model = model_of("float[n] x, bool[n] c", "float[] y", "k = Compress(x, c) y = Concat<axis = 0>(k, x)")
    agree(model, *({"x": normal(3), "c": np.bool_(c)} for c in [[1, 0, 1], [0, 0, 0], [1, 1, 1]]))


def test_a_length_from_an_input_is_a_symbol():
    model = model_of("float[40] x, int64[1] k", "float[] y, int64[] i", "y, i = TopK(x, k)")
    assert compilations(agree(model, *({"x": normal(40), "k": ints(k)} for k in [3, 7, 20]))) == 1


def test_weights_and_sizes_are_made_again_after_a_cut():
    nodes = """t = Transpose(w) a = Relu(x) s = Shape(a) p = NonZero(a) q = Cast<to = 1>(p) r = ReduceSum(q)
        e = Expand(r, s) y = MatMul(e, t)"""
    session = agree(
        model_of("float[n, 8] x", "float[] y", nodes, w=normal(9, 8)), {"x": normal(5, 8)}, {"x": normal(7, 8)}
    )
    assert (segments(session), compilations(session)) == (2, 2)


def test_non_zero_of_sizes_alone():
    nodes = "s = Shape(x) o = ConstantOfShape<value = int64[1] {1}>(s) y = NonZero(o)"
    agree(model_of("float[n] x", "int64[] y", nodes), {"x": normal(3)}, {"x": normal(200)})


BRANCHES = """y = If<then_branch = t () => (float[] a) { a = Neg(x) },
                     else_branch = e () => (float[] b) { b = Concat<axis = 0>(x, x) }>(c)"""


def test_an_if_on_sizes_is_inlined():
    model = model_of("float[n] x", "float[] y", f"s = Size(x) c = Less(s, limit) {BRANCHES}", limit=np.int64(5))
    session = agree(model, *({"x": normal(n)} for n in [2, 8, 3, 9]))
    assert (segments(session), compilations(session)) == (1, 2)


def test_an_if_on_data_ends_the_segment():
    nodes = f"m = ReduceSum<keepdims = 0>(x) c = Less(m, limit) {BRANCHES}"
    model = model_of("float[2] x", "float[] y", nodes, limit=np.float32(0))
    session = agree(model, *({"x": np.float32([1, v])} for v in [2, -3, 4, -5]))
    assert (segments(session), compilations(session)) == (2, 3)


def test_a_branch_that_needs_a_cut_runs_on_the_host():
    nodes = """s = Shape(x) y = If<then_branch = t () => (int64[] a) { p = NonZero(x) a = Add(p, s) },
                                   else_branch = e () => (int64[] b) { b = Unsqueeze(s, zero) }>(c)"""
    feeds = ({"x": normal(n), "c": np.array(c)} for n, c in [(4, True), (5, False), (6, True)])
    session = agree(model_of("float[n] x, bool c", "int64[] y", nodes), *feeds)
    assert [step["op"] for step in context_report(session, "plan")["host_steps"]] == ["If"]


def test_a_loop_takes_its_count_and_outer_sizes():
    nodes = """r = Relu(x) s = Shape(r) n = Gather(s, first) t = Transpose(w)
        y = Loop<body = b (int64 i, bool c, float[] v) => (bool d, float[] u) {
            d = Identity(c) row = Gather(x, i) e = Expand(row, s) m = MatMul(e, t) u = Add(v, m) }>(n, "", x)"""
    agree(model_of("float[n, 9] x", "float[] y", nodes, w=normal(9, 9)), {"x": normal(3, 9)}, {"x": normal(6, 9)})


def test_an_input_overrides_its_initialiser():
    session = open_model(parse("g (float[6] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }", s=ints(2, 3)))
    feeds = [{}, {"s": ints(6, 1)}, {}, {"s": ints(-1, 2)}]
    assert [session.run(None, {"x": normal(6), **f})[0].shape for f in feeds] == [(2, 3), (6, 1), (2, 3), (3, 2)]
