"""What the programs share. Each takes a folder for models, the report's path, and a number of timed rounds."""

import functools
import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

MODELS, REPORT, ROUNDS = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
SENTENCES = ["A falcon hunts.", "The compiler fuses attention into one kernel, whatever its length."] * 4
spent = [0.0]


def snapshot(repository, *patterns):
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.txt", *patterns]))


def voice(samples):
    seconds = np.arange(samples) / 16000
    wave = np.sin(2 * np.pi * 140 * seconds + 9 * np.sin(2 * np.pi * 3 * seconds)) ** 7 * np.sin(5 * seconds) ** 2
    return (wave + np.random.default_rng(0).normal(0, 0.01, samples)).astype(np.float32)


def timed(method):
    @functools.wraps(method)
    def call(*arguments, **keywords):
        start = time.process_time()
        try:
            return method(*arguments, **keywords)
        finally:
            spent[0] += (time.process_time() - start) * 1e3

    return call


def open_on_one_thread(
    self, path_or_bytes, sess_options=None, *rest, open=onnxruntime.InferenceSession.__init__, **more
):
    sess_options = sess_options or onnxruntime.SessionOptions()
    sess_options.intra_op_num_threads = sess_options.inter_op_num_threads = 1
    open(self, path_or_bytes, sess_options, *rest, **more)


if ROUNDS:
    onnxruntime.InferenceSession.__init__ = timed(open_on_one_thread)
    for name in "run", "run_with_iobinding":
        setattr(onnxruntime.InferenceSession, name, timed(getattr(onnxruntime.InferenceSession, name)))


def finish(work, bound=1e-4):
    """`work` gives a list of arrays, and `bound` is that on their relative L2 error."""
    result = np.concatenate([np.ravel(part) for part in work()]).astype(float).tolist()
    times = [spent[0]]
    for _ in range(ROUNDS):
        spent[0] = 0
        work()
        times.append(spent[0])
    report = {"result": result, "bound": bound, "build": onnxruntime.get_build_info()}
    REPORT.write_text(json.dumps(report | {"until first result": times[0], "best": min(times)}))
