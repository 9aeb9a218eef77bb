"""Engines: their format, their portability, their device parts and their faults."""

import math
import os
import pty
import shutil
import signal
import subprocess
import time

import numpy as np
import onnx
import pytest

import tercel as api
from tests.support import engines
from tests.support.engines import (
    STAND_IN,
    expected,
    flipped,
    layers,
    limit_file_size,
    loading,
    on_stand_in,
    rows,
    sealed,
    sections,
    weights,
)
from tests.support.harness import (
    BUILD,
    INAPPLICABLE,
    ROOT,
    Case,
    assert_refused,
    make_model,
    node,
    on_backend,
    port,
    run,
    save,
    succeeded,
    tercel,
)

needs_stand_in = pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")
TRUST = "--option=device_parts=on"
KEPT = sorted((ROOT / "tests/data/engines").glob("format-*"))


def compiled(model, *flags):
    engine = model.with_suffix(".tercel")
    succeeded(tercel("compile", model, "-o", engine, "--provider=cpu", *flags))
    return engine


def result(model, x=None, **options):
    return api.InferenceSession(model, providers=["cpu"], **options).run(None, {"x": rows() if x is None else x})[0]


@pytest.fixture
def model(tmp_path):
    return layers().write(tmp_path) / "model.onnx"


@pytest.fixture
def hopper_engine(model):
    engine = model.with_name("hopper.tercel")
    succeeded(on_stand_in("compile", model, "-o", engine, "--shape=n=3", "--precision=fp16"))
    model.unlink()
    return engine


@pytest.mark.parametrize("backend", ["cpu", "sm_86"])
def test_an_engine_of_each_format_still_runs(backend):
    assert len(KEPT) == 1
    assert "1 passed, 0 failed" in succeeded(on_backend(backend, "test", *KEPT, "--relative-l2=3e-3"))


def unchecked(engine, change):
    """The engine as the first release wrote it: without the mark of the check, and with this change to its model."""
    data, table = engine.read_bytes(), []
    end = engines.HEADER.unpack_from(data)[3]
    for kind, stored, key, offset, size, checksum in sections(data):
        if kind == engines.GRAPH:
            source = onnx.load_from_string(data[offset : offset + size])
            change(source)
            graph = source.SerializeToString()
            offset, size, checksum = end, len(graph), engines.checksum(graph)
        if key.rstrip(b"\0") != b"checked":
            table.append((kind, stored, key, offset, size, checksum))
    header = engines.HEADER.pack(data[:8], 1, 0, end + len(graph), 0, 0)
    engine.write_bytes(sealed(header + data[len(header) : end] + graph, table=table))
    return engine


def make_odd(source):
    source.opset_import[0].version = 6
    source.graph.node[2].attribute.append(onnx.helper.make_attribute("exported_by", "hand"))
    source.graph.node[-1].output[0] = "e"
    source.graph.node.append(node("Trilu", ["e"], ["f"]))
    source.graph.node.append(node("Gelu", ["f"], ["y"], domain="com.microsoft"))
    del source.opset_import[1:]


def test_an_unchecked_engine_may_hold_what_no_schema_defines(model):
    engine = unchecked(compiled(model), make_odd)
    upper = np.triu(expected(weights(), rows()))
    wanted = upper * (1 + np.vectorize(math.erf)(upper / math.sqrt(2))) / 2
    np.testing.assert_allclose(result(engine), wanted, atol=1e-5)
    np.testing.assert_allclose(result(compiled(engine.rename(engine.with_suffix(".first")))), wanted, atol=1e-5)
    source = onnx.load(model)
    make_odd(source)
    with pytest.raises(api.Unsupported, match="2 nodes"):
        result(source.SerializeToString())


def test_an_unchecked_engine_may_hold_idle_nodes_and_settings(model):
    def change(source):
        source.graph.node[2].CopyFrom(node("Clip", ["b", "zero"], ["c"], min=0.0))
        source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0), "zero"))
        source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([[[1]]]), "dot"))
        source.graph.node.extend([node("MaxPool", ["dot"], ["p"], kernel_shape=[2]), node("Relu", ["p"], ["q"])])

    np.testing.assert_array_equal(result(unchecked(compiled(model), change)), result(model))


def test_an_unchecked_engine_is_refused_for_what_would_change_its_results(model):
    wrong = node("GroupQueryAttention", ["x"], ["y"], domain="com.microsoft", k_quant_type="PER_TOKEN")
    with pytest.raises(api.Unsupported, match="k_quant_type"):
        result(unchecked(compiled(model), lambda source: source.graph.node[-1].CopyFrom(wrong)))


