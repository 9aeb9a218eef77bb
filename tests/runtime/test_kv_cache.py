"""Caches that grow in place, against runs with dense values."""

import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import tercel
from tests.support.harness import BUILD, ROOT, gpu_backends, make_model, node, run, succeeded

HEADS, DEPTH, CAPACITY = 2, 16, 12


def attention_model(element, append=True):
    """Two query heads share each cached head. Without `append` the new part goes first, which needs a copy."""
    info = lambda name, *shape: helper.make_tensor_value_info(name, element, shape)  # noqa: E731
    nodes = [
        node("Neg", ["new"], ["negated"]),
        node("Concat", ["keys", "new"] if append else ["new", "keys"], ["all_keys"], axis=2),
        node("Concat", ["values", "negated"], ["all_values"], axis=2),
        node("Concat", ["new", "negated"], ["query"], axis=1),
        node("Attention", ["query", "all_keys", "all_values"], ["y"]),
    ]
    inputs = [
        info("new", "n", HEADS, "length", DEPTH),
        *(info(x, "n", HEADS, "past", DEPTH) for x in ("keys", "values")),
    ]
    outputs = [info(name, *[None] * 4) for name in ("y", "all_keys", "all_values")]
    return make_model(nodes, inputs, outputs, opset=23).SerializeToString()


def bind_caches(session, batch, dtype):
    binding = session.io_binding()
    caches = [session.to_device(np.full((batch, HEADS, CAPACITY, DEPTH), np.nan, dtype)).growing(2) for _ in range(2)]
    for name, cache in zip(("keys", "values"), caches, strict=True):
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(f"all_{name}", cache)
    binding.bind_output("y")
    return binding, caches


def check_generation(provider, options, element, append, batch):
    dtype = helper.tensor_dtype_to_np_dtype(element)
    session = tercel.InferenceSession(attention_model(element, append), providers=[provider], **options)
    oracle = tercel.InferenceSession(attention_model(element, append), providers=["cpu"])
    binding, caches = bind_caches(session, batch, dtype)
    keys = values = np.zeros((batch, HEADS, 0, DEPTH), dtype)
    random = np.random.default_rng(0)
    for length in (3, 1, 1, 2, 1, 0, 1):
        if not length:  # takes two tokens back
            keys, values = keys[:, :, :-2], values[:, :, :-2]
            for cache in caches:
                cache.set_length(keys.shape[2])
            continue
        new = random.standard_normal((batch, HEADS, length, DEPTH)).astype(dtype)
        binding.bind_cpu_input("new", new)
        session.run_with_iobinding(binding)
        y, keys, values = oracle.run(None, {"new": new, "keys": keys, "values": values})
        np.testing.assert_array_equal(caches[0].numpy(), keys, strict=True)
        np.testing.assert_array_equal(caches[1].numpy(), values, strict=True)
        np.testing.assert_allclose(binding.copy_outputs_to_cpu()[-1], y, atol=5e-3 if dtype == np.float16 else 1e-5)


def check_long_cache(provider, **options):
    """Kernels that were made for a short cache must serve one so long that groups share its keys."""
    model, random = attention_model(TensorProto.FLOAT16), np.random.default_rng(0)
    session = tercel.InferenceSession(model, providers=[provider], **options)
    stored = random.standard_normal((1, HEADS, 3000, DEPTH)).astype(np.float16)
    binding, caches = session.io_binding(), [session.to_device(stored).growing(2) for _ in range(2)]
    binding.bind_output("y")
    for name, cache in zip(("keys", "values"), caches, strict=True):
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(f"all_{name}", cache)
    for length in (5, 600, 2999, 100):
        for cache in caches:
            cache.set_length(length)
        new = random.standard_normal((1, HEADS, 1, DEPTH)).astype(np.float16)
        feeds = {"new": new, "keys": caches[0].numpy(), "values": caches[1].numpy()}
        binding.bind_cpu_input("new", new)
        session.run_with_iobinding(binding)
        (y,) = tercel.InferenceSession(model, providers=["cpu"]).run(["y"], feeds)
        np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], y, atol=2e-3)


