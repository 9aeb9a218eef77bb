"""The com.microsoft operators of hybrid language models, and attention over blocks of keys."""

import numpy as np
import pytest

from tests.support.one_node import Weight, for_each, integers, microsoft, normal, on_each_backend, positive, reference

BATCH, TOKENS, SIZE = 2, 3, 8


def hidden(width, tokens=TOKENS):
    return normal(BATCH, tokens, width, scale=0.4)


def angles(pairs):
    turns = normal(64, pairs, scale=3)
    return Weight(np.cos(turns)), Weight(np.sin(turns))


def linear_attention(query_heads, key_heads, heads, past=(), **settings):
    sequences = hidden(query_heads * SIZE), hidden(key_heads * SIZE), hidden(heads * 4)
    gates = -positive(BATCH, TOKENS, heads), positive(BATCH, TOKENS, heads, scale=0.5)
    settings |= {"q_num_heads": query_heads, "kv_num_heads": heads, "outputs": 2}
    return microsoft("LinearAttention", *sequences, normal(*past, BATCH, heads, SIZE, 4), *gates, **settings)


def convolution(x, past, **settings):
    return microsoft("CausalConvWithState", x, Weight(normal(6, 1, 4)), Weight(normal(6)), past, outputs=2, **settings)


def sparse_attention(tokens, lengths, **settings):
    rows, columns = (
        np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]]),
        [[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]],
    )
    heads = hidden(64, tokens), hidden(32, tokens), hidden(32, tokens), *normal(2, BATCH, 2, 64, 16)
    sizes = np.int32(max(lengths)), np.int32(lengths)
    settings |= {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "outputs": 3}
    return microsoft("SparseAttention", *heads, rows, np.int32(columns), *sizes, *angles(8), **settings)


def with_a_kernel():
    yield microsoft("GatedAdd", hidden(8), hidden(8), hidden(1))
    yield microsoft("GatedRMSNorm", hidden(24), Weight(normal(8)), hidden(24), epsilon=0.01)
    yield microsoft("GatedRMSNorm", hidden(8), Weight(normal(8)), hidden(8), activation="sigmoid")
    yield microsoft("LinearAttentionGate", hidden(4), Weight(normal(4)), Weight(normal(4)), hidden(4), outputs=2)
    rotated = "MRotaryEmbedding", hidden(48), integers(np.int64, 3, BATCH, TOKENS, below=64)
    yield microsoft(*rotated, *angles(12), mrope_section=[2, 4, 6], interleaved=1, scale=1.5, num_heads=2)
    yield microsoft(*rotated, *angles(8), mrope_section=[4, 2, 2], mrope_layout=1, num_heads=2, rotary_embedding_dim=16)
    yield from (linear_attention(*heads) for heads in [(4, 2, 2), (2, 2, 4), (4, 2, 4)])
    yield convolution(normal(BATCH, 6, 5), normal(BATCH, 6, 3), activation="silu", ndim=1)
    yield convolution(normal(BATCH, 1, 2, 3), normal(BATCH, 6, 2, 3), channels_last=1, dilation=2)


@on_each_backend
@for_each(with_a_kernel())
def test_agrees_with_onnx_runtime(call, backend, symbolic, tmp_path):
    call.check(tmp_path, backend, symbolic)


def run(call):
    return reference(call.model()).run(None, call.feed)


@on_each_backend
@pytest.mark.parametrize("window", [2, 5])
def test_a_window_holds_the_states_of_prefixes(window, backend, symbolic, tmp_path):
    recurrent = linear_attention(2, 2, 2, past=(window,), state_window=window)
    convolved = convolution(normal(BATCH, 6, TOKENS), normal(window, BATCH, 6, 3), state_window=window)
    for call, axis in (recurrent, 1), (convolved, 2):
        states, inputs = np.zeros_like(call.feed["x3"]), call.feed | {n: Weight(w) for n, w in call.weights.items()}
        settings = {"q_num_heads": 2, "kv_num_heads": 2} if call is recurrent else {}
        for end in range(max(TOKENS - window, 0) + 1, TOKENS + 1):
            prefix = {name: x[-1] if name == "x3" else x.take(range(end), axis) for name, x in call.feed.items()}
            y, state = run(microsoft(call.op, *map((inputs | prefix).get, call.node.input), outputs=2, **settings))
            states[end - TOKENS - 1] = state
        (tmp_path / call.op).mkdir()
        call.check(tmp_path / call.op, backend, symbolic, expected=[y, states])


def spans(bounds):
    return enumerate(map(slice, bounds[:-1], bounds[1:]))


