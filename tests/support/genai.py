"""Exports models with onnxruntime-genai's builder."""

import os
import sys

import pytest

from tests.support.harness import ROOT, run, succeeded

PACKAGES = ROOT / ".tools/genai"
BUILDER = PACKAGES / "onnxruntime_genai/models/builder.py"


def with_genai(*words):
    """Runs Python with the package on its path."""
    if not BUILDER.exists():
        pytest.skip("the builder is missing: run `make .tools/genai`")
    path = os.pathsep.join([str(PACKAGES), str(ROOT / "python")])
    return succeeded(run(sys.executable, *words, env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}))


def build(source, folder, precision, provider, *extra):
    places = "-i", source, "-o", folder, "-c", folder / "cache"
    with_genai(BUILDER, *places, "-p", precision, "-e", provider, "--extra_options", "hf_token=false", *extra)
    return folder
