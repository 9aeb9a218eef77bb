"""Real models in Chromium, from the packed npm package, against ONNX Runtime."""

import pytest

from tests.support import sam_decoder
from tests.support.harness import save, slow
from tests.support.real_models import make_case
from tests.support.small_models import NETWORKS, write_network
from tests.support.web_harness import read_data_sets, run_cases
from zoo.export import Unavailable
from zoo.models import MODELS, make_inputs
from zoo.reference import ERROR_BOUNDS, Reference, error_bound, relative_l2, write_data_sets

PLACES = ("wasm", "webgpu")
SAM = MODELS["sam_decoder"]


@pytest.fixture(scope="module")
def written_sam(tmp_path_factory):
    try:
        path = save(sam_decoder.make(SAM.inputs), tmp_path_factory.mktemp("sam") / "model.onnx")
    except Unavailable as cause:
        pytest.skip(str(cause))
    write_data_sets(SAM, path)
    return path.parent


def assert_agrees(call, site, case, place, bound, **options):
    (result,) = run_cases(call, site, [case], place, options)
    assert not isinstance(result, str), result
    for outputs, expected in zip(result, read_data_sets(case, "output"), strict=True):
        for got, wanted in zip(outputs, expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert relative_l2(got, wanted) <= bound


@pytest.mark.parametrize("name", ["minilm", slow("sam_decoder")])
@pytest.mark.parametrize("place", PLACES)
def test_agrees_with_onnxruntime(call, site, place, name):
    assert_agrees(call, site, make_case(name), place, error_bound(MODELS[name], "fp32"))


@pytest.mark.parametrize("place", ["threads"])
def test_on_two_threads(call, site, place):
    assert_agrees(call, site, make_case("minilm"), "wasm", error_bound(MODELS["minilm"], "fp32"), intraOpNumThreads=2)


@pytest.mark.parametrize("place", PLACES)
def test_sam_decoder(call, site, place, written_sam):
    assert_agrees(call, site, written_sam, place, error_bound(SAM, "fp32"))


@pytest.mark.parametrize("name", [slow(name, when=name != "inverted_bottleneck") for name in NETWORKS])
@pytest.mark.parametrize("place", ["webgpu"])
def test_kernels_for_a_large_gpu_in_fp16(call, site, place, name, tmp_path):
    extra = {"tercel": {"precision": "fp16", "limits": "units=64"}}
    assert_agrees(call, site, write_network(name, tmp_path), place, ERROR_BOUNDS["fp16"], extra=extra)


@pytest.mark.full
def test_written_sam_decoder_is_the_exported_one(written_sam):
    inputs = make_inputs(SAM.inputs, {}, 1)
    written, exported = (Reference(case / "model.onnx").run(inputs) for case in (written_sam, make_case(SAM.name)))
    for name in SAM.outputs:
        assert written[name].shape == exported[name].shape
        assert relative_l2(written[name], exported[name]) <= error_bound(SAM, "fp32")
