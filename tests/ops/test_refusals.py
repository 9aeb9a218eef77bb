"""No part of a node is ignored: what Tercel does not implement is refused by name, and what is harmless still runs."""

import ctypes

import numpy as np
import pytest
from onnx import helper

import tercel
from tests.support.harness import BUILD, assert_refused, save
from tests.support.harness import tercel as command
from tests.support.text_models import agree, normal, open_model, parse

X = {"x": normal(2, 4)}


def graph(nodes, opset=22, outputs="float[2,4] y"):
    return parse(f"g (float[2,4] x) => ({outputs}) {{ {nodes} }}", opset)


def with_imports(model, *imports):
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in imports)
    return model


@pytest.mark.parametrize(
    ("nodes", "opset", "reason"),
    [
        ("y = Relu(x, x)", 22, "input 1 is not supported"),
        ("y = Relu<slope = 2.0>(x)", 22, "attribute 'slope' is not supported"),
        ("z, y = Relu(x)", 22, "output 1 is not supported"),
        (
            'y = Gelu<approximate = "sigmoid">(x)',
            22,
            "attribute 'approximate' is 'sigmoid', which is none of none|tanh",
        ),
        ("y = LpNormalization<p = 3>(x)", 22, "attribute 'p' is 3, which is none of 1|2"),
        ("y = MaxUnpool<kernel_shape = [2, 2], dilations = [1, 2]>(x, x)", 22, "attribute 'dilations' is 2"),
        ("y = Add<broadcast = 1, axis = 0>(x, x)", 7, "attribute 'axis' is not supported"),
        ("y, i = TopK<k = 1>(x, x)", 9, "input 1 (K) is not supported"),
        ("y = Tile(x, x, x)", 5, "this operator is supported from opset 6"),
        ("y = Relu(x)", 1000, "the newest opset that Tercel knows is"),
        ("y = Unique<stable = 1>(x)", 22, "attribute 'stable' is not supported"),
        ("y = NonZero(x, x)", 22, "input 1 is not supported"),
        ("y = RandomUniformLike(x, x)", 22, "input 1 is not supported"),
        ("y = Relu<a = 1, b = 2>(x, x)", 22, "input 1 is not supported; attribute 'a' is not supported; attribute 'b'"),
    ],
)
def test_opening_gives_the_reason(nodes, opset, reason):
    with pytest.raises(tercel.Unsupported) as refusal:
        open_model(graph(nodes, opset))
    assert f"opset {opset}: {reason}" in str(refusal.value)


def test_every_node_is_listed_at_once(tmp_path):
    model = graph("""a = Relu<slope = 2.0>(x)  b = Unknown(a)  c = Cast<to = 9>(b)
        y = If(c) <then_branch = p () => (float[2,4] u) { u = Neg(x, x) },
                   else_branch = q () => (float[2,4] v) { v = Neg(x) }>""")
    lines = [
        "node 'a': operator Relu, domain ai.onnx, opset 22: attribute 'slope' is not supported\n",
        "node 'b': operator Unknown, domain ai.onnx, opset 22\n",
        "node 'u': operator Neg, domain ai.onnx, opset 22: input 1 is not supported\n",
    ]
    save(model, tmp_path / "model.onnx")
    assert_refused(command("run", tmp_path / "model.onnx", "--provider=cpu"), "3 nodes", *lines)
    inspection = command("inspect", tmp_path / "model.onnx", "--provider=cpu")
    assert_refused(inspection, "3 unsupported nodes")
    assert all(line in inspection.stdout for line in lines)


@pytest.mark.parametrize(
    ("nodes", "unread"),
    [
        ("c = Constant<value_float = 0.0>()  y = Clip<min = 1.0>(x, c)", "attribute 'min'"),
        (
            """k = Cast<to = 7>(x)
            y = ai.onnx.ml.LabelEncoder<keys_int64s = [1], values_floats = [2.0], values_int64s = [3]>(k)""",
            "attribute 'values_floats'",
        ),
    ],
    ids=["device", "host"],
)
def test_what_stays_unread_is_refused(nodes, unread):
    model = with_imports(graph(nodes), ("", 22), ("ai.onnx.ml", 4))
    with pytest.raises(tercel.Unsupported, match=f"node 'y' .*{unread} is not supported in this form"):
        open_model(model).run(None, X)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Relu<consumed_inputs = [0], __layer = 3>(x)",
        'y, "" = Relu(x, "", "")',
        "y, unused = Relu(x)",
        "a = Dropout<is_test = 1>(x)  y = Relu(a)",
        'a = Gelu<approximate = "">(x)  s = Sign(a)  r = Relu(s)  y = Mul(r, x)',
        'a = RandomUniformLike<low = 1.0, high = 1.0>(x, "")  b = Mul(a, x)  y = Relu(b)',
    ],
)
def test_harmless_leftovers_run(nodes):
    np.testing.assert_array_equal(open_model(graph(nodes)).run(None, X)[0], np.maximum(X["x"], 0))


