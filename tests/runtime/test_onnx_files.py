"""What the reader makes of unusual and of broken files."""

import bz2
import gzip
import lzma
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tercel
from tests.support.text_models import agree, ints, normal, open_model, parse

WEIGHTS = normal(64)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def sum_model():
    return parse("g (float[64] x) => (float[64] y) { y = Add(x, w) }", w=WEIGHTS)


def save_external(folder, location="w.bin", **entries):
    model = sum_model()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_adds_weights(path, options=None):
    (y,) = tercel.InferenceSession(path, options, providers=["cpu"]).run(None, {"x": np.zeros(64, np.float32)})
    np.testing.assert_array_equal(y, WEIGHTS)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (b"PK\x03\x04" + bytes(100), "zip archive"),
        (sum_model().SerializeToString()[:200], "truncated"),
        (gzip.compress(sum_model().SerializeToString()), "gzip"),
        (bz2.compress(sum_model().SerializeToString()), "bzip2"),
        (lzma.compress(sum_model().SerializeToString()), "xz"),
        (pickle.dumps({}), "pickle"),
        (b"\x14\0\0\0ORTM" + bytes(100), r"\.ort format"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        ('\ufeff{"ir_version": 10}\r\n'.encode(), "JSON"),
        (str(sum_model()).encode(), "it is text"),
        (onnx.printer.to_text(sum_model()).encode(), "it is text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, contents, cause):
    path = tmp_path / "bad.onnx"
    path.write_bytes(contents)
    with pytest.raises(tercel.InvalidModel, match=rf"bad\.onnx: .*{cause}"):
        tercel.InferenceSession(path)


def test_external_data_may_be_unaligned(tmp_path):
    (tmp_path / "w.bin").write_bytes(b"abc" + WEIGHTS.tobytes())
    assert_adds_weights(save_external(tmp_path, offset=3, length=256))


def test_a_model_hubs_cache_loads(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    (blobs / "data").write_bytes(WEIGHTS.tobytes())
    (snapshot / "w.bin").symlink_to("../../blobs/data")
    (snapshot / "model.onnx").symlink_to(save_external(blobs).rename(blobs / "graph"))
    assert_adds_weights(snapshot / "model.onnx")


@pytest.mark.parametrize("shared", [{"w.bin"}, {"model.onnx"}, {"w.bin", "model.onnx"}], ids=len)
def test_a_model_hubs_shared_store_loads(tmp_path, shared):
    snapshot, own = tmp_path / "models--a--b/snapshots/0123/onnx", tmp_path / "models--a--b/blobs"
    snapshot.mkdir(parents=True)
    own.mkdir()
    (own / "w.bin").write_bytes(WEIGHTS.tobytes())
    save_external(own)
    for name in ("w.bin", "model.onnx"):
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
    for name in shared:
        (tmp_path / "blobs" / name[:2]).mkdir(parents=True)
        (own / name).symlink_to((own / name).rename(tmp_path / "blobs" / name[:2] / name))
    if "w.bin" in shared:
        with pytest.raises(tercel.Error, match="leads out of the model's folder"):
            assert_adds_weights(snapshot / "model.onnx")
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    assert_adds_weights(snapshot / "model.onnx")


def test_links_may_lead_into_the_folder_and_within_it(tmp_path):
    (tmp_path / "größe 1").mkdir()
    (tmp_path / "link").symlink_to("größe 1")
    (tmp_path / "link" / "real.bin").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "link" / "w.bin").symlink_to("real.bin")
    assert_adds_weights(save_external(tmp_path / "link"))


@pytest.mark.parametrize(
    ("link", "to", "location"), [("w.bin", "../model2/w.bin", "w.bin"), ("up", "../model2", "up/w.bin")]
)
def test_links_cannot_lead_out_of_the_folder(tmp_path, link, to, location):
    for name in ("model", "model2"):
        (tmp_path / name).mkdir()
    (tmp_path / "model2" / "w.bin").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "model" / link).symlink_to(to)
    with pytest.raises(tercel.Error, match="leads out of the model's folder"):
        tercel.InferenceSession(save_external(tmp_path / "model", location))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent.bin"}, r"tensor 'w' is missing.*absent\.bin"),
        ({"offset": 4}, r"w\.bin is too short"),
        ({"offset": 2**64 - 1}, r"w\.bin is too short"),
        ({"offset": -1}, "not a number of bytes"),
        ({"length": 8}, "has 8 bytes of data"),
        ({"location": "../w.bin"}, "not inside the model's folder"),
        ({"location": "a/../../w.bin"}, "not inside the model's folder"),
        ({"location": "/w.bin"}, "not inside the model's folder"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, cause):
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    with pytest.raises(tercel.Error, match=cause):
        tercel.InferenceSession(save_external(tmp_path, **entries))


@pytest.mark.parametrize(("start", "cause"), [(LFS_POINTER, "Git LFS pointer"), (b"\n\n<!DOCTYPE html>", "web page")])
@pytest.mark.parametrize("size", [0, 1000])
def test_a_placeholder_is_not_read_as_weights(tmp_path, start, cause, size):
    (tmp_path / "w.bin").write_bytes(start.ljust(size))
    with pytest.raises(tercel.Error, match=rf"w\.bin.*{cause}"):
        tercel.InferenceSession(save_external(tmp_path))


@pytest.mark.parametrize(("location", "given"), [("./w.bin", "w.bin"), ("w.bin", "./w.bin")])
def test_external_data_in_memory_and_of_length_zero(tmp_path, location, given):
    options = tercel.SessionOptions()
    options.add_external_initializers_from_files_in_memory([given], [WEIGHTS.tobytes()], [WEIGHTS.nbytes])
    assert_adds_weights(save_external(tmp_path, location, length=0).read_bytes(), options)


def field(number, *pieces):
    """A message field that occurs once for each piece."""
    encoded = (onnx.TensorProto(raw_data=piece).SerializeToString()[1:] for piece in pieces)
    return b"".join(bytes([number << 3 | 2]) + piece for piece in encoded)


@pytest.mark.parametrize("form", ["graph", "attribute"])
def test_a_message_in_pieces_is_merged(tmp_path, form):
    model = sum_model()
    tensor = model.graph.initializer.pop()
    if form == "graph":
        more = field(5, tensor.SerializeToString())
    else:
        data = onnx.TensorProto(raw_data=tensor.raw_data).SerializeToString()
        tensor.ClearField("raw_data")
        value = helper.make_attribute("value", tensor).SerializeToString() + field(5, data)
        more = field(1, helper.make_node("Constant", [], ["w"]).SerializeToString() + field(5, value))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString() + field(7, more))
    assert_adds_weights(tmp_path / "m.onnx")
    tercel.compile(tmp_path / "m.onnx", tmp_path / "m.tercel", provider="cpu")
    assert_adds_weights(tmp_path / "m.tercel")


