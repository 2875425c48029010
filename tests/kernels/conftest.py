import pytest
import torch

from glm_ray.doctor.interpreter import mend_interpreter


@pytest.fixture(autouse=True)
def seeded_and_mended():
    torch.manual_seed(0)
    mend_interpreter()
