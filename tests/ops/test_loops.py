"""Loops and recurrent layers compile once for all lengths. loop_cases.py has their results on each provider."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tercel
from tests.support import count_cases, loop_cases
from tests.support.harness import gpu_backends, needs_gpu, on_backend, slow, succeeded, tercel_json
from tests.support.one_node import Call, Weight, integers, normal, reference
from tests.support.random_graphs import write_case
from tests.support.text_models import context_report, open_model, parse
from zoo import control_flow


def check_lengths(model, feed, lengths=(5, 2, 9, 70, 3)):
    session, peer = open_model(model), reference(model)
    for inputs in map(feed, lengths):
        for own, expected in zip(session.run(None, inputs), peer.run(None, inputs), strict=True):
            np.testing.assert_allclose(own, expected, rtol=1e-4, atol=2e-5)
    return session


def is_one_program(session):
    plan = context_report(session, "plan")
    compilations = context_report(session, "counters")["compilations"]
    return compilations == 1 and len(plan["segments"]) == 1 and not plan["host_steps"]


@pytest.mark.parametrize(("model", "feed"), list(loop_cases.loop_models()), ids=lambda _: "")
def test_loops_compile_once(model, feed):
    assert is_one_program(check_lengths(model, feed))


def test_the_gemm_of_a_loops_inputs_is_hoisted():
    model, feed = list(loop_cases.loop_models())[2]
    session = open_model(model)
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed(7)["x"])
    session.run_with_iobinding(binding)
    kernels = binding.report("profile")["segments"][0]["kernels"]
    assert [kernel["calls"] for kernel in kernels if kernel["step"] == "matmul"] == [1, 7]


@pytest.mark.parametrize("form", ["fused", "loop"])
@pytest.mark.parametrize("op", loop_cases.GATES)
def test_layers_compile_once_and_have_no_longest_sequence(op, form):
    attributes = {"activations": loop_cases.UNFUSED[op] * 2} if form == "loop" else {}
    call = loop_cases.layer(op, 3, direction="bidirectional", **attributes)
    call.weights["x2"] *= 0.3  # or the recurrence would be chaotic
    feed = lambda length: call.feed | {"x0": normal(length, 1, 5)}  # noqa: E731
    assert is_one_program(check_lengths(call.model(symbolic=True), feed, (5, 2, 40_000)))


@pytest.mark.parametrize("attributes", [{}, {"activations": loop_cases.UNFUSED["LSTM"] * 2}], ids=["fused", "loop"])
def test_no_steps_keep_the_initial_state(attributes):
    call = loop_cases.layer("LSTM", 3, batch=2, lengths=[0, 0], direction="bidirectional", **attributes)
    for steps in 0, 4:
        y, *states = open_model(call.model(True)).run(None, call.feed | {"x0": normal(steps, 2, 5)})
        np.testing.assert_array_equal(y, np.zeros((steps, 2, 2, 3)))
        np.testing.assert_array_equal(states, [call.feed["x5"], call.feed["x6"]])


def test_threads_do_not_change_a_cell():
    call = loop_cases.layer("LSTM", 300, batch=2, lengths=[4, 2])
    model = call.model().SerializeToString()
    one, three = (tercel.InferenceSession(model, providers=["cpu"], threads=n).run(None, call.feed) for n in (1, 3))
    np.testing.assert_equal(one, three)


def test_linear_attention_compiles_once():
    def feed(tokens):
        return {f"x{i}": normal(1, tokens, 8, scale=0.3) for i in range(3)}

    call = Call("LinearAttention", *feed(1).values(), opset=27, q_num_heads=2, kv_num_heads=2, update_rule="linear")
    model = call.model(symbolic=True)
    session = open_model(model)
    for inputs in map(feed, (4, 2, 33)):
        q, k, v = (x.reshape(-1, 2, 4).swapaxes(0, 1) for x in inputs.values())
        expected = (np.tril(q @ k.swapaxes(1, 2)) @ v / 2).swapaxes(0, 1).reshape(1, -1, 8)
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5)
    assert is_one_program(session)


@pytest.mark.parametrize(
    "body",
    [
        "go = Identity(on)  b = Concat<axis=0>(a, a)",
        "b = Add(a, a)  m = ReduceMax<keepdims=0>(b)  go = Less(m, limit)",
    ],
    ids=["a carried value grows", "the condition comes from data"],
)
def test_other_loops_are_host_steps(body):
    loop = f"Loop<body=b (int64 i, bool on, float[] a) => (bool go, float[] b) {{ {body} }}>(trips, start, x)"
    model = parse(f"g (float[n] x) => (float[] y) {{ y = {loop} }}", trips=6, start=True, limit=np.float32(9))
    session = check_lengths(model, lambda length: {"x": normal(length)}, (3, 4))
    assert [step["op"] for step in context_report(session, "plan")["host_steps"]] == ["Loop"]


def test_a_bad_index_in_a_loop_names_its_node():
    body = "b (int64 i, bool on) => (bool on, float e) { [pick] e = Gather(x, i) }"
    session = open_model(parse(f'g (float[n] x) => (float[] y) {{ y = Loop<body={body}>(trips, "") }}', trips=4))
    with pytest.raises(tercel.Error, match=r"pick.*out of range"):
        session.run(None, {"x": normal(3)})
    assert session.run(None, {"x": np.float32([1, 2, 3, 4])})[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("backend", ["cpu", slow("sm_90"), slow("sm_86"), *gpu_backends()])
def test_large_cells(backend, tmp_path):
    for index, case in enumerate(loop_cases.large_cells()):
        case.write(tmp_path / str(index))
    succeeded(on_backend(backend, "test", tmp_path, "--quiet", "--rtol=1e-4", "--atol=2e-5"))


@pytest.mark.parametrize("backend", ["cpu", "sm_90", *gpu_backends()])
def test_random_graphs_as_bodies(backend, tmp_path):
    for seed in range(20):
        write_case(tmp_path / str(seed), seed)
        loop_cases.wrap_in_loop(tmp_path / str(seed), lambda index, seed=seed: (index + seed) % 3)
    succeeded(on_backend(backend, "test", tmp_path, "--quiet", "--option=specialize=off"))


@pytest.mark.parametrize("backend", ["cpu", *gpu_backends()])
@pytest.mark.parametrize("trips", [2, 64, 101])
def test_constant_trips_all_run(backend, trips, tmp_path):
    """CUDA replays several trips of the inner loop as one graph, and the rest singly."""
    inner = 'Loop<body=b (int64 j, bool d, p) => (bool d, q) { k = Cast<to=1>(j)  q = Add(p, k) }>(trips, "", a)'
    outer = f'Loop<body=b (int64 i, bool c, a) => (bool c, next) {{ next = {inner} }}>(three, "", x)'
    model = parse(f"g (float[n] x) => (float[n] y) {{ y = {outer} }}", trips=trips, three=3)
    count_cases.write(tmp_path, model, [{"x": np.arange(n, dtype=np.float32)} for n in (5, 3000, 70)])
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("backend", ["sm_90", "sm_86", "khr_32", slow("sm_120"), slow("plain_32"), *gpu_backends()])
def test_cells_in_epilogues(backend, precision, tmp_path):
    for index, call in enumerate(loop_cases.cells_in_epilogues()):
        loop_cases.case_of(call.model(), call.feed).write(tmp_path / str(index))
    bound = 1e-5 if precision == "fp32" else 3e-3
    succeeded(on_backend(backend, "test", tmp_path, "--quiet", f"--precision={precision}", f"--relative-l2={bound}"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
@pytest.mark.parametrize("op", ["LSTM", "GRU", "Keras"])
def test_a_trip_of_a_large_cell_is_a_gemm_and_the_updates(op, target, precision, tmp_path):
    model = control_flow.keras_lstm(128) if op == "Keras" else control_flow.recurrent(op, 640, directions=2)
    (tmp_path / "model.onnx").write_bytes(model)
    flags = "--provider=dry", f"--target={target}", f"--precision={precision}"
    shape = "--shape=x=9x300x128" if op == "Keras" else "--shape=x=9x300x640"
    kernels = tercel_json("inspect", tmp_path / "model.onnx", shape, *flags)["plan"]["segments"][0]["kernels"]
    steps = [kernel["step"] for kernel in kernels]
    hoisted = steps.index("matmul")
    assert steps[hoisted:] == ["matmul", "matmul", "map", "map"]  # the last makes the output


def wide_layers(nodes, size):
    weights = {name: normal(1, size, size, scale=size**-0.5) for name in "pq"} | {"w": normal(1, size, 5)}
    return parse(f"g (float[T,B,5] x) => (y) {{ {nodes.format(f'RNN<hidden_size={size}>')} }}", **weights)


TEAMS = {
    "side by side": "a = {0}(x, w, p)  b = {0}(x, w, q)  y = Add(a, b)",
    "in branches": "s = ReduceSum<keepdims=0>(x)  n = Neg(s)  up = Less(n, s)  "
    "y = If(up)<then_branch=a () => (t) {{ t = {0}(x, w, p) }}, else_branch=b () => (e) {{ e = {0}(x, w, q) }}>",
}


@pytest.mark.parametrize("backend", ["sm_86", *gpu_backends()])
@pytest.mark.parametrize("name", TEAMS)
def test_teams_follow_lengths_and_batches(backend, name, tmp_path):
    """Each launch must leave the mailboxes empty for the next, whose steps have the same numbers."""
    sizes = [(3, 1, 1), (3, 1, -1), (5, 1, 1), (2, 3, -1), (4, 2, 1)]
    feeds = [{"x": normal(steps, batch, 5) + shift} for steps, batch, shift in sizes]
    count_cases.write(tmp_path, wide_layers(TEAMS[name], 300 if "_" in backend else 1500), feeds)
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=1e-4", "--atol=2e-5"))


@needs_gpu(gpu_backends())
def test_teams_that_each_fill_the_gpu_take_turns():
    model, feed = wide_layers(TEAMS["side by side"], 1500), {"x": normal(50, 1, 5)}
    session = tercel.InferenceSession(model.SerializeToString(), providers=["cuda"], specialize="off")
    first = session.run(None, feed)
    np.testing.assert_allclose(first[0], reference(model).run(None, feed)[0], atol=1e-4)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: session.run(None, feed), range(200)):
            np.testing.assert_equal(results, first)


@pytest.mark.parametrize(("threads", "isa"), [(1, None), (3, None), (1, "portable")])
@pytest.mark.parametrize(("size", "batch", "lengths"), [(6, 1, [3]), (37, 12, None), (130, 1, None), (300, 5, None)])
def test_a_fused_quantised_cell_agrees_with_its_loop(size, batch, lengths, threads, isa, monkeypatch):
    """A zero point that is known only at run time makes it a loop."""
    if isa:
        monkeypatch.setenv("TERCEL_CPU_ISA", isa)
    weights = [Weight(integers(np.int8, 2, rows, 4 * size)) for rows in (5, size)]
    inputs = normal(4, batch, 5), *weights, Weight(normal(2, 8 * size)), lengths and np.int32(lengths)
    inputs += normal(2, batch, size), None, None
    scale, zero = Weight(np.abs(normal(2, 4 * size, scale=size**-0.5 / 100))), np.zeros((2, 4 * size), np.int8)
    settings = {"domain": "com.microsoft", "outputs": 3, "hidden_size": size, "direction": "bidirectional"}
    results = []
    for recurrent_zero, is_fused in (Weight(zero), True), (zero, False):
        call = Call("DynamicQuantizeLSTM", *inputs, scale, Weight(zero), scale, recurrent_zero, **settings)
        session = tercel.InferenceSession(call.model().SerializeToString(), providers=["cpu"], threads=threads)
        results.append(session.run(None, call.feed))
        kernels = context_report(session, "plan")["segments"][0]["kernels"]
        assert any(kernel["name"] == "recurrent" for kernel in kernels) == is_fused
    for fused, looped in zip(*results, strict=True):
        np.testing.assert_allclose(fused, looped, atol=1e-5)