def test_a_body_may_list_its_initialisers_among_its_inputs():
    model = parse("""g (int64 n, bool c, float[64] x) => (float[64] y) {
        y = Loop(n, c, x) <body = b (int64 i, bool go, float[64] a, float[64] w) => (bool on, float[64] s) {
            on = Identity(go) s = Add(a, w) }> }""")
    model.ir_version = 3
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    (y,) = open_model(model).run(None, {"n": np.array(2), "c": np.array(True), "x": np.zeros(64, np.float32)})
    np.testing.assert_array_equal(y, 2 * WEIGHTS)


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(tercel.Error, match="load the model by its path"):
        tercel.InferenceSession(save_external(tmp_path).read_bytes())


def test_unsupported_operators_are_listed_together():
    model = parse("g (float[2] x) => (float[2] y) { a = local.First(x) y = Second(a) }")
    with pytest.raises(tercel.Unsupported, match=r"(?s)'a'.*First.*local.*opset 1.*'y'.*Second.*ai\.onnx.*opset 22"):
        open_model(model)


def test_a_newer_ir_version_is_no_reason_to_refuse():
    model = sum_model()
    model.ir_version = 99
    np.testing.assert_array_equal(open_model(model).run(None, {"x": WEIGHTS})[0], 2 * WEIGHTS)


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2])], ids=["positions", "coordinates"])
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8"])
def test_sparse_initialisers(indices, dtype):
    indices = indices.astype(dtype)
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3]))
    agree(model, {"x": normal(2, 3)})


def test_functions_pass_attributes_on():
    header = '<domain: "local", opset_import: ["": 22, "local": 1]>'
    model = parse(f"""
        g (float[n] x) => (float[n] y, float[n] z) {{ y = local.Outer<slope = 0.5>(x) z = local.Outer(x) }}
        {header} Outer<slope>(a) => (b) {{ t = local.Inner<s = @slope>(a) b = Neg(t) }}
        {header} Inner<s: float = 0.25>(a) => (t) {{ t = LeakyRelu<alpha: float = @s>(a) }}""")
    y, z = open_model(model).run(None, {"x": np.float32([-4, 4])})
    assert (y.tolist(), z.tolist()) == ([2, -4], [1, -4])


def test_a_function_that_calls_itself_is_refused():
    model = parse("""g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F(a) => (b) { b = local.F(a) }""")
    with pytest.raises(tercel.InvalidModel, match="nest more than"):
        open_model(model)


def test_a_long_model_in_reverse_order():
    count = 20_000
    nodes = " ".join(f"v{i + 1} = Identity(v{i})" for i in reversed(range(count)))
    session = open_model(parse(f"g (float[64] v0) => (float[64] v{count}) {{ {nodes} }}"))
    np.testing.assert_array_equal(session.run(None, {"v0": WEIGHTS})[0], WEIGHTS)


def test_a_fault_names_its_node_and_shapes():
    session = open_model(parse("g (float[a, b] x) => (float[] y) { y = MatMul(x, x) }"))
    with pytest.raises(tercel.InvalidModel, match=r"node 'y' \(MatMul\).*a=2,b=3"):
        session.run(None, {"x": normal(2, 3)})
