import numpy as np
import pytest
import torch

from glm_ray.kernels.interface import upload, upload_into


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU has a queue")
@pytest.mark.parametrize("count", [1, 2**14, 2**14 + 1, 2**20])
def test_uploads_wait_for_no_queued_work_and_keep_the_values_that_they_were_given(count):
    array, out = np.zeros(count, np.int32), torch.zeros(count, dtype=torch.int32, device="cuda")

    def upload_twice_behind_work():
        torch.cuda._sleep(4 * 10**8)
        queued = torch.cuda.current_stream().record_event()
        for value in range(8):
            array[:] = value
            new = upload(array, out.device)
            upload_into(array, out)
        array[:] = -1
        return queued.query(), new

    upload_twice_behind_work()  # the first allocations may wait
    torch.cuda.synchronize()
    has_waited, new = upload_twice_behind_work()
    assert not has_waited
    assert (new == 7).all() and (out == 7).all()
