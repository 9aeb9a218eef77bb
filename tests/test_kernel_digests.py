"""A change in a plan or in generated code is always seen."""

import kernel_digests


def test_plans_and_kernels_are_the_stored_ones():
    assert not kernel_digests.differences(kernel_digests.digests()), "if they are meant, run kernel_digests.py --write"
