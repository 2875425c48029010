"""The protocol of the backends, and the table of architectures."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from glm_ray.errors import DeploymentError
from glm_ray.kernels import reference
from glm_ray.kernels.interface import KernelBackend
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.launch import Launcher
from glm_ray.kernels.runtime.nvrtc import Kernel
from glm_ray.kernels.triton import backend as gpu
from tests.support.hopper import pretend_architecture, pretend_hopper
from tests.support.launches import launch_all
from tests.support.paths import distinct_paths


@pytest.mark.parametrize("backend", [reference, gpu])
def test_a_backend_has_exactly_the_protocols_operations_and_their_parameters(backend):
    """mypy checks the types, but neither the parameters' names nor an operation that the protocol lacks."""
    operations = [name for name in vars(KernelBackend) if not name.startswith("_")]
    assert sorted(backend.__all__) == sorted(operations)
    for name in operations:
        _, *expected = inspect.signature(getattr(KernelBackend, name)).parameters
        assert list(inspect.signature(getattr(backend, name)).parameters)[: len(expected)] == expected, name


def test_a_gpu_is_found_by_its_capability_and_an_unknown_one_gets_the_portable_kernels(monkeypatch):
    gpus = {
        90: SimpleNamespace(major=9, minor=0),
        91: SimpleNamespace(major=10, minor=3),
        92: SimpleNamespace(major=8, minor=6, shared_memory_per_block_optin=12345),
        93: SimpleNamespace(major=12, minor=1, shared_memory_per_block_optin=12345),
    }
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpus[device.index])
    hopper, blackwell, unknown, newer = (devices.architecture(torch.device("cuda", index)) for index in gpus)
    assert (hopper, blackwell) == (ARCHITECTURES[90], ARCHITECTURES[103])
    assert unknown.shared_memory_bytes == 12345 and not unknown.uses_pdl and not unknown.tuned_kernels
    assert newer.has_fp8 and not unknown.has_fp8


def test_a_gpu_without_bfloat16_is_refused(monkeypatch):
    turing = SimpleNamespace(major=7, minor=5, shared_memory_per_block_optin=65536)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: turing)
    with pytest.raises(DeploymentError, match="sm_75, which has no bfloat16"):
        devices.architecture(torch.device("cuda", 75))


@pytest.mark.parametrize(
    ("capability", "names"), [(90, ["sm_80", "sm_89+sm_120", "sm_90", "sm_100+sm_103"]), (80, ["sm_80"])]
)
def test_a_gpu_is_tested_on_each_path_that_it_has_the_means_for(capability, names):
    def choices():
        architecture = devices.architecture(torch.device("meta"))
        return architecture.shared_memory_bytes, architecture.tuned_kernels

    assert list(distinct_paths(ARCHITECTURES[capability], choices)) == names


@pytest.mark.parametrize("tuned", [set(), {"pack", "select_best"}, {"skinny_gemm"}, {"gemm", "mla_attention"}])
def test_an_architecture_launches_only_the_cuda_kernels_that_it_names(monkeypatch, tuned):
    launched = set()
    pretend_hopper(monkeypatch)
    pretend_architecture(monkeypatch, ARCHITECTURES[90]._replace(tuned_kernels=frozenset(tuned)))
    monkeypatch.setattr(Launcher, "__call__", lambda *_, **__: None)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_, **__: launched.add(kernel.name))
    launch_all()
    assert launched == tuned | {"packed_skinny"}  # which every GPU runs
