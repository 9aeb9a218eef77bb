"""Runs the C tests that CMake has registered."""

import json

import pytest

from tests.support.harness import BUILD, INAPPLICABLE, run, succeeded

SKIPPED = 77
TESTS = json.loads(succeeded(run("ctest", "--show-only=json-v1", cwd=BUILD)))["tests"]


@pytest.mark.parametrize("test", TESTS, ids=lambda test: test["name"])
def test_unit(test):
    assert "command" in test, "it is not built: run `make test-build`"
    done = run(*test["command"], cwd=BUILD)
    if done.returncode == SKIPPED:
        has_driver = test["name"] == "test_cuda_absent"
        pytest.skip(f"{INAPPLICABLE}: it has an NVIDIA driver" if has_driver else done.stdout.strip())
    assert succeeded(done).endswith(" 0 failed\n")


def test_the_drivers_declarations_are_checked():
    """CMake leaves that test out where it finds no header."""
    if not any(test["name"] == "test_cuda_declarations" for test in TESTS):
        pytest.skip("the build found no cuda.h of CUDA 13: `make test` fetches it")
    assert (BUILD / "tests/fake_cuda/test_cuda_declarations").exists()
