"""Series of runs as an application makes them, where the outputs of one are inputs of the next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from zoo.models import Array, Model, make_inputs

Run = Callable[[Mapping[str, Array]], dict[str, Array]]
Step = tuple[int, Array]  # a token, and the logits from which it was chosen
RECORDED_TOKENS = 20


def _as_past(outputs: Mapping[str, Array]) -> dict[str, Array]:
    presents = {name: value for name, value in outputs.items() if name.startswith("present") and value.size}
    return {name.replace("present", "past_key_values"): value for name, value in presents.items()}


def _empty_cache(model: Model) -> dict[str, Array]:
    return make_inputs(tuple(spec for spec in model.inputs if spec.name.startswith("past")), {"past": 0, "frames": 0})


def generate(model: Model, run: Run, prompt: Sequence[int]) -> Iterator[Step]:
    """Greedy decoding, with a cache that starts empty."""
    cache, tokens, seen = _empty_cache(model), list(prompt), 0
    while True:
        positions = np.arange(seen, seen + len(tokens), dtype=np.int64)[None]
        seen += len(tokens)
        text = {"input_ids": np.array([tokens], np.int64), "attention_mask": np.ones((1, seen), np.int64)}
        outputs = run({**text, "position_ids": positions, **cache})
        cache, logits = _as_past(outputs), outputs["logits"][0, -1]
        tokens = [int(logits.argmax())]
        yield tokens[0], logits


def transcribe(model: Model, run: Run, audio: Array, prompt: Sequence[int]) -> Iterator[Step]:
    """The same for a merged decoder, which gives the keys and values of the audio in its first run only."""
    cache, tokens, cached = _empty_cache(model.parts[1]), list(prompt), False
    while True:
        text = {"input_ids": np.array([tokens], np.int64), "use_cache_branch": np.array([cached])}
        outputs = run({**text, "encoder_hidden_states": audio, **cache})
        cache.update(_as_past(outputs))
        logits = outputs["logits"][0, -1]
        tokens, cached = [int(logits.argmax())], True
        yield tokens[0], logits


def generation(model: Model, run: Run) -> None:
    list(islice(generate(model, run, range(300, 307)), RECORDED_TOKENS))


def transcription(model: Model, run: Run) -> None:
    audio = np.random.default_rng(0).standard_normal((1, 1500, 384), np.float32)
    list(islice(transcribe(model, run, audio, range(300, 304)), RECORDED_TOKENS // 3))


def phonemes(_: Model, run: Run) -> None:
    """With both scales of noise at zero, the speech does not depend on the random numbers."""
    for count in (8, 21):
        ids = np.zeros(2 * count + 1, np.int64)  # with a blank between each two
        ids[::2] = [1, *np.random.default_rng(count).integers(14, 39, count - 1), 2]
        run({"input": ids[None], "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)})


def _vowel(*shape: int) -> Array:
    """A buzz with a wavering pitch, over faint noise."""
    time = np.arange(np.prod(shape)) / 16000
    phase = 2 * np.pi * 130 * time + 3 * np.sin(2 * np.pi * 5 * time)
    buzz = sum(np.sin(harmonic * phase) / (1 + abs(harmonic - 5)) for harmonic in range(1, 20))
    return np.asarray(0.1 * buzz + np.random.default_rng(0).normal(0, 0.003, time.size), np.float32).reshape(shape)


def chunks(_: Model, run: Run, rate: int = 16000) -> None:
    for batch in (1, 3):
        state = np.zeros((2, batch, 128), np.float32)
        for chunk in _vowel(4, batch, 576 * rate // 16000):
            state = run({"input": chunk, "state": state, "sr": np.array(rate, np.int64)})["stateN"]


def chunks_at_both_rates(model: Model, run: Run) -> None:
    for rate in (16000, 8000):
        chunks(model, run, rate)


def long_audio(_: Model, run: Run) -> None:
    state = np.zeros((1, 1, 128), np.float32)
    for count in (1, 7, 300):
        run({"input": _vowel(count, 576), "h": state, "c": state})
