"""The com.microsoft operators that ONNX Runtime's optimisers emit."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.harness import gpu_backends, on_backend, save, succeeded, write_data_set
from tests.support.one_node import Call, Weight, for_each, integers, microsoft, normal, on_each_backend, reference

BATCH, TOKENS, HEADS, SIZE = 2, 5, 4, 16
WIDTH = HEADS * SIZE
PADDING = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def hidden(tokens=TOKENS, width=WIDTH, batch=BATCH):
    return normal(batch, tokens, width)


def vector(size=WIDTH):
    return Weight(normal(size))


def angles(pairs):
    turns = normal(32, pairs, scale=3)
    return Weight(np.cos(turns)), Weight(np.sin(turns))


def norms():
    yield Call("SimplifiedLayerNormalization", hidden(), vector(), epsilon=0.01)
    with_sum = [True, False, False, True]
    yield microsoft("SkipLayerNormalization", hidden(), hidden(), vector(), vector(), vector(), outputs=with_sum)
    yield microsoft("SkipLayerNormalization", hidden(), normal(TOKENS, WIDTH), vector(), epsilon=0.1)
    yield microsoft("SkipSimplifiedLayerNormalization", hidden(), hidden(), vector(), vector(), outputs=with_sum)
    words, segments, places = (integers(np.int32, BATCH, TOKENS, below=count) for count in (9, 2, 7))
    tables = [Weight(normal(count, WIDTH)) for count in (9, 7, 2)]
    yield microsoft("EmbedLayerNormalization", words, segments, *tables, vector(), vector(), PADDING, outputs=3)
    yield microsoft(
        "EmbedLayerNormalization", words, None, *tables[:2], None, vector(), vector(), None, places, outputs=2
    )
    for kind in (np.uint8, np.int8):
        shapes = [(9, WIDTH), (7, WIDTH), (2, WIDTH), (WIDTH,), (WIDTH,)]
        levels = [Weight(integers(kind, *shape, below=100)) for shape in shapes]
        settings = [*np.float32([0.02, 0.03, 0.01, 0.015, 0.025]), *kind([50, 40, 60, 10, 45])]
        yield microsoft("QEmbedLayerNormalization", words, segments, *levels, PADDING, *settings, outputs=2)


def activations_and_products():
    yield from (microsoft(op, hidden()) for op in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (microsoft(op, hidden(), vector()) for op in ("BiasGelu", "FastGelu"))
    convolved = normal(2, 3, 6, 6), Weight(normal(4, 3, 3, 3)), vector(4)
    yield microsoft("FusedConv", *convolved, normal(2, 4, 4, 4), activation="Relu")
    yield microsoft("FusedConv", *convolved, activation="Clip", activation_params=[-1.0, 2.0], pads=[1, 1, 1, 1])
    yield microsoft("FusedGemm", normal(3, 5), normal(4, 5), transB=1, activation="LeakyRelu", activation_alpha=0.2)
    yield microsoft("FusedMatMul", normal(2, 5, 3), normal(2, 4, 5), transA=1, transB=1, alpha=0.5)
    yield microsoft("FusedMatMul", normal(3, 2, 6, 5), normal(4, 2, 6, 5), transBatchA=1, transBatchB=1, transB=1)


def rotations():
    places = integers(np.int64, BATCH, TOKENS, below=32)
    yield microsoft("RotaryEmbedding", hidden(), places, *angles(SIZE // 2))
    yield microsoft("RotaryEmbedding", normal(BATCH, HEADS, TOKENS, SIZE), np.int64([3]), *angles(8), interleaved=1)
    yield microsoft("RotaryEmbedding", hidden(), places, *angles(4), num_heads=HEADS, rotary_embedding_dim=8)
    yield microsoft("RotaryEmbedding", hidden(), places, *angles(8), num_heads=HEADS, rotary_embedding_dim=8)
    yield microsoft("RotaryEmbedding", hidden(), places, *angles(8), is_packed_batching=1, scale=2.0)


def multi_head(*inputs, **settings):
    return microsoft("MultiHeadAttention", *inputs, num_heads=HEADS, **settings)


def attentions():
    projection = hidden(), Weight(normal(WIDTH, 3 * WIDTH, scale=0.1)), vector(3 * WIDTH)
    for mask in (None, PADDING, np.int32([5, 3]), np.int32([5, 4, 1, 2]), integers(np.int32, 2, 5, 5, below=9)):
        yield microsoft("Attention", *projection, mask, num_heads=HEADS)
    past = normal(2, BATCH, HEADS, 3, SIZE)
    yield microsoft("Attention", *projection, None, past, num_heads=HEADS, unidirectional=1, outputs=2)
    bias = normal(1, HEADS, TOKENS, TOKENS)
    yield microsoft("Attention", *projection, None, None, bias, num_heads=HEADS, qkv_hidden_sizes=[48, 48, 96])

    yield multi_head(hidden(), hidden(), hidden(width=32), vector(2 * WIDTH + 32), PADDING, bias, scale=0.2)
    yield multi_head(hidden(), hidden(7), hidden(7), None, np.int32([7, 2]))
    yield multi_head(hidden(), *past)
    yield multi_head(hidden(), hidden(), hidden(), None, None, None, *past, unidirectional=1, outputs=3)
    yield multi_head(hidden(1), hidden(), hidden(), unidirectional=1)
    yield multi_head(hidden(1), *past, unidirectional=1)
    step = hidden(1), hidden(1), hidden(1), vector(3 * WIDTH), None, None, *normal(2, BATCH, HEADS, 6, SIZE)
    yield multi_head(*step, np.int32([3]), outputs=3)
    yield multi_head(*step, np.int32([3]), np.int32([[[1, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 0]]]), outputs=3)


def grouped(tokens, past, lengths, *extras, packed=False, new_keys=None, total=None, outputs=3, **settings):
    batch, new_keys = len(lengths), tokens if new_keys is None else new_keys
    projections = [hidden(tokens, WIDTH, batch), *normal(2, batch, new_keys, 2 * SIZE)]
    if packed:
        projections = [np.concatenate(projections, 2), None, None]
    caches = [None, None] if past is None else normal(2, batch, 2, past, SIZE)
    for sequence, length in enumerate(lengths if past else []):
        caches[:, sequence, :, max(length - new_keys, 0) :] = 0
    inputs = *projections, *caches, np.int32(lengths) - 1, np.int32(total or max(lengths)), *extras
    return microsoft("GroupQueryAttention", *inputs, num_heads=HEADS, kv_num_heads=2, outputs=outputs, **settings)


def grouped_attentions():
    yield grouped(5, 0, [5, 5])
    yield grouped(5, 0, [5, 5], *angles(8), packed=True, do_rotary=1, local_window_size=2)
    yield grouped(1, 6, [7, 4], *angles(8), do_rotary=1, rotary_interleaved=1)
    yield grouped(1, 12, [7, 9], local_window_size=3)
    yield grouped(3, 4, [7], *angles(8), do_rotary=1, softcap=1.5, scale=0.4)
    yield grouped(4, 12, [4], smooth_softmax=1)
    yield grouped(1, 6, [7], *angles(8), np.int64([[20]]), normal(1, HEADS, 1, 7), vector(HEADS), do_rotary=1)
    yield grouped(5, None, [5, 2], None, None, None, None, vector(HEADS), local_window_size=2)
    yield grouped(5, 0, [5, 3], causal=0)
    yield grouped(1, 9, [7, 4], causal=0, smooth_softmax=1)
    yield grouped(3, 9, [5], *angles(8), do_rotary=1, total=9)
    yield grouped(3, 6, [6], *angles(8), new_keys=0, do_rotary=1)
    for stage in (1, 2):
        extras = None, None, None, normal(1, 1, 3, 7), vector(HEADS)
        yield grouped(3, 4, [7], *extras, softcap=2.0, local_window_size=4, qk_output=stage, outputs=4)
    # Each of these leaves its cache full, since ONNX Runtime does not define the other rows.
    sliding = {"sliding_window_cache": 1, "local_window_size": 3}
    yield grouped(7, 3, [7, 7], **sliding)
    yield grouped(1, 5, [11, 5], *angles(8), None, normal(1, HEADS, 1, 11), do_rotary=1, **sliding)
    yield grouped(2, 5, [14], None, None, None, None, vector(HEADS), **sliding)
    yield grouped(8, 4, [14], **sliding)


@on_each_backend
@for_each([*norms(), *activations_and_products(), *rotations(), *attentions(), *grouped_attentions()])
def test_agrees_with_onnxruntime(call, backend, symbolic, tmp_path):
    call.check(tmp_path, backend, symbolic)


@pytest.mark.parametrize("backend", ["sm_75", "sm_86", *gpu_backends()])
@for_each([*attentions(), *grouped_attentions()])
def test_attention_on_tensor_cores(call, backend, tmp_path):
    call.check(tmp_path, backend, True, "--precision=fp16", "--relative-l2=1e-2")


def results_of(call):
    return reference(call.model()).run(None, call.feed)


@pytest.mark.parametrize("call", [call for call in grouped_attentions() if "softcap" not in str(call.node)])
def test_grouped_attention_is_fused(call, tmp_path):
    call.weights["x6"] = call.feed.pop("x6")
    path = save(call.model(), tmp_path / "model.onnx")
    report = json.loads(succeeded(on_backend("sm_90", "inspect", path, "--precision=fp16", "--json")))
    assert "attention" in [kernel["step"] for kernel in report["plan"]["segments"][0]["kernels"]]


@on_each_backend
@pytest.mark.parametrize("shape", [(5, 0, [5, 3]), (1, 8, [7, 4])])
def test_queries_and_keys_are_normalised_before_they_turn(shape, backend, symbolic, tmp_path):
    """ONNX Runtime has these norms only on GPUs, so it is given normalised inputs."""
    turns, gains = angles(8), normal(2, SIZE)
    call = grouped(*shape, *turns, *[None] * 5, *map(Weight, gains), packed=True, do_rotary=1, qk_norm_epsilon=0.1)
    plain = grouped(*shape, *turns, packed=True, do_rotary=1)
    heads = call.feed["x0"].reshape(BATCH, shape[0], -1, SIZE).copy()
    for part, gain in zip((heads[:, :, :HEADS], heads[:, :, HEADS : HEADS + 2]), gains, strict=True):
        part *= gain / np.sqrt((part**2).mean(-1, keepdims=True) + 0.1)
    plain.feed = call.feed | {"x0": heads.reshape(call.feed["x0"].shape)}
    call.check(tmp_path, backend, symbolic, expected=results_of(plain))


def with_quantised_cache(shape, mode, bits, element):
    scales = np.abs(normal(2, *([1, 2, 1, SIZE] if mode == "PER_CHANNEL" else [1]))) / 2**bits + 4 / 2**bits
    settings = {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}
    call = grouped(*shape, *[None] * 5, *map(Weight, scales), **settings)
    for name in ("x3", "x4"):
        call.feed[name] = (call.feed[name][..., : SIZE * bits // 8] * 30).clip(-120, 120).astype(int).astype(element)
    return call


@on_each_backend
@pytest.mark.parametrize("shape", [(5, 0, [5, 5]), (1, 6, [7, 7]), (1, 8, [7, 4])])
@pytest.mark.parametrize(
    "form", [("PER_TENSOR", 8, np.int8), ("PER_CHANNEL", 8, np.int8), ("PER_CHANNEL", 4, np.uint8)]
)
def test_quantised_caches(shape, form, backend, symbolic, tmp_path):
    with_quantised_cache(shape, *form).check(tmp_path, backend, symbolic)


@on_each_backend
def test_float8_caches(backend, symbolic, tmp_path):
    """ONNX Runtime has them only on GPUs, so it is given what the cache holds, as floats."""
    float8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
    call, plain = with_quantised_cache((1, 6, [7, 7]), "PER_TENSOR", 8, float8), grouped(1, 6, [7, 7])
    plain.feed, presents = dict(call.feed), []
    for new, past, scale in ("x1", "x3", call.weights["x12"]), ("x2", "x4", call.weights["x13"]):
        codes = (call.feed[new] / scale).astype(float8)
        plain.feed[new], plain.feed[past] = (part.astype(np.float32) * scale for part in (codes, call.feed[past]))
        presents.append(np.concatenate([call.feed[past], codes.reshape(BATCH, 2, 1, SIZE)], 2))
    call.check(tmp_path, backend, symbolic, expected=[results_of(plain)[0], *presents])


@on_each_backend
@pytest.mark.parametrize("sliding", [{}, {"sliding_window_cache": 1, "local_window_size": 3}])
def test_unused_rows_of_a_cache_may_hold_anything(sliding, backend, symbolic, tmp_path):
    call = grouped(1, 8, [7, 4], **sliding)
    expected = results_of(call)[:1]
    for name in ("x3", "x4"):
        call.feed[name][call.feed[name] == 0] = np.nan
    del call.node.output[1:]
    call.check(tmp_path, backend, symbolic, expected=expected)


@on_each_backend
@pytest.mark.parametrize("packed", [2, 3])
def test_packed_heads(packed, backend, symbolic, tmp_path):
    parts = [hidden(TOKENS if packed == 3 else 7), hidden(), hidden()]
    pack = np.stack([part.reshape(BATCH, TOKENS, HEADS, SIZE) for part in parts[-packed:]], 3)
    multi_head(*parts[:-packed], pack).check(tmp_path, backend, symbolic, expected=results_of(multi_head(*parts)))


@on_each_backend
def test_projected_attention_in_a_shared_buffer_under_a_square_mask(backend, symbolic, tmp_path):
    projection = hidden(2), Weight(normal(WIDTH, 3 * WIDTH, scale=0.1)), vector(3 * WIDTH)
    buffer, square = normal(2, BATCH, HEADS, 8, SIZE), integers(np.int32, BATCH, 1, 8, 8, below=4)
    cut = square[:, 0, 3:5, :5], buffer[:, :, :, :3]
    y, present = results_of(microsoft("Attention", *projection, *cut, num_heads=HEADS, outputs=2))
    inputs = *projection, square, buffer, None, np.int32(3)
    call = microsoft("Attention", *inputs, num_heads=HEADS, past_present_share_buffer=1, outputs=2)
    call.check(tmp_path, backend, symbolic, expected=[y, np.concatenate([present, buffer[:, :, :, 5:]], 3)])


@pytest.mark.parametrize("backend", ["cpu", "sm_86"])
@pytest.mark.parametrize("turned", [0, SIZE // 2])
def test_attention_rotates_as_gpt_neox_does(turned, backend, tmp_path):
    """ONNX Runtime has this only on CUDA, so its MultiHeadAttention takes queries and keys that numpy has rotated."""
    x, weights, bias = hidden(), normal(WIDTH, 3 * WIDTH, scale=0.1), normal(3 * WIDTH)
    past, pairs = normal(2, BATCH, HEADS, 3, SIZE), (turned or SIZE) // 2
    parts = (x @ weights + bias).reshape(BATCH, TOKENS, 3, HEADS, SIZE)
    turns = np.exp(1j * np.outer(3 + np.arange(TOKENS), 1e4 ** (-np.arange(pairs) / pairs)))[:, None, None]
    first, second = parts[:, :, :2, :, :pairs], parts[:, :, :2, :, pairs : 2 * pairs]
    rotated = (first + 1j * second) * turns
    first[:], second[:] = rotated.real, rotated.imag
    merged = [parts[:, :, i].reshape(x.shape) for i in range(3)]
    y, *present = results_of(multi_head(*merged, None, None, None, *past, outputs=3))
    settings = {"num_heads": HEADS, "do_rotary": 1, "rotary_embedding_dim": turned, "outputs": 2}
    call = microsoft("Attention", x, Weight(weights), Weight(bias), None, past, **settings)
    call.check(tmp_path, backend, True, expected=[y, np.stack(present)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (multi_head(hidden(2), hidden(), hidden(), unidirectional=1), "not supported with 2 queries and 5 new keys"),
        (grouped(2, 3, [5], new_keys=1), "a new key and value for each of the 2 queries"),
        (grouped(1, 2, [5]), "only 2 past and 1 new keys"),
        (grouped(1, 4, [5], causal=0, local_window_size=2), "'local_window_size' must be -1"),
        (grouped(1, 2, [5], sliding_window_cache=1, local_window_size=3), "from 1 to the cache's length, 2"),
    ],
)
def test_nodes_without_one_meaning_are_refused(call, message, tmp_path):
    save(call.model(), tmp_path / "model.onnx")
    write_data_set(tmp_path, call.feed.values(), [])
    assert message in on_backend("cpu", "test", tmp_path).stdout
