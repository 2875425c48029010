import pytest
import torch

from glm_ray.doctor.interpreter import mend_interpreter
from glm_ray.doctor.operands import DEVICE
from glm_ray.kernels import launch


@pytest.fixture(autouse=True)
def seeded_and_mended():
    torch.manual_seed(0)
    mend_interpreter()


@pytest.fixture(params=["portable", "hopper"][: 1 + launch.is_hopper(DEVICE)])
def both_paths(request, monkeypatch):
    """On Hopper, a test also runs as it would on other cards."""
    if request.param == "portable":
        monkeypatch.setattr(launch, "HOPPER", None)
    launch.is_hopper.cache_clear()
    yield
    launch.is_hopper.cache_clear()
