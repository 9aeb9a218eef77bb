"""Common blocks of networks take few launches on a GPU, and are right."""

import json

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.product_cases import after_conv, group_norm, node, normal


def split_and_rejoined():
    nodes = [
        node("Split", ["c"], ["first", "second"], axis=1, num_outputs=2),
        node("Conv", ["second", "w2"], ["third"], pads=[1, 1, 1, 1]),
        node("Concat", ["first", "second", "third"], ["all"], axis=1),
        node("Conv", ["all", "w3"], ["y"]),
    ]
    return after_conv([(1, 8, 9, 7)], 32, *nodes, w2=normal(16, 16, 3, 3), w3=normal(8, 48, 1, 1))


def depthwise(image, channels, side, *nodes, dilation=1, **constants):
    conv = node("Conv", ["c", "taps"], ["d"], group=channels, pads=[side // 2 * dilation] * 4, dilations=[dilation] * 2)
    return after_conv([image], channels, conv, *nodes, taps=normal(channels, 1, side, side), **constants)


def gated_depthwise(image, channels, side, axis=1):
    nodes = [
        node("Add", ["d", "bias"], ["biased"]),
        node("Split", ["biased"], ["value", "gate"], axis=axis, num_outputs=2),
        node("Sigmoid", ["gate"], ["open"]),
        node("Mul", ["value", "open"], ["gated"]),
        node("Conv", ["gated", "w2"], ["y"]),
    ]
    w2 = normal(8, channels // 2 if axis == 1 else channels, 1, 1)
    return depthwise(image, channels, side, *nodes, bias=normal(channels, 1, 1), w2=w2)


def depthwise_and_norm():
    nodes = [node("Transpose", ["d"], ["t"], perm=[0, 2, 3, 1]), node("LayerNormalization", ["t", "gain"], ["y"])]
    return depthwise((1, 8, 9, 7), 24, 7, *nodes, gain=normal(24))


def recurrence():
    constants = {"w": normal(1, 64, 8) / 3, "r": normal(1, 64, 16) / 4}
    return [node("LSTM", ["x", "w", "r"], ["", "y"], hidden_size=16)], [{"x": normal(4, 2, 8)}], constants


def resized(image=(1, 8, 5, 7), channels=16):
    nodes = [node("Resize", ["c", "", "scales"], ["r"], mode="linear"), node("Conv", ["r", "w2"], ["y"])]
    return after_conv([image], channels, *nodes, scales=np.float32([1, 1, 2, 2]), w2=normal(8, channels, 1, 1))


def piece(source, name, start, end, axis, step=1):
    """A Slice with the nodes of its constants."""
    bounds = {f"{name}_{i}": value for i, value in enumerate((start, end, axis, step))}
    constants = [node("Constant", [], [key], value_ints=[value]) for key, value in bounds.items()]
    return [*constants, node("Slice", [source, *bounds], [name])]


def roll(source, name, axis, shift):
    pieces = piece(source, name + "_tail", shift, 1000, axis) + piece(source, name + "_head", 0, shift, axis)
    return [*pieces, node("Concat", [name + "_tail", name + "_head"], [name], axis=axis)]


def rolled_sum_and_norm():
    """As after attention in shifted windows. The sum is stored too, for the next residual."""
    nodes = [
        node("Transpose", ["c"], ["t"], perm=[0, 2, 3, 1]),
        *roll("t", "down", 1, 3),
        *roll("down", "across", 2, 2),
        node("Add", ["t", "across"], ["sum"]),
        node("LayerNormalization", ["sum", "gain"], ["norm"]),
        node("MatMul", ["norm", "w2"], ["product"]),
        node("Add", ["product", "sum"], ["y"]),
    ]
    return after_conv([(2, 8, 9, 7)], 24, *nodes, gain=normal(24), w2=normal(24, 24) / 5)


def norm_and_patches():
    """The norm's result is read both by pixels and by patches, as in spatial-reduction attention."""
    nodes = [
        node("Transpose", ["c"], ["t"], perm=[0, 2, 3, 1]),
        node("LayerNormalization", ["t", "gain"], ["norm"]),
        node("MatMul", ["norm", "w2"], ["pixels"]),
        node("Transpose", ["norm"], ["planes"], perm=[0, 3, 1, 2]),
        node("Conv", ["planes", "w3"], ["patches"], strides=[4, 4]),
        node("Reshape", ["pixels", "rows"], ["a"]),
        node("Transpose", ["patches"], ["patches_last"], perm=[0, 2, 3, 1]),
        node("Reshape", ["patches_last", "rows"], ["b"]),
        node("Concat", ["a", "b"], ["y"], axis=0),
    ]
    constants = {"gain": normal(32), "w2": normal(32, 16), "w3": normal(16, 32, 4, 4) / 4, "rows": np.int64([-1, 16])}
    return after_conv([(2, 8, 12, 8)], 32, *nodes, **constants)


def rotary(step):
    """Column i turns with column i + 16, or for a step of 2 with its neighbour."""
    starts, ends = ((0, 16), (16, 32)) if step == 1 else ((0, 1), (32, 32))
    nodes = [
        node("Transpose", ["c"], ["t"], perm=[0, 2, 3, 1]),
        *piece("t", "first", starts[0], ends[0], 3, step),
        *piece("t", "second", starts[1], ends[1], 3, step),
        node("Neg", ["second"], ["negated"]),
    ]
    if step == 1:
        nodes += [node("Concat", ["negated", "first"], ["turned"], axis=3)]
    else:
        nodes += [node("Unsqueeze", [name, "last"], [name + "_column"]) for name in ("negated", "first")]
        nodes += [
            node("Concat", ["negated_column", "first_column"], ["pairs"], axis=4),
            node("Shape", ["t"], ["shape"]),
        ]
        nodes += [node("Reshape", ["pairs", "shape"], ["turned"])]
    nodes += [node("Mul", ["t", "cos"], ["a"]), node("Mul", ["turned", "sin"], ["b"]), node("Add", ["a", "b"], ["y"])]
    return after_conv([(2, 8, 9, 7)], 32, *nodes, cos=normal(7, 32), sin=normal(7, 32), last=np.int64([4]))


def causal_upsampling():
    """As in a streaming audio codec, the cropped result is both activated and kept for a residual sum."""
    nodes = [
        node("ConvTranspose", ["c", "w2", "b"], ["up"], strides=[1, 4]),
        *piece("up", "cropped", 0, -4, 3),
        node("Elu", ["cropped"], ["active"]),
        node("Conv", ["active", "w3"], ["branch"]),
        node("Add", ["branch", "cropped"], ["y"]),
    ]
    constants = {"w2": normal(32, 16, 1, 8) / 8, "b": normal(16), "w3": normal(16, 16, 1, 1)}
    return after_conv([(2, 8, 1, 21)], 32, *nodes, **constants)


def joined_norms():
    """Two streams of tokens are normalised apart, and then projected together."""
    nodes = [node("Transpose", ["c"], ["t"], perm=[0, 2, 3, 1]), *piece("t", "text", 0, 2, 1)]
    nodes += piece("t", "image", 2, 9, 1)
    nodes += [node("LayerNormalization", [name, f"{name}_gain"], [f"{name}_norm"]) for name in ("text", "image")]
    nodes += [node("Concat", ["text_norm", "image_norm"], ["all"], axis=1), node("MatMul", ["all", "w2"], ["y"])]
    return after_conv([(2, 8, 9, 7)], 64, *nodes, text_gain=normal(64), image_gain=normal(64), w2=normal(64, 8))


def group_norm_of_frames():
    """The images are the frames of a clip, which had its channels first."""
    nodes, runs, constants = group_norm([(1, 8, 24, 12)], 64, 4)
    nodes[1:2] = [
        node("Reshape", ["c", "clip"], ["by_frames"]),
        node("Transpose", ["by_frames"], ["frames"], perm=[0, 2, 1, 3, 4]),
        node("Reshape", ["frames", "by_groups"], ["g"]),
    ]
    return nodes, runs, constants | {"clip": np.int64([1, 64, 2, 12, 12]), "by_groups": np.int64([2, 4, -1])}


def short_dot_products():
    """Two steps of a state-space model, each of which multiplies its state by a vector."""
    nodes = [node("Transpose", ["c"], ["t"], perm=[0, 2, 3, 1]), *piece("t", "row", 0, 1, 2)]
    nodes += [node("Transpose", ["row"], ["vector"], perm=[0, 1, 3, 2]), node("Tanh", ["t"], ["state"])]
    nodes += [node("MatMul", [state, "vector"], [f"{state}_y"]) for state in ("t", "state")]
    return after_conv([(2, 8, 3, 40)], 16, *nodes, node("Add", ["t_y", "state_y"], ["y"]))


def merged_heads(step=1):
    """Linear attention's result has its tokens last, and a last row of sums by which the others are divided."""
    nodes = [
        *piece("x", "tokens", 0, 1000, 3, step),
        *piece("tokens", "values", 0, 24, 2),
        *piece("tokens", "sums", 24, 25, 2),
        node("Div", ["values", "sums"], ["scaled"]),
        node("Transpose", ["scaled"], ["t"], perm=[0, 3, 1, 2]),
        node("Reshape", ["t", "rows"], ["r"]),
        node("MatMul", ["r", "w"], ["y"]),
    ]
    feed = {"x": np.abs(normal(2, 19, 25, 300 * step)) + 1}
    return nodes, [feed], {"rows": np.int64([600, 456]), "w": normal(456, 8)}


def joined_biases(from_product):
    """The bias of 41 local keys comes from a table that has its heads last, and that of 26 global keys follows it."""
    nodes = [
        node("Transpose", ["table"], ["local"], perm=[0, 3, 1, 2]),
        node("MatMul", ["q", "w"], ["global"]) if from_product else node("Tanh", ["other"], ["global"]),
        node("Concat", ["local", "global"], ["bias"], axis=3),
        node("MatMul", ["q", "k"], ["products"]),
        node("Add", ["products", "bias"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "v"], ["first"]),
        node("MatMul", ["first", "k"], ["next_products"]),
        node("Add", ["next_products", "bias"], ["next_scores"]),
        node("Softmax", ["next_scores"], ["next_weights"]),
        node("MatMul", ["next_weights", "v"], ["y"]),
    ]
    feed = {"q": normal(1, 4, 70, 32), "k": normal(1, 4, 32, 67) / 6, "v": normal(1, 4, 67, 32)}
    feed |= {"table": normal(1, 70, 41, 4)} | ({} if from_product else {"other": normal(1, 4, 70, 26)})
    return nodes, [feed], {"w": normal(32, 26) / 6} if from_product else {}


# Each case, and the steps that it takes after the map that makes its input narrow and channels-last.
CASES = {
    "split_and_rejoined": (split_and_rejoined(), "matmul conv matmul"),
    "depthwise_strips": (
        depthwise((1, 8, 28, 28), 360, 3, node("Conv", ["d", "w2"], ["y"]), w2=normal(8, 360, 1, 1)),
        "matmul map matmul",
    ),
    "odd_depthwise": (
        depthwise((1, 8, 27, 29), 360, 3, node("Conv", ["d", "w2"], ["y"]), w2=normal(8, 360, 1, 1)),
        "matmul map matmul",
    ),
    "dilated_depthwise": (
        depthwise((1, 8, 23, 35), 360, 3, node("Conv", ["d", "w2"], ["y"]), dilation=3, w2=normal(8, 360, 1, 1)),
        "matmul map matmul",
    ),
    "large_depthwise": (
        depthwise((1, 8, 16, 16), 128, 9, node("Conv", ["d", "w2"], ["y"]), w2=normal(8, 128, 1, 1)),
        "matmul conv matmul",
    ),
    "gated_depthwise": (gated_depthwise((1, 8, 9, 7), 32, 3), "matmul map matmul"),
    "large_gated_depthwise": (gated_depthwise((1, 8, 16, 16), 256, 9), "matmul conv conv matmul"),
    "depthwise_gated_by_rows": (gated_depthwise((1, 8, 16, 16), 128, 9, axis=2), "matmul conv map matmul"),
    "depthwise_and_norm": (depthwise_and_norm(), "matmul conv map"),
    "recurrence": (recurrence(), "matmul recurrent map"),
    "resized": (resized(), "matmul map matmul"),
    "resized_in_strips": (resized((1, 8, 23, 25), 256), "matmul map matmul"),
    "rolled_sum_and_norm": (rolled_sum_and_norm(), "matmul map matmul"),
    "norm_and_patches": (norm_and_patches(), "matmul map matmul matmul"),
    "small_group_norm": (group_norm([(2, 8, 12, 12)], 64, 4), "matmul map map"),
    "group_norm_of_frames": (group_norm_of_frames(), "matmul map map"),
    "causal_upsampling": (causal_upsampling(), "matmul conv matmul"),
    "joined_norms": (joined_norms(), "matmul map matmul"),
    "short_dot_products": (short_dot_products(), "matmul map"),
    "merged_heads": (merged_heads(), "matmul"),
    "merged_heads_of_every_second_token": (merged_heads(2), "matmul"),
    "rotary_halves": (rotary(1), "matmul map"),
    "rotary_pairs": (rotary(2), "matmul map"),
}


@pytest.mark.parametrize("backend", ["sm_90", slow("sm_75"), *gpu_backends()])
@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_the_reference(tmp_path, name, backend):
    product_cases.write(tmp_path, *CASES[name][0])
    succeeded(on_backend(backend, "test", tmp_path, "--precision=fp16", "--relative-l2=3e-3"))


@pytest.mark.parametrize("name", [name for name in CASES if "merged_heads" in name])
def test_irregular_transposes_go_through_shared_memory(tmp_path, name):
    product_cases.write(tmp_path, *CASES[name][0])
    report = json.loads(succeeded(on_backend("sm_90", "inspect", tmp_path / "model.onnx", "--json")))
    assert report["plan"]["segments"][0]["kernels"][0]["shared_bytes"]


@pytest.mark.parametrize("backend", ["sm_90", "sm_86", *gpu_backends()])
@pytest.mark.parametrize("from_product", [False, True])
def test_a_concat_that_attention_adds_has_its_keys_adjacent(tmp_path, from_product, backend):
    product_cases.write(tmp_path, *joined_biases(from_product))
    succeeded(on_backend(backend, "test", tmp_path, "--precision=fp16", "--relative-l2=3e-3"))
    report = json.loads(succeeded(on_backend(backend, "inspect", tmp_path / "model.onnx", "--json", "--code")))
    assert f"temporary float32 {4 * 70 * 68}\n" in report["code"]["segments"][0]["plan"]


@pytest.mark.parametrize("name", CASES)
def test_steps_are_few(tmp_path, name):
    case, steps = CASES[name]
    product_cases.write(tmp_path, *case)
    report = json.loads(
        succeeded(on_backend("sm_90", "inspect", tmp_path / "model.onnx", "--precision=fp16", "--json"))
    )
    assert [kernel["step"] for kernel in report["plan"]["segments"][0]["kernels"]] == ["map", *steps.split()]
