"""The forms of convolution run without copies on a GPU, and are exact on small whole numbers."""

import json
import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.product_cases import conv, integers, node

SAME = {"pads": [1, 1, 1, 1]}


def sparse(*shape):
    """Weights with about four terms in each sum, so that results stay exact in half through several layers."""
    return integers(*shape) * (product_cases.random.random(shape) < 6 / np.prod(shape[1:]))


def between(images, channels, nodes, outputs, **constants):
    """The nodes go from `c` to `d`, which has `outputs` channels, between two 1x1 convs."""
    unit = [1] * (len(images[0]) - 2)
    constants |= {"first": sparse(channels, images[0][1], *unit), "last": sparse(8, outputs, *unit)}
    nodes = [node("Conv", ["x", "first"], ["c"]), *nodes, node("Conv", ["d", "last"], ["y"])]
    return nodes, [{"x": integers(*image)} for image in images], constants


def volume(images, weights, **attributes):
    return between(images, weights[1], [node("Conv", ["c", "w"], ["d"], **attributes)], weights[0], w=sparse(*weights))


def siblings(side):
    """Each has an epilogue of its own, as the gates of a convolutional GRU do."""
    nodes = [
        *(node("Conv", ["c", f"w{i}", f"b{i}"], [f"p{i}"], pads=[side // 2] * 4) for i in range(3)),
        node("Relu", ["p0"], ["first_part"]),
        node("Mul", ["p1", "c"], ["second_part"]),
        node("Concat", ["first_part", "second_part", "p2"], ["d"], axis=1),
    ]
    constants = {f"w{i}": sparse(outputs, 16, side, side) for i, outputs in enumerate((24, 16, 8))}
    constants |= {f"b{i}": integers(outputs) for i, outputs in enumerate((24, 16, 8))}
    return between([(2, 8, 9, 7)], 16, nodes, 48, **constants)


def narrow_groups(channels):
    nodes = [node("Conv", ["c", "w", "b"], ["d"], group=48 // channels, dilations=[1, 2], pads=[1, 2, 1, 2])]
    return between([(2, 8, 19, 21), (1, 8, 3, 2)], 48, nodes, 48, w=sparse(48, channels, 3, 3), b=integers(48))


def dense_block():
    nodes, parts = [], ["c"]
    for i in range(3):
        nodes += [node("Conv", [f"all{i}" if i else "c", f"w{i}"], [f"p{i}"], **SAME)]
        nodes += [node("Relu", [f"p{i}"], [f"r{i}"])]
        parts = [*parts, f"r{i}"]
        nodes += [node("Concat", parts, [f"all{i + 1}" if i < 2 else "d"], axis=1)]
    return between([(2, 8, 9, 7)], 16, nodes, 40, **{f"w{i}": sparse(8, 16 + 8 * i, 3, 3) for i in range(3)})


def transposed(images, weights, **attributes):
    nodes = [node("ConvTranspose", ["c", "w", "b"], ["t"], **attributes), node("Relu", ["t"], ["d"])]
    return between(images, weights[0], nodes, weights[1], w=sparse(*weights), b=integers(weights[1]))


def transposed_with_two_readers():
    nodes = [
        node("ConvTranspose", ["c", "w", "b"], ["t"], strides=[4], pads=[2, 2]),
        node("PRelu", ["t", "slope"], ["a"]),
        node("Conv", ["a", "w2"], ["p"], pads=[1, 1]),
        node("Add", ["p", "t"], ["d"]),
    ]
    constants = {"w": sparse(16, 24, 8), "b": integers(24), "slope": integers(24, 1), "w2": sparse(24, 24, 3)}
    return between([(2, 8, 37)], 16, nodes, 24, **constants)


NEAREST = node("Resize", ["c", "", "scales"], ["r"], nearest_mode="floor", coordinate_transformation_mode="asymmetric")


def upsampled(images, scales, window, pads):
    nodes = [NEAREST, node("Conv", ["r", "w", "b"], ["d"], pads=pads)]
    return between(images, 16, nodes, 24, scales=np.float32([1, 1, *scales]), w=sparse(24, 16, *window), b=integers(24))


def upsampled_for_two_readers():
    """No bias comes between the phases and the conv that reads them."""
    nodes = [NEAREST, node("Conv", ["r", "w"], ["u"], **SAME), node("Conv", ["u", "w2"], ["p"], **SAME)]
    constants = {"scales": np.float32([1, 1, 2, 2]), "w": sparse(24, 16, 3, 3), "w2": sparse(24, 24, 3, 3)}
    return between([(2, 8, 7, 9)], 16, [*nodes, node("Add", ["p", "u"], ["d"])], 24, **constants)


def shuffled():
    nodes = [node("Conv", ["c", "w", "b"], ["p"], **SAME), node("DepthToSpace", ["p"], ["s"], blocksize=2, mode="CRD")]
    nodes += [node("Relu", ["s"], ["d"])]
    return between([(2, 8, 6, 5)], 16, nodes, 16, w=sparse(64, 16, 3, 3), b=integers(64))


def odd_channels():
    nodes = [
        node("PRelu", ["c", "slope"], ["a"]),
        node("Conv", ["a", "taps"], ["t"], group=18, **SAME),
        node("Conv", ["t", "w", "b"], ["p"], **SAME),
        node("Add", ["p", "a"], ["d"]),
    ]
    constants = {"slope": integers(18, 1, 1), "taps": sparse(18, 1, 3, 3), "w": sparse(18, 18, 3, 3), "b": integers(18)}
    return between([(2, 8, 9, 7), (1, 8, 4, 5)], 18, nodes, 18, **constants)


def pooled_odd_channels():
    """The spare channels must stay out of the maximum over all channels."""
    nodes = [
        node("MaxPool", ["c"], ["p"], kernel_shape=[3, 3], strides=[2, 2], **SAME),
        node("Sub", ["p", "shifts"], ["s"]),
        node("Conv", ["s", "w"], ["q"]),
        node("Sub", ["q", "shifts"], ["n"]),
        node("ReduceMax", ["n", "axis"], ["m"]),
        node("Sub", ["n", "m"], ["d"]),
    ]
    constants = {
        "shifts": integers(70, 1, 1) + 3,
        "w": np.eye(70, dtype=np.float32)[..., None, None],
        "axis": np.int64([1]),
    }
    return between([(2, 8, 9, 7)], 70, nodes, 70, **constants)


def reciprocal_of_odd_channels():
    """The spare channels come to hold infinity, which must not reach the next product."""
    nodes = [node("Abs", ["c"], ["a"]), node("Add", ["a", "ones"], ["s"]), node("Div", ["s", "s"], ["d"])]
    return between([(1, 8, 6, 5)], 13, nodes, 13, ones=np.ones((13, 1, 1), np.float32))


# Each case, and its steps between the two 1x1 convs.
CASES = {
    "volume": (volume([(2, 8, 5, 6, 7)], (24, 72, 3, 3, 3), pads=[1] * 6), "conv"),
    "volume_strided": (
        volume(
            [(2, 8, 7, 6, 9), (1, 8, 9, 4, 5)],
            (16, 64, 2, 3, 1),
            strides=[2, 1, 2],
            dilations=[3, 1, 1],
            pads=[2, 0, 1, 1, 1, 0],
        ),
        "conv",
    ),
    "siblings": (siblings(3), "conv"),
    "pointwise_siblings": (siblings(1), "matmul"),
    "groups_of_4": (narrow_groups(4), "conv"),
    "groups_of_8": (narrow_groups(8), "conv"),
    "dense_block": (dense_block(), "conv conv conv"),
    "transposed": (transposed([(2, 8, 7, 9)], (16, 24, 4, 4), strides=[2, 2], **SAME), "conv"),
    "transposed_any_size": (transposed([(1, 8, 50), (2, 8, 3)], (16, 8, 16), strides=[8], pads=[4, 4]), "conv"),
    "transposed_with_two_readers": (transposed_with_two_readers(), "conv conv"),
    "upsampled": (upsampled([(2, 8, 7, 9), (1, 8, 3, 4)], (2, 2), (3, 3), [1, 1, 1, 1]), "conv"),
    "upsampled_for_two_readers": (upsampled_for_two_readers(), "conv conv"),
    "upsampled_unevenly": (upsampled([(1, 8, 9, 8)], (3, 1), (7, 2), [2, 0, 4, 1]), "conv"),
    "shuffled": (shuffled(), "conv"),
    "odd_channels": (odd_channels(), "map conv"),
    "pooled_odd_channels": (pooled_odd_channels(), "map matmul map"),
    "reciprocal_of_odd_channels": (reciprocal_of_odd_channels(), ""),
}
SETTINGS = [
    ("sm_90", "bf16"),
    ("sm_75", "fp16"),
    ("cpu", "fp32"),
    *(slow(target, "fp16") for target in ("sm_90", "khr_32", "nv2_32")),
    slow("sm_86", "tf32"),
    *((gpu, precision) for gpu in gpu_backends() for precision in ("fp16", "bf16", "fp32")),
]


@pytest.mark.parametrize(("backend", "precision"), SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_results_are_exact(tmp_path, name, backend, precision):
    product_cases.write(tmp_path, *CASES[name][0])
    succeeded(on_backend(backend, "test", tmp_path, f"--precision={precision}", "--rtol=0", "--atol=0"))


def kernels(folder, case, target="sm_90"):
    product_cases.write(folder, *case)
    shape = "x".join(map(str, case[1][0]["x"].shape))
    flags = ["--precision=bf16", f"--shape=x={shape}", "--json"]
    report = json.loads(succeeded(on_backend(target, "inspect", folder / "model.onnx", *flags)))
    return report["plan"]["segments"][0]["kernels"]


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_copied(tmp_path, name):
    case, steps = CASES[name]
    assert [kernel["step"] for kernel in kernels(tmp_path, case)] == ["map", "matmul", *steps.split(), "matmul"]


@pytest.mark.parametrize(("weight", "window"), [(1, "2x2"), (4e4, "3x3")])
def test_taps_are_summed_in_float16_unless_they_could_overflow(tmp_path, weight, window):
    nodes = [NEAREST, node("Conv", ["r", "w"], ["y"], **SAME)]
    constants = {"scales": np.float32([1, 1, 2, 2]), "w": np.full((8, 8, 3, 3), weight, np.float32)}
    case = [node("Relu", ["x"], ["c"]), *nodes], [{"x": integers(1, 8, 6, 6) / 2**12}], constants
    product_cases.write(tmp_path, *case)
    dump = succeeded(on_backend("sm_90", "inspect", tmp_path / "model.onnx", "--precision=fp16", "--code"))
    assert f"window {window}" in dump
    succeeded(on_backend("sm_90", "test", tmp_path, "--precision=fp16", "--relative-l2=1e-3"))


@pytest.mark.parametrize(
    ("target", "kind", "case"),
    [
        ("sm_90", "conv_wgmma", conv([(2, 128, 5, 6, 7)], (64, 128, 3, 3, 3), strides=[2, 1, 1], pads=[1] * 6)),
        ("sm_80", "conv_halo", conv([(2, 24, 9, 30, 31)], (16, 24, 3, 3, 3), dilations=[2, 1, 1], pads=[2, 1, 1] * 2)),
        ("sm_90", "conv_wgmma", conv([(2, 128, 1500)], (64, 128, 3), dilations=[300], pads=[600, 0])),
    ],
)
def test_volumes_and_long_dilations_reach_each_loader(tmp_path, target, kind, case):
    assert kernels(tmp_path, case, target)[-1]["name"].startswith(kind)
    for backend in (target, *gpu_backends()):
        succeeded(on_backend(backend, "test", tmp_path, "--precision=fp16", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("backend", ["sm_86", *gpu_backends()])
@pytest.mark.parametrize("channels", [4, 8])
def test_a_nan_stays_in_its_group(tmp_path, backend, channels):
    x = integers(1, 32, 6, 20)
    for channel in range(0, 32, 3):
        x[0, channel, channel % 6, channel % 20] = np.nan
    nodes = [node("Conv", ["x", "w"], ["y"], group=32 // channels, **SAME)]
    product_cases.write(tmp_path, nodes, [{"x": x}], {"w": integers(32, channels, 3, 3)})
    succeeded(on_backend(backend, "test", tmp_path, "--precision=fp16", "--rtol=0", "--atol=0"))


def test_a_large_stem_with_many_filters_takes_tensor_cores(tmp_path):
    convolve = node("Conv", ["x", "w"], ["c"], **SAME)
    nodes = [
        node("Cast", ["image"], ["x"], to=TensorProto.FLOAT16),
        convolve,
        node("Cast", ["c"], ["y"], to=TensorProto.FLOAT),
    ]
    for side, kind in ((64, "conv_direct"), (256, "conv_gather")):
        constants = {"w": integers(64, 3, 3, 3).astype(np.float16)}
        product_cases.write(tmp_path, nodes, [{"image": integers(1, 3, side, side)}], constants)
        assert kind in succeeded(on_backend("sm_90", "inspect", tmp_path / "model.onnx"))
    for backend in ("sm_90", *gpu_backends()):
        succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0"))


def test_a_pixel_shuffle_stores_whole_vectors(tmp_path):
    product_cases.write(tmp_path, *shuffled())
    code = succeeded(on_backend("sm_86", "inspect", tmp_path / "model.onnx", "--precision=fp16", "--code"))
    stores = re.findall(r" store v.*scale=2,.*bytes=(\d+)", code[code.index("kernel conv") :])
    assert stores
    assert "2" not in stores


def in_type(case, dtype):
    """The same case with its arithmetic in this type."""
    nodes, runs, constants = case
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [*(node("Cast", [name + "32"], [name], to=to) for name in runs[0]), *nodes]
    nodes.append(node("Cast", [nodes[-1].output[0]], ["y"], to=TensorProto.FLOAT))
    runs = [{name + "32": array for name, array in run.items()} for run in runs]
    return nodes, runs, {name: array.astype(dtype) for name, array in constants.items()}


def kernels_of(folder, *flags):
    report = json.loads(succeeded(on_backend("sm_90", "inspect", folder / "model.onnx", "--json", *flags)))
    return report["plan"]["segments"][0]["kernels"]


def branches(windows, group=1, shown=False, **shared):
    """The sum of convs on one image. Each window is a height, a width and a dilation."""
    nodes, constants = [node("Conv", ["x", "first"], ["c"]), node("Relu", ["c"], ["s0"])], {}
    for i, (height, width, dilation) in enumerate(windows):
        pads = [height // 2 * dilation, width // 2 * dilation] * 2
        attributes = {"group": group, "pads": pads, "dilations": [dilation] * 2, **shared}
        nodes.append(node("Conv", ["s0", f"w{i}", f"b{i}"], [f"p{i}"], name=f"branch{i}", **attributes))
        nodes.append(node("Add", [f"s{i}", f"p{i}"], [f"s{i + 1}"]) if i else node("Identity", ["p0"], ["s1"]))
        constants |= {f"w{i}": sparse(16, 16 // group, height, width), f"b{i}": integers(16)}
    nodes.append(
        node("Mul", [nodes[-1].output[0], "p0"], ["out"]) if shown else node("Relu", nodes[-1].output, ["out"])
    )
    return nodes, [{"x": integers(2, 8, 9, 11)}], constants | {"first": sparse(16, 8, 1, 1)}


# With the convs that remain of the branches.
BRANCHES = {
    "square_and_point": (branches([(1, 1, 1), (3, 3, 1)]), 1),
    "strided": (branches([(3, 3, 1), (1, 1, 1), (3, 3, 1)], strides=[2, 2]), 1),
    "lines": (branches([(1, 5, 1), (5, 5, 1), (3, 1, 1)]), 1),
    "dilated_and_point": (branches([(3, 3, 2), (1, 1, 1)]), 1),
    "depthwise": (branches([(7, 7, 1), (7, 7, 1), (3, 7, 1), (1, 1, 1)], group=16), 1),
    "crossed": (branches([(1, 5, 1), (3, 1, 1)]), 2),
    "two_dilations": (branches([(3, 3, 2), (3, 3, 1)]), 2),
    "needed_apart": (branches([(1, 3, 1), (3, 3, 1)], shown=True), 2),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", BRANCHES)
def test_convs_that_are_added_become_one(tmp_path, name, dtype):
    case, convs = BRANCHES[name]
    product_cases.write(tmp_path, *in_type(case, dtype))
    assert sum(kernel["step"] in ("conv", "matmul") for kernel in kernels_of(tmp_path)) == 1 + convs
    for backend in ("cpu", "sm_90", *gpu_backends()):
        succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0"))


def test_weights_whose_sum_would_overflow_stay_apart(tmp_path):
    nodes, runs, constants = branches([(1, 3, 1), (3, 3, 1)])
    constants |= {name: np.abs(constants[name]) * 2**15 for name in ("w0", "w1")}
    constants |= {"w1": np.pad(constants["w0"], [(0, 0), (0, 0), (1, 1), (0, 0)]), "first": constants["first"] / 2**10}
    product_cases.write(tmp_path, *in_type((nodes, runs, constants), np.float16))
    succeeded(on_backend("sm_90", "test", tmp_path, "--rtol=0", "--atol=0"))


def gated_image(gate, channels=48, weight=1.0, least=-2.0):
    """Large enough that each of the two images gets weights of its own."""
    nodes = [
        node("Conv", ["x", "first"], ["c"]),
        node(gate, ["logits"], ["gate"]),
        node("Mul", ["gate", "c"], ["gated"], name="gating"),
        node("Conv", ["gated", "w", "b"], ["narrow"]),
        node("Conv", ["narrow", "last"], ["out"]),
    ]
    logits = product_cases.random.uniform(least, least + 4, (2, channels, 1, 1)).astype(np.float32)
    constants = {"first": sparse(channels, 8, 1, 1) / weight, "w": product_cases.normal(12, channels, 1, 1) * weight}
    constants["w"][3] = 0
    constants |= {"b": integers(12) * np.exp(least), "last": sparse(8, 12, 1, 1)}
    return nodes, [{"x": integers(2, 8, 182, 191), "logits": logits}], constants


GATES = {
    "sigmoid": (("Sigmoid",), np.float16),
    "odd_channels": (("HardSigmoid", 46), np.float16),
    "small_gates_and_weights": (("Sigmoid", 48, 2.0**-12, -9.0), np.float16),
    "float32": (("Sigmoid", 26), np.float32),
}


@pytest.mark.parametrize("backend", ["sm_90", slow("sm_86"), *gpu_backends()])
@pytest.mark.parametrize("name", GATES)
def test_a_gate_on_channels_moves_into_the_weights(tmp_path, name, backend):
    settings, dtype = GATES[name]
    product_cases.write(tmp_path, *in_type(gated_image(*settings), dtype))
    assert not any("gating" in kernel["nodes"] for kernel in kernels_of(tmp_path))
    succeeded(on_backend(backend, "test", tmp_path, f"--relative-l2={2e-3 if dtype == np.float16 else 1e-6}"))


def test_a_factor_without_bounds_stays_out_of_the_weights(tmp_path):
    product_cases.write(tmp_path, *in_type(gated_image("Exp"), np.float16))
    assert any("gating" in kernel["nodes"] for kernel in kernels_of(tmp_path))
