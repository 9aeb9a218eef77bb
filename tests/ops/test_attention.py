"""ONNX's own attention operators against its reference, in combinations and open shapes that its cases lack."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.support.one_node import Call, Weight, for_each, normal, on_each_backend, positive


def attentions():
    def attention(queries, *extras, **settings):
        inputs = normal(2, 4, queries, 16), normal(2, 2, 7, 16), normal(2, 2, 7, 8)
        return Call("Attention", *inputs, *extras, opset=25, **settings)

    past = normal(2, 2, 3, 16), normal(2, 2, 3, 8)
    yield attention(3, None, *past, left_window_size=2, right_window_size=1, outputs=3)
    yield attention(7, normal(4, 7, 8), *past, is_causal=1, left_window_size=0, softcap=1.5)
    yield attention(3, normal(3, 7) > -1, None, None, np.int64([2, 6]), is_causal=1, left_window_size=2)
    yield attention(1, None, None, None, np.int64([0, 5]), right_window_size=1)
    yield attention(2, scale=0.0)
    for mode in (1, 2, 3):
        scores = {"qk_matmul_output_mode": mode, "outputs": 4}
        yield attention(3, normal(3, 7), None, None, np.int64([2, 6]), is_causal=1, softcap=2.0, **scores)


def recurrences():
    def linear(tokens, query_heads, heads, **settings):
        inputs = normal(2, tokens, query_heads * 4), normal(2, tokens, 8, scale=0.5), normal(2, tokens, heads * 3)
        gates = normal(2, heads, 4, 3), -positive(2, tokens, heads * 4), positive(2, tokens, 1, scale=0.5)
        return Call("LinearAttention", *inputs, *gates, opset=29, q_num_heads=query_heads, kv_num_heads=2, **settings)

    yield linear(5, 4, 2, outputs=2)
    yield linear(3, 2, 4, v_num_heads=4, scale=0.3, outputs=3)
    filters = Weight(normal(6, 1, 3)), Weight(normal(6))
    for length in (1, 9):
        inputs = normal(2, 6, length), *filters, normal(2, 6, 4)
        yield Call("CausalConvWithState", *inputs, opset=29, dilation=2, activation="silu", outputs=2)


@on_each_backend
@for_each([*attentions(), *recurrences()])
def test_agrees_with_the_reference(call, backend, symbolic, tmp_path):
    call.check(tmp_path, backend, symbolic, expected=ReferenceEvaluator(call.model()).run(None, call.feed))
