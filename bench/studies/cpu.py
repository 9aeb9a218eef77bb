"""Whole models on the CPU beside ONNX Runtime: the time of a run on each number of threads, and the peak memory."""

import itertools
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.timing import Result, least_seconds
from zoo.architectures.table import ARCHITECTURES, Architecture
from zoo.models import MODELS, Array, Model, Sizes, make_inputs

Arrays = dict[str, Array]
KOKORO = Model("kokoro_int8", (), (), (), ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"))
HIDER = Path(__file__).with_name("hide_extensions.c")
SPIN_SECONDS = 0.05  # by then the workers of either runtime have gone to sleep


@dataclass(frozen=True)
class Row:
    model: Model | Architecture
    inputs: Callable[[], Arrays]
    kind: str = "float32"
    form: str = ""  # in which ONNX Runtime's quantiser writes it first


def _row(name: str, sizes: Sizes, kind: str = "float32", form: str = "") -> Row:
    return Row(MODELS[name], partial(make_inputs, MODELS[name].inputs, sizes), kind, form)


def _phonemes(count: int) -> Array:
    return np.random.default_rng(0).integers(14, 39, (1, count))


def _piper_inputs() -> Arrays:
    return {"input": _phonemes(61), "input_lengths": np.array([61]), "scales": np.array([0, 1, 0], np.float32)}


def _kokoro_inputs() -> Arrays:
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": _phonemes(12), "style": style, "speed": np.ones(1, np.float32)}


_ONE, _SENTENCE = {"batch": 1}, {"batch": 1, "length": 128}
ROWS = {
    "minilm-int8": _row("minilm_int8", _SENTENCE, "int8"),
    "resnet50-qdq": _row("resnet50", _ONE, "int8", form="qdq"),
    "mobilenetv2-qdq": _row("mobilenetv2", _ONE, "int8", form="qdq"),
    "kokoro-int8": Row(KOKORO, _kokoro_inputs, "int8"),
    "piper": Row(MODELS["piper"], _piper_inputs),
    **{name: _row(name, _SENTENCE) for name in ("minilm", "bert")},
    **{name: _row(name, _ONE) for name in ("resnet18", "resnet50", "mobilenetv2", "convnext", "vit")},
    "detector": _row("detector", {"batch": 1, "height": 320, "width": 320}),
    "vae": _row("vae", {"batch": 1, "height": 128, "width": 128}),
    "whisper_encoder": _row("whisper_encoder", {}),
    "sam_decoder": _row("sam_decoder", {}),
}


_CONVOLUTIONAL = "densenet121 shufflenet_v2 efficientnet_b0 inception_v3 ssdlite lraspp dbnet"
_TRANSFORMERS = "segformer_b0 swin_tiny moonshine wav2vec2 t5_small mpnet modernbert"
_OTHERS = "taesd rife esrgan vocos eva02_small"
FORMS_OF_ARCHITECTURES = {
    **dict.fromkeys(_CONVOLUTIONAL.split(), ("qdq", "qdq_signed", "qlinear", "dynamic_unsigned")),
    **dict.fromkeys(_TRANSFORMERS.split(), ("dynamic", "dynamic_unsigned", "int4")),
    **dict.fromkeys(_OTHERS.split(), ()),
}


def _architecture_rows(batch: int) -> dict[str, Row]:
    """Open sizes are made smaller than a GPU is given."""
    small, rows = {"batch": batch, "length": 128, "samples": 48000, "frames": 100}, {}
    for name, forms in FORMS_OF_ARCHITECTURES.items():
        model = ARCHITECTURES[name]
        sizes = {size: small.get(size, timed // 64 * 32) for size, timed in model.sizes.items()}
        inputs = partial(make_inputs, model.inputs, sizes)
        rows[name], rows[f"{name}-float16"] = Row(model, inputs), Row(model, inputs, "float16")
        rows |= {f"{name}-{form}": Row(model, inputs, form if form == "int4" else "int8", form) for form in forms}
    return rows


def _quantize(path: Path, quantized: Path, row: Row) -> None:
    """`qdq` has uint8 activations, with which ONNX Runtime is fastest on x86, and `qdq_signed` is its default."""
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    unsigned = quantization.QuantType.QUInt8
    settings: dict[str, Any] = {
        "qdq": {"per_channel": True, "activation_type": unsigned},
        "qdq_signed": {},
        "qlinear": {"quant_format": quantization.QuantFormat.QOperator, "activation_type": unsigned},
        "dynamic": {"op_types_to_quantize": ["MatMul", "Gather"]},
        "dynamic_unsigned": {"weight_type": unsigned},
    }
    if row.form == "int4":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(str(path), block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(quantized))
    elif row.form.startswith("dynamic"):
        quantization.quantize_dynamic(path, quantized, **settings[row.form])
    else:
        reader = Namespace(get_next=partial(next, iter([row.inputs()]), None))
        quantization.quantize_static(path, quantized, reader, **settings[row.form])


def _obtain(settings: Namespace, row: Row) -> Path:
    from zoo import export, seeding

    if isinstance(row.model, Architecture):
        stripped = settings.architectures / f"{row.model.name}-{'f16' if row.kind == 'float16' else 'f32'}.npz"
        path = seeding.fill(stripped, settings.models / "filled")
    elif settings.stripped:
        stripped = settings.stripped / f"{row.model.folder(settings.exporter)}.npz"
        path = seeding.fill(stripped, settings.models / "filled")
    elif row.model is KOKORO and KOKORO.published:  # ONNX Runtime is no reference for it, so it is not in the zoo
        path = Path(export.download(*KOKORO.published))
    else:
        path = export.make(row.model, settings.exporter, settings.models)
    if not row.form:
        return path
    quantized = path.with_name(f"{row.form}.onnx")
    if not quantized.exists():
        _quantize(path, quantized, row)
    return quantized


def _open(is_peer: bool, path: Path, threads: int, options: list[str]) -> Any:
    if not is_peer:
        import tercel

        given: dict[str, Any] = dict(option.split("=", 1) for option in options)
        return tercel.InferenceSession(path, providers=["cpu"], threads=threads, **given)
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])


def _run_again_on_avx2() -> int:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/{HIDER.stem}.so"
        subprocess.run(["cc", "-shared", "-fPIC", HIDER, "-o", library], check=True)
        return subprocess.call(
            [sys.executable, *sys.orig_argv[1:]], env=os.environ | {"LD_PRELOAD": library, "TERCEL_CPU_ISA": "avx2"}
        )


def _peer_saturates() -> bool:
    """Its products of bytes do, unless it sees VNNI."""
    from onnx import TensorProto, helper, numpy_helper, save

    a, b = np.full((8, 64), 255, np.uint8), np.full((64, 64), 127, np.int8)
    ports = [helper.make_tensor_value_info("a", TensorProto.UINT8, a.shape)]
    ports += [helper.make_tensor_value_info("y", TensorProto.INT32, a.shape)]
    nodes = [helper.make_node("MatMulInteger", ["a", "b"], ["y"])]
    graph = helper.make_graph(nodes, "probe", ports[:1], ports[1:], [numpy_helper.from_array(b, "b")])
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)]), file.name)
        return bool(_open(True, Path(file.name), 1, []).run(None, {"a": a})[0][0, 0] < 64 * 255 * 127)


