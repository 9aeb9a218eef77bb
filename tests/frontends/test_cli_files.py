"""Tensor files as people really have them."""

import io
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.support.harness import (
    BUILD,
    ROOT,
    Case,
    assert_refused,
    identity,
    node,
    run,
    save,
    succeeded,
    tercel,
    tercel_json,
)

DATA = np.random.default_rng(0).integers(0, 100, (3, 4, 5)).astype(np.float32)


def echo(folder, array, *inputs):
    """Runs a model that returns its input, which is declared like `array`."""
    model = save(identity(array).model(), folder / "model.onnx")
    return tercel("run", model, *(f"--input={flag}" for flag in inputs), "--output-dir", folder / "new/out")


def assert_echoes(folder, array, *inputs):
    succeeded(echo(folder, array, *inputs))
    np.testing.assert_array_equal(np.load(folder / "new/out/y.npy"), array, strict=True)


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize(("byte_order", "order", "version"), [("<", "C", 1), (">", "F", 2), (">", "C", 3)])
def test_npy(dtype, byte_order, order, version, tmp_path):
    (tmp_path / "x.npy").write_bytes(npy_bytes(DATA.astype(byte_order + dtype, order), (version, 0)))
    assert_echoes(tmp_path, DATA.astype(dtype), f"x={tmp_path}/x.npy")


@pytest.mark.parametrize("shape", [(), (1,), (2, 0, 3)])
def test_scalars_and_empty_arrays(shape, tmp_path):
    np.save(tmp_path / "x.npy", np.full(shape, 7, np.float32))
    assert_echoes(tmp_path, np.full(shape, 7, np.float32), tmp_path / "x.npy")


def test_float64_serves_for_float32(tmp_path):
    np.save(tmp_path / "x.npy", DATA.astype(np.float64) / 7)
    assert_echoes(tmp_path, (DATA.astype(np.float64) / 7).astype(np.float32), tmp_path / "x.npy")


def test_bfloat16_travels_as_float32(tmp_path):
    data = np.float32([0, 1.00390625, 1.01171875, -255.9, 1e-39, 3.4e38, -np.inf, np.nan])
    np.save(tmp_path / "x.npy", data)
    succeeded(echo(tmp_path, data.astype(ml_dtypes.bfloat16), tmp_path / "x.npy"))
    np.testing.assert_array_equal(np.load(tmp_path / "new/out/y.npy"), data.astype(ml_dtypes.bfloat16).astype("f4"))


def test_protobuf(tmp_path):
    onnx.save_tensor(onnx.numpy_helper.from_array(DATA), tmp_path / "x.pb")
    assert_echoes(tmp_path, DATA, f"x={tmp_path}/x.pb")


@pytest.mark.parametrize("level", [None, 0, 1, 9])
@pytest.mark.parametrize("size", [2, 200_000])
def test_npz(level, size, tmp_path):
    data = np.random.default_rng(1).integers(0, 50, size).repeat(np.arange(size) % 97 // 90 * 40 + 1).astype(np.int16)
    method = zipfile.ZIP_STORED if level is None else zipfile.ZIP_DEFLATED
    with zipfile.ZipFile(tmp_path / "x.npz", "w", method, compresslevel=level) as archive:
        archive.writestr("x.npy", npy_bytes(data))
    assert_echoes(tmp_path, data, tmp_path / "x.npz")


def test_npz_by_name_and_with_64_bit_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    np.savez_compressed(tmp_path / "both.npz", other=DATA + 1, x=DATA)
    assert_echoes(tmp_path, DATA, f"x={tmp_path}/both.npz")
    assert_refused(echo(tmp_path, DATA, tmp_path / "both.npz"), "other")
    np.savez(tmp_path / "unnamed.npz", DATA)
    assert_echoes(tmp_path, DATA, f"x={tmp_path}/unnamed.npz")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (npy_bytes(DATA)[:-1], "truncated"),
        (npy_bytes(DATA)[:40], "truncated"),
        (npy_bytes(DATA).replace(b"(3, 4, 5), }" + b" " * 20, b"(4611686018427387904, 4, 5), }  "), "truncated"),
        (npy_bytes(DATA).replace(b"(3,", b"(-3"), "shape"),
        (npy_bytes(np.array([{}])), "'|O' is not supported"),
        (b"1,2,3\n", "not a .npy file"),
    ],
    ids=["short data", "short header", "huge shape", "negative shape", "objects", "text"],
)
def test_damaged_npy(contents, message, tmp_path):
    (tmp_path / "x.npy").write_bytes(contents)
    assert_refused(echo(tmp_path, DATA, tmp_path / "x.npy"), "x.npy", message)


def test_damaged_npz_never_gives_other_data(tmp_path):
    np.savez_compressed(tmp_path / "whole.npz", x=DATA)
    whole = (tmp_path / "whole.npz").read_bytes()
    for at in range(0, len(whole), 3):
        for contents in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x95]) + whole[at + 1 :]):
            (tmp_path / "x.npz").write_bytes(contents)
            done = echo(tmp_path, DATA, tmp_path / "x.npz")
            if done.returncode:
                assert_refused(done)
            else:
                np.testing.assert_array_equal(np.load(tmp_path / "new/out/y.npy"), DATA)


