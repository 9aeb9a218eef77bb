"""Models beyond a limit are refused quickly and clearly, under a cap on memory; those within cost in proportion."""

import os
import resource
import sys
import threading

import numpy as np
import pytest
from onnx import TensorProto, helper

from tercel import Cancelled, RunOptions
from tests.support import scaling
from tests.support.harness import (
    BUILD,
    ROOT,
    Case,
    assert_refused,
    node,
    on_backend,
    require,
    run,
    save,
    slow,
    succeeded,
    tercel,
)
from tests.support.text_models import ints, open_model, parse

X = np.zeros(2, np.float32)


def capped(*words):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    return tercel(*words, "--provider=cpu", "--option=threads=1", preexec_fn=cap)


def calls(depth, fan_out):
    """Each function calls the one before it `fan_out` times."""
    model = parse(f"g (float[2] x) => (float[2] y) {{ y = local.f{depth}(x) }}")
    for level in range(depth + 1):
        callee = {"op_type": f"f{level - 1}", "domain": "local"} if level else {"op_type": "Neg"}
        nodes = [node(inputs=[f"v{i}"], outputs=[f"v{i + 1}"], **callee) for i in range(fan_out)]
        model.functions.append(
            helper.make_function("local", f"f{level}", ["v0"], [f"v{fan_out}"], nodes, model.opset_import)
        )
    return model


def calls_of_nothing():
    model = calls(30, 2)
    del model.functions[0].node[:]
    model.functions[0].output[0] = "v0"
    return model


def filled(*shape):
    return parse("g (float[2] x) => (float y) { a = ConstantOfShape(shape)  y = Relu(a) }", shape=ints(*shape))


def huge_sparse_weight():
    model = parse("g (float[2] x) => (float y) { y = Relu(w) }")
    values, indices = (
        helper.make_tensor("w", TensorProto.FLOAT, [1], [1]),
        helper.make_tensor("i", TensorProto.INT64, [1], [0]),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 20, 1 << 20]))
    return model


def doubling_size():
    """Each step names the size before it twice."""
    steps = "".join(f"h{i} = Div(s{i}, c)  t{i} = Div(s{i}, d)  s{i + 1} = Add(h{i}, t{i}) " for i in range(30))
    graph = f"g (float[n] x) => (float y) {{ s0 = Shape(x) {steps} y = ConstantOfShape(s30) }}"
    return parse(graph, c=ints(2), d=ints(3))


def long_recurrence():
    """The fused cell lacks this activation, so the layer runs as a loop."""
    layer = 'RNN<hidden_size=1, activations=["Softsign"]>(a, one, one)'
    graph = f"g (float[2] x) => (float y) {{ a = Expand(one, shape)  y = {layer} }}"
    return parse(graph, one=np.ones((1, 1, 1), np.float32), shape=ints(1 << 40, 1, 1))


def costly_constant():
    steps = "r = Range(zero, end, one)  t = Reshape(r, column)  p = Mul(t, r)  s = Sin(p)  d = ReduceSum(s)"
    numbers = {"zero": np.float32(0), "end": np.float32(1 << 20), "one": np.float32(1), "column": ints(-1, 1)}
    return parse(f"g (float[2] x) => (float y) {{ {steps}  y = Add(x, d) }}", **numbers)


def constants_that_share_their_work():
    steps = "".join(f"c{i + 1} = Sin(c{i})  v{i + 1} = Mul(v{i}, c{i + 1}) " for i in range(3000))
    return parse(f"g (float[2] x) => (float v3000) {{ v0 = Identity(x) {steps} }}", c0=np.ones((100, 2), np.float32))


def many_attributes():
    model = parse("g (float[2] x) => (float y) { y = Relu(x) }")
    model.graph.node[0].attribute.extend(helper.make_attribute(f"a{i}", 1) for i in range(100_000))
    return model


BEYOND = {
    "nesting": (lambda: calls(70, 1), "nest more than 32 deep"),
    "nodes": (lambda: calls(30, 2), "nodes"),
    "calls": (calls_of_nothing, "nodes"),
    "rank": (lambda: filled(*[1] * 13), "12"),
    "overflow": (lambda: filled(1 << 40, 1 << 40), "64 bits"),
    "memory": (lambda: filled(1 << 20, 1 << 20), "memory"),
    "sparse": (huge_sparse_weight, "sparse"),
    "size": (doubling_size, "too complex"),
    "folding": (costly_constant, "folding"),
    "repeated folding": (constants_that_share_their_work, "folding"),
    "attributes": (many_attributes, "256 attributes"),
    "trips": (long_recurrence, "trips"),
}


@pytest.mark.parametrize("limit", BEYOND)
def test_refusal(limit, tmp_path):
    make, cause = BEYOND[limit]
    np.save(tmp_path / "x.npy", X)
    assert_refused(capped("run", save(make(), tmp_path / "m.onnx"), f"--input=x={tmp_path / 'x.npy'}"), cause)


