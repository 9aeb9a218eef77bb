"""The CPU's own forms of thin transposed convolutions, thin float64 matmuls, integer powers and picks."""

import numpy as np
import pytest

import tercel
from tests.support.one_node import Call, Weight, normal, reference


def session(call, symbolic=False, threads=1):
    return tercel.InferenceSession(call.model(symbolic).SerializeToString(), providers=["cpu"], threads=threads)


def drawn_transposed_conv(seed):
    random = np.random.default_rng(seed)
    rank, groups = random.choice([1, 2, 2, 3]), int(random.choice([1, 1, 2, 3, 16]))
    inputs, outputs = random.choice([1, 3, 17, 40]), random.choice([1, 2, 3, 7])
    window, strides, dilations = (random.integers(1, most, rank) for most in (7 - rank, 4, 3))
    pads = [int(random.integers(side)) for side in [*window, *window]]
    return Call(
        "ConvTranspose",
        normal(random.integers(1, 3), groups * inputs, *random.integers(5, 12, rank)),
        Weight(normal(groups * inputs, outputs, *window)),
        Weight(normal(groups * outputs)) if seed % 3 else None,
        strides=strides.tolist(),
        dilations=dilations.tolist(),
        pads=pads,
        output_padding=random.integers(strides).tolist(),
        group=groups,
    )


@pytest.mark.parametrize("symbolic", [False, True])
def test_transposed_convs_of_few_channels(symbolic):
    for seed in range(60):
        call = drawn_transposed_conv(seed)
        (expected,) = reference(call.model()).run(None, call.feed)
        (actual,) = session(call, symbolic).run(None, call.feed)
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4, err_msg=f"seed {seed}")


@pytest.mark.parametrize(
    "attributes",
    [{"pads": [1, 1, 1, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_padding": [1, 0]}],
)
def test_a_transposed_conv_follows_its_sizes_on_several_threads(attributes):
    weights = Weight(normal(16, 3, 3, 3)), Weight(normal(3))
    call = Call("ConvTranspose", normal(1, 16, 9, 9), *weights, strides=[2, 2], **attributes)
    own, peer = session(call, True, threads=3), reference(call.model(True))
    for sizes in [(1, 16, 9, 9), (2, 16, 1, 1), (1, 16, 1, 6), (3, 16, 130, 97), (1, 16, 2, 1)]:
        feed = {"x0": normal(*sizes)}
        feed["x0"][0, 0, -1, 0] = np.nan  # which must reach its own window only
        np.testing.assert_allclose(own.run(None, feed)[0], peer.run(None, feed)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_portable", [False, True])
def test_float64_matmuls_of_few_columns(is_portable, monkeypatch):
    if is_portable:
        monkeypatch.setenv("TERCEL_CPU_ISA", "portable")
    for columns in (1, 2, 3, 4, 5, 8, 9, 35):
        x, w = normal(37, 601).astype(np.float64), normal(601, columns).astype(np.float64)
        call = Call("MatMul", x, Weight(w))
        np.testing.assert_allclose(session(call).run(None, call.feed)[0], x @ w, atol=1e-11)


@pytest.mark.parametrize("kind", [np.int64, np.int32])
def test_int64_to_one_power_is_exact(kind):
    bases = np.int64([*range(-9, 10), 2097151, -3037000499, 2**53 + 1])
    own = session(Call("Pow", bases, kind([2])))
    for exponent in (-(2**31), -3, -2, -1, 0, 1, 2, 3, 4, 19, 62, 63, 64, 1001):
        (actual,) = own.run(None, {"x0": bases, "x1": kind([exponent])})
        for base, power in zip(bases.tolist(), actual.tolist(), strict=True):
            exact = base**exponent if exponent >= 0 else base ** (exponent % 2) * (abs(base) == 1)
            assert power == exact or abs(exact) >= 2**63, (base, exponent)


def test_compress_along_a_middle_axis_follows_its_count():
    x = normal(301, 19, 7, 7)
    own = session(Call("Compress", x, np.ones(19, bool), axis=1))
    for count in (2, 19, 0, 1, 11):
        kept = np.arange(19) * 7 % 19 < count
        np.testing.assert_array_equal(own.run(None, {"x0": x, "x1": kept})[0], x[:, kept])
