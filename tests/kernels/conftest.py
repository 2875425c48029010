import pytest
import torch

from glm_ray.kernels.runtime import devices
from glm_ray.kernels.triton.tiles import choose_mla_tile
from glm_ray.tools.doctor.interpreter import mend_interpreter
from glm_ray.tools.doctor.operands import DEVICE, ON_GPU
from tests.support.paths import distinct_paths, force, skip_unless_launched


@pytest.fixture(autouse=True)
def seeded_and_mended():
    torch.manual_seed(0)
    mend_interpreter()


def path_fixture(choices):
    """On a GPU, a test that uses it runs once for each result that `choices` has for some architecture."""
    native = devices.architecture(DEVICE)
    paths = {"interpreter": native}
    if ON_GPU:
        paths = distinct_paths(native, lambda: choices(devices.architecture(DEVICE)))

    @pytest.fixture(params=paths.values(), ids=list(paths))
    def path(request, monkeypatch):
        if request.param != native:
            force(monkeypatch, request.param)
        if ON_GPU:
            skip_unless_launched(request.node.callspec.params)

    return path


every_path = path_fixture(lambda architecture: architecture._replace(nvrtc_target=""))
# These are for kernels that take less from the architecture, so that none runs twice in the same form.
mla_paths = path_fixture(lambda architecture: (architecture.tuned_kernels, choose_mla_tile(32, DEVICE)))
tuned_and_portable = path_fixture(lambda architecture: architecture.tuned_kernels)
