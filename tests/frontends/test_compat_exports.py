"""Exports of scikit-learn pipelines, LightGBM and XGBoost give ONNX Runtime's results."""

import importlib

import numpy as np
import onnxruntime
import pytest

import tercel
from tests.support.harness import ROOT

pytestmark = pytest.mark.full
random = np.random.default_rng(0)
X = random.standard_normal((400, 6)).astype(np.float32)
SIGNAL = X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * random.standard_normal(len(X))
TARGETS = {"two": (SIGNAL > 0).astype(int), "three": np.digitize(SIGNAL, [-0.7, 0.7]), "real": SIGNAL}
TARGETS["words"] = np.array(["low", "middle", "high"])[TARGETS["three"]]
CLASSIFIERS = """linear_model.LogisticRegression linear_model.RidgeClassifier tree.DecisionTreeClassifier
ensemble.RandomForestClassifier ensemble.GradientBoostingClassifier svm.SVC svm.NuSVC naive_bayes.GaussianNB
neighbors.KNeighborsClassifier neural_network.MLPClassifier ensemble.AdaBoostClassifier"""
OTHERS = """linear_model.Ridge ensemble.ExtraTreesRegressor ensemble.GradientBoostingRegressor svm.SVR svm.OneClassSVM
cluster.KMeans decomposition.PCA svm.LinearSVR preprocessing.PolynomialFeatures"""
ESTIMATORS = [
    *((f"sklearn.{name}", target) for name in CLASSIFIERS.split() for target in ("two", "words")),
    *((f"sklearn.{name}", "real") for name in OTHERS.split()),
    *((name, target) for name in ("lightgbm.LGBMClassifier", "xgboost.XGBClassifier") for target in ("two", "three")),
    *((name, "real") for name in ("lightgbm.LGBMRegressor", "xgboost.XGBRegressor")),
]


def find(name):
    module, _, member = name.rpartition(".")
    return getattr(importlib.import_module(module), member)


def export(name, target):
    estimator = find(name)()
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    if name.startswith("sklearn"):
        steps = find("sklearn.impute.SimpleImputer")(), find("sklearn.preprocessing.StandardScaler")(), estimator
        return find("skl2onnx.to_onnx")(find("sklearn.pipeline.make_pipeline")(*steps).fit(X, TARGETS[target]), X[:1])
    types = [("X", find("onnxmltools.convert.common.data_types.FloatTensorType")([None, X.shape[1]]))]
    convert = find(f"onnxmltools.convert_{name.partition('.')[0]}")
    return convert(estimator.set_params(n_jobs=1).fit(X, TARGETS[target]), initial_types=types)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "target"), ESTIMATORS)
def test_same_results(name, target, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".tools/programs")
    model = export(name, target).SerializeToString()
    rows = np.random.default_rng(1).standard_normal((150, X.shape[1])).astype(np.float32)
    rows[::7, 1] = np.nan
    theirs, ours = onnxruntime.InferenceSession(model), tercel.InferenceSession(model, providers=["cpu"])
    assert [port.type for port in ours.get_outputs()] == [port.type for port in theirs.get_outputs()]
    for actual, expected in zip(ours.run(None, {"X": rows}), theirs.run(None, {"X": rows}), strict=True):
        if isinstance(expected, list):
            assert actual == [pytest.approx(scores, rel=1e-4, abs=1e-5) for scores in expected]
        elif expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
