"""Attention with each kind of mask and score function, against a float64 reference.

Most cases have enough tiles for the wgmma kernel, and small heads, so that the interpreter runs them quickly.
"""

import numpy as np
from onnx import TensorProto

from tests.support.harness import Case, node

SEED = 16
RANDOM = np.random.default_rng(SEED)
LOWEST = np.finfo(np.float32).min


def heads(batch, count, queries, keys, depth=16, kv_heads=None):
    """The values are exact in half, so that a narrower precision does not move large scores."""
    shapes = {"q": (count, queries), "k": (kv_heads or count, keys), "v": (kv_heads or count, keys)}
    return {name: np.float32(np.float16(RANDOM.standard_normal((batch, *s, depth)))) for name, s in shapes.items()}


def products(inputs):
    q, k = np.float64(inputs["q"]), np.float64(inputs["k"])
    return q @ k.repeat(q.shape[1] // k.shape[1], 1).swapaxes(2, 3) / np.sqrt(q.shape[3])


def attended(scores, v):
    """A row without keys gives zeros."""
    powers = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    return (weights @ np.float64(v).repeat(scores.shape[1] // v.shape[1], 1)).astype(v.dtype)


def spelt_out(inputs, between, scores, constants=None):
    """`between` makes `scores` of the scaled products `s`."""
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["products"]),
        node("Mul", ["products", "scale"], ["s"]),
        *between,
        node("Softmax", ["scores"], ["p"]),
        node("MatMul", ["p", "v"], ["y"]),
    ]
    scale = inputs["q"].dtype.type(inputs["q"].shape[3] ** -0.5)
    return Case(nodes, inputs, {"y": attended(scores, inputs["v"])}, {"scale": scale, **(constants or {})})


def masked(inputs, pattern, lengths, replaces=False, left_padded=False):
    """A constant pattern AND a padding mask, filled with the lowest float, as transformers' exports have them."""
    keys = np.arange(pattern.shape[-1])
    inputs["tokens"] = ((keys[::-1] if left_padded else keys) < np.array(lengths)[:, None])[:, None, None]
    between = [node("And", ["pattern", "tokens"], ["seen"])]
    if replaces:
        between += [node("Where", ["seen", "s", "lowest"], ["scores"])]
    else:
        between += [node("Where", ["seen", "zero", "lowest"], ["mask"]), node("Add", ["s", "mask"], ["scores"])]
    scores = np.where(pattern & inputs["tokens"], products(inputs), LOWEST)
    return spelt_out(inputs, between, scores, {"pattern": pattern, "zero": np.float32(0), "lowest": LOWEST})


def mild_causal_mask(length):
    """One hidden key outweighs the mask."""
    inputs = heads(1, 2, length, length)
    inputs["q"][..., 0], inputs["k"][..., 0] = 256, 0
    inputs["k"][:, :, -1, 0] = 256
    mask = np.triu(np.full((length, length), -1e4, np.float32), 1)
    return spelt_out(inputs, [node("Add", ["s", "mask"], ["scores"])], products(inputs) + mask, {"mask": mask})


def leaping_scores(count, length):
    """Some rows' scores leap in a late key block, beyond the range of a half or even a float. Others keep rising."""
    inputs = heads(1, count, length, length)
    inputs["q"][..., :2], inputs["k"][..., :2] = 0, 0
    inputs["q"][:, :, 40::64], inputs["q"][:, :, 20::64] = 0, 0  # so that float32 holds their large scores exactly
    inputs["q"][:, :, 5::64, 0], inputs["q"][:, :, 40::64, 0], inputs["q"][:, :, 20::64, 1] = 4, 64, 1
    inputs["k"][:, :, length * 2 // 3 :: 50, 0], inputs["k"][..., 1] = 16, np.arange(length) / 2
    return operator(inputs)


def huge_scores(count, length):
    inputs = heads(1, count, length, length)
    inputs["q"], inputs["k"] = inputs["q"] * 2**13, inputs["k"] * 2**13
    inputs["q"][:, :, ::2] /= 2**9
    inputs["k"][:, :, -1] = inputs["k"][:, :, 0]
    return operator(inputs)


def uneven_scores(inputs):
    """By head: one late key outweighs all others, the scores keep rising, keep falling, or start far below."""
    keys = np.arange(inputs["k"].shape[2])
    inputs["q"][..., 0] = 4
    inputs["q"][:, :, 1::37, 1] = 64
    inputs["k"][..., 1] = keys == 933
    inputs["k"][..., 0] = [30.0 * (keys == 700), keys / 2, -keys / 2, -2000.0 * (keys < 150)]
    return operator(inputs)


def uneven_bias(inputs):
    """A constant bias with a few peaks, whose rows are no whole vectors."""
    shape = products(inputs).shape[1:]
    bias = np.float32(np.float16(RANDOM.standard_normal(shape) + 20 * (RANDOM.random(shape) < 2e-4)))
    return spelt_out(inputs, [node("Add", ["s", "bias"], ["scores"])], products(inputs) + bias, {"bias": bias})


def capped(inputs):
    between = [node("Div", ["s", "cap"], ["a"]), node("Tanh", ["a"], ["b"]), node("Mul", ["b", "cap"], ["c"])]
    inputs["bias"] = np.float32(RANDOM.standard_normal(products(inputs).shape))
    scores = 2 * np.tanh(products(inputs) / 2) + inputs["bias"]
    return spelt_out(inputs, [*between, node("Add", ["c", "bias"], ["scores"])], scores, {"cap": np.float32(2)})


def half_bias(inputs):
    inputs["bias"] = np.float16(RANDOM.standard_normal(products(inputs).shape[1:]))
    between = [node("Cast", ["bias"], ["wide"], to=TensorProto.FLOAT), node("Add", ["s", "wide"], ["scores"])]
    return spelt_out(inputs, between, products(inputs) + inputs["bias"])


def gathered_bias(inputs):
    """Each query has a score for each relative position."""
    inputs["by_distance"] = np.float32(RANDOM.standard_normal((*inputs["q"].shape[:3], 9)))
    shape = products(inputs).shape
    places = np.broadcast_to((np.arange(shape[3]) - np.arange(shape[2])[:, None]).clip(-4, 4) + 4, shape)
    between = [node("GatherElements", ["by_distance", "places"], ["b"], axis=3), node("Add", ["s", "b"], ["scores"])]
    scores = products(inputs) + np.take_along_axis(inputs["by_distance"], places, 3)
    return spelt_out(inputs, between, scores, {"places": places})


def disentangled(inputs, lengths, dtype=np.float32):
    """Queries and keys each have a score for each relative position. A Where then hides padding, whole rows too."""
    inputs = {name: dtype(x) for name, x in inputs.items()}
    shape, reach = products(inputs).shape, 20
    distance = np.arange(shape[3]) - np.arange(shape[2])[:, None]
    places = np.broadcast_to((distance // 2).clip(-reach, reach - 1), shape)
    for name in ("of_query", "of_key"):
        inputs[name] = dtype(RANDOM.integers(-64, 64, (*shape[:3], 2 * reach)) / 32)
    tokens = np.arange(shape[3]) < np.array(lengths)[:, None]
    inputs["seen"] = tokens[:, None, None] & tokens[:, None, :, None]
    between = [
        node("GatherElements", ["of_query", "places"], ["a"], axis=3),
        node("GatherElements", ["of_key", "places"], ["bt"], axis=3),
        node("Transpose", ["bt"], ["b"], perm=[0, 1, 3, 2]),
        node("Add", ["a", "b"], ["bias"]),
        node("Add", ["s", "bias"], ["biased"]),
        node("Where", ["seen", "biased", "lowest"], ["scores"]),
    ]
    a, b = (np.take_along_axis(inputs[name], places, 3) for name in ("of_query", "of_key"))
    scores = np.where(inputs["seen"], products(inputs) + a + b.swapaxes(2, 3), LOWEST)
    return spelt_out(inputs, between, scores, {"places": places, "lowest": np.finfo(dtype).min})


def gated_table(inputs, lengths):
    """The bias is computed from a constant table, a gate for each query and a padding mask."""
    batch, count, queries, keys = products(inputs).shape
    table = np.float32(RANDOM.standard_normal((count, queries, keys)))
    inputs["gate"] = np.float32(RANDOM.standard_normal((batch, count, queries, 1)))
    inputs["seen"] = (np.arange(keys) < np.array(lengths)[:, None])[:, None, None]
    between = [
        node("Mul", ["gate", "table"], ["bias"]),
        node("Add", ["s", "bias"], ["biased"]),
        node("Where", ["seen", "biased", "lowest"], ["scores"]),
    ]
    scores = np.where(inputs["seen"], products(inputs) + inputs["gate"] * table, LOWEST)
    return spelt_out(inputs, between, scores, {"table": table, "lowest": LOWEST})


def layers_sharing_a_bias(inputs):
    """Two layers add the same sum of a table and a padding mask, which is far larger than either."""
    batch, count, queries, keys = products(inputs).shape
    table = np.float32(RANDOM.standard_normal((count, queries, keys)))
    inputs["mask"] = np.float32(np.arange(keys) >= RANDOM.integers(1, keys, (batch, 1, 1, 1))) * -1e4
    nodes, y = [node("Add", ["table", "mask"], ["bias"])], inputs["q"]
    for query, result in ("qx", "xy"):
        nodes += [node("Attention", [query, "k", "v", "bias"], [result])]
        y = attended(products(inputs | {"q": y}) + table + inputs["mask"], inputs["v"])
    return Case(nodes, inputs, {"y": y}, {"table": table}, opset=23)


def clamped_and_shifted(inputs):
    between = [
        node("Clip", ["s", "low", "high"], ["c"]),
        node("ReduceMax", ["c", "last"], ["max"]),
        node("Sub", ["c", "max"], ["scores"]),
    ]
    constants = {"low": np.float32(-1), "high": np.float32(0.5), "last": np.int64([-1])}
    return spelt_out(inputs, between, products(inputs).clip(-1, 0.5), constants)


def guarded_against_nan(inputs):
    """As PyTorch's exporters write scaled_dot_product_attention."""
    case = plain(inputs)
    case.constants["zero"] = np.float32(0)
    guard = [node("IsNaN", ["p"], ["bad"]), node("Where", ["bad", "zero", "p"], ["weights"])]
    case.nodes[-1:] = [*guard, node("MatMul", ["weights", "v"], ["y"])]
    inputs["q"][0, 0, 3, 0], case.outputs["y"][0, 0, 3] = np.nan, 0
    inputs["k"][0, 1, 5, 0], case.outputs["y"][0, 1] = np.nan, 0
    return case


def with_weights(case, after, weights, constants=None):
    """`after` makes these `weights` of the probabilities `p`."""
    case.nodes[-1:] = [*after, node("MatMul", ["weights", "v"], ["y"])]
    case.outputs["y"] = np.float32(weights @ case.inputs["v"])
    case.constants |= constants or {}
    return case


def softmax(scores):
    return attended(scores, np.eye(scores.shape[3])[None, None])


def plain(inputs):
    return spelt_out(inputs, [node("Identity", ["s"], ["scores"])], products(inputs))


def masked_twice(inputs, lengths, fill):
    """As speech encoders have it: the padding is hidden before the softmax, and zeroed after it."""
    hidden = inputs["hidden"] = (np.arange(inputs["k"].shape[2]) >= np.array(lengths)[:, None])[:, None, None]
    scores = np.where(hidden, fill, products(inputs))
    case = spelt_out(inputs, [node("Where", ["hidden", "fill", "s"], ["scores"])], scores, {"fill": np.float32(fill)})
    after = [node("Where", ["hidden", "zero", "p"], ["weights"])]
    return with_weights(case, after, np.where(hidden, 0, softmax(scores)), {"zero": np.float32(0)})


def weighted_after_softmax(inputs, factor):
    inputs["factor"] = factor
    after = [node("Cast", ["factor"], ["wide"], to=TensorProto.FLOAT), node("Mul", ["p", "wide"], ["weights"])]
    return with_weights(plain(inputs), after, softmax(products(inputs)) * factor)


def with_sinks(inputs):
    """Each head's sink is one more column of the scores, which is dropped after the softmax."""
    shape = np.int64([*inputs["q"].shape[:3], 1])
    sinks = np.float32(RANDOM.standard_normal((shape[1], 1, 1)) + 3)
    between = [
        node("Expand", ["sinks", "shape"], ["column"]),
        node("Concat", ["s", "column"], ["c"], axis=-1),
        node("ReduceMax", ["c", "last"], ["max"]),
        node("Sub", ["c", "max"], ["scores"]),
    ]
    case = spelt_out(inputs, between, products(inputs), {"sinks": sinks, "shape": shape, "last": np.int64([-1])})
    weights = softmax(np.concatenate([products(inputs), np.broadcast_to(sinks, shape)], 3))[..., :-1]
    after = [node("Slice", ["p", "first", "last", "last"], ["weights"])]
    return with_weights(case, after, weights, {"first": np.int64([0])})


def floored(inputs):
    """The sum of two masks overflows, and is raised to the lowest float again. Some rows have no other key."""
    mask = inputs["mask"] = np.float32(RANDOM.choice([0, LOWEST, -np.inf], products(inputs).shape[2:]))
    mask[3], mask[5, ::2], mask[5, 1::2] = -np.inf, LOWEST, -np.inf
    between = [node("Add", ["s", "mask"], ["masked"]), node("Max", ["masked", "lowest"], ["scores"])]
    return spelt_out(inputs, between, np.maximum(products(inputs) + mask, LOWEST), {"lowest": LOWEST})


def floored_extremes(inputs, mask=None, is_constant=False, seen=None):
    """Before the floor, the second head has rows of scores near -1e33 and 1e33, and a row that overflows."""
    inputs["q"][..., 0], inputs["k"][..., 0] = 0, 0
    inputs["k"][:, 1, :, 0] = 1e20 * (1 + RANDOM.permutation(inputs["k"].shape[2]))
    inputs["q"][:, 1, [3, 4, 5, 6], 0] = -1e13, -1e20, 1e13, -1e13
    with np.errstate(over="ignore"):
        scores, between, constants = np.float32(products(inputs)), [], {"lowest": LOWEST}
        if mask is not None:
            (constants if is_constant else inputs)["mask"] = mask
            scores, between = scores + mask, [node("Add", ["s", "mask"], ["added"])]
    if seen is not None:
        inputs["seen"] = seen
        scores, between = np.where(seen, scores, LOWEST), [*between, node("Where", ["seen", "added", "lowest"], ["w"])]
    between += [node("Max", [between[-1].output[0] if between else "s", "lowest"], ["scores"])]
    return spelt_out(inputs, between, np.float64(np.maximum(scores, LOWEST)), constants)


def floor_cases():
    def causal(length, fill, hidden_rows=()):
        mask = np.triu(np.full((length, length), fill, np.float32), 1)
        mask[list(hidden_rows)] = fill
        return mask

    few = 1, 2, 40, 40
    return {
        "without_a_mask": floored_extremes(heads(*few)),
        "mask_of_zeros": floored_extremes(heads(*few), causal(40, 0), is_constant=True),
        "causal": floored_extremes(heads(*few), causal(40, LOWEST), is_constant=True),
        "causal_by_infinity": floored_extremes(heads(*few), causal(40, -np.inf), is_constant=True),
        "hidden_rows": floored_extremes(heads(1, 24, 150, 150), causal(150, LOWEST, [2, 3, 4])),
        "hidden_by_infinity": floored_extremes(heads(*few), causal(40, -np.inf, [2, 3, 4, 5])),
        "replaced": floored_extremes(heads(*few), causal(40, -np.inf, [2, 3, 4, 5]), seen=np.arange(40) % 3 > 0),
    }


def floored_long_prompt():
    """It has enough scores for masked key blocks to be skipped, which the head that overflows must not do."""
    return floored_extremes(heads(1, 16, 1024, 1024), np.triu(np.full((1024, 1024), LOWEST), 1))


def channels_first(inputs):
    """As in convolutional networks, V and the result are transposed."""
    case = plain(inputs)
    case.nodes[-1:] = [node("Transpose", ["p"], ["pt"], perm=[0, 1, 3, 2]), node("MatMul", ["v", "pt"], ["y"])]
    inputs["v"], case.outputs["y"] = (x.swapaxes(2, 3).copy() for x in (inputs["v"], case.outputs["y"]))
    return case


def constant_memory(inputs):
    case = plain(inputs)
    case.constants |= {name: inputs.pop(name) for name in "kv"}
    return case


def half_scores_for_float32_values(inputs):
    inputs["q"], inputs["k"] = np.float16(inputs["q"]), np.float16(inputs["k"])
    inputs["v"] *= np.float32(1.0001)
    return spelt_out(inputs, [node("Cast", ["s"], ["scores"], to=TensorProto.FLOAT)], products(inputs))


def operator(inputs, lengths=None, **attributes):
    """ONNX's Attention. With `lengths`, the rows after each sequence's keys hold NaN."""
    queries, keys = inputs["q"].shape[2], np.arange(inputs["k"].shape[2])
    ends = np.array(lengths or len(keys)).reshape(-1, 1, 1, 1)
    distance = keys - (np.arange(queries)[:, None] + (ends - queries if lengths else 0))
    right = 0 if attributes.get("is_causal") else attributes.get("right_window_size", np.inf)
    seen = (keys < ends) & (distance <= right) & (-distance <= attributes.get("left_window_size", np.inf))
    scores, cap = products(inputs), attributes.get("softcap")
    y = attended(np.where(seen, cap * np.tanh(scores / cap) if cap else scores, -np.inf), inputs["v"])
    if lengths:
        inputs |= {name: np.where(keys[:, None] < ends, inputs[name], np.nan) for name in "kv"}
        inputs["lengths"] = np.int64(lengths)
    names = ["q", "k", "v", *(["", "", "", "lengths"] if lengths else [])]
    return Case([node("Attention", names, ["y"], **attributes)], inputs, {"y": y}, opset=25)


def paged(inputs, lengths, page, dtype=np.float32):
    """The cache lies in shuffled pages of a pool, [pages, tokens, heads, size], which the model gathers."""
    case = operator({name: dtype(x) for name, x in inputs.items()}, lengths, is_causal=1)
    batch, count, keys, depth = inputs["k"].shape
    table = RANDOM.permutation(batch * keys // page).reshape(batch, -1)
    for name in "kv":
        pool = case.inputs[f"{name}_pool"] = np.zeros((table.size + 3, page, count, depth), dtype)
        pool[table] = case.inputs.pop(name).swapaxes(1, 2).reshape(batch, -1, page, count, depth)
        case.nodes[:0] = [
            node("Gather", [f"{name}_pool", "table"], [f"{name}_pages"]),
            node("Reshape", [f"{name}_pages", "by_tokens"], [f"{name}_tokens"]),
            node("Transpose", [f"{name}_tokens"], [name], perm=[0, 2, 1, 3]),
        ]
    case.inputs["table"], case.constants = np.int32(table), {"by_tokens": np.int64([batch, keys, count, depth])}
    return case


def cases():
    # Some draws of huge scores have near ties that float32 cannot resolve, so earlier tests must not change the draw.
    RANDOM.bit_generator.state = np.random.default_rng(SEED).bit_generator.state
    distance = np.arange(390) - np.arange(390)[:, None]
    wide_distance = np.arange(448) - np.arange(448)[:, None]
    documents = np.arange(390) // 140
    return {
        "window_and_padding": masked(heads(2, 6, 390, 390), abs(distance) <= 20, [390, 200]),
        "causal_and_left_padding": masked(heads(2, 6, 390, 390), distance <= 0, [390, 100], left_padded=True),
        "documents": masked(heads(1, 10, 390, 390), documents == documents[:, None], [300], replaces=True),
        "mask_with_holes": masked(heads(1, 10, 390, 390), (distance <= 0) & (distance % 3 == 0), [390]),
        "staged_window_and_padding": masked(heads(2, 18, 448, 448), abs(wide_distance) <= 40, [448, 200]),
        "padding": masked(heads(3, 16, 40, 600), np.ones((1, 600), bool), [600, 70, 0]),
        "mild_causal_mask": mild_causal_mask(150),
        "huge_scores": huge_scores(24, 150),
        "leaping_scores": leaping_scores(8, 640),
        "huge_scores_of_one_head": huge_scores(1, 150),
        "guarded_against_nan": guarded_against_nan(heads(1, 3, 20, 300)),
        "capped": capped(heads(1, 2, 70, 90)),
        "staged_bias": capped(heads(2, 10, 390, 392, 16)),
        "staged_half_bias": half_bias(heads(2, 12, 270, 264, 128)),
        "one_wave": operator(heads(1, 12, 390, 1300)),
        "three_warpgroups_for_heads_of_72": operator(heads(1, 66, 384, 300, 72, kv_heads=6)),
        "few_tiles": operator(heads(1, 8, 700, 3000)),
        "gathered_bias": gathered_bias(heads(1, 2, 40, 48)),
        "disentangled": disentangled(heads(2, 12, 132, 132), [132, 45]),
        "disentangled_and_odd": disentangled(heads(1, 5, 37, 37), [30]),
        "gated_table": gated_table(heads(3, 12, 70, 197), [197, 100, 0]),
        "clamped_and_shifted": clamped_and_shifted(heads(1, 2, 30, 50)),
        "masked_twice": masked_twice(heads(3, 2, 30, 50), [50, 20, 0], -np.inf),
        "masked_twice_by_the_lowest": masked_twice(heads(3, 2, 30, 50), [50, 20, 0], LOWEST),
        "weighted_keys": weighted_after_softmax(heads(2, 3, 30, 50), RANDOM.random((2, 1, 1, 50)) < 0.7),
        "weighted_heads": weighted_after_softmax(heads(2, 3, 30, 50), np.float32([1, 0, -2.5]).reshape(3, 1, 1)),
        "sinks": with_sinks(heads(2, 3, 30, 50)),
        "floored": floored(heads(2, 3, 30, 50)),
        "channels_first": channels_first(heads(2, 3, 49, 49)),
        "constant_memory": constant_memory(heads(1, 24, 150, 77)),
        "window": operator(heads(1, 12, 390, 384), left_window_size=37, right_window_size=5),
        "causal_window": operator(heads(1, 2, 256, 256), is_causal=1, left_window_size=70, softcap=3.0),
        "prompts": operator(heads(3, 8, 150, 512, kv_heads=2), [301, 150, 17], is_causal=1),
        "prompts_in_a_window": operator(heads(2, 12, 130, 512), [500, 131], is_causal=1, left_window_size=150),
        "decoding": operator(heads(4, 8, 1, 2048, 64, kv_heads=2), [2048, 1301, 7, 0], is_causal=1),
        "decoding_in_a_window": operator(heads(2, 6, 1, 1024, kv_heads=1), [1000, 30], left_window_size=600),
        "drafted_tokens": operator(heads(2, 6, 5, 700, kv_heads=2), [690, 3], is_causal=1, left_window_size=300),
        "paged": paged(heads(3, 4, 1, 1024, 32, kv_heads=2), [1000, 17, 0], 16),
        "paged_drafts": paged(heads(2, 2, 3, 96), [96, 50], 24),
        "few_queries": operator(heads(3, 4, 6, 40, kv_heads=2), is_causal=1, left_window_size=2),
        "heads_of_256": operator(heads(1, 45, 130, 130, 256, kv_heads=5), softcap=2.0),
        "heads_of_192": operator(heads(1, 24, 130, 130, 192), is_causal=1),
    }


def short_cases():
    """On Hopper, their tiles are many and short enough for several thread blocks to share an SM."""
    return {
        "windows": half_bias(heads(45, 3, 49, 49, 32)),
        "several_turns": operator(heads(1, 780, 40, 125, kv_heads=2)),
        "causal": operator(heads(1, 140, 60, 60, kv_heads=2), is_causal=1),
        "prompts": operator(heads(3, 46, 50, 200, kv_heads=2), [200, 131, 17], is_causal=1),
        "padding": masked(heads(3, 87, 40, 320), np.ones((1, 320), bool), [320, 70, 0]),
    }


def wide_cases():
    """In half precision, without which wide heads are not fused."""
    return {
        "disentangled": disentangled(heads(2, 12, 132, 132), [132, 45], np.float16),
        "short_last_wave": operator(heads(1, 137, 190, 1100)),
        "heads_of_512": operator(heads(1, 17, 260, 140, 512), is_causal=1),
        "heads_of_328": operator(heads(2, 1, 20, 72, 328), [72, 30], softcap=2.0),
    }


def float32_cases():
    """Full float32 inputs of any magnitude, and many keys, whose sums must not drift."""

    def scaled(size, queries, keys, depth, count=2):
        inputs = heads(1, count, queries, keys, depth, kv_heads=2)
        for name, factor in (("q", size), ("k", 1 / size), ("v", size)):
            inputs[name] = np.float32((RANDOM.standard_normal(inputs[name].shape) + (name == "v")) * factor)
        return operator(inputs)

    def infinite(queries, count):
        """One key scores minus infinity with every query, and two columns of V hold an infinity."""
        inputs = heads(1, count, queries, queries, 64, kv_heads=2)
        inputs["q"][..., 3] = np.abs(inputs["q"][..., 3]) + 0.1
        inputs["k"][..., 7, 3], inputs["v"][..., 9, 0], inputs["v"][..., 20, 5] = -np.inf, np.inf, -np.inf
        case = operator(inputs)
        assert np.isposinf(case.outputs["y"][..., 0]).all() and np.isfinite(case.outputs["y"][..., 6:]).all()
        return case

    def unequal_columns(length, count):
        """Some columns of Q are far larger than the rest, and those of K as much smaller."""
        inputs = heads(1, count, length, length, 32, kv_heads=2)
        sizes = np.float32(10.0 ** RANDOM.integers(-8, 9, 32))
        inputs["q"], inputs["k"] = inputs["q"] * sizes, inputs["k"] / sizes
        return operator(inputs)

    def unequal_rows(length, count):
        """Huge values and keys lie beside ordinary ones, but no query sees them."""
        inputs = heads(1, count, length - 3, length, 32, kv_heads=2)
        inputs["v"] = np.float32(RANDOM.standard_normal(inputs["v"].shape))
        inputs["v"][:, :, -3:] *= 1e30
        inputs["k"][:, 0, -3:] *= 1e20
        return operator(inputs, is_causal=1)

    def unequal_values(sizes, depth, keys=150, first_key=0, has_infinity=False, **attributes):
        """V's columns take these sizes in turn. An input then brings the result's to one size, so that each counts."""
        inputs = heads(1, 24, 150, keys, depth, kv_heads=2)
        sizes = np.resize(sizes, depth)
        inputs["v"] = np.float32((RANDOM.standard_normal(inputs["v"].shape) + 1) * sizes)
        inputs["v"][:, :, :first_key, sizes < sizes.max()] = 0
        if has_infinity:
            inputs["v"][..., 9, 0] = np.inf
        y, inverses = operator(inputs, **attributes).outputs["y"], np.float32(1 / sizes)
        nodes = [node("Attention", [*inputs], ["a"], **attributes), node("Mul", ["a", "inverses"], ["y"])]
        return Case(nodes, inputs | {"inverses": inverses}, {"y": y * inverses}, opset=25)

    return {
        "ordinary": scaled(1, 64, 200, 128),
        "large": scaled(1e30, 40, 100, 64),
        "small": scaled(1e-30, 40, 100, 40),
        "many_keys": scaled(1, 33, 4000, 32),
        "long": scaled(1, 390, 400, 128, 12),
        "long_and_large": scaled(1e30, 390, 390, 40, 22),
        "long_and_small": scaled(1e-30, 390, 800, 64, 12),
        "infinite": infinite(40, 2),
        "long_with_unequal_columns": unequal_columns(200, 24),
        "long_with_unequal_rows": unequal_rows(200, 24),
        "long_and_infinite": infinite(390, 12),
        "values_far_apart": unequal_values(np.logspace(-15, 15, 7), 64, has_infinity=True),
        "values_furthest_apart": unequal_values([1e30, 1, 1e-30], 40, is_causal=1),
        "values_with_one_small_column": unequal_values([1] * 127 + [1e-8], 128),
        "values_with_one_large_column": unequal_values([1e7] + [1] * 31, 32, keys=500, first_key=200),
    }
