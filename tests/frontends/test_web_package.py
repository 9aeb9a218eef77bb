"""The packed npm package: its interface in node and in Chromium, its types, a bundler, and its size."""

import gzip
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.harness import save, write_data_set
from tests.support.one_node import Call, Weight
from tests.support.web_harness import PACKAGE, provider_at, run_cases

PLACES = ("node", "wasm", "webgpu")


def checks_in(script):
    return re.findall(r"^export async function (\w+)", (Path(__file__).parent / "web" / script).read_text(), re.M)


@pytest.fixture
def setting(site, small_models, place):
    return {"models": site.serve(small_models), "provider": provider_at(place)}


@pytest.mark.parametrize("check", checks_in("checks.js"))
@pytest.mark.parametrize("place", PLACES)
def test_interface(call, setting, check):
    call("checks.js", check, setting)


@pytest.mark.parametrize("check", checks_in("gpu_checks.js"))
@pytest.mark.parametrize("place", ["webgpu"])
def test_webgpu(call, setting, check):
    call("gpu_checks.js", check, setting)


@pytest.mark.parametrize("check", checks_in("thread_checks.js"))
@pytest.mark.parametrize("place", ["node", "threads"])
def test_threads(call, setting, check):
    call("thread_checks.js", check, setting)


@pytest.mark.parametrize("place", ["wasm"])
@pytest.mark.parametrize(("path", "count"), [("", 1), ("?isolated", 3), ("?isolated&strict", 1)])
def test_a_page_has_the_threads_that_it_allows(chromium, setting, path, count):
    assert chromium.call("helpers.js", "threadsGiven", setting, path) == count


def test_chromium_fuses_multiply_adds(chromium, site, tmp_path):
    x, w = np.float32([[-1, 1 + 2**-12]] * 8), np.float32([[1 + 2**-11] * 8, [1 + 2**-12] * 8])
    save(Call("MatMul", x, Weight(w)).model(), tmp_path / "model.onnx")
    write_data_set(tmp_path, [x], [])
    (((y,),),) = run_cases(chromium.call, site, [tmp_path], "wasm")
    np.testing.assert_array_equal(y, np.full((8, 8), 2**-24))  # a rounded product would give 0


def test_node_reads_paths(site, small_models):
    script = """import ort from 'tercel-web';
    process.chdir(process.argv[1]);
    const session = await ort.InferenceSession.create('beside.onnx', { externalData: ['beside.data'] });
    console.log((await session.run({ x: new ort.Tensor('float32', [1, 2, 3], [1, 3]) })).y.data.join());"""
    assert site.run("node", "--input-type=module", "--eval", script, small_models) == "3,5,7\n"


@pytest.mark.parametrize("place", PLACES[1:])
def test_bundled_in_a_worker(site, chromium, setting, place):
    site.run("esbuild", "worker.js", "--bundle", "--minify", "--format=esm", "--outdir=bundle")
    shutil.copy(site.folder / PACKAGE / "src/tercel.wasm", site.folder / "bundle")
    assert chromium.call("bundle/worker.js", "runInWorker", setting) == [place, [3, 5, 7]]


@pytest.mark.parametrize("library", ["es2022,dom", "esnext,webworker"])
def test_types(site, library):
    flags = ("--noEmit", "--strict", "--skipDefaultLibCheck", "--module", "nodenext", "--lib", library)
    site.run("tsc", *flags, "usage.ts")


def test_size(site):
    files = [file.read_bytes() for file in (site.folder / PACKAGE / "src").iterdir() if file.suffix in (".js", ".wasm")]
    assert 300_000 < sum(map(len, files)) <= 1_500_000
    assert sum(len(gzip.compress(file, 6)) for file in files) <= 500_000


def test_has_no_other_gpu_code(site):
    module = (site.folder / PACKAGE / "src/tercel.wasm").read_bytes()
    assert b"@workgroup_size" in module
    assert not re.findall(rb"libcuda|libvulkan|\.address_size|matmul_wgmma|SPV_", module)
