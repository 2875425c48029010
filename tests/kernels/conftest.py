import sys

import pytest
import torch

from glm_ray.kernels.runtime import launch
from glm_ray.tools.doctor.interpreter import mend_interpreter
from glm_ray.tools.doctor.operands import DEVICE


@pytest.fixture(autouse=True)
def seeded_and_mended():
    torch.manual_seed(0)
    mend_interpreter()


@pytest.fixture(params=["portable", "hopper"][: 1 + launch.is_hopper(DEVICE)])
def both_paths(request, monkeypatch):
    """On Hopper, a test also runs as it would on other GPUs."""
    if request.param == "portable":
        monkeypatch.setattr(launch, "HOPPER", None)
        for name, module in list(sys.modules.items()):
            for each in vars(module).values() if name.startswith("glm_ray.kernels.") else ():
                if isinstance(each, launch.Launcher):  # a variant remembers whether it is launched early
                    monkeypatch.setattr(each, "variants", {})
