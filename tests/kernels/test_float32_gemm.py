"""float32 products that run on tensor cores in split passes keep float32's accuracy, range and special values."""

import json
import math
import re

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, node, on_backend, slow, succeeded

BACKENDS = ["sm_90", *gpu_backends()]
KERNELS = [
    *((generator, backend) for generator in ("wgmma_fp32", "mma_fp32") for backend in BACKENDS),
    ("khr_fp32", "khr_32"),
    slow("khr_fp32", "khr_8"),
]
# An RTX card splits only even weights, and sums their corrections in float16.
HALVES_KERNELS = [*KERNELS, ("mma_fp32", "sm_86"), slow("mma_fp32", "sm_120")]
random = np.random.default_rng(0)


def kernel_name(backend, folder, rank=0):
    report = succeeded(on_backend(backend, "inspect", folder / "model.onnx", "--json", f"--option=tile_rank={rank}"))
    (segment,) = json.loads(report)["plan"]["segments"]
    (name,) = (kernel["name"] for kernel in segment["kernels"] if kernel["step"] in ("matmul", "conv"))
    return name


def planned_as(backend):
    return "sm_90" if backend in BACKENDS else backend


def rank_of(pattern, backend, folder):
    ranks = (rank for rank in range(256) if re.search(pattern, kernel_name(planned_as(backend), folder, rank)))
    return f"--option=tile_rank={next(ranks)}"


def multiply(backend, pattern, folder, a, b):
    model = product_cases.serialized([node("MatMul", ["a", "b"], ["y"])], [{"a": a}], {"b": b})
    (folder / "model.onnx").write_bytes(model)
    np.save(folder / "a.npy", a)
    flags = [f"--input=a={folder / 'a.npy'}", f"--output-dir={folder}", rank_of(pattern, backend, folder)]
    succeeded(on_backend(backend, "run", folder / "model.onnx", *flags))
    return np.load(folder / "y.npy")


