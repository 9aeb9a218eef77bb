"""What Tercel's results must meet, and the names of its columns."""

from collections.abc import Mapping

import numpy as np

from bench.timing import Result
from zoo.models import Array
from zoo.reference import ERROR_BOUNDS, relative_l2

NATIVE, TUNED = "native", "tuned"


def verdict(error: float, precision: str) -> Result:
    if error <= ERROR_BOUNDS[precision]:
        return {"relative_l2": error}
    return {"relative_l2": error, "failure": f"relative L2 error {error:.2g} is above {ERROR_BOUNDS[precision]:g}"}


def judge(outputs: Mapping[str, Array], expected: Mapping[str, Array], precision: str, partial: bool) -> Result:
    """With `partial`, an expected output stands for the last elements along each axis."""
    errors = []
    for name, wanted in expected.items():
        actual = outputs[name][tuple(slice(-size, None) for size in wanted.shape)] if partial else outputs[name]
        if actual.shape != wanted.shape:
            return {"failure": f"output {name} has shape {actual.shape}, expected {wanted.shape}"}
        if not np.isfinite(actual).all():
            return {"failure": f"output {name} is not finite"}
        errors.append(relative_l2(actual, wanted))
    return verdict(max(errors), precision)
