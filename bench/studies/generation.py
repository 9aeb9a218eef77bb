"""Greedy generation with SmolLM2 in float16: the cache grows in place, and each token is read back."""

import json
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import tercel
from bench.studies.endurance import open_session
from zoo.models import FIRST_TOKEN, MODELS, Array, make_inputs
from zoo.reference import ERROR_BOUNDS, Reference, relative_l2

MODEL = MODELS["smollm2_greedy"]
PASTS, PRESENTS = [spec.name for spec in MODEL.inputs[3:]], MODEL.outputs[2:]
VOCABULARY = MODEL.inputs[0].limit


class Generator:
    def __init__(self, session: tercel.InferenceSession, count: int) -> None:
        self.session, self.count, self.binding = session, count, session.io_binding()
        self.token, self.position = np.zeros((1, 1), np.int64), np.zeros((1, 1), np.int64)
        self.mask = session.to_device(np.ones((1, count), np.int64)).growing(1)
        self.logits = session.empty((1, 1, VOCABULARY), np.float16)
        self.cache = [session.empty(spec.sizes({"past": count}), np.float16).growing(2) for spec in MODEL.inputs[3:]]
        self.binding.bind_ortvalue_input("input_ids", tercel.OrtValue.ortvalue_from_numpy(self.token))
        self.binding.bind_ortvalue_input("position_ids", tercel.OrtValue.ortvalue_from_numpy(self.position))
        self.binding.bind_ortvalue_input("attention_mask", self.mask)
        self.binding.bind_output("token", "cpu", 0, np.int64, (1, 1), self.token.ctypes.data)
        self.binding.bind_ortvalue_output("logits", self.logits)
        for past, present, tensor in zip(PASTS, PRESENTS, self.cache, strict=True):
            self.binding.bind_ortvalue_input(past, tensor)
            self.binding.bind_ortvalue_output(present, tensor)

    def tokens(self) -> Iterator[int]:
        for tensor in self.cache:
            tensor.set_length(0)
        self.token.fill(FIRST_TOKEN)
        for position in range(self.count):
            self.position.fill(position)
            self.mask.set_length(position + 1)
            self.session.run_with_iobinding(self.binding)
            yield self.token.item()


def time_tokens(generate: Callable[[], Iterator[int]], rounds: int) -> dict[str, float]:
    """Of the generation with the median total, after one to warm up."""
    list(generate())
    times = [np.diff([time.perf_counter(), *(time.perf_counter() for _ in generate())]) * 1e6 for _ in range(rounds)]
    median = sorted(times, key=np.sum)[rounds // 2]
    return {"mean_us": float(median.mean()), "p50_us": statistics.median(median), "max_us": float(median.max())}


def check(generator: Generator, path: Path) -> dict[str, float]:
    """Feeds the same tokens to runs with a dense cache, and the last of those to ONNX Runtime too."""
    feed = make_inputs(MODEL.inputs, {"length": 1, "past": 0})
    last, errors, agreements = FIRST_TOKEN, [], 0
    for position, token in enumerate(generator.tokens()):
        feed["input_ids"], feed["position_ids"] = np.array([[last]], np.int64), np.array([[position]], np.int64)
        feed["attention_mask"] = np.ones((1, position + 1), np.int64)
        dense_token, logits, *presents = generator.session.run(None, feed)
        own: Array = generator.logits.numpy()
        errors.append(relative_l2(own, logits) if token == own.argmax() else np.inf)
        agreements += token == dense_token.item()
        last, last_feed = token, dict(feed)
        feed.update(zip(PASTS, presents, strict=True))
    return {
        "equal_tokens": agreements,
        "error_against_dense": float(np.max(errors)),
        "error_against_onnxruntime": relative_l2(own, Reference(path).run(last_feed)["logits"]),
    }


def _time_tercel(generator: Generator, rounds: int) -> dict[str, float]:
    times = time_tokens(generator.tokens, rounds)
    plan, counters = generator.binding.report("plan"), generator.binding.report("counters")
    return times | {"kernels": plan["kernel_count"], "compilations": counters["compilations"]}


def run(settings: Namespace, path: Path) -> bool:
    """True if the results are right."""
    generator = Generator(open_session(settings, path), settings.tokens)
    results: dict[str, object] = {}

    def note(name: str, figures: dict[str, float]) -> None:
        results[name] = figures
        print(f"{name:8}", "  ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)
        if settings.json:
            settings.json.write_text(json.dumps(results, indent=1) + "\n")

    note("tercel", _time_tercel(generator, settings.rounds))
    if settings.profile:
        for tensor in generator.cache:
            tensor.set_length(settings.tokens - 1)
        results["profile"] = generator.binding.report("profile")
    errors = check(generator, path)
    note("check", errors)
    for peer in settings.peers:
        from bench.peers.pytorch_generation import generate_in_torch

        device = "cpu" if settings.provider == "cpu" else "cuda"
        generate = generate_in_torch(device, FIRST_TOKEN, settings.tokens, peer)
        note(peer, time_tokens(generate, settings.rounds))
    return all(value <= ERROR_BOUNDS["fp16"] for key, value in errors.items() if key.startswith("error"))
