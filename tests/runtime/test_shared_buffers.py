"""One tensor bound as both past and present, against runs that keep the two apart."""

import sys

import numpy as np
import onnx.parser
import pytest

import tercel
from tests.support.harness import BUILD, ROOT, gpu_backends, run, succeeded
from zoo.decoder import ChatShape, chat_model

RANDOM = np.random.default_rng(0)


def parsed(text):
    header = '<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{header} g {text}").SerializeToString()


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def bind(session, states):
    """Binds each state as the input of its name and as the output `next_` + name."""
    binding, values = session.io_binding(), {name: session.to_device(array.copy()) for name, array in states.items()}
    for port in session.get_outputs():
        binding.bind_output(port.name)
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"next_{name}", value)
    return binding, values


def steps_of(binding):
    return [kernel["step"] for segment in binding.report("plan")["segments"] for kernel in segment["kernels"]]


def check_steps(text, states, feeds, provider, options, coarseness=1):
    session = tercel.InferenceSession(parsed(text), providers=[provider], **options)
    oracle = tercel.InferenceSession(parsed(text), providers=["cpu"])
    binding, _ = bind(session, states)
    names = [port.name for port in session.get_outputs()]
    for feed in feeds:
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        expected = dict(zip(names, oracle.run(None, feed | states), strict=True))
        for name, actual in zip(names, binding.copy_outputs_to_cpu(), strict=True):
            pair = actual.astype(np.float64), expected[name].astype(np.float64)
            np.testing.assert_allclose(*pair, atol=4e-3 * coarseness, rtol=2e-3 * coarseness, err_msg=name)
        states = {name: expected[f"next_{name}"] for name in states}
    return binding


SCATTER = "(float16[n,2,9,8] c, float16[n,2,t,8] x, int64[n] at) => (float16[n,2,9,8] next_c) {%s}"
STATES = "(float[3,40] a, float[3,40] b, float[3,1] x) => (float[3,40] next_a, float[3,40] next_b, float[] y) {%s}"
STATE_BODIES = [
    "next_a = Add(a, x) next_b = Mul(b, next_a) y = ReduceSum(next_b)",
    "next_a = Add(b, x) next_b = Neg(a) y = ReduceMax(a)",  # each needs the other's old value
    """all = Concat<axis=1>(a, x) s = Constant<value_ints=[1]>() e = Constant<value_ints=[41]>()
       next_a = Slice(all, s, e, s) next_b = Softmax(b) y = ReduceSum(all)""",  # the state of a short convolution
    "next_a = Add(a, x) u = Unique(x) next_b = Identity(b) m = ReduceMax(u) y = Mul(a, m)",  # a later segment reads a
    """i = Constant<value=int64[1,1] {1}>() u = Constant<value_ints=[0]>() r = ReduceSum(b, u)
       next_a = ScatterND(a, i, r)
       next_b = ScatterND<reduction="add">(b, i, r) y = Sub(next_a, a)""",  # the old value outlives a scatter
]
SHARED_ATTENTION = """(float[1,t,16] x, float[16,48] w, float[48] bias, float[2,1,2,9,8] c, int32 held)
    => (float[] y, float[] next_c) {
    y, next_c = com.microsoft.Attention<num_heads=2, unidirectional=1, past_present_share_buffer=1>
        (x, w, bias, "", c, "", held)
}"""
GROUPED = """(float[2,t,32] q, float[2,t,16] k, float[2,t,16] v, float[2,1,n,16] a, float[2,1,n,16] b, int32[2] last)
    => (float[] y, float[] next_a, float[] next_b) {
    most = ReduceMax<keepdims=0>(last) one = Constant<value=int32 {1}>() total = Add(most, one)
    y, next_a, next_b = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1 %s>(q, k, v, a, b, last, total)
}"""

RECURRENT = """(float[1,16,t] x, float[16,1,4] w, float[1,16,3] c, float[1,2,8,8] s, float[1,t,2] beta)
    => (float[] y, float[] next_c, float[] next_s) {
    h, next_c = com.microsoft.CausalConvWithState<activation="silu">(x, w, "", c)
    q = Transpose<perm=[0,2,1]>(h)
    y, next_s = com.microsoft.LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="delta">(q, q, q, s, "", beta)
}"""