def _status_megabytes(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def _peak_megabytes(is_peer: bool, path: Path, inputs: Arrays, options: list[str]) -> float:
    """What opening the model and two runs add to the resident memory of a process that has the runtime loaded."""
    __import__("onnxruntime" if is_peer else "tercel")
    before = _status_megabytes("VmRSS")
    session = _open(is_peer, path, 1, options)
    for _ in range(2):
        session.run(None, inputs)
    return _status_megabytes("VmHWM") - before


def _times(settings: Namespace, path: Path, inputs: Arrays, threads: int) -> Result:
    """One thread is timed by the processor's clock, which other work disturbs less."""
    calls = [partial(_open(is_peer, path, threads, settings.option).run, None, inputs) for is_peer in (False, True)]
    own, peer = (call()[0].astype(np.float64) for call in calls)
    error = np.linalg.norm(own - peer) / np.linalg.norm(peer) if own.shape == peer.shape else np.inf
    if threads == 1:
        seconds = least_seconds(list(calls), settings.seconds, time.thread_time, rounds=1)
    else:
        seconds = []
        for call in calls:
            time.sleep(SPIN_SECONDS)
            seconds += least_seconds([call], settings.seconds / 2, time.perf_counter, rounds=1)
    return {"ms": seconds[0] * 1e3, "peer_ms": seconds[1] * 1e3, "error": float(error)}


def run(settings: Namespace) -> None:
    if settings.avx2 and HIDER.stem not in os.environ.get("LD_PRELOAD", ""):
        raise SystemExit(_run_again_on_avx2())
    if settings.avx2 and not _peer_saturates():
        raise SystemExit("ONNX Runtime still sees VNNI: this processor or kernel cannot trap cpuid")
    results: dict[str, Result] = {}
    heads = "".join(f"{f'{threads} thread ms':>14}{'peer':>9}{'speed-up':>9}" for threads in settings.threads)
    print(f"{'row':33}{heads}{'difference':>12}{'' if settings.no_memory else '  peak MB     peer'}")
    rows = _architecture_rows(settings.batch) if settings.architectures else ROWS
    for name, row in rows.items():
        if not any(fnmatch(name, pattern) for pattern in settings.rows):
            continue
        path, inputs = _obtain(settings, row), row.inputs()
        if row.kind == "float16":
            inputs = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in inputs.items()}
        times = [_times(settings, path, inputs, threads) for threads in settings.threads]
        results[name] = {"threads": dict(zip(settings.threads, times, strict=True))}
        line = "".join(f"{t['ms']:14.2f}{t['peer_ms']:9.2f}{t['peer_ms'] / t['ms']:9.2f}" for t in times)
        line += f"{times[0]['error']:12.1e}"
        if not settings.no_memory:
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                peaks = [pool.apply(_peak_megabytes, (peer, path, inputs, settings.option)) for peer in (False, True)]
            results[name] |= {"peak_mb": peaks[0], "peer_peak_mb": peaks[1]}
            line += "".join(f"{peak:9.0f}" for peak in peaks)
        print(f"{name:33}{line}", flush=True)
    for threads, kind in itertools.product(settings.threads, ["float32", "float16", "int8", "int4"]):
        times = [result["threads"][threads] for name, result in results.items() if rows[name].kind == kind]
        if gains := [t["peer_ms"] / t["ms"] for t in times]:
            mean = np.exp(np.mean(np.log(gains)))
            print(f"{kind} on {threads}: {mean:.2f} times as fast in the geometric mean, and {min(gains):.2f} at least")
    if settings.json:
        settings.json.write_text(json.dumps({"rows": results}))
