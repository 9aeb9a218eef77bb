"""Files that are saved again, cut short or deleted under a live session."""

import contextlib
import os
import shutil
import sys
import tempfile
import threading

import numpy as np
import onnx
import pytest

import tercel as api
from tests.support.harness import BUILD, INAPPLICABLE, ROOT, gpu_backends, make_model, node, port, run, save, succeeded

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to write a file that is in use")
providers = pytest.mark.parametrize("provider", ["cpu", *gpu_backends()])
WIDTH = 512
X = np.linspace(-1, 1, 5 * WIDTH, dtype=np.float32).reshape(5, WIDTH)


def values(seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in (("w", (WIDTH, WIDTH)), ("b", WIDTH))}


def layer(seed):
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["y"])]
    return make_model(nodes, [port("x", X, ["n", WIDTH])], [port("y", X, ["n", WIDTH])], values(seed))


def assert_gives(session, seed, rows=5):
    want = X[:rows] @ values(seed)["w"] + values(seed)["b"]
    np.testing.assert_allclose(session.run(None, {"x": X[:rows]})[0], want, atol=1e-3)


def write(folder, form, seed):
    """Returns the arguments that open the model, and the file that holds its weights."""
    folder.mkdir()
    path = folder / "model.onnx"
    save(layer(seed), path, save_as_external_data=form == "external", location="data")
    if form == "engine":
        api.compile(path, folder / "engine", device_parts=False)
        return (folder / "engine", {}), folder / "engine"
    if form == "weights":
        return (layer(9).SerializeToString(), {"weights": path}), path
    return (path, {}), folder / "data" if form == "external" else path


def rewrite_keeping_times(old, new):
    times = old.stat()
    shutil.copyfile(new, old)
    os.utime(old, ns=(times.st_atime_ns, times.st_mtime_ns))


IN_PLACE = {
    "saved": lambda old, new: shutil.copyfile(new, old),
    "saved with its times": rewrite_keeping_times,
    "cut": lambda old, new: os.truncate(old, 100),
}
HARMLESS = {
    "replaced": lambda old, new: os.replace(new, old),
    "deleted": lambda old, new: old.unlink(),
    "moved": lambda old, new: old.rename(old.with_name("moved")),
    "protected": lambda old, new: old.chmod(0o400),
}


@providers
@pytest.mark.parametrize("form", ["model", "external", "engine", "weights"])
@pytest.mark.parametrize("change", ["saved", "cut", "deleted"])
def test_a_session_keeps_its_weights(tmp_path, provider, form, change):
    (source, options), old = write(tmp_path / "old", form, 0)
    session = api.InferenceSession(source, provider=provider, **options)
    (IN_PLACE | HARMLESS)[change](old, write(tmp_path / "new", form, 1)[1])
    assert_gives(session, 0)
    assert_gives(session, 0, rows=1)


