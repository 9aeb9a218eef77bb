"""No output replaces an input, every output is written whole, and a model's text stays text."""

import json
import os
import resource
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tercel as api
from tests.support.harness import BUILD, Case, assert_refused, node, run, save, succeeded, tercel

X = np.arange(1024, dtype=np.float32)
READ = "--input=x.npy --weights=donor/m.onnx --provider=cpu"
# Each of these writes out/y.npy.
WRITERS = {
    "compile": "compile m.onnx --weights=donor/m.onnx --provider=cpu -o out/y.npy",
    "html": f"bench m.onnx {READ} --runs=10 --warmup=0 --html out/y.npy",
    "trace": f"profile m.onnx {READ} --trace out/y.npy",
    "run": f"run m.onnx {READ} --output-dir out",
}
OUTPUT = Path("out/y.npy")
writers = pytest.mark.parametrize("words", [line.split() for line in WRITERS.values()], ids=WRITERS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, w in (("donor/m.onnx", -X), ("m.onnx", X)):
        model = Case([node("Add", ["x", "w"], ["y"])], {"x": X}, {"y": X}, {"w": w}).model()
        save(model, Path(path), save_as_external_data=True, location="w.bin")
    np.save("x.npy", X)
    OUTPUT.parent.mkdir()


def all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def is_output(contents):
    return any(mark in contents for mark in (b"NUMPY", b"traceEvents", b"</svg>", b"Add"))


@writers
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_input_is_replaced(words, link):
    for victim in ["m.onnx", "w.bin", "donor/m.onnx", "donor/w.bin"] + ["x.npy"] * (words[0] != "compile"):
        link(Path(victim).absolute(), OUTPUT)
        before = all_files()
        assert_refused(tercel(*words), OUTPUT, "would replace", victim)
        assert all_files() == before
        OUTPUT.unlink()


@pytest.mark.parametrize("engine", ["m.onnx", "./out/../m.onnx", "donor/../w.bin"])
def test_the_library_replaces_no_input(engine):
    before = all_files()
    for weights in ({}, {"weights": {"w": X}}):
        with pytest.raises(api.InvalidArgument, match="would replace"):
            api.compile("m.onnx", engine, provider="cpu", **weights)
    assert all_files() == before


def test_a_refused_run_writes_none_of_its_outputs():
    case = Case([node("Neg", ["i"], ["a"]), node("Abs", ["i"], ["x"])], {"i": X}, {"a": X, "x": X})
    save(case.model(), Path("two.onnx"))
    before = all_files()
    assert_refused(tercel("run", "two.onnx", "--input=x.npy", "--output-dir=."), "would replace")
    assert all_files() == before


@writers
def test_a_full_disk_leaves_the_old_file(words):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    OUTPUT.write_text("old")
    before = all_files()
    assert_refused(tercel(*words, preexec_fn=fill_disk), f"cannot write {OUTPUT}")
    assert all_files() == before


@writers
@pytest.mark.parametrize("mode", [0o600, 0o664, None])
def test_links_are_followed_and_permissions_kept(words, mode):
    target = Path("t" * 255)
    OUTPUT.symlink_to(".." / target)
    if mode:
        target.touch()
        target.chmod(mode)
    succeeded(tercel(*words, umask=0o027))
    assert OUTPUT.is_symlink() and is_output(target.read_bytes())
    assert stat.S_IMODE(target.stat().st_mode) == (mode or 0o640)


@writers
def test_a_named_pipe_is_written_to(words):
    os.mkfifo(OUTPUT)
    with open(os.open(OUTPUT, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        succeeded(tercel(*words))
        assert is_output(pipe.read()) and OUTPUT.is_fifo()


def test_standard_output_gets_the_engine_alone_at_its_position():
    words = [BUILD / "tercel", "compile", "m.onnx", "--portable", "-o"]
    succeeded(run(*words, "m.tercel"))
    engine = Path("m.tercel").read_bytes()
    assert subprocess.check_output([*words, "/dev/stdout"]) == engine
    Path("log").write_bytes(b"before")
    with open("log", "ab") as log:
        subprocess.run([*words, "/dev/stdout"], stdout=log, check=True)
    assert Path("log").read_bytes() == b"before" + engine


def test_the_check_takes_the_same_weights():
    assert "agrees" in succeeded(tercel("run", "m.onnx", *READ.split(), "--check"))


NAME = 'é<b>"\\\x1b[31m\r\x7f\x9b\u202e\nforged'


def assert_is_text(text):
    assert not set(text) & set("\x1b\r\x7f\x9b\u202e") and "\nforged" not in text


def raw_tercel(*words):
    done = subprocess.run([BUILD / "tercel", *words, "--provider=cpu"], capture_output=True)
    assert_is_text((done.stdout + done.stderr).decode())
    return done


def save_named(path, op="Neg"):
    x, y = f"x{NAME}", f"y{NAME}"
    nodes = [
        node(op, [x], ["a"], name=NAME),
        node("SequenceConstruct", ["a", "a"], ["pair"], name=f"host{NAME}"),
        node("SequenceErase", ["pair"], ["list"]),
        node("ConcatFromSequence", ["list"], [y], axis=0),
        node("Identity", ["text"], ["said"]),
    ]
    text = np.array([NAME], object)
    model = Case(nodes, {x: X}, {y: X, "said": text}, {"text": text}, shapes={x: [NAME]}).model()
    model.producer_name = model.graph.name = NAME
    model.metadata_props.add(key=NAME, value=NAME)
    return save(model, Path(path))


def test_names_stay_text():
    model = save_named(os.fsdecode(NAME.encode() + b"\xff.onnx"))
    bench = ["bench", model, "--runs=2", "--warmup=0"]
    for words in (
        ["inspect", model, "--code"],
        ["profile", model, "--trace=trace.json"],
        ["run", model, "--input=x.npy", "--output-dir", NAME],
        ["compile", model, "-o", f"{NAME}.tercel", f"--shape=x{NAME}=4"],
        [*bench, "--html=page.html"],
    ):
        assert raw_tercel(*words).returncode == 0
    page, trace = Path("page.html").read_bytes().decode(), Path("trace.json").read_bytes().decode()
    assert_is_text(page + trace)
    assert "<b>" not in page and NAME in json.loads(trace)["traceEvents"][1]["args"]["nodes"]
    assert json.loads(raw_tercel(*bench, "--json").stdout)["model"] == f"{NAME}\ufffd.onnx"
    assert json.loads(raw_tercel("inspect", model, "--json").stdout)["model"]["metadata"] == {NAME: NAME}


def test_names_stay_text_in_errors():
    model, unsupported = save_named(f"{NAME}/model.onnx"), save_named("unsupported.onnx", op=NAME)
    for words in (
        ["run", model],
        ["run", model, f"--input={NAME}"],
        ["run", model, "--shape=absent=1"],
        ["run", f"absent{NAME}"],
        ["run", unsupported],
        ["inspect", unsupported],
        ["test", NAME],
        ["bench", "--op=Softmax", f"--size={NAME}"],
    ):
        assert raw_tercel(*words).returncode == 1
    for path in (unsupported, f"absent{NAME}"):
        with pytest.raises(api.Error) as raised:
            api.InferenceSession(path)
        assert_is_text(str(raised.value))
