import pytest
import torch

from glm_ray.kernels.runtime import devices, launch
from glm_ray.tools.doctor.interpreter import mend_interpreter
from glm_ray.tools.doctor.operands import DEVICE
from tests.support.hopper import pretend_architecture


@pytest.fixture(autouse=True)
def seeded_and_mended():
    torch.manual_seed(0)
    mend_interpreter()


@pytest.fixture(params=["portable", "tuned"] if devices.architecture(DEVICE).tuned_kernels else ["portable"])
def both_paths(request, monkeypatch):
    """On a GPU that has tuned kernels, a test also runs as it would on one that has none."""
    if request.param == "portable":
        portable = devices.architecture(DEVICE)._replace(uses_pdl=False, tuned_kernels=frozenset())
        pretend_architecture(monkeypatch, portable)
        for launcher in launch.LAUNCHERS:  # a variant remembers whether it is launched with PDL
            monkeypatch.setattr(launcher, "variants", {})