def test_deep_nesting_fits_a_small_stack(tmp_path):
    nodes = " ".join(f"{f'v{i + 1}' if i < 499 else 'y0'} = Sin({f'v{i}' if i else 'x'})" for i in range(500))
    for d in range(1, 31):
        body = f"b (int64 i{d}, bool c{d}, float[2] a{d}) => (bool c{d}, float[2] y{d - 1}) {{ {nodes} }}"
        nodes = f"y{d} = Loop<body={body}>(one, go, x)"
    model = parse(f"g (float[2] x) => (float[2] y30) {{ {nodes} }}", one=np.array(1), go=True)
    succeeded(capped("inspect", save(model, tmp_path / "m.onnx")))


def test_many_imports_cost_nothing_for_each_node(tmp_path):
    model = scaling.deep_maps(2000)
    imports = [helper.make_opsetid(f"domain{i}", 1) for i in range(100_000)]
    save(helper.make_model(model.graph, opset_imports=[*imports, *model.opset_import]), tmp_path / "m.onnx")
    succeeded(capped("inspect", tmp_path / "m.onnx"))


def test_a_huge_constant_is_not_folded(tmp_path):
    graph = "g () => (float y) { a = Range(start, end, step)  b = Sin(a)  y = Slice(b, first, last) }"
    numbers = {"start": np.float32(0), "end": np.float32(1 << 30), "step": np.float32(1)}
    model = save(parse(graph, first=ints(1), last=ints(3), **numbers), tmp_path / "m.onnx")
    succeeded(capped("run", model, "--output-dir", tmp_path))
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), np.sin([1, 2]), rtol=1e-6)


@pytest.mark.parametrize("backend", ["cpu", "sm_86"])
@pytest.mark.parametrize("shape", [(4, 16), (30, 77)])
def test_reshapes_that_never_cancel(backend, shape, tmp_path):
    x = y = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    nodes = []
    for i in range(40):
        nodes += [node("Transpose", [f"v{i}"], [f"t{i}"]), node("Reshape", [f"t{i}", "shape"], [f"v{i + 1}"])]
        y = y.T.reshape(shape)
    nodes.append(node("MatMul", ["v40", "eye"], ["y"]))
    case = Case(nodes, {"v0": x}, {"y": y}, {"shape": ints(*shape), "eye": np.eye(shape[1], dtype=np.float32)})
    succeeded(on_backend(backend, "test", case.write(tmp_path)))


@pytest.mark.parametrize("backend", scaling.BACKENDS)
@pytest.mark.parametrize("form", [slow(name, when=name != "deep_host_steps") for name in scaling.FORMS])
def test_cost_is_linear(form, backend, tmp_path):
    require("time")
    small, large = (scaling.cost(save(scaling.FORMS[form](n), tmp_path / "m.onnx"), backend) for n in (2000, 20000))
    assert large[0] < 25 * max(small[0], 0.1)
    assert large[1] < 12 * small[1]


@pytest.mark.parametrize("trips", [1 << 62, (1 << 31) - 2], ids=["on the host", "as a region"])
def test_terminate_ends_an_endless_loop(trips):
    body = "b (int64 i, bool on, float[2] a) => (bool on, float[2] b) { b = Neg(a) }"
    graph = f"g (int64 n, float[2] x) => (float[2] y) {{ y = Loop<body={body}>(n, go, x) }}"
    session, options = open_model(parse(graph, go=True)), RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(Cancelled):
        session.run(None, {"n": np.array(trips), "x": X + 1}, options)
    assert session.run(None, {"n": np.array(3), "x": X + 1})[0].tolist() == [-1, -1]


COMMA_USER = """
import locale, sys, numpy, tercel
from tests.support.text_models import context_report
locale.setlocale(locale.LC_ALL, "")
print(locale.localeconv()["decimal_point"])
session = tercel.InferenceSession(sys.argv[1], providers=["cuda"])
session.run(None, {"x": numpy.ones(2, "f4")})
print([kernel["code"] for segment in context_report(session, "code")["segments"] for kernel in segment["kernels"]])
print(context_report(session, "plan").keys(), context_report(session, "loading").keys())
print(tercel.InferenceSession(sys.argv[2], providers=["cpu"]).run(None, {"x": numpy.array(["1.5"], object)})[0][0])
"""


def test_decimal_commas_change_nothing(tmp_path):
    require("localedef")
    if run("localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE").returncode:
        pytest.skip("the German locale cannot be made: see tools/install_test_tools.sh")
    kernels = parse("g (float[2] x) => (float y) { a = Elu<alpha=0.25>(x)  y = Erf(a) }")
    texts = parse("g (string[1] x) => (string[1] y) { a = Cast<to=1>(x)  b = Mul(a, a)  y = Cast<to=8>(b) }")
    models = [save(kernels, tmp_path / "kernels.onnx"), save(texts, tmp_path / "texts.onnx")]
    paths = {"PYTHONPATH": f"{ROOT / 'python'}:{ROOT}", "LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda")}
    environment = {**os.environ, **paths, "LOCPATH": str(tmp_path)}
    plain, german = (
        succeeded(run(sys.executable, "-c", COMMA_USER, *models, env={**environment, "LC_ALL": name})).splitlines()
        for name in ("C", "de_DE")
    )
    assert (plain[0], german[0]) == (".", ",")
    assert ".entry" in plain[1] and plain[-1] == "2.25"
    assert plain[1:] == german[1:]