SPILLING = """
import os, resource, sys, numpy, tercel
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
path, limit = sys.argv[1], int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
before = resident()
session = tercel.InferenceSession(path, provider="cpu", threads=1)
taken = resident() - before
os.truncate(path, 100)
print(taken >> 20, *(session.run(None, {"x": numpy.ones((rows, 2048), "f")})[0].mean() for rows in (5, 1)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason=f"{INAPPLICABLE}: only Linux has the copy on a disk")
@pytest.mark.parametrize("obstacle", [None, "no folder", "limit"])
def test_the_cpu_keeps_the_original_weights_on_a_disk_if_it_can(tmp_path, obstacle):
    x, w = np.ones((5, 2048), np.float32), np.full((2048, 4096), 0.5, np.float32)
    ports = [port("x", x, ["n", 2048])], [port("y", x, ["n", 4096])]
    save(make_model([node("MatMul", ["x", "w"], ["y"])], *ports, {"w": w}), tmp_path / "model.onnx")
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:  # tmp_path may lie in memory
        environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
        environment["TMPDIR"] = f"{folder}/absent" if obstacle == "no folder" else folder
        words = (tmp_path / "model.onnx", 1 << 20 if obstacle == "limit" else -1)
        megabytes, *means = succeeded(run(sys.executable, "-c", SPILLING, *words, env=environment)).split()
        assert not os.listdir(folder)
    assert means == ["1024.0"] * 2
    assert int(megabytes) >= 30 if obstacle else int(megabytes) < 16


def large(folder, seed):
    """An idle weight, in a sparse file, makes it too large for a session to keep."""
    source = layer(seed)
    idle = source.graph.initializer.add(name="idle", data_type=1, dims=[1 << 26], data_location=1)
    idle.external_data.add(key="location", value="idle")
    folder.mkdir()
    with open(folder / "idle", "wb") as file:
        file.truncate(1 << 28)
    (folder / "model.onnx").write_bytes(source.SerializeToString())
    os.utime(folder / "model.onnx", (seed, seed))
    return folder / "model.onnx"


@providers
@pytest.mark.parametrize("change", HARMLESS)
def test_a_large_model_is_read_from_the_file_that_was_opened(tmp_path, provider, change):
    old = large(tmp_path / "old", 0)
    session = api.InferenceSession(old, provider=provider)
    HARMLESS[change](old, large(tmp_path / "new", 1))
    assert_gives(session, 0)


@providers
@pytest.mark.parametrize("change", IN_PLACE)
def test_a_large_model_that_is_overwritten_runs_on_or_names_the_file(tmp_path, provider, change):
    old = large(tmp_path / "old", 0)
    running, unused = (api.InferenceSession(old, provider=provider) for _ in range(2))
    assert_gives(running, 0)
    IN_PLACE[change](old, large(tmp_path / "new", 1))
    assert_gives(running, 0)
    assert_gives(running, 0, rows=4)
    with pytest.raises(api.Error, match=r"model\.onnx: it has been written to since it was opened"):
        unused.run(None, {"x": X})
    for session in running, unused:
        session.set_weights(values(1))
        assert_gives(session, 1)


def test_a_file_that_changes_while_an_engine_is_written_is_named(tmp_path):
    path = large(tmp_path / "old", 0)
    with pytest.raises(api.Error, match="idle: it has been written to"):
        api.compile(
            path, tmp_path / "engine", device_parts=False, progress=lambda *_: os.truncate(path.with_name("idle"), 100)
        )
    assert not (tmp_path / "engine").exists()


def test_large_tensors_are_read_in_every_encoding(tmp_path):
    w = values(0)["w"]
    typed = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, w.shape, w.ravel())
    source = layer(0)
    del source.graph.initializer[0]
    second_piece = onnx.ModelProto(graph=onnx.GraphProto(initializer=[typed])).SerializeToString()
    with_floats, with_constant = onnx.ModelProto(), onnx.ModelProto()
    with_floats.CopyFrom(source)
    with_floats.graph.initializer.append(typed)
    with_constant.CopyFrom(source)
    with_constant.graph.node.insert(0, node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(w)))
    pieces = source.SerializeToString() + second_piece
    for contents in with_floats.SerializeToString(), with_constant.SerializeToString(), pieces:
        (tmp_path / "model.onnx").write_bytes(contents)
        api.compile(tmp_path / "model.onnx", tmp_path / "engine", device_parts=False)
        assert_gives(api.InferenceSession(tmp_path / "engine", provider="cpu"), 0)
        (tmp_path / "model.onnx").write_bytes(contents[: len(contents) // 2])
        with pytest.raises(api.InvalidModel, match="truncated"):
            api.InferenceSession(tmp_path / "model.onnx")


def test_a_model_may_have_more_files_than_a_process_has_descriptors(tmp_path):
    names = [f"w{number}" for number in range(400)]
    nodes = [node("Gather", [name, "i"], [name + "e"]) for name in names]
    nodes.append(node("Sum", [name + "e" for name in names], ["y"]))
    source = make_model(nodes, [port("i", np.array(0))], [port("y", np.float32(0))])
    for name in names:
        tensor = source.graph.initializer.add(name=name, data_type=1, dims=[70000], data_location=1)
        tensor.external_data.add(key="location", value=name)
        with open(tmp_path / name, "wb") as file:
            file.seek(4 * 69999)
            file.write(np.float32(1).tobytes())
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    script = (
        "import resource, sys, numpy, tercel; resource.setrlimit(resource.RLIMIT_NOFILE, (320, 320));"
        "print(tercel.InferenceSession(sys.argv[1], provider='cpu').run(None, {'i': numpy.array(-1)})[0])"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    assert succeeded(run(sys.executable, "-c", script, tmp_path / "model.onnx", env=environment)).strip() == "400.0"


def test_opening_beside_a_writer_gives_one_model_or_an_error(tmp_path):
    path, done = tmp_path / "model.onnx", threading.Event()
    versions = [layer(seed).SerializeToString() for seed in (0, 1)]
    results = [X @ values(seed)["w"] + values(seed)["b"] for seed in (0, 1)]

    def save_in_turn():
        while not done.wait(0.002):
            versions.reverse()
            path.write_bytes(versions[0])

    writer = threading.Thread(target=save_in_turn)
    writer.start()
    try:
        for _ in range(200):
            with contextlib.suppress(api.Error):
                got = api.InferenceSession(path, provider="cpu", threads=1).run(None, {"x": X})[0]
                assert any(np.allclose(got, want, atol=1e-3) for want in results)
    finally:
        done.set()
        writer.join()


def test_damage_around_unread_data_gives_errors_only(tmp_path):
    """The reader would die of a signal if it touched data that has not been read."""
    source = layer(0)
    source.graph.node.insert(0, node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(values(1)["w"])))
    data, path = source.SerializeToString(), tmp_path / "model.onnx"
    starts = [data.index(values(seed)["w"].tobytes()) for seed in (0, 1)]
    path.write_bytes(data)
    refusals = 0
    with open(path, "r+b", buffering=0) as file:
        for at in {at for start in starts for at in range(max(start - 64, 0), start)}:
            for byte in data[at] ^ 1, data[at] ^ 8, data[at] ^ 0x70, data[at]:
                os.pwrite(file.fileno(), bytes([byte]), at)
                try:
                    api.InferenceSession(path, provider="cpu", threads=1)
                except api.Error:
                    refusals += 1
    assert 100 < refusals < 400
