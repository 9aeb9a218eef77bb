"""Runs the C tests that CMake has registered."""

import json

import pytest

from tests.support.harness import BUILD, run, succeeded

SKIPPED = 77
TESTS = json.loads(succeeded(run("ctest", "--show-only=json-v1", cwd=BUILD)))["tests"]


@pytest.mark.parametrize("test", TESTS, ids=lambda test: test["name"])
def test_unit(test):
    assert "command" in test, "it is not built: run `make test-build`"
    done = run(*test["command"], cwd=BUILD)
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout.strip())
    assert succeeded(done).endswith(" 0 failed\n")
