"""Random operators: their distributions, and when their numbers repeat."""

import math

import numpy as np
import pytest

import tercel
from tests.support.harness import make_model, node, port
from tests.support.one_node import Call, Weight, for_each

COUNT = 200_000
# Five standard errors of the mean of that many numbers of unit variance.
SLACK = 5 / math.sqrt(COUNT)
BLANK = np.zeros(COUNT, np.float32)


def runs(call, count=1, **options):
    session = tercel.InferenceSession(call.model().SerializeToString(), providers=["cpu"], **options)
    return [session.run(None, call.feed)[0] for _ in range(count)]


def greatest_gap(numbers, cumulative):
    return np.abs(cumulative(np.sort(numbers)) - np.linspace(0, 1, COUNT)).max()


def calls(**settings):
    yield Call("RandomUniform", shape=[64], **settings)
    yield Call("RandomNormal", shape=[64], **settings)
    yield Call("RandomUniformLike", BLANK[:64], **settings)
    yield Call("RandomNormalLike", Weight(BLANK[:64]), **settings)
    yield Call("Bernoulli", BLANK[:64] + 0.5, **settings)
    yield Call("Multinomial", np.zeros((1, 9), np.float32), sample_size=64, **settings)


@for_each(calls())
def test_each_run_and_session_differs_without_a_seed(call):
    assert len({result.tobytes() for result in runs(call, 4) + runs(call, 4)}) == 8


@for_each(calls(seed=3.0))
def test_a_seed_repeats_the_series_of_runs(call):
    series = runs(call, 4)
    assert len({result.tobytes() for result in series}) == 4
    np.testing.assert_array_equal(series, runs(call, 4))


def test_two_nodes_draw_different_numbers():
    nodes = [node("RandomUniform", [], [name], shape=[64]) for name in "ab"]
    model = make_model(nodes, [], [port(name, BLANK[:64]) for name in "ab"])
    a, b = tercel.InferenceSession(model.SerializeToString(), providers=["cpu"]).run(None, {})
    assert not np.array_equal(a, b)


def test_uniform_numbers_are_even_and_unrelated():
    first, second = runs(Call("RandomUniformLike", BLANK, low=-1.0, high=3.0, seed=1.0), 2)
    assert first.min() >= -1 and first.max() < 3
    assert greatest_gap(first, lambda x: (x + 1) / 4) < SLACK / 2
    for other in (second, np.roll(first, 1), np.roll(first, 1024)):
        assert abs(np.corrcoef(first, other)[0, 1]) < SLACK


@pytest.mark.parametrize(("element", "dtype"), [(1, np.float32), (11, np.float64)])
def test_normal_numbers_follow_the_bell_curve(element, dtype):
    (x,) = runs(Call("RandomNormal", shape=[COUNT], mean=5.0, scale=2.0, dtype=element, seed=1.0))
    assert x.dtype == dtype
    assert greatest_gap(x, np.vectorize(lambda x: (1 + math.erf((x - 5) / math.sqrt(8))) / 2)) < SLACK / 2


def test_choices_have_the_given_chances():
    chances = np.float32([0, 0.2, 0.8, 1])
    (coins,) = runs(Call("Bernoulli", np.tile(chances, (COUNT, 1)), seed=1.0))
    np.testing.assert_allclose(coins.mean(0, np.float64), chances, atol=SLACK / 2)
    scores = np.float32([[-np.inf, 0, math.log(4), -np.inf]])
    (classes,) = runs(Call("Multinomial", scores, sample_size=COUNT, seed=1.0))
    assert set(classes[0]) == {1, 2}
    assert (classes == 2).mean() == pytest.approx(0.8, abs=SLACK / 2)


def test_dropout_in_training_scales_what_it_keeps():
    (y,) = runs(Call("Dropout", BLANK + 1, np.float32(0.75), np.bool_(True), seed=1))
    assert set(y) == {0, 4}
    assert (y == 0).mean() == pytest.approx(0.75, abs=SLACK / 2)


def test_the_option_seeds_nodes_that_have_no_seed():
    call = next(calls())
    first, again, other = (runs(call, 3, seed=seed) for seed in (0, 0, 2**32 - 1))
    np.testing.assert_array_equal(first, again)
    assert len({result.tobytes() for result in first + other}) == 6