def test_an_unchecked_weightless_engine_needs_only_the_weights_that_it_lacks(model):
    large = {name: array for name, array in weights().items() if array.nbytes >= 256}
    donor = save(make_model([], [], [], large), model.with_name("large.onnx"))
    engine = unchecked(compiled(model, "--weightless"), lambda old: None)
    np.testing.assert_array_equal(result(engine, weights=str(donor)), result(model))


def test_the_file_is_as_the_manual_says(model):
    assert engines.xxh64(b"") == 0xEF46DB3751D8E999
    data = compiled(model, "--precision=fp16", "--shape=n=3").read_bytes()
    assert data == sealed(data) and data.startswith(b"\x89TERCEL\n")
    found = {}
    for kind, stored, key, offset, size, checksum in sections(data):
        assert offset % 256 == 0 and checksum == engines.checksum(data[offset : offset + size])
        found[kind, key.rstrip(b"\0").decode()] = stored, data[offset : offset + size]
    assert found[engines.OPTION, "precision"] == (0, b"fp16") and found[engines.OPTION, "shapes"] == (0, b"x:3x32")
    graph = onnx.load_from_string(found[engines.GRAPH, ""][1]).graph
    assert graph.node == onnx.load(model).graph.node
    first, bias = (found[engines.TENSOR, tensor.external_data[0].value] for tensor in graph.initializer[:2])
    assert first == (onnx.TensorProto.FLOAT16, weights()["first"].astype(np.float16).tobytes())
    assert bias == (0, weights()["bias"].tobytes())


def test_an_engine_gives_the_models_own_bits_and_compiles_to_itself(model):
    engine = compiled(model, "--shape=n=3")
    data = engine.read_bytes()
    assert np.array_equal(result(engine), result(model, shapes="x:3x32"))
    assert np.array_equal(result(data), result(engine))
    assert compiled(engine.rename(engine.with_suffix(".first"))).read_bytes() == data


def test_shapes_are_hints(model):
    engine = compiled(model, "--shape=n=3")
    np.testing.assert_allclose(result(engine, rows(7)), expected(weights(), rows(7)), atol=1e-5)
    done = tercel("bench", engine, "--runs=1", "--warmup=0", "--provider=cpu")
    assert succeeded(done) and "taken as 1" not in done.stderr


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_half_precision_halves_the_weights(model, precision):
    whole = compiled(model).stat().st_size
    engine = compiled(model, f"--precision={precision}")
    assert engine.stat().st_size < 0.7 * whole
    np.testing.assert_allclose(result(engine), expected(weights(), rows()), atol=1e-2)


def test_weights_beyond_float16_stay_whole(tmp_path):
    table, x = np.full((64, 32), 1e6, np.float32), np.array([1, 2])
    case = Case([node("Gather", ["table", "x"], ["y"])], {"x": x}, {"y": table[x]}, {"table": table})
    assert np.array_equal(result(compiled(case.write(tmp_path) / "model.onnx", "--precision=fp16"), x), table[x])


def test_external_data_in_subgraphs_and_constants_moves_into_the_engine(tmp_path):
    x, parts = rows(), [rows() * factor for factor in (2, 3, 4)]
    constant = node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(parts[0], "c"))
    branches = {
        name: make_model([node("Add", ["x", "w"], ["o"])], [], [port("o", x)], {"w": part}).graph
        for name, part in zip(("then_branch", "else_branch"), parts[1:], strict=True)
    }
    nodes = [constant, node("If", ["flag"], ["t"], **branches), node("Add", ["t", "c"], ["y"])]
    source = make_model(nodes, [port("x", x)], [port("y", x)], {"flag": False})
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 64, "convert_attribute": True}
    engine = compiled(save(source, tmp_path / "model.onnx", **external))
    (tmp_path / "data").unlink()
    assert np.array_equal(result(engine), x + parts[2] + parts[0])


