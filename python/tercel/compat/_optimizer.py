"""Leaves `optimized_model_filepath`, by which onnxruntime's offline optimiser works, to the real package."""

import copy
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable

from .._library import Error
from .._settings import GraphOptimizationLevel, SessionOptions
from ._site import sitecustomize

# It runs in a process of its own, so that the real native module stays out of this one.
_PROGRAM = """
import pickle, sys, onnxruntime as ort
model, target, level, entries, disabled = pickle.load(sys.stdin.buffer)
options = ort.SessionOptions()
options.optimized_model_filepath, options.graph_optimization_level = target, ort.GraphOptimizationLevel(level)
for entry in entries.items():
    options.add_session_config_entry(*entry)
ort.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=disabled)
"""


def write_optimized_model(
    model: str | bytes | os.PathLike[str], options: SessionOptions | None, disabled: Iterable[str] | None
) -> SessionOptions | None:
    """Returns the options without that request, if it has been served."""
    if not options or not options.optimized_model_filepath or not (folder := sitecustomize.real_folder()):
        return options
    # The higher levels write the blocked layouts of onnxruntime's own CPU kernels, which nothing else can run.
    level = min(int(options.graph_optimization_level), GraphOptimizationLevel.ORT_ENABLE_EXTENDED.value)
    request = (
        os.fspath(model),
        os.fspath(options.optimized_model_filepath),
        level,
        options._entries,
        set(disabled or ()),
    )
    paths = [os.path.dirname(folder), *(path for path in sys.path if path != sitecustomize.FOLDER)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    words = [sys.executable, "-c", _PROGRAM]
    done = subprocess.run(words, input=pickle.dumps(request), env=environment, stderr=subprocess.PIPE, check=False)
    if done.returncode:
        cause = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        raise Error(f"onnxruntime could not write {options.optimized_model_filepath}: {cause}")
    served = copy.copy(options)
    served.optimized_model_filepath = ""
    return served
