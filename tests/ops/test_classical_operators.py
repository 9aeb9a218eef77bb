"""The operators of ai.onnx.ml against ONNX Runtime, on the CPU and in a GPU's kernels."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import tercel
from tests.support.harness import gpu_backends, on_backend, port, save, succeeded, write_data_set

random = np.random.default_rng(0)
X = random.standard_normal((37, 4)).astype(np.float32)
WITH_NAN = np.where(random.random(X.shape) < 0.2, np.nan, X).astype(np.float32)
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def floats(count):
    return random.standard_normal(count).tolist()


def trees(prefix, targets, per_leaf, weights=floats):
    """Five trees with unordered node numbers, of which the last is a single leaf."""
    rows, votes = [], []
    for tree in range(5):
        for place in range(7 if tree < 4 else 1):
            is_branch = tree < 4 and place < 3
            mode = f"BRANCH_{random.choice(['LEQ', 'LT', 'GTE', 'GT'])}" if is_branch else "LEAF"
            number, yes, no = (n * 3 % 11 for n in (place, (2 * place + 1) * is_branch, (2 * place + 2) * is_branch))
            rows.append((tree, number, mode, int(random.integers(4)), float(X[place, 0]), yes, no, place % 2))
            votes += [(tree, number, (tree + k) % targets) for k in range(0 if is_branch else per_leaf)]
    names = [
        "treeids",
        "nodeids",
        "modes",
        "featureids",
        "values",
        "truenodeids",
        "falsenodeids",
        "missing_value_tracks_true",
    ]
    attributes = {f"nodes_{name}": list(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
    for name, column in zip(("treeids", "nodeids", "ids"), zip(*votes, strict=True), strict=True):
        attributes[f"{prefix}_{name}"] = list(column)
    return attributes | {f"{prefix}_weights": weights(len(votes))}


def svm(classes, kernel, **more):
    pairs = classes * (classes - 1) // 2
    per_class = [2 + i for i in range(classes)]
    return more | {
        "classlabels_ints": list(range(10, 10 + classes)),
        "vectors_per_class": per_class,
        "support_vectors": floats(4 * sum(per_class)),
        "coefficients": floats((classes - 1) * sum(per_class)),
        "rho": floats(pairs),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
    }


def cases():
    three, two = {"classlabels_int64s": [7, 5, 9]}, {"classlabels_int64s": [4, 2]}
    for name in TRANSFORMS:
        post = {"post_transform": name}
        yield "TreeEnsembleClassifier", WITH_NAN, trees("class", 3, 3) | three | post
        linear = {"coefficients": floats(12), "intercepts": floats(3)}
        yield "LinearClassifier", X, linear | post | {"classlabels_ints": [3, 1, 2]}
    yield "LinearRegressor", X, linear | {"targets": 3}
    yield "LinearRegressor", X[0] / 99, {"coefficients": floats(4), "intercepts": [0.6], "post_transform": "PROBIT"}
    yield "LinearClassifier", (X * 9).astype(np.int64), linear | {"classlabels_strings": ["a", "é", "c"]}
    yield (
        "TreeEnsembleClassifier",
        X,
        trees("class", 3, 1) | {"classlabels_strings": list("xyz"), "base_values": floats(3)},
    )
    yield "TreeEnsembleClassifier", X, trees("class", 1, 1) | two | {"post_transform": "LOGISTIC", "base_values": [0.2]}
    yield "TreeEnsembleClassifier", X, trees("class", 1, 1, lambda count: (random.random(count) / 5).tolist()) | two
    for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
        for per_leaf in (1, 2):
            own = {"n_targets": 2, "aggregate_function": aggregate, "base_values": floats(2)}
            yield "TreeEnsembleRegressor", WITH_NAN, trees("target", 2, per_leaf) | own
    for classes, kernel in ((2, "RBF"), (3, "POLY"), (4, "SIGMOID"), (3, "LINEAR")):
        pairs = classes * (classes - 1) // 2
        yield "SVMClassifier", X, svm(classes, kernel)
        yield "SVMClassifier", X, svm(classes, kernel, prob_a=[-0.4] * pairs, prob_b=floats(pairs))
    machine = {"n_supports": 5, "support_vectors": floats(20), "coefficients": floats(5), "rho": [0.1]}
    for one_class in (0, 1):
        yield (
            "SVMRegressor",
            X,
            machine | {"kernel_type": "RBF", "kernel_params": [0.2, 0.0, 0.0], "one_class": one_class},
        )
    # Vectors far from the origin, and then from each other too, with rows beside them and at infinity.
    for spread in 1, 300:
        vectors = (X[:5] * spread + 1000).astype(np.float32)
        rows = np.concatenate([vectors + X[5:10] / 4, np.float32([[np.inf, 0, -np.inf, 0]])])
        radial = {"support_vectors": vectors.ravel().tolist(), "kernel_type": "RBF", "kernel_params": [0.5, 0.0, 0.0]}
        yield "SVMRegressor", rows, machine | radial
    yield "Imputer", WITH_NAN, {"imputed_value_floats": floats(4), "replaced_value_float": float("nan")}
    yield "Imputer", X.astype(np.int64), {"imputed_value_int64s": [2**40 + 1], "replaced_value_int64": -1}
    yield "FeatureVectorizer", X, {"inputdimensions": [6]}
    yield "OneHotEncoder", X * 2, {"cats_int64s": [1, -1, 0]}
    words = np.array([["b", "?"], ["a", "b"]], object)
    yield "OneHotEncoder", words, {"cats_strings": ["a", "b"]}
    mapper = {"cats_strings": ["a", "b"], "cats_int64s": [1, 0], "default_int64": 8, "default_string": "none"}
    yield "CategoryMapper", words, mapper
    yield "CategoryMapper", X.astype(np.int64), mapper


def one_node(op, given, attributes, version=3):
    outputs = ["y", "z"] if op.endswith("Classifier") else ["y"]
    node = helper.make_node(op, ["x"], outputs, domain="ai.onnx.ml", **attributes)
    graph = helper.make_graph([node], "g", [given], [helper.make_empty_tensor_value_info(name) for name in outputs])
    opsets = [helper.make_opsetid("ai.onnx.ml", version), helper.make_opsetid("", 21)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def both(model, x):
    sessions = onnxruntime.InferenceSession, tercel.InferenceSession
    return [
        make(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, {"x": x}) for make in sessions
    ]


@pytest.mark.parametrize("backend", ["cpu", "sm_86", *gpu_backends()])
def test_results_are_onnxruntimes(backend, tmp_path):
    """Even in tf32, which the stand-ins take for a program that names CUDA."""
    for number, (op, x, attributes) in enumerate(cases()):
        model, folder = one_node(op, port("x", x), attributes), tmp_path / f"{number}_{op}"
        save(model, folder / "model.onnx")
        write_data_set(folder, [x], onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x}))
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=1e-4", "--atol=2e-5", "--quiet", "--precision=tf32"))


@pytest.mark.parametrize("backend", ["cpu", "sm_86", *gpu_backends()])
@pytest.mark.parametrize(("classes", "count"), [(2, 100), (3, 50), (3, 300)])
def test_a_tie_in_a_random_forest_goes_to_the_first_class(backend, classes, count, tmp_path):
    """Tree i votes for the first class if feature i is 0, and otherwise for the last."""
    x = random.permuted(np.tile(np.arange(count, dtype=np.float32) % 2, (64, 1)), axis=1)
    attributes = {"nodes_treeids": np.arange(count).repeat(3), "nodes_featureids": np.arange(count).repeat(3)}
    stump = {"nodeids": [0, 1, 2], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0], "values": [0.5] * 3}
    stump["modes"] = ["BRANCH_LEQ", "LEAF", "LEAF"]
    votes = {"nodeids": [1, 2], "ids": [0, 2 * (classes > 2)], "weights": [(classes > 2) / count, 1 / count]}
    attributes |= {f"nodes_{name}": column * count for name, column in stump.items()}
    attributes |= {f"class_{name}": column * count for name, column in votes.items()}
    attributes |= {"class_treeids": np.arange(count).repeat(2), "classlabels_int64s": range(classes)}
    save(one_node("TreeEnsembleClassifier", port("x", x), attributes), tmp_path / "model.onnx")
    shares = np.tile(np.float32([0.5, *[0] * (classes - 2), 0.5]), (len(x), 1))
    write_data_set(tmp_path, [x], [np.zeros(len(x), np.int64), shares])
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=1e-6", "--quiet"))


def test_the_first_label_encoder_goes_both_ways():
    for x in (np.array(["b", "?"], object), np.array([1, 5])):
        attributes = {"classes_strings": ["a", "b"], "default_int64": -4, "default_string": "none"}
        (theirs,), (ours,) = both(one_node("LabelEncoder", port("x", x), attributes, version=1), x)
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [3, 1, 2, 9]}, {"classlabels_strings": list("dcba")}])
def test_zip_map_gives_a_dict_for_each_row(labels):
    theirs, ours = both(one_node("ZipMap", port("x", X), labels), X)
    assert ours == theirs
    with pytest.raises(tercel.InvalidModel, match="a column for each of the 4 labels"):
        tercel.InferenceSession(one_node("ZipMap", port("x", X.T), labels).SerializeToString()).run(None, {"x": X.T})


@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        ("DictVectorizer", {"b": 2.5, "?": 1.0, "c": -1.0}, {"string_vocabulary": ["c", "a", "b"]}),
        ("DictVectorizer", {"b": 2.5, "c": -1.0}, {"string_vocabulary": ["b", "a", "b"]}),
        ("DictVectorizer", {4: 2.5}, {"int64_vocabulary": [9, 4]}),
        ("CastMap", {5: 2.5, 1: -1.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", {5: 2.5, 1: -1.5}, {"map_form": "SPARSE", "max_map": 7}),
    ],
)
def test_maps_as_inputs(op, x, attributes):
    key = TensorProto.STRING if isinstance(next(iter(x)), str) else TensorProto.INT64
    given = helper.make_value_info("x", helper.make_map_type_proto(key, helper.make_tensor_type_proto(1, [])))
    model = one_node(op, given, attributes)
    (theirs,), (ours,) = both(model, x)
    np.testing.assert_array_equal(ours, theirs, strict=True)
    sessions = (make(model.SerializeToString()) for make in (onnxruntime.InferenceSession, tercel.InferenceSession))
    assert len({session.get_inputs()[0].type for session in sessions}) == 1


def test_a_tree_with_a_cycle_or_a_missing_node_is_refused():
    for target, words in ((0, "cycle"), (10, "no node 10")):
        attributes = trees("target", 1, 1) | {"n_targets": 1}
        attributes["nodes_truenodeids"][1] = target
        with pytest.raises(tercel.InvalidModel, match=words):
            tercel.InferenceSession(one_node("TreeEnsembleRegressor", port("x", X), attributes).SerializeToString())


def test_a_feature_that_the_input_lacks_is_refused():
    attributes = trees("target", 1, 1) | {"n_targets": 1}
    attributes["nodes_featureids"][0] = 4
    with pytest.raises(tercel.InvalidModel, match="feature 4"):
        tercel.InferenceSession(one_node("TreeEnsembleRegressor", port("x", X), attributes).SerializeToString())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_walk_of_trees_agrees_with_its_decomposition_for_any_rows_and_threads(dtype):
    attributes = trees("target", 3, 2) | {"n_targets": 3}
    attributes["nodes_modes"][:2] = "BRANCH_EQ", "BRANCH_NEQ"
    x = random.choice([*X[:3, 0], np.nan, np.inf, -np.inf, 0.1], (9000, 4)).astype(dtype)
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), ["rows", 4])
    model = one_node("TreeEnsembleRegressor", given, attributes).SerializeToString()
    ways = {"fuse": False}, {"threads": 1}, {"threads": 3}
    plain, *fused = (tercel.InferenceSession(model, providers=["cpu"], **options) for options in ways)
    whole = fused[0].run(None, {"x": x})[0]
    np.testing.assert_allclose(whole, plain.run(None, {"x": x})[0], atol=1e-5)
    for session in fused:
        for rows in 0, 1, 13, len(x):
            np.testing.assert_array_equal(session.run(None, {"x": x[:rows]})[0], whole[:rows])


def test_a_step_that_failed_runs_again():
    x = np.array(["b", "?"], object)
    model = one_node("OneHotEncoder", port("x", x), {"cats_strings": ["a", "b"], "zeros": 0})
    session = tercel.InferenceSession(model.SerializeToString(), providers=["cpu"])
    for _ in range(2):
        with pytest.raises(tercel.InvalidArgument, match="element 1"):
            session.run(None, {"x": x})
        assert session.run(None, {"x": np.array(["b", "a"])})[0].tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": "a|ab|é*", "mincharnum": 2},
        {"separators": [""]},
        {"separators": [" +", "[,.]", "n"], "mincharnum": 2},
        {"separators": ["x*"]},
    ],
)
def test_tokenizer(rule, mark):
    for texts in [["An abé éé, tan x2.", ""], ["  a", "no_end "]], ["", ""], []:
        x = np.array(texts, object)
        model = one_node("Tokenizer", port("x", x), {"mark": mark, "mincharnum": 1, "pad_value": "#"} | rule, version=1)
        model.graph.node[0].domain = model.opset_import[0].domain = "com.microsoft"
        (theirs,), (ours,) = both(model, x)
        np.testing.assert_array_equal(ours, theirs, strict=True)
