"""tercel run --check, and the option that cuts a model short."""

import numpy as np
import pytest

import tercel
from tests.support.harness import assert_refused, gpu_backends, make_model, node, on_backend, port, save, succeeded

X = np.random.default_rng(0).uniform(0.5, 1, (8, 16)).astype(np.float32)
LAYERS = 7
BACKENDS = ["sm_86", *gpu_backends()]


def chain(folder, gains):
    """Products, each of which multiplies the size of the values by its gain, and a Relu after each."""
    nodes, constants, last = [], {}, "x"
    for layer in range(LAYERS):
        mixing = np.random.default_rng(layer).uniform(0, 1 / 8, (16, 16))
        constants[f"w{layer}"] = (mixing * gains.get(layer, 1)).astype(np.float32)
        nodes.append(node("MatMul", [last, f"w{layer}"], [f"p{layer}"], name=f"product{layer}"))
        nodes.append(node("Relu", [f"p{layer}"], [last := f"r{layer}"], name=f"relu{layer}"))
    np.save(folder / "x.npy", X)
    return save(make_model(nodes, [port("x", X)], [port(last, X)], constants), folder / "model.onnx")


def check(backend, model, *flags):
    return on_backend(backend, "run", model, f"--input={model.parent / 'x.npy'}", "--check", *flags)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_agreement(backend, precision, tmp_path):
    assert "agrees with the CPU" in succeeded(check(backend, chain(tmp_path, {}), f"--precision={precision}"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layer", [1, 3, 5])
def test_overflow_names_its_node(backend, layer, tmp_path):
    model = chain(tmp_path, {layer - 1: 1e3, layer: 1e3, layer + 1: 1e-2})
    done = check(backend, model, "--precision=fp16")
    assert_refused(done, f"node 'relu{layer}' (Relu) overflows", f"node 'product{layer + 1}' (MatMul) departs")
    succeeded(check(backend, model, "--precision=bf16"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_departure_names_its_node(backend, tmp_path):
    """The weights of one layer are below the least number of fp16."""
    done = check(backend, chain(tmp_path, {2: 1e3, 3: 1e-8}), "--precision=fp16")
    assert_refused(done, "node 'product3' (MatMul) departs", "relative L2 error")
    assert "overflows" not in done.stderr


@pytest.mark.parametrize("backend", BACKENDS)
def test_own_bound(backend, tmp_path):
    done = check(backend, chain(tmp_path, {}), "--precision=fp16", "--relative-l2=1e-6")
    assert_refused(done, "node 'product0'", "above 1e-06")


@pytest.mark.parametrize(("nodes", "names"), [(1, []), (2, ["a"]), (3, ["a", "b"]), (4, ["c"]), (5, ["y"]), (9, ["y"])])
def test_a_prefix_gives_what_later_nodes_take(nodes, names):
    graph = [
        node("Shape", ["x"], ["shape"]),
        node("Neg", ["x"], ["a"]),
        node("Exp", ["a"], ["b"]),
        node("Add", ["a", "b"], ["c"]),
        node("Reshape", ["c", "shape"], ["y"]),
    ]
    model = make_model(graph, [port("x", X, ["rows", 16])], [port("y", X)]).SerializeToString()
    session = tercel.InferenceSession(model, providers=["cpu"], nodes=nodes)
    assert [output.name for output in session.get_outputs()] == names
    expected = {"a": -X, "b": np.exp(-X), "c": np.exp(-X) - X, "y": np.exp(-X) - X}
    for name, value in zip(names, session.run(None, {"x": X}), strict=True):
        np.testing.assert_allclose(value, expected[name], atol=1e-6)
