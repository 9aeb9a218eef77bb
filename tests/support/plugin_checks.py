"""Checks of the plugin on one provider. test_plugin.py runs each in a process with the ONNX Runtime that it names."""

import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from zoo import plugin
from zoo.plugin import DIGITS, check_digits, digit_images


def shapes_and_threads(provider):
    session = plugin.open_session(DIGITS, provider)

    def work(seed):
        for count in (1, 3, 3, 2 + seed, 1):
            images = digit_images(count, seed)
            check_digits(images, session.run(None, {"image": images})[0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def split_model(provider):
    session = plugin.open_session(DIGITS, provider, fallback=True, nv_op_types_to_exclude="Relu")
    check_digits(digit_images(3), session.run(None, {"image": digit_images(3)})[0])


def bound_tensors(provider):
    plugin.bound_digits_run(provider)


def streamed_weights(provider, budget):
    """The weights take 40 KB, and do not fit beside the temporaries."""
    try:
        session = plugin.open_session(DIGITS, provider, memory_budget="48K", nv_weight_streaming_budget=budget)
        check_digits(digit_images(1), session.run(None, {"image": digit_images(1)})[0])
    except Exception as error:
        return error
    return "ran"


def context_model(provider):
    with tempfile.TemporaryDirectory() as folder:
        for embedded in (0, 1):
            path, log = Path(folder) / f"digits{embedded}.onnx", Path(folder) / "log"
            config = {"ep.context_enable": 1, "ep.context_file_path": path, "ep.context_embed_mode": embedded}
            plugin.open_session(DIGITS, provider, config, cache="off", nv_profile_opt_shapes="image:2x1x8x8")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                check_digits(digit_images(2), pool.submit(_load_and_run, path, provider, log).result())
            kernels = json.JSONDecoder().raw_decode(log.read_text().partition("loading: ")[2])[0]["kernels"]
            assert not kernels["made"] and (kernels["from_engine"] or provider != "cuda"), kernels


def _load_and_run(path, provider, log):
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    session = plugin.open_session(path, provider, log_level=1, cache="off", device_parts="on")
    return session.run(None, {"image": digit_images(2)})[0]