def check_other_uses(provider, options):
    """The caches are read after a host step, passed on, named twice, and shared with another input."""
    info = lambda name: helper.make_tensor_value_info(name, TensorProto.INT64, [None, None])  # noqa: E731
    nodes = [
        node("Concat", ["past", "new"], ["present"], axis=1),
        node("Unique", ["present"], ["sorted"]),
        node("ReduceSum", ["sorted"], ["sum"]),
        node("Add", ["present", "sum"], ["shifted"]),
        node("Identity", ["present"], ["twin"]),
        node("Identity", ["past"], ["before"]),
        node("Neg", ["other"], ["negated"]),
    ]
    names = ["present", "shifted", "twin", "before", "negated"]
    model = make_model(nodes, [info(name) for name in ("past", "new", "other")], [info(name) for name in names])
    session = tercel.InferenceSession(model.SerializeToString(), providers=[provider], **options)
    for shares_storage in (False, True):
        binding, storage = session.io_binding(), session.to_device(np.zeros((2, 7), np.int64))
        cache, twin = storage.growing(1), session.empty((9, 4), np.int64).growing(0)
        other, past = storage if shares_storage else session.to_device(storage.numpy()), np.zeros((2, 0), np.int64)
        binding.bind_ortvalue_input("past", cache)
        binding.bind_ortvalue_input("other", other)
        for name in names:
            binding.bind_output(name)
        binding.bind_ortvalue_output("present", cache)
        for step in range(4):
            new, negated = np.array([[step + 1], [10 * step]]), -other.numpy()
            binding.bind_cpu_input("new", new)
            if step == 3:
                binding.bind_ortvalue_output("twin", twin)
            session.run_with_iobinding(binding)
            present = np.concatenate([past, new], 1)
            expected = [present, present + np.unique(present).sum(), present, past, negated]
            for actual, wanted in zip(binding.copy_outputs_to_cpu(), expected, strict=True):
                np.testing.assert_array_equal(actual, wanted, strict=True)
            past = present


def check_all(provider, **options):
    for case in CASES:
        check_generation(provider, options, *case)
    check_long_cache(provider, **options)
    check_other_uses(provider, options)


CASES = [(TensorProto.FLOAT16, True, 1), (TensorProto.FLOAT, True, 2), (TensorProto.FLOAT16, False, 2)]


@pytest.mark.parametrize("provider", ["cpu", *gpu_backends()])
@pytest.mark.parametrize("options", [{}, {"fuse": "off", "specialize": "eager"}])
def test_a_cache_matches_dense_runs(provider, options):
    check_all(provider, **options)


@pytest.mark.parametrize("target", ["sm_86", "sm_90a", "best_32"])
def test_a_cache_matches_dense_runs_in_the_interpreter(target, monkeypatch):
    monkeypatch.setenv("TERCEL_LIBRARY", str(BUILD / "libtercel-checked.so"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT}")
    code = f"import {__name__} as tests; tests.check_all('interpreter', target='{target}')"
    succeeded(run(sys.executable, "-c", code))


@pytest.fixture
def decoder():
    session = tercel.InferenceSession(attention_model(TensorProto.FLOAT), providers=["cpu"])
    binding, caches = bind_caches(session, 1, np.float32)
    binding.bind_cpu_input("new", np.ones((1, HEADS, 1, DEPTH), np.float32))
    return session, binding, caches


def test_tokens_compile_and_record_nothing_and_a_full_cache_is_an_error(decoder):
    session, binding, caches = decoder
    counters = []
    for _ in range(20):
        for cache in caches:
            cache.set_length(CAPACITY - 4)
        for _ in range(4):
            session.run_with_iobinding(binding)
        counters.append(binding.report("counters"))
    assert [counters[-1][key] for key in ("compilations", "recordings")] == [1, 1]
    assert counters[-1]["allocations"] == counters[0]["allocations"]
    with pytest.raises(ValueError, match=f"capacity of {CAPACITY} on axis 2"):
        session.run_with_iobinding(binding)
    assert caches[0].shape() == [1, HEADS, CAPACITY, DEPTH]


def test_bad_growth_is_refused(decoder):
    session, _, caches = decoder
    dense = session.empty((2, 3), np.float32)
    for call, words in [
        (lambda: dense.growing(2), "no axis 2"),
        (lambda: dense.set_length(1), "not a growing value"),
        (lambda: caches[0].growing(1), "dense tensor"),
        (lambda: caches[0].set_length(CAPACITY + 1), "capacity"),
        (lambda: caches[0].set_length(-1), "capacity"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
