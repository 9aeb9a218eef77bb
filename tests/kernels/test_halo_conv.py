"""Convs with few channels and many pixels take the patch loop, and are exact on small whole numbers."""

import re

import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded, tercel
from tests.support.product_cases import conv

CASES = {
    "ragged": conv([(2, 40, 75, 61)], (21, 40, 3, 3), pads=[1, 1, 1, 1]),
    "line": conv([(1, 32, 30001)], (24, 32, 7), dilations=[3], pads=[9, 9]),
    "grouped": conv([(1, 64, 120, 110)], (20, 32, 5, 2), group=2, dilations=[2, 1], pads=[4, 0, 3, 1]),
    "any_size": conv([(1, 16, 90, 100), (3, 16, 5, 17)], (16, 16, 5, 5), pads=[2, 2, 2, 2]),
}
SETTINGS = [
    ("sm_86", "fp16"),
    ("khr_32", "fp16"),
    slow("khr_64", "bf16"),
    slow("sm_90", "tf32"),
    slow("sm_90", "bf16"),
    *((gpu, precision) for gpu in gpu_backends() for precision in ("fp16", "tf32")),
]


@pytest.mark.parametrize(("backend", "precision"), SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_results_are_exact(tmp_path, name, backend, precision):
    product_cases.write(tmp_path, *CASES[name])
    succeeded(on_backend(backend, "test", tmp_path, f"--precision={precision}", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize(("backend", "kernel"), [("sm_86", "conv_halo"), ("khr_32", "conv_khr_halo")])
@pytest.mark.parametrize("name", CASES)
def test_the_patch_loop_is_chosen(tmp_path, name, backend, kernel):
    product_cases.write(tmp_path, *CASES[name])
    shape = "x".join(map(str, CASES[name][1][0]["x"].shape))
    flags = ["--precision=fp16", f"--shape=x={shape}"]
    assert kernel in succeeded(on_backend(backend, "inspect", tmp_path / "model.onnx", *flags))


SLOT_CASES = {
    "ragged": conv([(1, 128, 19, 21)], (100, 128, 3, 3), pads=[1, 1, 1, 1]),
    "even_and_dilated": conv([(2, 192, 9, 18)], (64, 192, 2, 4), dilations=[2, 3], pads=[2, 0, 0, 5]),
    "line": conv([(1, 128, 300)], (64, 128, 7), dilations=[3], pads=[9, 9]),
    "volume": conv([(1, 64, 3, 10, 17)], (48, 64, 2, 3, 3), pads=[1, 1, 1, 0, 1, 1]),
}


@pytest.mark.parametrize("name", ["ragged", *map(slow, list(SLOT_CASES)[1:])])
def test_columns_of_the_filter_take_turns_in_slots(tmp_path, name):
    product_cases.write(tmp_path, *SLOT_CASES[name])
    tried = 0
    for rank in range(1, 400):
        flags = "--precision=fp16", f"--option=tile_rank=-{rank}"
        if "_slots" in succeeded(on_backend("sm_86", "inspect", tmp_path / "model.onnx", *flags)):
            succeeded(on_backend("sm_86", "test", tmp_path, *flags, "--rtol=0", "--atol=0"))
            if (tried := tried + 1) == 3:
                return
    pytest.fail("no configuration has slots")


def channels_last(case):
    (convolve, _), runs, constants = case
    return [convolve, product_cases.node("Transpose", ["c"], ["y"], perm=[0, 2, 3, 1])], runs, constants


WGMMA_CASES = {
    "ragged": conv([(2, 64, 75, 61)], (61, 64, 3, 3), pads=[1, 1, 1, 1]),
    "leftover_channels": conv([(1, 88, 131, 130)], (32, 88, 3, 2), dilations=[2, 3], pads=[4, 0, 0, 2]),
    "streamed_weights": conv([(1, 256, 96, 104)], (64, 256, 3, 3), pads=[1, 1, 1, 1]),
    "several_column_tiles": conv([(1, 256, 32, 31)], (200, 256, 3, 3), pads=[1, 1, 1, 1]),
    "columns_in_pairs": channels_last(conv([(1, 64, 61, 75)], (126, 64, 3, 3), pads=[1, 1, 1, 1])),
    "volume": conv([(2, 64, 7, 32, 40)], (48, 64, 2, 3, 3), strides=[2, 1, 1], pads=[1, 1, 1, 0, 1, 1]),
    "any_size": conv([(1, 64, 120, 120), (3, 64, 5, 17)], (64, 64, 3, 3), pads=[1, 1, 1, 1]),
}
WGMMA_SETTINGS = [
    ("ragged", "sm_90", "fp16"),
    ("several_column_tiles", "sm_90", "fp16"),
    ("columns_in_pairs", "sm_90", "fp16"),
    *(slow(name, "sm_90", "bf16") for name in WGMMA_CASES),
    slow("leftover_channels", "sm_90", "tf32"),
    *((name, gpu, "fp16") for name in WGMMA_CASES for gpu in gpu_backends()),
]


@pytest.mark.parametrize(("name", "backend", "precision"), WGMMA_SETTINGS)
def test_the_patch_loop_on_wgmma_is_chosen_and_exact(tmp_path, name, backend, precision):
    product_cases.write(tmp_path, *WGMMA_CASES[name])
    shape = "x".join(map(str, WGMMA_CASES[name][1][0]["x"].shape))
    flags = [f"--precision={precision}", f"--shape=x={shape}"]
    assert "conv_wgmma_halo" in succeeded(tercel("inspect", tmp_path / "model.onnx", "--target=sm_90", *flags))
    succeeded(on_backend(backend, "test", tmp_path, flags[0], "--rtol=0", "--atol=0"))


PATCH_CASES = {
    "image": conv([(2, 80, 19, 21)], (100, 80, 3, 3), pads=[1, 1, 1, 1]),
    "long_line": conv([(1, 128, 700)], (96, 128, 7), dilations=[3], pads=[9, 9]),
    "grouped_line": conv([(2, 64, 300)], (96, 32, 11), group=2, pads=[5, 5]),
    "row_of_taps": conv([(1, 192, 17, 17)], (72, 192, 1, 7), pads=[0, 3, 0, 3]),
    "dilated_volume": conv([(1, 64, 3, 18, 17)], (48, 64, 2, 3, 2), dilations=[1, 2, 3], pads=[1, 1, 1, 0, 1, 1]),
}
PATCH_SETTINGS = [
    ("image", "sm_90", "fp16"),
    ("long_line", "sm_90", "fp32"),
    *(slow(name, "sm_90", "bf16") for name in PATCH_CASES),
    *(slow(name, "sm_90", "fp32") for name in PATCH_CASES if name != "long_line"),
    *((name, gpu, precision) for name in PATCH_CASES for gpu in gpu_backends() for precision in ("fp16", "fp32")),
]


@pytest.mark.parametrize(("name", "backend", "precision"), PATCH_SETTINGS)
def test_all_taps_read_one_patch(tmp_path, name, backend, precision):
    nodes, runs, constants = PATCH_CASES[name]
    # Weights without zeros are even, so that float32 takes the halo too.
    product_cases.write(tmp_path, nodes, runs, constants | {"w": constants["w"] + (constants["w"] == 0)})
    tried = set()
    for rank in range(1, 400):
        flags = f"--precision={precision}", f"--option=tile_rank=-{rank}"
        plan = succeeded(tercel("inspect", tmp_path / "model.onnx", "--target=sm_90", *flags))
        if (kernel := re.search(r"conv_wgmma_halo\w*_taps\w*", plan)) and kernel[0] not in tried:
            succeeded(on_backend(backend, "test", tmp_path, *flags, "--rtol=0", "--atol=0"))
            tried.add(kernel[0])
        if len(tried) == 2:
            return
    pytest.fail("too few configurations have a whole patch")