def test_every_change_to_the_portable_part_is_called_damage(model):
    data = compiled(model).read_bytes()
    table = engines.HEADER.unpack_from(data)[3]
    contents = [offset + size // 2 for *_, offset, size, _ in sections(data) if size]
    for at in [*range(engines.HEADER.size), *contents, *range(table, len(data), 7)]:
        with pytest.raises(api.InvalidModel, match="the engine is damaged"):
            result(flipped(data, at))


def test_every_cut_is_called_truncation(model):
    data = compiled(model).read_bytes()
    for size in [*range(1, 48), *range(48, len(data), 501), len(data) - 1]:
        with pytest.raises(api.InvalidModel, match=f"the engine is truncated: it has {size} bytes"):
            result(data[:size])


def test_a_newer_format_is_named(model):
    engine = compiled(model)
    engine.write_bytes(sealed(engine.read_bytes(), version=2))
    assert_refused(tercel("inspect", engine), engine.name, "newer", "format 2")


def test_a_table_that_lies_is_refused_and_unknown_sections_are_passed_over(model):
    data = compiled(model).read_bytes()
    table = sections(data)
    assert np.array_equal(result(sealed(data, table=[*table, (999, 0, b"", 0, 8, 0)])), result(data))
    faults = {
        "outside": [*table, (999, 0, b"", 256, 2**64 - 1, 0)],
        "no graph": [section for section in table if section[0] != engines.GRAPH],
        "lacks the data": [section for section in table if section[0] != engines.TENSOR],
        "bytes of data": [(kind, 10, *rest) for kind, _, *rest in table],
    }
    for words, wrong in faults.items():
        with pytest.raises(api.InvalidModel, match=words):
            result(sealed(data, table=wrong))


def test_a_failed_or_cancelled_write_leaves_the_old_engine_alone(model):
    engine = compiled(model)
    before = {path: path.stat().st_mtime_ns for path in model.parent.iterdir()}
    done = tercel("compile", model, "-o", engine, "--portable", preexec_fn=lambda: limit_file_size(4096))
    assert_refused(done, "cannot write", engine.name)
    with pytest.raises(api.Cancelled):
        api.compile(model, engine, provider="cpu", progress=lambda stage, done, total: stage == "writing" and done > 0)
    assert {path: path.stat().st_mtime_ns for path in model.parent.iterdir()} == before
    assert_refused(tercel("compile", model, "-o", model.parent / "absent/x", "--portable"), "cannot write")
    assert_refused(tercel("compile", model), "-o FILE")


def test_opening_reports_progress_and_can_be_cancelled(model):
    heard = []
    result(model, shapes="x:3x32", progress=lambda *report: heard.append(report))
    assert list(dict.fromkeys(stage for stage, _, _ in heard)) == ["planning", "generating", "weights"]
    assert ("weights", 0, heard[-1][2]) in heard and heard[-1][1] == heard[-1][2] > 0
    with pytest.raises(ZeroDivisionError):
        result(model, shapes="x:3x32", progress=lambda *_: 1 / 0)


def test_a_terminal_gets_a_bar(model):
    """The command is held up by stopping it, since the bar waits for work that is slow."""
    table = np.ones((4096, 4096), np.float32)
    save(make_model([node("MatMul", ["x", "w"], ["y"])], [port("x", table)], [port("y", table)], {"w": table}), model)
    ours, theirs = pty.openpty()
    words = [BUILD / "tercel", "compile", model, "-o", model.with_name("slow"), "--portable", "--precision=fp16"]
    process = subprocess.Popen(words, stderr=theirs, stdout=subprocess.DEVNULL)
    while not list(model.parent.glob("slow*")):
        assert process.poll() is None
    process.send_signal(signal.SIGSTOP)
    time.sleep(0.4)
    process.send_signal(signal.SIGCONT)
    assert process.wait(60) == 0
    os.close(theirs)
    shown = os.read(ours, 4096)
    os.close(ours)
    assert shown.startswith(b"\rwriting    [") and b"%" in shown


@needs_stand_in
def test_device_parts_are_used_where_they_fit(hopper_engine):
    report = loading(hopper_engine, TRUST)
    for kind in ("kernels", "packed_weights"):
        assert report[kind]["from_engine"] > 0 and report[kind]["made"] == 0
    assert "device parts fit this machine" in succeeded(on_stand_in("inspect", hopper_engine, TRUST))
    assert "do not all fit" in succeeded(tercel("inspect", hopper_engine, "--provider=cpu"))
    foreign = loading(hopper_engine, TRUST, "--target=sm_86")["kernels"]
    assert foreign["from_engine"] == 0 and foreign["made"] > 0


@needs_stand_in
def test_device_parts_are_used_only_if_the_users_cache_vouches_for_them(model):
    engine, own, other = model.with_name("own.tercel"), f"--cache={model.parent}/own", f"--cache={model.parent}/other"
    succeeded(on_stand_in("compile", model, "-o", engine, "--shape=n=3", "--precision=fp16", own))
    for flags in [own], [], [other], [own, "--option=device_parts=off"]:
        report = loading(engine, *flags)
        for kind in ("kernels", "packed_weights"):
            assert (report[kind]["from_engine"] > 0) == (flags == [own])
            assert flags != [own] or report[kind]["made"] == 0


@needs_stand_in
def test_a_forged_kernel_is_neither_loaded_nor_handed_on(model):
    engine, again, cache = model.with_name("own.tercel"), model.with_name("again.tercel"), f"--cache={model.parent}/own"
    succeeded(on_stand_in("compile", model, "-o", engine, "--shape=n=3", cache))
    data, table, count = engine.read_bytes(), [], 0
    for kind, stored, key, offset, size, checksum in sections(data):
        if kind == engines.KERNEL:
            data = data[: offset + size - 8] + b"forgery\0" + data[offset + size :]
            count += 1
        right = engines.checksum(data[offset : offset + size]) if kind == engines.KERNEL else checksum
        table.append((kind, stored, key, offset, size, right))
    engine.write_bytes(sealed(data, table=table))
    assert loading(engine, cache)["kernels"] == {"from_engine": 0, "from_cache": count, "made": 0}
    succeeded(on_stand_in("compile", engine, "-o", again, TRUST))
    assert b"forgery" not in again.read_bytes()


@needs_stand_in
@pytest.mark.parametrize("backend", ["cpu", "sm_75", "sm_86", "sm_90"])
def test_an_engine_with_hopper_parts_runs_anywhere(hopper_engine, backend):
    assert "1 passed" in succeeded(on_backend(backend, "test", hopper_engine.parent, "--relative-l2=3e-3"))


@needs_stand_in
@pytest.mark.parametrize(("kind", "name"), [(engines.KERNEL, "kernels"), (engines.PACKED_WEIGHT, "packed_weights")])
def test_a_damaged_device_part_is_rebuilt(hopper_engine, kind, name):
    data = hopper_engine.read_bytes()
    offset = next(section[3] for section in sections(data) if section[0] == kind)
    hopper_engine.write_bytes(flipped(data, offset + 5))
    assert loading(hopper_engine, TRUST)[name]["made"] == 1
    assert "1 passed" in succeeded(on_backend("sm_90", "test", hopper_engine.parent, "--relative-l2=3e-3"))


@needs_stand_in
def test_packed_weights_serve_no_other_weights(hopper_engine, tmp_path):
    other = layers(seed=1).write(tmp_path / "other")
    assert loading(hopper_engine, TRUST, "--weights", other / "model.onnx")["packed_weights"]["from_engine"] == 0
    shutil.move(other / "model.onnx", tmp_path / "donor")
    shutil.copy(hopper_engine, other)
    assert "1 passed" in succeeded(
        on_backend("sm_90", "test", other, "--weights", tmp_path / "donor", "--relative-l2=3e-3")
    )


@needs_stand_in
def test_a_weightless_engine_keeps_its_kernels(model):
    engine = model.with_name("bare.tercel")
    succeeded(on_stand_in("compile", model, "-o", engine, "--shape=n=3", "--weightless"))
    assert not {engines.TENSOR, engines.PACKED_WEIGHT} & {section[0] for section in sections(engine.read_bytes())}
    kernels = loading(engine, TRUST, "--weights", model)["kernels"]
    assert kernels["from_engine"] > 0 and kernels["made"] == 0


@needs_stand_in
@pytest.mark.parametrize(
    ("target", "fault", "mark"),
    [
        ("sm_90", "NONE", b"=sm_90a\n"),
        ("sm_86", "NONE", b"=sm_90\n"),
        ("sm_90", "FAILS", b""),
        ("sm_90", "IS_STALE", b""),
    ],
)
def test_binaries_come_from_the_ptx_library_or_else_the_linker(model, target, fault, mark):
    engine = model.with_name("kept.tercel")
    env = {"LD_LIBRARY_PATH": f"{STAND_IN}:{STAND_IN}/assembler", "TERCEL_CUDA_ASSEMBLER": "on"}
    env[f"FAKE_ASSEMBLER_{fault}"] = "1"
    succeeded(on_stand_in("compile", model, "-o", engine, "--shape=n=3", f"--target={target}", env=env))
    kernels = loading(engine, TRUST, f"--target={target}")["kernels"]
    assert kernels["made"] == 0
    assert engine.read_bytes().count(b"// --gpu-name" + mark) == (kernels["from_engine"] if mark else 0)


@needs_stand_in
def test_segments_behind_a_host_step_have_parts_too(model):
    case = layers()
    case.nodes[2:3] = [
        node("SequenceConstruct", ["b", "b"], ["pair"]),
        node("SequenceErase", ["pair"], ["list"]),
        node("ConcatFromSequence", ["list"], ["joined"], axis=0),
        node("Relu", ["joined"], ["c"]),
    ]
    save(case.model(), model)
    engine = model.with_suffix(".tercel")
    succeeded(on_stand_in("compile", model, "-o", engine, "--shape=n=3", "--precision=fp16"))
    report = loading(engine, TRUST)
    assert report["kernels"]["made"] == 0 and report["packed_weights"] == {"from_engine": 2, "from_cache": 0, "made": 0}


def test_the_stripped_library_is_small(tmp_path):
    if "-fsanitize" in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip(f"{INAPPLICABLE}: sanitisers multiply the size")
    succeeded(run("strip", "-o", tmp_path / "library", BUILD / "libtercel.so"))
    assert (tmp_path / "library").stat().st_size <= 3_000_000
