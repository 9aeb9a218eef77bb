"""An index from data that is out of range is reported, and touches nothing: the interpreter checks each access."""

import pytest

from tests.support.bad_indices import assert_all_reported, write_bad_indices
from tests.support.harness import gpu_backends, on_backend


@pytest.mark.parametrize("backend", ["cpu", "sm_86", *gpu_backends()])
def test_bad_indices_are_reported(backend, tmp_path):
    cases = write_bad_indices(tmp_path)
    assert_all_reported(on_backend(backend, "test", *cases), cases)