@pytest.mark.parametrize("text", ["a:3x4x5,b:1", "a:3,4,5,b:1", " a: 3 x 4 x 5, b: 1\r\n", "a:3, 4, 5, b:1"])
def test_options_as_people_type_them(text, tmp_path):
    inputs, shapes = {"a": DATA, "b": DATA[0, 0, :1]}, {"a": ["i", "j", "k"], "b": ["n"]}
    model = save(Case([node("Add", inputs, ["y"])], inputs, {"y": DATA}, shapes=shapes).model(), tmp_path / "m.onnx")
    np.savez(tmp_path / "good.npz", **inputs)
    np.savez(tmp_path / "bad.npz", **inputs | {"a": DATA[:, :, :1]})
    flags = [f"--option={option}" for option in (f"shapes={text}", "memory_limit=2 GiB", "replay=True", "fuse=0")]
    succeeded(tercel("run", model, *flags, "--provider=Cpu\r", "--input", tmp_path / "good.npz"))
    assert_refused(tercel("run", model, *flags, "--input", tmp_path / "bad.npz"), "size 5 on axis 2")


def test_names_never_steer_paths(tmp_path):
    folder, name = tmp_path / "é a=b", "in/put:0=x"
    outputs = ["../up", "/root", "a/b", "a:b", "A_B", "..", "NUL", "x" * 300]
    case = Case([node("Neg", [name], [output]) for output in outputs], {name: DATA}, dict.fromkeys(outputs, -DATA))
    model = save(case.model(), folder / "mödel.onnx")
    np.save(folder / "x=1.npy", DATA)
    succeeded(tercel("run", model, "--input", f"{name}={folder}/x=1.npy", "--output-dir", folder / "out"))
    written = [path for path in tmp_path.rglob("*.npy") if path.name != "x=1.npy"]
    assert {path.parent for path in written} == {folder / "out"}
    assert len({path.name.lower() for path in written}) == len(outputs)
    for path in written:
        np.testing.assert_array_equal(np.load(path), -DATA)


@pytest.mark.parametrize("dtype", ["<U9", ">U9", "S20"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_text_arrays(dtype, order, tmp_path):
    text = np.array([["", "a\0b", "größe"], ["模型", "🦅 x", "cat"]])
    utf8 = np.char.encode(text)
    np.save(tmp_path / "x.npy", (utf8 if dtype == "S20" else text).astype(dtype, order))
    succeeded(echo(tmp_path, text.astype(object), tmp_path / "x.npy"))
    np.testing.assert_array_equal(np.load(tmp_path / "new/out/y.npy"), utf8)


def test_only_the_named_array_is_read(tmp_path):
    np.savez(tmp_path / "x.npz", notes=np.array([{}]), x=DATA, when=np.datetime64("2020-01-01"))
    with zipfile.ZipFile(tmp_path / "x.npz", "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("README", "no array")
    assert_echoes(tmp_path, DATA, f"x={tmp_path}/x.npz")
    assert_refused(echo(tmp_path, DATA, f"z={tmp_path}/x.npz"), "no array named 'z'", "'notes' 'x' 'when'")


def test_a_zipped_folder_of_one_array(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        for name, contents in {"in/": b"", "in/a.npy": npy_bytes(DATA), "__MACOSX/in/._a.npy": b"\0"}.items():
            archive.writestr(name, contents)
    assert_echoes(tmp_path, DATA, f"x={tmp_path}/x.zip")


def test_tolerances_as_people_save_them(tmp_path):
    case = Case([node("Identity", ["x"], ["y"])], {"x": DATA}, {"y": DATA + 0.25}).write(tmp_path)
    (case / "data.json").write_text('{"atol": 0.5}\r\n', "utf-8-sig")
    succeeded(tercel("test", case))
    for text, encoding, cause in (('{"atol": "0.5"}', "utf-8", "atol must be"), ('{"atol": 0.5}', "utf-16", "UTF-16")):
        (case / "data.json").write_text(text, encoding)
        assert cause in tercel("test", case).stdout


@pytest.mark.parametrize("ranges", ["x = 2..3 x 4 x 5\r", "x=(2 .. 3, 4, 5)"])
def test_flags_as_people_type_them(ranges, tmp_path):
    model = save(identity(DATA, shape=["n", 4, 5]).model(), tmp_path / "m.onnx")
    flags = ["--runs= 3 \r", "--warmup=0", "--option=threads = 2", "--random", ranges]
    assert tercel_json("bench", model, *flags)["runs"] == 3


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "bfloat16"])
def test_every_code_of_a_narrow_float_is_written_as_its_value(tmp_path, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    model = save(identity(codes).model(), tmp_path / "model.onnx")
    onnx.save_tensor(onnx.numpy_helper.from_array(codes), tmp_path / "x.pb")
    succeeded(tercel("run", model, "--provider=cpu", "--input", tmp_path / "x.pb", "--output-dir", tmp_path / "out"))
    (written,) = (tmp_path / "out").iterdir()
    np.testing.assert_array_equal(np.load(written), codes.astype(np.float32))


def test_json_escapes_become_utf8(tmp_path):
    main = "int main(int n, char **words) { Json j; if (json_parse(words[1], &j)) return 1; fputs(j.text, stdout); }"
    (tmp_path / "main.c").write_text(f'#include "formats/json.h"\n{main}')
    sources = [tmp_path / "main.c", *(ROOT / name for name in ("cli/formats/json.c", "cli/support.c", "cli/system.c"))]
    libraries = [BUILD / "util/libtercel_util.a", BUILD / "libtercel.so", f"-Wl,-rpath,{BUILD}", "-pthread", "-ldl"]
    folders = [f"-I{ROOT / name}" for name in ("cli", "include", "util")]
    succeeded(run("cc", *folders, *sources, *libraries, "-o", tmp_path / "parse"))
    escapes = r'"\u00e9\u20AC\ud83e\udd85 \ud83e\u0041 \udd85 \ud83e"'
    assert (
        succeeded(run(tmp_path / "parse", escapes, encoding="utf-8")) == "\u00e9\u20ac\U0001f985 \ufffdA \ufffd \ufffd"
    )
    for broken in (r'"\u12"', r'"\ud83e\u12"'):
        assert run(tmp_path / "parse", broken).returncode == 1