def multiply_plainly(a, b):
    """One rounding for each term, as a loop of FMA makes."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for column, row in zip(a.T.astype(np.float64), b, strict=True):
            total = (total + np.outer(column, row)).astype(np.float32)
    return total


def powers_of_ten(limit, *shape):
    return 10 ** random.uniform(-limit, limit, shape)


@pytest.mark.parametrize(("generator", "backend"), KERNELS)
@pytest.mark.parametrize("depth", [24, 256, slow(200), slow(3000)])
def test_error_is_that_of_float32_at_any_magnitude(depth, generator, backend, tmp_path):
    a, b = random.standard_normal((128, depth)), random.standard_normal((depth, 64))
    a[64:], b[:, 32:] = abs(a[64:]), abs(b[:, 32:])  # without cancellation, truncated sums would show
    along_k = powers_of_ten(15, depth)
    a = (a * along_k * powers_of_ten(14, 128, 1)).astype(np.float32)
    b = (b / along_k[:, None] * powers_of_ten(14, 1, 64)).astype(np.float32)
    exact, scale = a.astype(np.float64) @ b, abs(a).astype(np.float64) @ abs(b)
    own, plain = (
        (y - exact) / scale for y in (multiply(backend, f"l_{generator}", tmp_path, a, b), multiply_plainly(a, b))
    )
    for part in (np.s_[:64], np.s_[64:, 32:]):
        assert np.linalg.norm(own[part]) < 3 * np.linalg.norm(plain[part])
        assert abs(own[part]).max() < 4 * abs(plain[part]).max()


@pytest.mark.parametrize(("generator", "backend"), KERNELS)
@pytest.mark.parametrize("depth", [40, 264])
def test_infinities_and_nan_go_where_float32_puts_them(depth, generator, backend, tmp_path):
    a, b = product_cases.normal(64, depth), product_cases.normal(depth, 48) / 16
    a[:, ::3], b[::5] = np.rint(a[:, ::3]), np.rint(b[::5] * 8) / 8  # zeros, and values without a low part
    quiet, full = np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)
    for i, special in enumerate([np.inf, -np.inf, np.nan, quiet, full] * 3):
        a[i, 2 * i], b[2 * i + i % 2, i] = special, special
    a[0, 33] = -np.inf
    a[20, 35], a[21, 37] = np.finfo(np.float32).max, np.finfo(np.float32).min
    with np.errstate(invalid="ignore"):
        result, plain = multiply(backend, f"l_{generator}", tmp_path, a, b), multiply_plainly(a, b)
    assert np.isnan(plain).any() and np.isinf(plain).any() and np.isfinite(plain[20:22, 15:]).all()
    np.testing.assert_allclose(result, plain, rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize(("generator", "backend"), KERNELS)
def test_an_infinity_beside_large_numbers_stays_infinite(generator, backend, tmp_path):
    a, b = (product_cases.normal(*shape) * np.float32(1e6) for shape in ((64, 40), (40, 48)))
    a[3, 5], b[7, 9] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        result, plain = multiply(backend, f"l_{generator}", tmp_path, a, b), multiply_plainly(a, b)
    assert np.isinf(plain).sum() > 100
    np.testing.assert_allclose(result, plain, rtol=2e-5, atol=1e7)


def assert_as_accurate(result, a, b):
    exact, scale = a.astype(np.float64) @ b, abs(a).astype(np.float64) @ abs(b)
    own, plain = ((y - exact) / scale for y in (result, multiply_plainly(a, b)))
    assert np.linalg.norm(own) < 4 * np.linalg.norm(plain)
    assert abs(own).max() < max(4 * abs(plain).max(), 2**-20)  # the latter bounds a sum of one term


def one_hot(rows, columns):
    return np.eye(columns)[random.integers(0, columns, rows)] * random.standard_normal((rows, 1))


def normal(rows, columns):
    return random.standard_normal((rows, columns))


# The input, the weights, and whether those are even enough to be split into halves.
EXTREMES = {
    "positive": (lambda: abs(normal(64, 272)), lambda: abs(normal(272, 48)), True),
    "uneven_rows": (lambda: normal(64, 80) * powers_of_ten(33, 64, 1), lambda: normal(80, 48), True),
    "uneven_elements": (lambda: normal(64, 256) * powers_of_ten(20, 64, 256), lambda: normal(256, 48), True),
    "subnormal_input": (lambda: normal(64, 32) * 1e-41, lambda: normal(32, 48) * 1e7, True),
    "subnormal_result": (lambda: normal(64, 32) * 1e-20, lambda: normal(32, 48) * 1e-20, True),
    "largest_input": (lambda: random.uniform(-3.4e38, 3.4e38, (64, 64)), lambda: normal(64, 48) / 64, True),
    "one_hot_input": (lambda: one_hot(64, 256), lambda: normal(256, 48), True),
    "one_hot_weights": (lambda: normal(64, 256) * powers_of_ten(20, 64, 256), lambda: one_hot(48, 256).T, False),
    "ignored_channel": (
        lambda: normal(64, 64) * np.r_[1e30, np.ones(63)],
        lambda: normal(64, 48) * np.c_[:64].clip(0, 1),
        False,
    ),
}


@pytest.mark.parametrize(("generator", "backend"), KERNELS)
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_operands_keep_their_accuracy(name, generator, backend, tmp_path):
    *makers, is_even = EXTREMES[name]
    a, b = (make().astype(np.float32) for make in makers)
    assert_as_accurate(multiply(backend, f"l_{generator}", tmp_path, a, b), a, b)
    assert ("halves" in kernel_name(planned_as(backend), tmp_path)) == is_even


RTX_EXTREMES = {
    **EXTREMES,
    "one_hot_input": (lambda: one_hot(4096, 32), lambda: normal(32, 512), True),
    "subnormal_input": (lambda: normal(64, 32) * 1e-41, lambda: normal(32, 48) * 50, True),
    "large_weights": (*EXTREMES["subnormal_input"][:2], False),
    "largest_corrections": (
        lambda: np.full((64, 64), 2 - 2**-10 * 1.499),
        lambda: np.full((64, 48), 2 - 2**-10 * 1.499),
        True,
    ),
    "outlying_weight": (
        lambda: normal(64, 64),
        lambda: normal(64, 48) / 256 + 3 * (np.c_[:64] + np.r_[:48] == 0),
        True,
    ),
}


@pytest.mark.parametrize("backend", ["sm_86", slow("sm_120")])
@pytest.mark.parametrize("name", RTX_EXTREMES)
def test_half_sums_of_corrections_keep_the_accuracy(name, backend, tmp_path):
    *makers, is_even = RTX_EXTREMES[name]
    a, b = (make().astype(np.float32) for make in makers)
    assert_as_accurate(multiply(backend, "matmul", tmp_path, a, b), a, b)
    assert ("halves" if is_even else "_fma_") in kernel_name(backend, tmp_path)


@pytest.mark.parametrize(("generator", "backend"), HALVES_KERNELS)
def test_split_weights_keep_infinities_and_nan(generator, backend, tmp_path):
    a, b = product_cases.normal(64, 80), product_cases.normal(80, 48)
    b[::2] = b[::2].astype(np.float16)  # without a low part
    b[0, 0] = 0
    for i, special in enumerate([np.inf, -np.inf, np.nan] * 5):
        a[i, 5 * i] = special
    a[0, 1], a[1, 70] = np.inf, np.inf
    with np.errstate(invalid="ignore"):
        result, plain = multiply(backend, f"l_{generator}.*halves", tmp_path, a, b), multiply_plainly(a, b)
    np.testing.assert_allclose(result, plain, rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pattern", ["conv_wgmma_halo_fp32", "conv_wgmma_fp32"])
def test_groups_keep_their_own_scales(pattern, backend, tmp_path):
    """The first and third group have the same inputs and weights, and far larger or infinite neighbours."""
    x = np.tile(product_cases.normal(1, 16, 16, 16), (1, 4, 1, 1))
    x[:, 16:32] *= 1e12
    x[:, 48:, 5, 5] = np.inf
    w = np.tile(product_cases.normal(32, 16, 3, 3), (4, 1, 1, 1))
    model = product_cases.serialized([node("Conv", ["x", "w"], ["y"], group=4)], [{"x": x}], {"w": w})
    (tmp_path / "model.onnx").write_bytes(model)
    np.save(tmp_path / "x.npy", x)
    flags = [f"--input=x={tmp_path / 'x.npy'}", f"--output-dir={tmp_path}", rank_of(pattern, backend, tmp_path)]
    succeeded(on_backend(backend, "run", tmp_path / "model.onnx", *flags))
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(x[0, :16]), (3, 3), (1, 2))
    for result in np.load(tmp_path / "y.npy").reshape(4, 32, 14, 14)[::2]:
        np.testing.assert_allclose(result, np.einsum("cyxij,fcij->fyx", windows, w[:32]), rtol=0, atol=2e-5)


def with_even_weights(case):
    """They have no zeros, and need their low parts."""
    nodes, runs, constants = case
    return nodes, runs, constants | {"w": np.where(constants["w"] == 0, 2049, constants["w"] * 4097).astype(np.float32)}


def tall_with_low_parts():
    """B stays in shared memory for all tiles. Were it split a second time, its low parts would be lost."""
    nodes, runs, constants = product_cases.linear(56000, 32, 64)
    return nodes, runs, constants | {"w": constants["w"] * 4097}


TILINGS = {
    r"wgmma_fp32_128x32.*persistent": tall_with_low_parts,
    r"wgmma_fp32_64x\d+_w1_s\d+_split": lambda: product_cases.linear(70, 72, 1000, residual=True),
    r"wgmma_fp32_128x128.*persistent": lambda: product_cases.linear(2100, 1000, 72),
    r"wgmma_fp32_256x.*persistent": lambda: product_cases.linear(8600, 192, 40),
    r"wgmma_fp32.*multicast": lambda: product_cases.linear(1200, 1024, 392),
    r"conv_wgmma_fp32": lambda: product_cases.conv([(2, 44, 13, 17)], (24, 44, 3, 3), pads=[1, 0, 2, 1]),
    r"conv_mma_fp32": lambda: product_cases.conv([(2, 48, 9, 9)], (36, 16, 3, 3), group=3, pads=[1, 1, 1, 1]),
    r"wgmma_fp32.*halves.*persistent": lambda: with_even_weights(product_cases.linear(2100, 1000, 48)),
    r"wgmma_fp32.*halves_split": lambda: with_even_weights(product_cases.linear(70, 72, 1008, residual=True)),
    r"l_mma_fp32.*slicedk2_halves": lambda: with_even_weights(product_cases.linear(70, 72, 208)),
    r"conv_wgmma_fp32.*halves": lambda: with_even_weights(
        product_cases.conv([(2, 48, 13, 17)], (24, 48, 3, 3), pads=[1, 0, 2, 1])
    ),
    r"conv_mma_fp32.*halves": lambda: with_even_weights(
        product_cases.conv([(2, 96, 9, 9)], (36, 32, 3, 3), group=3, pads=[1, 1, 1, 1])
    ),
    r"wgmma_fp32_128x256.*halves": lambda: with_even_weights(product_cases.linear(1100, 500, 80)),
    r"halo_fp32_256x32": lambda: with_even_weights(
        product_cases.conv([(2, 48, 131, 130)], (24, 48, 3, 2), dilations=[2, 3], pads=[4, 0, 0, 2])
    ),
    r"halo_fp32_128x": lambda: with_even_weights(product_cases.conv([(1, 32, 30, 37)], (168, 32, 5, 3), pads=[1] * 4)),
    r"matmul_wgmma_fp32": lambda: product_cases.matmul(((3, 2, 33, 12), (3, 2, 12, 40))),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pattern", TILINGS)
def test_small_integers_stay_exact(pattern, backend, tmp_path):
    product_cases.write(tmp_path, *TILINGS[pattern]())
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0", rank_of(pattern, backend, tmp_path)))


def upsampled():
    """Its taps are summed."""
    nodes, runs, constants = with_even_weights(product_cases.conv([(1, 32, 9, 11)], (24, 32, 3, 3), pads=[1] * 4))
    nodes[0].input[0] = "large"
    return (
        [
            node(
                "Resize",
                ["x", "", "scales"],
                ["large"],
                coordinate_transformation_mode="asymmetric",
                nearest_mode="floor",
            ),
            *nodes,
        ],
        runs,
        constants | {"scales": np.float32([1, 1, 2, 2])},
    )


# The weights of the first three end in a partial block.
RTX_CASES = {
    "linear": lambda: with_even_weights(product_cases.linear(70, 72, 100, residual=True)),
    "conv": lambda: with_even_weights(product_cases.conv([(2, 20, 9, 9)], (36, 20, 3, 3), pads=[1, 0, 2, 1])),
    "groups": lambda: with_even_weights(product_cases.conv([(2, 108, 9, 9)], (96, 36, 3, 3), group=3, pads=[1] * 4)),
    "upsampled": upsampled,
}


@pytest.mark.parametrize("rank", [0, 25, *map(slow, (7, 13, 40))])
@pytest.mark.parametrize("name", RTX_CASES)
def test_small_integers_stay_exact_with_half_sums(name, rank, tmp_path):
    nodes, runs, constants = RTX_CASES[name]()
    product_cases.write(tmp_path, nodes, runs, constants | {"w": constants["w"] / 4096})
    assert "halves" in kernel_name("sm_86", tmp_path, rank)
    succeeded(on_backend("sm_86", "test", tmp_path, "--rtol=0", "--atol=0", f"--option=tile_rank={rank}"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_summed_taps_are_split_into_halves(backend, tmp_path):
    product_cases.write(tmp_path, *upsampled())
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0", rank_of("halves", backend, tmp_path)))


COOPMAT_TILINGS = {
    r"l_khr_fp32.*s1_halves$": lambda: with_even_weights(product_cases.linear(170, 136, 80)),
    r"l_khr_fp32.*slicedk\d_halves_split": lambda: with_even_weights(product_cases.linear(70, 72, 1008, residual=True)),
    r"l_khr_fp32.*slicedk\d$": lambda: product_cases.matmul(((3, 2, 33, 140), (3, 2, 140, 40))),
    r"conv_khr_fp32.*halves": TILINGS[r"conv_mma_fp32.*halves"],
    r"conv_khr_fp32.*\d$": TILINGS[r"conv_wgmma_fp32"],
}


@pytest.mark.parametrize("target", ["best_32", slow("khr_8"), slow("khr_16"), slow("khr_64")])
@pytest.mark.parametrize("pattern", COOPMAT_TILINGS)
def test_small_integers_stay_exact_on_cooperative_matrices(pattern, target, tmp_path):
    product_cases.write(tmp_path, *COOPMAT_TILINGS[pattern]())
    succeeded(on_backend(target, "test", tmp_path, "--rtol=0", "--atol=0", rank_of(pattern, target, tmp_path)))


@pytest.mark.parametrize(
    ("target", "generator"),
    [("sm_90", "wgmma_fp32"), ("sm_80", "mma_fp32"), ("sm_86", "fma"), ("khr_32", "khr_fp32"), ("plain_32", "fma")],
)
def test_only_cards_that_gain_split_float32(target, generator, tmp_path):
    (tmp_path / "model.onnx").write_bytes(product_cases.serialized(*product_cases.linear(2048, 1024, 512)))
    assert kernel_name(target, tmp_path).startswith(f"matmul_{generator}_")


@pytest.mark.parametrize("backend", [*BACKENDS, "plain_32"])
def test_one_plus_erf_is_within_two_last_places_of_one(backend, tmp_path):
    x = np.float32([*np.linspace(-7, 7, 4001), 1e-30, -1e30, 1e30, np.inf, -np.inf, np.nan])
    nodes = [node("Div", ["x", "root"], ["d"]), node("Erf", ["d"], ["e"]), node("Add", ["e", "one"], ["y"])]
    root = np.float32(2**0.5)
    (tmp_path / "model.onnx").write_bytes(
        product_cases.serialized(nodes, [{"x": x}], {"root": root, "one": np.float32(1)})
    )
    np.save(tmp_path / "x.npy", x)
    succeeded(
        on_backend(
            backend, "run", tmp_path / "model.onnx", f"--input=x={tmp_path / 'x.npy'}", f"--output-dir={tmp_path}"
        )
    )
    y = np.load(tmp_path / "y.npy")
    np.testing.assert_allclose(y, [1 + math.erf(float(value) / float(root)) for value in x], rtol=0, atol=2**-22)
    assert not y[x < -6].any() and (y[x > 6] == 2).all()
