"""Under ASan and UBSan: a short seeded pass of each fuzz target, what fuzzing has found, and the guards' unit tests."""

import shutil

import pytest

from tests.fuzz import fuzzing
from tests.support.harness import ROOT, build_once, require, run, succeeded

UNIT_TESTS = ["test_session_guards", "test_session_interface"]
MUTATIONS = {"onnx": 1500, "engine": 300, "cache": 300}


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    require("clang")
    probe = ["clang", "-fsanitize=fuzzer,address,undefined", "-xc", "-", "-o", tmp_path_factory.mktemp("probe") / "a"]
    if run(*probe, input="int LLVMFuzzerTestOneInput() { return 0; }").returncode:
        pytest.skip("clang lacks its sanitizers or libFuzzer")
    return build_once("sanitized", fuzzing.SETTINGS, ["fuzzers", *UNIT_TESTS])


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_target(target, sanitized, tmp_path, pytestconfig):
    """Without --full, a third of the models are seeds. ONNX has several cases for most operators."""
    seeds = fuzzing.write_seeds(target, tmp_path, 3 if target == "onnx" and not pytestconfig.getoption("--full") else 1)
    for finding in (ROOT / "tests/fuzz/found").glob(f"*.{target}"):
        shutil.copy(finding, seeds)
    runs = len(list(seeds.iterdir())) + MUTATIONS.get(target, 20000)
    done = fuzzing.fuzz(sanitized, target, tmp_path, "-seed=1", f"-runs={runs}")
    succeeded(done)
    assert "Done" in done.stderr


@pytest.mark.parametrize("name", UNIT_TESTS)
def test_unit(name, sanitized):
    assert succeeded(run(sanitized / name, env=fuzzing.ENVIRONMENT)).endswith(" 0 failed\n")