@on_each_backend
def test_a_ragged_convolution_is_one_for_each_sequence(backend, symbolic, tmp_path):
    bounds, x, past = np.int32([0, 1, 9, 12]), normal(12, 6), normal(3, 6, 4)
    w, bias, settings = Weight(normal(6, 1, 3)), Weight(normal(6)), {"dilation": 2, "activation": "silu", "outputs": 2}
    each = [
        run(microsoft("CausalConvWithState", x[span].T[None], w, bias, past[[i]], **settings))
        for i, span in spans(bounds)
    ]
    expected = [np.concatenate([y[0].T for y, _ in each]), np.concatenate([state for _, state in each])]
    call = microsoft("VarlenCausalConvWithState", x, w, bounds, bias, past, **settings)
    call.check(tmp_path, backend, symbolic, expected=expected)


@on_each_backend
@pytest.mark.parametrize("bounds", [[0, 1, 4], [0, 4, 7, 11, 15, 18], [0, 2, 4]])
def test_gated_delta_net_is_linear_attention_for_each_sequence(bounds, backend, symbolic, tmp_path):
    tokens, batch = bounds[-1], len(bounds) - 1
    q, k, v, decay, beta = *normal(2, tokens, 2, SIZE), normal(tokens, 4, 3), *normal(2, tokens, 4)
    past, a_log, bias = normal(batch, 4, 3, SIZE), normal(4), normal(4)
    units = [x / np.linalg.norm(x, axis=2, keepdims=True) for x in (q, k)]
    plain = *units, v, -np.exp(a_log) * np.logaddexp(0, decay + bias), 1 / (1 + np.exp(-beta))
    each = []
    for i, span in spans(bounds):
        own = [x.reshape(1, tokens, -1)[:, span] for x in plain]
        own.insert(3, past[[i]].swapaxes(2, 3))
        each.append(run(microsoft("LinearAttention", *own, q_num_heads=2, kv_num_heads=4, outputs=2)))
    y = np.concatenate([y[0] for y, _ in each]).reshape(v.shape)
    inputs = q, k, v, np.int32(bounds), decay, beta
    if bounds == [0, 2, 4]:
        packed = np.concatenate([x.reshape(2, 2, -1) for x in (q, k, v)], 2)
        inputs, y = (packed, None, None, None, decay.reshape(2, 2, 4), beta.reshape(2, 2, 4)), y.reshape(2, 2, 4, 3)
    settings = {"gate_activation": "qwen", "beta_activation": "sigmoid", "qk_l2_norm": 1, "outputs": 2}
    call = microsoft("GatedDeltaNet", *inputs, past, Weight(a_log), Weight(bias), **settings)
    call.check(tmp_path, backend, symbolic, expected=[y, np.concatenate([s for _, s in each]).swapaxes(2, 3)])


@on_each_backend
@pytest.mark.parametrize(("bounds", "window"), [([0, 1, 2], -1), ([0, 3, 20], 5)])
def test_paged_attention_is_group_query_attention_for_each_sequence(bounds, window, backend, symbolic, tmp_path):
    tokens, held, table = bounds[-1], np.int32([9, 2]), np.int32([[4, 1, -1], [0, 5, 2]])
    heads, caches = (normal(tokens, 64), *normal(2, tokens, 32)), normal(2, 6, 8, 2, 16)
    turns, sink, updated, rows = angles(8), Weight(normal(4)), caches.copy(), []
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": window, "outputs": 3}
    for i, span in spans(bounds):
        total = held[i] + span.stop - span.start
        slots = table[i, np.arange(total) // 8], np.arange(total) % 8
        past = [cache[slots][: held[i]].swapaxes(0, 1)[None] for cache in caches]
        inputs = *(x[None, span] for x in heads), *past, np.int32([total - 1]), np.int32(total), *turns
        y, *present = run(microsoft("GroupQueryAttention", *inputs, None, None, sink, **settings))
        rows.append(y[0])
        for cache, own in zip(updated, present, strict=True):
            cache[slots] = own[0].swapaxes(0, 1)
    call = microsoft("PagedAttention", *heads, *caches, np.int32(bounds), held, table, *turns, None, sink, **settings)
    call.check(tmp_path, backend, symbolic, expected=[np.concatenate(rows), *updated])


def run_in_place(call, length):
    """ONNX Runtime needs the past and the present in one buffer, and sequences of one length."""
    import onnxruntime

    session, feed = (
        reference(call.model()),
        call.feed | {"x7": np.array(length, np.int32), "x8": np.int32([length] * 2)},
    )
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return [x.copy() for x in binding.copy_outputs_to_cpu()]


@on_each_backend
@pytest.mark.parametrize(("tokens", "lengths"), [(50, [50, 50]), (1, [60, 37])])
def test_sparse_attention(tokens, lengths, backend, symbolic, tmp_path):
    call = sparse_attention(tokens, lengths, do_rotary=1)
    each = zip(*(run_in_place(call, length) for length in lengths), strict=True)
    call.check(tmp_path, backend, symbolic, expected=[np.stack([first[0], second[1]]) for first, second in each])