def check_all(provider, **options):
    def check(text, states, feeds):
        return check_steps(text, states, feeds, provider, options)

    feeds = [{"x": normal(2, 2, t, 8, dtype=np.float16), "at": np.array(at)} for t, at in ((3, [0, 2]), (1, [3, 8]))]
    cache = {"c": normal(2, 2, 9, 8, dtype=np.float16)}
    assert steps_of(check(SCATTER % "next_c = TensorScatter(c, x, at)", cache, feeds)) == ["scatter"]
    twice = "d = TensorScatter(c, x, at) y = Neg(x) next_c = TensorScatter(d, y)"
    assert steps_of(check(SCATTER % twice, cache, feeds)) == ["scatter"] * 2

    check(SCATTER % "y = ReduceMax(c) u = Mul(x, y) next_c = TensorScatter(c, u, at)", cache, feeds)

    for body in STATE_BODIES:
        check(STATES % body, {"a": normal(3, 40), "b": normal(3, 40)}, [{"x": normal(3, 1)} for _ in range(3)])

    feeds = [{"x": normal(1, 16, t), "w": normal(16, 1, 4) / 4, "beta": normal(1, t, 2) / 4} for t in (5, 1, 1)]
    check(RECURRENT, {"c": normal(1, 16, 3), "s": normal(1, 2, 8, 8)}, feeds)

    weights = {"w": normal(16, 48) / 4, "bias": normal(48)}
    feeds = [weights | {"x": normal(1, t, 16), "held": np.array(held, np.int32)} for t, held in ((3, 0), (1, 3))]
    check(SHARED_ATTENTION, {"c": normal(2, 1, 2, 9, 8)}, feeds)

    feeds = [
        {"q": normal(2, t, 32), "k": normal(2, t, 16), "v": normal(2, t, 16), "last": np.int32(last)}
        for t, last in ((3, [2, 2]), (1, [3, 1]), (2, [5, 3]), (1, [6, 4]))
    ]
    empty = np.zeros((2, 1, 8, 16), np.float32)
    assert len(check(GROUPED % "", {"a": empty, "b": empty}, feeds).report("plan")["segments"]) == 1
    # Whether attention reads these caches or a copy of them, it must see the new rows.
    halves = [{name: x if name == "last" else x.astype(np.float16) for name, x in feed.items()} for feed in feeds]
    check(GROUPED.replace("float[", "float16[") % "", dict.fromkeys("ab", empty.astype(np.float16)), halves)
    window = ", local_window_size=3, sliding_window_cache=1"
    check(GROUPED % window, {"a": empty[:, :, :4], "b": empty[:, :, :4]}, feeds)

    session = tercel.InferenceSession(
        parsed(SCATTER % "next_c = TensorScatter(c, x, at)"), providers=[provider], **options
    )
    binding, values = bind(session, cache)
    binding.bind_cpu_input("x", normal(2, 2, 1, 8, dtype=np.float16))
    binding.bind_cpu_input("at", np.array([9, 9]))
    with pytest.raises(ValueError, match="out of range"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(values["c"].numpy(), cache["c"])


def check_chat_model(folder, provider, **options):
    """Decodes with a mask that is wider than the tokens held, and in growing caches, against exact dense runs."""
    shape = ChatShape(2, 64, 128, 4, 2, 32, 96, normalizes_heads=True)
    path, _ = chat_model(folder, shape, packed=True, context=16)
    session = tercel.InferenceSession(path, providers=[provider], **options)
    oracle = tercel.InferenceSession(path, providers=["cpu"])
    names, values = [port.name for port in session.get_inputs()[2:]], {}
    for grows in (True, False):
        binding, past, held = session.io_binding(), [np.zeros((1, 2, 0, 32), np.float16)] * len(names), 0
        for name in names:
            cache = session.to_device(np.zeros((1, 2, 16, 32), np.float16))
            cache = cache.growing(2) if grows else cache
            binding.bind_ortvalue_input(name, cache)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)
        for tokens in (3, 1, 1):
            held += tokens
            ids, mask = RANDOM.integers(0, 16, (1, tokens)), np.int64([np.arange(held if grows else 16) < held])
            for name, array in ("input_ids", ids), ("attention_mask", mask):
                value = values.setdefault((name, array.shape), session.empty(array.shape, np.int64))
                value.update_inplace(array)
                binding.bind_ortvalue_input(name, value)
            result = values.setdefault(tokens, session.empty((1, tokens, shape.vocabulary), np.float16))
            binding.bind_ortvalue_output("logits", result)
            session.run_with_iobinding(binding)
            feed = {"input_ids": ids, "attention_mask": mask[:, :held]} | dict(zip(names, past, strict=True))
            logits, *past = oracle.run(None, feed)
            np.testing.assert_allclose(result.numpy(), logits, atol=3e-2)
    return binding


@pytest.mark.parametrize("provider", ["cpu", *gpu_backends()])
def test_shared_buffers_match_separate_ones(provider, tmp_path):
    check_all(provider)
    binding = check_chat_model(tmp_path, provider)
    assert [binding.report("counters")[key] for key in ("recordings", "rebinds")] == [2, 0]


def check_in_interpreter(folder, target):
    check_all("interpreter", target=target)
    steps = steps_of(check_chat_model(folder, "interpreter", target=target))
    if target == "sm_90a":  # the last layer, and the logits
        assert steps[-6:] == ["matmul", "attention", "matmul", "matmul", "matmul", "matmul"]


@pytest.mark.parametrize("target", ["sm_90a", "best_32"])
def test_shared_buffers_in_the_interpreter(target, monkeypatch, tmp_path):
    monkeypatch.setenv("TERCEL_LIBRARY", str(BUILD / "libtercel-checked.so"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT}")
    code = f"import pathlib, {__name__} as tests; tests.check_in_interpreter(pathlib.Path('{tmp_path}'), '{target}')"
    succeeded(run(sys.executable, "-c", code))