@pytest.mark.parametrize(
    ("node", "opset", "reason"),
    [
        (helper.make_node("Clip", ["x", "", "high", ""], ["y"]), 22, None),
        (helper.make_node("NonZero", ["x"], ["y"], domain="ai.onnx"), 22, None),
        (helper.make_node("Constant", [], ["y"], value_int=1), 22, None),
        (helper.make_node("If", ["c"], ["y"], then_branch=graph("y = Neg(outer)").graph), 22, None),
        (helper.make_node("NonZero", ["x", "x"], ["y"]), 22, "input 1 is not supported"),
        (helper.make_node("Relu", ["x"], ["y", "z"]), 22, "output 1 is not supported"),
        (helper.make_node("Pad", ["x", "p"], ["y"], mode="mirror"), 22, "attribute 'mode' is 'mirror'"),
        (helper.make_node("Relu", ["x"], ["y"]), 2**40, "the newest opset"),
        (helper.make_node("Unknown", ["x"], ["y"]), 22, "operator Unknown"),
    ],
)
def test_a_node_alone_can_be_checked(node, opset, reason):
    library = ctypes.CDLL(str(BUILD / "libtercel.so"))
    library.tercel_check_node.restype, library.tercel_error_message.restype = ctypes.c_void_p, ctypes.c_char_p
    proto = node.SerializeToString()
    error = ctypes.c_void_p(library.tercel_check_node(proto, ctypes.c_size_t(len(proto)), ctypes.c_int64(opset)))
    message = library.tercel_error_message(error).decode() if error else None
    library.tercel_error_release(error)
    assert reason in message if reason else message is None


def test_a_name_cannot_forge_a_line():
    model = graph("y = Relu(x)")
    model.graph.node[0].attribute.append(helper.make_attribute("a\n  node 'b'", 1))
    with pytest.raises(tercel.Unsupported) as refusal:
        open_model(model)
    assert len(str(refusal.value).splitlines()) == 2


def test_onnx_runtimes_own_domain_needs_no_import():
    agree(with_imports(graph("y = com.microsoft.Gelu(x)"), ("", 22)), X)


def test_a_domain_must_be_imported():
    model = with_imports(graph("y = Softmax(x)"), ("com.microsoft", 1))
    with pytest.raises(tercel.Unsupported, match=r"Softmax, domain ai\.onnx: the model does not import this domain"):
        open_model(model)


def test_a_file_from_before_imports_has_opset_1():
    model = with_imports(graph("y = Neg(x)"))
    model.ir_version = 2
    np.testing.assert_array_equal(open_model(model).run(None, X)[0], -X["x"])


@pytest.mark.parametrize("imports", [[("", 11), ("", 13)], [("", 13), ("ai.onnx", 11)]])
def test_the_highest_of_two_imports_counts(imports):
    model = with_imports(parse("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }"), *imports)
    (y,) = open_model(model).run(None, {"x": normal(2, 3, 4)})
    np.testing.assert_allclose(y.sum(-1), 1, rtol=1e-5)


def test_split_checks_num_outputs():
    agree(graph("y, z = Split<axis = 1, num_outputs = 2>(x)", outputs="float[2,2] y, float[2,2] z"), X)
    with pytest.raises(tercel.InvalidModel, match="'num_outputs' is 4, but there are 2 outputs"):
        open_model(graph("y, z = Split<axis = 1, num_outputs = 4>(x)")).run(None, X)


@pytest.mark.parametrize(("attribute", "opset"), [("spatial = 0", 7), ("is_test = 1", 6)])
def test_early_batch_normalization(attribute, opset):
    x, shape = normal(5, 2, 3), (2, 3) if opset == 7 else (2,)
    model = parse(
        f"""g (float[5,2,3] x) => (float[5,2,3] y) {{
            y, m, v = BatchNormalization<{attribute}>(x, one, zero, zero, one) }}""",
        opset,
        one=np.ones(shape, np.float32),
        zero=np.zeros(shape, np.float32),
    )
    expected = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) if opset == 7 else x
    np.testing.assert_allclose(open_model(model).run(None, {"x": x})[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("saturate", [0, 1])
def test_a_float8_zero_point_is_added(saturate):
    model = graph(f"""one = Constant<value_float = 1.0>()  zero = Cast<to = 17>(one)
        q = QuantizeLinear<saturate = {saturate}>(x, one, zero)  y = Cast<to = 1>(q)""")
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.testing.assert_array_equal(open_model(model).run(None, {"x": x})[0], x + 1)


def test_a_locale_with_other_capitals_is_refused():
    def upper(locale):
        model = parse(f"""g (string[1] x) => (string[1] y) {{
            y = StringNormalizer<case_change_action = "UPPER", locale = "{locale}">(x) }}""")
        return open_model(model).run(None, {"x": np.array(["iki"], object)})[0].tolist()

    assert upper("en_US") == ["IKI"]
    with pytest.raises(tercel.Unsupported, match="locale 'tr_TR'"):
        upper("tr_TR")
