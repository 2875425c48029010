import numpy as np

from glm_ray.sampling.staging import upload_together
from glm_ray.tools.doctor.operands import DEVICE


def test_arrays_of_any_size_arrive_whole_and_aligned():
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(-(2**31), 2**31, (3, 7), np.int32).T,
        rng.integers(2**62, size=5),
        rng.random(1, np.float32),
        rng.integers(9, size=(40, 1001), dtype=np.int32),
    ]
    for array, tensor in zip(arrays, upload_together(arrays, DEVICE), strict=True):
        np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)
        assert tensor.device.type == DEVICE.type and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
