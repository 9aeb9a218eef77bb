"""Published programs for onnxruntime. Each with_NAME.py uses one as its users would, and knows nothing of Tercel.

python -m tests.frontends.programs [NAME...] runs them on both runtimes, and prints the errors and the times.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

from tests.support.harness import MODELS, ROOT, run, succeeded

FOLDER = Path(__file__).parent
NO_TELEMETRY = {"ANONYMIZED_TELEMETRY": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
NAMES = sorted(path.stem.removeprefix("with_") for path in FOLDER.glob("with_*.py"))
NATIVE = ["embed_anything", "sherpa_onnx"]  # these call the C library, where their sessions are not timed


def start(name, scratch, *way, rounds=0, **variables):
    packages = ["optimum", "programs"] if name.startswith("optimum") else ["programs"]
    paths = [ROOT / "python", *(ROOT / ".tools" / folder for folder in packages)]
    (models := MODELS / "programs").mkdir(parents=True, exist_ok=True)
    environment = os.environ | NO_TELEMETRY | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | variables
    words = FOLDER / f"with_{name}.py", models, scratch / "report.json", rounds
    return run(sys.executable, *way, *words, env=environment, cwd=scratch, timeout=900)


def compare(name, scratch, rounds=0):
    """The relative L2 error, its bound, and each runtime's times. Whatever is exported, is exported on the stand-in."""
    reports = []
    for way in ("-m", "tercel.compat"), ():
        succeeded(start(name, scratch, *way, rounds=rounds))
        reports.append(json.loads((scratch / "report.json").read_text()))
        assert ("Tercel" in reports[-1]["build"]) == bool(way)
    actual, expected = (np.array(report["result"]) for report in reports)
    assert actual.shape == expected.shape
    assert expected.std() > 1e-3
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected), reports[0]["bound"], reports
