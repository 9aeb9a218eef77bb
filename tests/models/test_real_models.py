"""Real models against ONNX Runtime. Each case runs several batch sizes and lengths in one session."""

import pytest

from tests.support.harness import gpu_backends, on_backend, slow, succeeded, tercel_json
from tests.support.real_models import make_case
from zoo.models import EXPORTERS, MODELS
from zoo.reference import error_bound

PLACES = [("cpu", "fp32"), *((gpu, precision) for gpu in gpu_backends() for precision in ("fp32", "fp16"))]
FOLDERS = {model.folder(exporter): (model, exporter) for model in MODELS.values() for exporter in EXPORTERS}


@pytest.mark.parametrize(
    ("folder", "backend", "precision"),
    [
        slow(folder, backend, precision, when=folder != "minilm")
        for folder, (model, _) in FOLDERS.items()
        for backend, precision in PLACES
        if precision == "fp32" or not model.discrete
    ],
)
def test_agrees_with_onnxruntime(folder, backend, precision):
    model, exporter = FOLDERS[folder]
    flags = (f"--precision={precision}", f"--relative-l2={error_bound(model, precision)}")
    succeeded(on_backend(backend, "test", make_case(model.name, exporter), *flags))


def test_one_shape_settles_the_inputs_that_share_its_sizes():
    model = make_case("minilm") / "model.onnx"
    assert tercel_json("bench", model, "--shape=input_ids=2x9", "--runs=2", "--warmup=0")["runs"] == 2
