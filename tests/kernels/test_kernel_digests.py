"""A change in a plan or in generated code is always seen."""

from tests.kernels import kernel_digests


def test_plans_and_kernels_are_the_stored_ones():
    changes = kernel_digests.differences(kernel_digests.digests())
    assert not changes, "if they are meant, run `python -m tests.kernels.kernel_digests --write`"
