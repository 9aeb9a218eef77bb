"""Times exports of scikit-learn, LightGBM and XGBoost beside ONNX Runtime's CPU provider, and compares the results.

python -m bench.studies.classical FOLDER first writes the models there, which takes the packages of
tools/requirements/programs.txt.
"""

import argparse
import functools
import importlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import tercel

FEATURES = 30
DISTINCT_ROWS = 2000  # a processor would learn the paths that a few repeated rows take through the trees
WORDS = np.array([f"word{number}" for number in range(300)], object)
# The estimator, its number of classes (0 for a regressor) and its settings.
ESTIMATORS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "tree": ("sklearn.tree.DecisionTreeClassifier", 3, {}),
    "forest": ("sklearn.ensemble.RandomForestClassifier", 5, {"n_estimators": 50}),
    "forest_regressor": ("sklearn.ensemble.ExtraTreesRegressor", 0, {"n_estimators": 20}),
    "boosting": ("sklearn.ensemble.GradientBoostingClassifier", 2, {"max_features": 4}),
    "lightgbm": ("lightgbm.LGBMClassifier", 3, {"verbose": -1, "n_jobs": 1}),
    "xgboost": ("xgboost.XGBRegressor", 0, {"n_jobs": 1}),
    "logistic": ("sklearn.linear_model.LogisticRegression", 5, {}),
    "ridge": ("sklearn.linear_model.Ridge", 0, {}),
    "svc": ("sklearn.svm.SVC", 3, {"probability": True}),
    "svr": ("sklearn.svm.SVR", 0, {"kernel": "poly"}),
    "perceptron": ("sklearn.neural_network.MLPClassifier", 3, {"max_iter": 5}),
}


def find(name: str) -> Any:
    module, _, member = name.rpartition(".")
    return getattr(importlib.import_module(module), member)


def make_input(name: str, rows: int, seed: int) -> Any:
    random = np.random.default_rng(seed)
    if name == "text":
        return np.array([" ".join(random.choice(WORDS, 12)) for _ in range(rows)], object)
    if name == "categories":
        return random.choice(WORDS[:40], (rows, 4))
    return random.standard_normal((rows, FEATURES), np.float32)


def exports() -> Iterator[tuple[str, Any]]:
    x, pipeline = make_input("", 2000, 0), find("sklearn.pipeline.make_pipeline")
    signal = x[:, 0] * x[:, 1] + x[:, 2:8].sum(1) / 2

    def target(classes: int) -> Any:
        return np.digitize(signal, np.linspace(-2, 2, classes + 1)[1:-1]) if classes else signal

    for name, (kind, classes, settings) in ESTIMATORS.items():
        estimator = find(kind)(random_state=0, **settings) if name != "svr" else find(kind)(**settings)
        if kind.startswith("sklearn"):
            steps = find("sklearn.impute.SimpleImputer")(), find("sklearn.preprocessing.StandardScaler")(), estimator
            yield name, find("skl2onnx.to_onnx")(pipeline(*steps).fit(x, target(classes)), x[:1])
        else:
            types = [("X", find("onnxmltools.convert.common.data_types.FloatTensorType")([None, FEATURES]))]
            convert = find(f"onnxmltools.convert_{kind.partition('.')[0]}")
            yield name, convert(estimator.fit(x, target(classes)), initial_types=types)
    encoders = {"text": "feature_extraction.text.TfidfVectorizer", "categories": "preprocessing.OneHotEncoder"}
    for name, kind in encoders.items():
        data, labels = make_input(name, len(x), 0), WORDS[target(3)].astype(str)
        fitted = pipeline(find(f"sklearn.{kind}")(), find("sklearn.linear_model.LogisticRegression")()).fit(
            data, labels
        )
        declared = find("skl2onnx.common.data_types.StringTensorType")([None, *data.shape[1:]])
        options = {type(fitted[0]): {"locale": "C"}} if name == "text" else None
        yield name, find("skl2onnx.to_onnx")(fitted, initial_types=[("X", declared)], options=options)


def agrees(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, list):
        ours, theirs = (np.array([[*row.values()] for row in rows]) for rows in (ours, theirs))
    return bool(np.allclose(ours, theirs, 1e-3, 1e-4) if theirs.dtype.kind == "f" else np.array_equal(ours, theirs))


def run_next(session: Any, feeds: Iterator[dict[str, Any]]) -> None:
    session.run(None, next(feeds))


def fastest(seconds: float, *calls: Callable[[], object]) -> list[float]:
    """In microseconds. The calls take turns in short rounds, so that they meet the same noise."""
    best, repeats, end = [math.inf] * len(calls), 1, time.perf_counter() + seconds
    for number in range(10_000):
        if number > 2 and time.perf_counter() > end:
            break
        for index, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[index] = min(best[index], (time.perf_counter() - start) / repeats * 1e6)
        repeats = math.ceil(200 / max(best))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--provider", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 100, 10_000])
    parser.add_argument("--models", nargs="*", default=["*"])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure")
    settings = parser.parse_args()
    if not settings.folder.exists():
        settings.folder.mkdir(parents=True)
        for name, model in exports():
            (settings.folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = settings.threads, 3
    print(f"us a call at batches {settings.batches}: Tercel on {settings.provider} / ONNX Runtime on the CPU")
    for path in (path for pattern in settings.models for path in sorted(settings.folder.glob(f"{pattern}.onnx"))):
        ours = tercel.InferenceSession(path, providers=[settings.provider], threads=settings.threads)
        theirs = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        line = f"{path.stem:18}"
        for rows in settings.batches:
            feeds = [{"X": make_input(path.stem, rows, seed + 1)} for seed in range(math.ceil(DISTINCT_ROWS / rows))]
            same = all(map(agrees, ours.run(None, feeds[0]), theirs.run(None, feeds[0])))
            calls = (functools.partial(run_next, each, itertools.cycle(feeds)) for each in (ours, theirs))
            own, other = fastest(settings.seconds, *calls)
            line += f"{own:10.1f} /{other:9.1f}{'' if same else ' DIFFERS'}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
