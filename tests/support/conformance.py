"""The names of ONNX's conformance cases, and which of them Tercel is known to fail."""

import shutil

import numpy as np
import onnx

from tests.support.harness import write_data_set
from zoo.onnx_cases import SETS, cases_folder, known_failures

DATA = cases_folder()
CASES = [f"{group}/{case.name}" for group in SETS for case in sorted((DATA / group).iterdir())]
KNOWN_FAILURES = known_failures()
ROUNDED_ON_GPUS = {case for case, reason in KNOWN_FAILURES.items() if reason.startswith("on tensor cores")}


def with_exact_results(folder):
    """Copies of the cases in ROUNDED_ON_GPUS that expect float64's result, rounded once, at ONNX's tolerances."""
    for case in sorted(ROUNDED_ON_GPUS):
        inputs = [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted((DATA / case).glob("*/input*"))]
        q, k, v = (array.astype(float) for array in inputs)
        weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]))
        if "causal" in case:
            weights = np.tril(weights)
        write_data_set(folder / case, inputs, [(weights @ v / weights.sum(3, keepdims=True)).astype(np.float16)])
        shutil.copy(DATA / case / "model.onnx", folder / case)
        yield folder / case
