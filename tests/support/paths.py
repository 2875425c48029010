"""The ways through the launchers that this GPU can be made to take, and the cases that each one can run."""

from collections import defaultdict

import pytest

from glm_ray.kernels.interface import FP8
from glm_ray.kernels.runtime import devices, launch
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.sm90 import packed
from glm_ray.tools.doctor.operands import DEVICE
from tests.support.hopper import pretend_architecture


def distinct_paths(native, choices):
    """By a name such as `sm_89+sm_120`, an architecture for each group of them that a GPU of `native` can imitate.

    `choices()` is what the kernels under test take from the architecture, and is equal within a group.
    """
    groups = defaultdict(dict)
    architectures = {f"sm_{capability}": each for capability, each in ARCHITECTURES.items()}
    for name, architecture in (
        architectures | ({} if native in architectures.values() else {"native": native})
    ).items():
        fits = architecture.shared_memory_bytes <= native.shared_memory_bytes and architecture.has_fp8 <= native.has_fp8
        if architecture == native or (fits and not architecture.tuned_kernels):
            with pytest.MonkeyPatch.context() as monkeypatch:
                pretend_architecture(monkeypatch, architecture)
                groups[choices()][name] = architecture
    return {"+".join(group): max(group.values(), key=lambda each: each.has_fp8) for group in groups.values()}


def force(monkeypatch, architecture):
    """Kernels are still compiled for the real GPU, but they, their tiles and their dtypes are that architecture's."""
    pretend_architecture(monkeypatch, architecture._replace(nvrtc_target=devices.architecture(DEVICE).nvrtc_target))
    monkeypatch.setattr(packed._skinny_kernel, "_variants", {})
    for launcher in launch.LAUNCHERS:  # a variant remembers whether it is launched with PDL
        monkeypatch.setattr(launcher, "variants", {})


def skip_unless_launched(parameters):
    """A GPU has FP8 activations and caches, or else FP8 weights with 16-bit inputs. `parameters` are a test's."""
    form = parameters.get("form", "")
    has_fp8_tensor = any(value is FP8 for value in parameters.values())
    needs_fp8 = has_fp8_tensor or parameters.get("group") or form in ("channel", "block", "half_block")
    if devices.architecture(DEVICE).has_fp8:
        if form.endswith("_16"):
            pytest.skip("only a GPU without FP8 launches it")
    elif needs_fp8:
        pytest.skip("needs FP8")
