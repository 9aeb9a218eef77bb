"""The small models that the scripts of web/ open."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.harness import make_model, node, save, succeeded, tercel
from tests.support.text_models import parse

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
info = helper.make_tensor_value_info
ONE = {"one": np.float32(1)}
MARKUP = "<img src=x onerror=\"document.title='markup'\"><b>"


def affine(prefix=""):
    x, y, total, batch = (prefix + name for name in ("x", "y", "total", "batch"))
    nodes = [
        node("Mul", [x, "two"], ["doubled"], prefix + "double"),
        node("Add", ["doubled", "one"], [y], "shift"),
        node("ReduceSum", [y], [total], "sum", keepdims=0),
    ]
    outputs = [info(y, FLOAT, [batch, 3]), info(total, FLOAT, [])]
    return make_model(nodes, [info(x, FLOAT, [batch, 3])], outputs, {"two": np.full(3, 2, np.float32), **ONE})


def x_to_y(nodes, element=FLOAT, shape=(3,), others=(), constants=None):
    return make_model(nodes, [info("x", element, shape), *others], [info("y", element, None)], constants)


def loop():
    """Doubles x until its sum reaches the limit."""
    nodes = [
        node("Add", ["before", "before"], ["after"]),
        node("ReduceSum", ["after"], ["sum"], keepdims=0),
        node("Less", ["sum", "limit"], ["again"]),
    ]
    inputs = [info("pass", INT64, []), info("went", BOOL, []), info("before", FLOAT, [2])]
    body = helper.make_graph(nodes, "body", inputs, [info("again", BOOL, []), info("after", FLOAT, [2])])
    looped = node("Loop", ["", "go", "x"], ["y"], body=body)
    return x_to_y([looped], shape=[2], others=[info("limit", FLOAT, [])], constants={"go": True})


def distinct():
    """One more than each distinct positive element."""
    nodes = [
        node("Less", ["zero", "x"], ["positive"]),
        node("Compress", ["x", "positive"], ["kept"]),
        node("Unique", ["kept"], ["sorted"]),
        node("Add", ["sorted", "one"], ["y"]),
    ]
    return x_to_y(nodes, shape=["count"], constants={"zero": np.float32(0), **ONE})


def nested(depth=30):
    """Adds one in each If, whose condition depends on the sum so far."""

    def branch(nodes):
        return helper.make_graph(nodes, "branch", [], [info(nodes[-1].output[0], FLOAT, [])])

    def level(i, x, y):
        if i == depth:
            return [node("Identity", [x], [y])]
        inner = branch([node("Add", [x, "one"], [f"x{i}"]), *level(i + 1, f"x{i}", f"y{i}")])
        other = branch([node("Neg", [x], [f"other{i}"])])
        choice = node("If", [f"go{i}"], [y], then_branch=inner, else_branch=other)
        return [node("LessOrEqual", ["one", x], [f"go{i}"]), choice]

    return x_to_y(level(0, "x", "y"), shape=[], constants=ONE)


def long(count=3000):
    names = ["x", *(f"v{i}" for i in range(count - 1)), "y"]
    return x_to_y([node(("Abs", "Sqrt")[i % 2], [names[i]], [names[i + 1]]) for i in range(count)], shape=[])


def far_offset():
    model = affine()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin", offset=2**32, length=12)
    model.graph.initializer[0].ClearField("raw_data")
    return model


def reverse(name):
    element = TensorProto.STRING if name == "string" else helper.np_dtype_to_tensor_dtype(np.dtype(name))
    return x_to_y([node("Gather", ["x", "order"], ["y"])], element, constants={"order": np.array([2, 1, 0])})


def appending():
    graph = "(float[2, N] past, float[2, M] x) => (float[2, L] present) { present = Concat<axis = 1>(past, x) }"
    return parse(f"appending {graph}")


def reshaping():
    """Its lowering must read two inputs."""
    graph = "(float[N] x, int64[2] shape, int64[2] repeats) => (float[A, B] y)"
    return parse(f"reshaping {graph} {{ rows = Reshape(x, shape)  y = Tile(rows, repeats) }}")


def parsing():
    return parse("parsing (string[N] x) => (double[N] y) { y = Cast<to = 11>(x) }")


def products():
    """Enough work for several threads."""
    weights = np.random.default_rng(0).normal(0, 0.06, (256, 256)).astype(np.float32)
    graph = "(float[N, 256] x) => (float[N, 256] y) { a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, w)  y = Softmax(c) }"
    return parse(f"products {graph}", w=weights)


def write_all(folder):
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    models = {
        **{make.__name__: make() for make in (affine, loop, distinct, nested, long, far_offset)},
        **{make.__name__: make() for make in (appending, reshaping, parsing, products)},
        **{f"reverse_{name}": reverse(name) for name in ("float32", "float16", "bool", "string", *integers)},
        "markup": affine(MARKUP),
        "gather": x_to_y([node("Gather", ["x", "at"], ["y"], "pick")], others=[info("at", INT64, [1])]),
        "expand": x_to_y([node("Expand", ["x", "shape"], ["y"])], shape=[], others=[info("shape", INT64, [2])]),
        "sum_float64": x_to_y([node("Add", ["x", "x"], ["y"])], TensorProto.DOUBLE),
        "unknown_operator": x_to_y([node("Levitate", ["x"], ["y"], MARKUP)]),
    }
    for name, model in models.items():
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    (folder / "parts").mkdir()
    for name, location in (("external", "parts/weights.bin"), ("beside", "beside.data")):
        save(affine(), folder / f"{name}.onnx", save_as_external_data=True, location=location, size_threshold=0)
    succeeded(tercel("compile", folder / "affine.onnx", "-o", folder / "affine.tercel", "--provider=cpu"))
    return folder
