"""Tensors of PyTorch and CuPy, made on their own streams, as inputs of the plugin and the Python package."""

import numpy as np
import onnxruntime
import pytest

import tercel
from tests.support.harness import gpu_backends, needs_gpu
from zoo import plugin
from zoo.plugin import DIGITS, NVIDIA, check_digits, digit_images

pytestmark = needs_gpu(gpu_backends())


@pytest.mark.full
def test_torch_streams():
    """Each input is written late on a side stream, so a run that did not wait for it would read zeros."""
    torch = pytest.importorskip("torch")
    ours, side, images = tercel.InferenceSession(DIGITS, providers=["cuda"]), torch.cuda.Stream(), digit_images(2)
    theirs = plugin.open_session(DIGITS, "cuda", has_user_compute_stream="1", user_compute_stream=str(side.cuda_stream))
    source, result = torch.from_numpy(images).cuda(), torch.empty(2, 10, device="cuda")

    def through_plugin(late):
        binding = theirs.io_binding()
        device = onnxruntime.OrtDevice.make("gpu", 0, NVIDIA)._get_c_device()
        binding._iobinding.bind_input("image", device, np.float32, late.shape, late.data_ptr())
        binding._iobinding.bind_output("probabilities", device, np.float32, result.shape, result.data_ptr())
        theirs.run_with_iobinding(binding)
        return result

    def through_dlpack(late):
        binding = ours.io_binding()
        binding.bind_ortvalue_input("image", tercel.OrtValue.from_dlpack(late))
        binding.bind_output("probabilities", "cuda")
        ours.run_with_iobinding(binding)
        return torch.from_dlpack(binding.get_outputs()[0])

    def through_run(late):
        return torch.tensor(ours.run(None, {"image": late})[0])

    for run in [through_plugin, through_dlpack, through_run] * 2:
        late = torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            check_digits(images, run(late.copy_(source)).cpu().numpy())


@pytest.mark.full
def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    session = tercel.InferenceSession(DIGITS, providers=["cuda"])
    with cupy.cuda.Stream(non_blocking=True):
        (result,) = session.run(None, {"image": cupy.asarray(digit_images(2))})
        check_digits(digit_images(2), cupy.from_dlpack(tercel.OrtValue.ortvalue_from_numpy(result, "cuda")).get())
