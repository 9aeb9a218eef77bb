"""Cases in which an index that comes from data is out of range."""

import numpy as np

from tests.support.harness import Case, node

DATA = np.ones((4, 4), np.float32)
IMAGE = np.ones((1, 1, 2, 2), np.float32)


def operators(index):
    def indices(*shape):
        return np.full(shape, index, np.int64)

    return {
        "Gather": ([DATA, indices(3)], {}),
        "GatherElements": ([DATA, indices(2, 4)], {}),
        "GatherND": ([DATA, indices(3, 2)], {}),
        "ScatterElements": ([DATA, indices(4, 4), DATA], {"reduction": "add"}),
        "ScatterND": ([DATA, indices(4, 1), DATA], {}),
        "NegativeLogLikelihoodLoss": ([DATA, indices(4)], {}),
        "MaxUnpool": ([IMAGE, indices(1, 1, 2, 2)], {"kernel_shape": [2, 2]}),
        "RoiAlign": ([IMAGE, DATA, indices(4)], {"sampling_ratio": 1}),
    }


def write_bad_indices(folder):
    cases = []
    for index in (100, 1 << 32, -(1 << 63)):
        for operator, (arrays, attributes) in operators(index).items():
            inputs = {f"input{number}": array for number, array in enumerate(arrays)}
            culprit = node(operator, inputs, ["y"], "culprit", **attributes)
            cases.append(
                Case([culprit], inputs, {"y": DATA}, shapes={"y": ["a", "b"]}).write(folder / f"{operator}{index}")
            )
    return cases


def assert_all_reported(done, cases):
    *lines, total = done.stdout.splitlines()
    assert [line for line in lines if "node 'culprit': an index is out of range" not in line] == []
    assert total == f"0 passed, {len(cases)} failed"
