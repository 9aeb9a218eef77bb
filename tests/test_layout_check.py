"""The linter's check of include direction and folder sizes."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parent.parent / "tools" / "check_layout.py"
SOUND = {
    "src/base/arena.h": "",
    "src/runtime/value.h": '#include "base/arena.h"\n#include <tercel.h>\n',
    "cli/main.c": '#include "tercel.h"\n',
    **{f"src/onnx/ops/{number}.c": "" for number in range(31)},
    **{f"src/plan/{number}.c": "" for number in range(30)},
}


@pytest.mark.parametrize(
    ("added", "text", "complaint"),
    [
        ("src/api/api.c", '#include "runtime/value.h"\n', ""),
        ("src/base/a.c", '#include "runtime/value.h"\n', "src/base/a.c includes src/runtime/value.h"),
        ("src/base/a.c", '#include "../runtime/value.h"\n', "src/base/a.c includes src/runtime/value.h"),
        ("cli/a.c", "#include <base/arena.h>\n", "may use only the public header"),
        ("src/plan/more.c", "", "src/plan holds 31 files"),
        ("src/new/a.c", "", "src/new has no place"),
    ],
)
def test_each_breach_is_named(tmp_path, added, text, complaint):
    for name, contents in {**SOUND, added: text}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(contents)
    result = subprocess.run([sys.executable, TOOL, tmp_path], capture_output=True, text=True, check=False)
    assert result.returncode == len(result.stderr.splitlines()) == bool(complaint)
    assert complaint in result.stderr
