"""A test that lacks a tool is counted in the closing line, and fails under --no-skips."""

import os
import sys

import pytest

from tests.support.harness import ROOT, run

SUITE = """
import pytest
from tests.support.harness import needs_gpu, require

def test_passes(): pass
def test_known_failure(): pytest.xfail("known")
def test_lacks_a_tool(): require("no-such-program")
@pytest.mark.skipif(True, reason="lacks a driver")
def test_lacks_a_driver(): pass
@needs_gpu(False)
def test_lacks_a_gpu(): pass
"""


@pytest.mark.parametrize(
    ("flags", "status", "line"),
    [([], 0, "1 passed, 0 failed, 4 skipped"), (["--no-skips"], 1, "1 passed, 3 failed, 1 skipped")],
)
def test_the_closing_line(flags, status, line, tmp_path):
    (tmp_path / "test_some.py").write_text(SUITE)
    (tmp_path / "test_none.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    words = ["-m", "pytest", "-p", "tests.conftest", "--continue-on-collection-errors", *flags, tmp_path]
    done = run(sys.executable, *words, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT / "python")})
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, line)
