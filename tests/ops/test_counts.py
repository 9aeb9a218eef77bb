"""On a GPU, sizes that come from data stay on the device, in tensors that are padded to an upper bound."""

import shutil

import numpy as np
import onnx
import pytest

from tests.support import count_cases
from tests.support.conformance import DATA, KNOWN_FAILURES
from tests.support.count_cases import segments_compiled
from tests.support.harness import gpu_backends, on_backend, save, slow, succeeded, tercel, write_data_set
from tests.support.one_node import normal
from tests.support.random_graphs import write_case
from tests.support.text_models import parse

BACKENDS = ["sm_90", *gpu_backends()]


@pytest.mark.parametrize("backend", [*BACKENDS, slow("plain_32")])
@pytest.mark.parametrize("name", count_cases.WHOLE)
def test_one_variant_serves_every_count(backend, name, tmp_path):
    assert segments_compiled(backend, count_cases.write_selection(tmp_path, count_cases.WHOLE[name])) == (1, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", count_cases.PARTED)
def test_a_node_that_must_know_the_count_starts_a_segment(backend, name, tmp_path):
    assert segments_compiled(backend, count_cases.write_selection(tmp_path, count_cases.PARTED[name]))[0] > 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "settings",
    [(1, 1, 40, 2**63 - 1, None), (2, 3, 90, 7, 0.25, 1), (1, 2, 70, 50, -0.5, 0, 0), slow((1, 1, 2300, 9999, -2))],
    ids=str,
)
def test_suppression(backend, settings, tmp_path):
    assert segments_compiled(backend, count_cases.write_suppression(tmp_path, *settings)) == (1, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "uses",
    [
        "g = Gather<axis=1>(kept, two)  s = Squeeze(g, one)  y = Slice(s, zero, five)",
        "a = Slice(kept, zero, two)  b = Slice(kept, zero, five, zero, one)  y = Concat<axis=0>(a, b)",
        "a = Slice(kept, zero, two)  y = Concat<axis=0>(a, kept)",
        "y = Slice(kept, zero, two, one)",
        "y = Slice(kept, zero, minus)",
    ],
)
def test_suppression_stops_only_at_rows_that_nothing_reads(backend, uses, tmp_path):
    folder = count_cases.write_suppression(tmp_path, 1, 2, 70, 2**63 - 1, -1, uses=uses)
    assert segments_compiled(backend, folder) == (1, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("channels", "attributes"),
    [
        (8, {}),
        (3, {"mode": "max"}),
        (4, {"sampling_ratio": 2, "spatial_scale": 0.5, "coordinate_transformation_mode": "output_half_pixel"}),
    ],
    ids=str,
)
def test_roi_align_takes_its_samples_from_data(backend, channels, attributes, tmp_path):
    assert segments_compiled(backend, count_cases.write_roi_align(tmp_path, channels, **attributes)) == (1, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("use", ["Gather(rows, at)", "ScatterElements(x, spread, rows)"])
def test_an_index_into_the_padding_is_reported(backend, use, tmp_path):
    nodes = f"rows = Compress(x, mask)  n = Shape(rows)  spread = Expand(at, n)  [culprit] y = {use}"
    save(parse(f"g (float[4] x, bool[4] mask, int64[1] at) => (y) {{ {nodes} }}"), tmp_path / "model.onnx")
    write_data_set(tmp_path, [normal(4), np.arange(4) < 2, [2 if "Gather" in use else 4]], [normal(1)])
    done = on_backend(backend, "test", tmp_path)
    assert done.returncode == 1
    assert "culprit" in done.stdout and "an index is out of range" in done.stdout


@pytest.mark.parametrize("backend", ["cpu", *BACKENDS])
def test_scores_of_nan_rank_last(backend, tmp_path):
    succeeded(on_backend(backend, "test", count_cases.write_unranked_suppression(tmp_path)))


def assert_blames_culprit(done):
    assert done.returncode == 1 and "culprit" in done.stdout


@pytest.mark.parametrize("backend", ["cpu", *BACKENDS])
@pytest.mark.parametrize("name", count_cases.NEED_ROWS)
def test_a_node_that_needs_rows_fails_without_them(backend, name, tmp_path):
    nodes = f"{count_cases.ROWS}  {count_cases.NEED_ROWS[name]}"
    model = parse(f"g (float[N,4] x, float least) => (y) {{ {nodes} }}", 19, **count_cases.NUMBERS)
    x, least = normal(11, 4), np.asarray(0.9, np.float32)
    segments = segments_compiled(backend, count_cases.write(tmp_path, model, [{"x": x, "least": least}]))
    assert backend == "cpu" or segments == (1, 0)
    write_data_set(tmp_path, [x, np.asarray(100, np.float32)], [x], 1)
    assert_blames_culprit(on_backend(backend, "test", tmp_path))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_branch_that_is_not_taken_needs_no_rows(backend, tmp_path):
    pad = 'p = Concat<axis=0>(one, zero, one, zero)  e = Pad<mode="edge">(rows, p)  t = ReduceSum(e, zero)'
    nodes = f"{count_cases.ROWS}  n = Size(rows)  some = Less(axis, n)  y = If(some)"
    nodes += f"<then_branch=a () => (t) {{ {pad} }}, else_branch=b () => (f) {{ f = ReduceSum(x, zero) }}>"
    succeeded(on_backend(backend, "test", count_cases.write_selection(tmp_path, nodes), "--atol=1e-5"))


@pytest.mark.parametrize("backend", ["cpu", *BACKENDS])
@pytest.mark.parametrize("pick", ["Compress<axis=0>(all, mask)", "Gather(all, first)"])
def test_a_bad_index_is_reported_although_data_picks_other_rows(backend, pick, tmp_path):
    ports = "float[4,2] x, int64[2] at, bool[2] mask, int64[1] first"
    save(parse(f"g ({ports}) => (y) {{ [culprit] all = Gather(x, at)  y = {pick} }}"), tmp_path / "model.onnx")
    x = normal(4, 2)
    write_data_set(tmp_path, [x, [1, 99], [True, False], [0]], [x[1:2]])
    assert_blames_culprit(on_backend(backend, "test", tmp_path))


@pytest.mark.parametrize(("kept", "segments"), [(800, 1), (800_000, 2)], ids=["capped", "not capped"])
def test_work_on_a_capped_count_stays_in_the_segment(kept, segments, tmp_path):
    nodes = "all = Compress<axis=0>(x, mask)  rows = Slice(all, zero, kept)  t = Transpose(rows)  y = MatMul(rows, t)"
    model = parse(f"g (float[N,900] x, bool[N] mask) => (y) {{ {nodes} }}", zero=[0], kept=[kept])
    save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=normal(900, 900), mask=np.arange(900) < 3)
    done = tercel(
        "inspect",
        tmp_path / "model.onnx",
        "--input",
        tmp_path / "inputs.npz",
        "--provider=dry",
        "--target=sm_90",
        "--verbose",
    )
    succeeded(done)
    assert done.stderr.count("counts are read back") == segments - 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_much_work_is_not_done_on_padding(backend, tmp_path):
    nodes = "rows = Compress<axis=0>(x, mask)  t = Transpose(rows)  y = MatMul(rows, t)"
    feed = {"x": normal(5000, 2), "mask": np.arange(5000) < 3}
    count_cases.write(tmp_path, parse(f"g (float[N,2] x, bool[N] mask) => (y) {{ {nodes} }}"), [feed])
    assert segments_compiled(backend, tmp_path) == (2, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seeds", [range(10), slow(range(10, 150))], ids=str)
def test_random_graphs_on_sizes_from_data(backend, seeds, tmp_path):
    for seed in seeds:
        write_case(tmp_path / str(seed), seed)
        count_cases.hide_size_in_data(tmp_path / str(seed), seed)
    succeeded(on_backend(backend, "test", tmp_path, "--quiet"))


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
def test_onnx_cases_on_sizes_from_data(backend, tmp_path):
    for number, case in enumerate(sorted((DATA / "node").iterdir())):
        if f"node/{case.name}" in KNOWN_FAILURES or "expanded" in case.name:
            continue
        if sum(path.stat().st_size for path in case.glob("*/*.pb")) > 1 << 14:
            continue
        if onnx.load(case / "model.onnx").opset_import[0].version < 11:
            continue
        if not count_cases.hide_size_in_data(shutil.copytree(case, tmp_path / case.name), number):
            shutil.rmtree(tmp_path / case.name)
    succeeded(on_backend(backend, "test", tmp_path, "--quiet"))
