"""python -m zoo.onnx_cases: prints the folder of ONNX's conformance cases, and makes it on first use.

The onnx package generates its node cases and ships no files for them. The last release that did ship files gives the
cases converted from PyTorch, and the node cases at opsets that have since been superseded. On a machine without a
network, TERCEL_ONNX_CASES names a folder that was made elsewhere.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

SETS = ("node", "older-node", "simple", "pytorch-converted", "pytorch-operator")
LAST_WITH_FILES = "onnx==1.21.0"
_DATA = "backend/test/data"
_ENCODERS: dict[str, Callable[..., Any]] = {
    "tensor_type": numpy_helper.from_array,
    "sequence_type": numpy_helper.from_list,
    "optional_type": numpy_helper.from_optional,
    "map_type": numpy_helper.from_dict,
}


def _write_value(path: Path, value: object, port: onnx.ValueInfoProto) -> None:
    encode = _ENCODERS[str(port.type.WhichOneof("value"))]
    path.write_bytes((value if isinstance(value, onnx.TensorProto) else encode(value, port.name)).SerializeToString())


def _generate_node_cases(folder: Path) -> None:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        cases = load_model_tests(kind="node")
    for case in cases:
        assert case.model
        assert case.data_sets
        graph = case.model.graph
        for number, (inputs, outputs) in enumerate(case.data_sets):
            data = folder / case.name / f"test_data_set_{number}"
            data.mkdir(parents=True)
            for prefix, values, ports in (("input", inputs, graph.input), ("output", outputs, graph.output)):
                for index, value in enumerate(values):
                    _write_value(data / f"{prefix}_{index}.pb", value, ports[index])
        onnx.save(case.model, folder / case.name / "model.onnx")
        (folder / case.name / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))


def _opsets(case: Path) -> dict[str, int]:
    return {entry.domain: entry.version for entry in onnx.load(case / "model.onnx").opset_import}


def _take_shipped_cases(folder: Path, scratch: Path) -> None:
    flags = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-compile", f"--target={scratch}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, LAST_WITH_FILES], check=True)
    shipped = scratch / "onnx" / _DATA
    for name in ("pytorch-converted", "pytorch-operator"):
        (shipped / name).rename(folder / name)
    (folder / "older-node").mkdir()
    for case in (shipped / "node").iterdir():
        successor = folder / "node" / case.name
        if not successor.exists() or _opsets(successor) != _opsets(case):
            case.rename(folder / "older-node" / case.name)


def known_failures() -> dict[str, str]:
    """Maps each "SET/CASE" that Tercel is known to fail to the reason."""
    lines = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
    return dict(line.split(": ", 1) for line in lines if line and not line.startswith("#"))


def cases_folder() -> Path:
    """Holds a folder of cases for each of SETS."""
    if named := os.environ.get("TERCEL_ONNX_CASES"):
        return Path(named).resolve(strict=True)
    from filelock import FileLock

    folder = Path(__file__).parent.parent / f".tools/onnx-cases-{onnx.__version__}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch) / "cases"
                _generate_node_cases(draft / "node")
                shutil.copytree(Path(onnx.__file__).parent / _DATA / "simple", draft / "simple")
                _take_shipped_cases(draft, Path(scratch) / "package")
                draft.rename(folder)
    return folder


if __name__ == "__main__":
    print(cases_folder())
