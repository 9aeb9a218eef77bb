"""A bad model or input gets a message that names the cause."""

import numpy as np
import onnx
import pytest

from tests.support.harness import Case, assert_refused, node, save, succeeded, tercel

X = np.ones((2, 64), np.float32)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90387606\n".encode()


def product():
    return Case(
        [node("MatMul", ["pixels", "w"], ["y"])], {"pixels": X}, {"y": X}, {"w": np.eye(64, dtype="f4")}
    ).model()


def run_with(model, array=X, name="pixels"):
    np.save(model.parent / "x.npy", array)
    return tercel("run", model, "--input", f"{name}={model.parent}/x.npy")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (product().SerializeToString()[:5000], "truncated"),
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not in ONNX's format"),
        (LFS_POINTER, "LFS"),
    ],
    ids=["truncated", "empty", "picture", "LFS pointer"],
)
@pytest.mark.parametrize("command", ["run", "inspect", "bench"])
def test_not_a_model(command, contents, message, tmp_path):
    (tmp_path / "broken.onnx").write_bytes(contents)
    assert_refused(tercel(command, tmp_path / "broken.onnx"), "broken.onnx", message)


def test_missing_files(tmp_path):
    assert_refused(tercel("run", tmp_path / "nowhere.onnx"), "nowhere.onnx")
    assert_refused(tercel("run", save(product(), tmp_path / "m.onnx"), "--input=pixels=nowhere.npy"), "nowhere.npy")


def test_external_data(tmp_path):
    model = save(product(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    succeeded(run_with(model))
    (tmp_path / "weights.bin").write_bytes(bytes(1000))
    assert_refused(run_with(model), "weights.bin", 1000)
    (tmp_path / "weights.bin").unlink()
    assert_refused(run_with(model), "weights.bin")


def test_external_data_stays_in_the_models_folder(tmp_path):
    path = save(product(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    (tmp_path / "inner").mkdir()
    for location in ("../weights.bin", str(tmp_path / "weights.bin")):
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
        assert_refused(run_with(tmp_path / "inner/model.onnx"), location)


def test_bad_inputs(tmp_path):
    model = save(product(), tmp_path / "model.onnx")
    assert_refused(tercel("run", model), "pixels")
    assert_refused(run_with(model, name="pixel_values"), "pixel_values", "pixels")
    assert_refused(run_with(model, X.astype(np.int64)), "pixels", "int64", "float32")
    assert_refused(run_with(model, X[:, :63]), "pixels", 63, 64)
    assert_refused(run_with(model, X[0]), "pixels", 64)


@pytest.mark.parametrize("command", ["run", "inspect"])
def test_unsupported_operators_are_listed_at_once(command, tmp_path):
    nodes = [
        node("Levitate", ["x"], ["a"], name="first", domain="org.example"),
        node("Relu", ["a"], ["b"]),
        node("Teleport", ["b"], ["y"], name="second"),
    ]
    model = Case(nodes, {"x": X}, {"y": X}).model()
    model.opset_import.add(domain="org.example", version=77)
    done = tercel(command, save(model, tmp_path / "model.onnx"))
    assert_refused(done)
    for word in ("Levitate", "first", "org.example", "77", "Teleport", "second", "21"):
        assert word in done.stdout + done.stderr
