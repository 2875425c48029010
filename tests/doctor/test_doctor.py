import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.launch import Launcher
from glm_ray.kernels.triton import backend as gpu
from glm_ray.tools.doctor.cases import CASES
from glm_ray.tools.doctor.kernels import compare
from tests.support.commands import finish, start
from tests.support.paths import force

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo"}
_PLANT = """
import os, sys
if "kernels" in sys.orig_argv:
    from glm_ray.kernels.triton import backend as gpu
    norm = gpu.gated_norm
    gpu.gated_norm = lambda *arguments: norm(*arguments) * 1.02
    gpu.sample = lambda *arguments: os.abort()
    from glm_ray.tools.doctor.cases import CASES
    for name in set(CASES) - {"quantise", "gated_norm", "sample"}:
        del CASES[name]
"""


def doctor(*options, status, **environment):
    output = finish(start("doctor", *options, env=os.environ | LOOPBACK | environment), status)
    return [" ".join(line.split()) for line in output.splitlines()]


def has(lines, start):
    return any(line.startswith(start) for line in lines)


def test_every_gpu_operation_has_a_case():
    assert sorted(CASES) == sorted(gpu.__all__)


@pytest.mark.parametrize("name", [name for name in CASES if name != "PagedAttention"])
def test_each_case_notices_a_wrong_result(name):
    """The reference stands in for the kernel, and loses half of its first input."""

    def spoilt(first, *rest):
        values = first if torch.is_tensor(first) else first[0]
        values[..., : values.shape[-1] // 2] = 0
        return getattr(reference, name)(first, *rest)

    case = CASES[name]._replace(needs_a_gpu=False)
    assert compare(case, reference) == "within 0.0e+00"
    with pytest.raises(ValueError, match="a row is off by"):
        compare(case, SimpleNamespace(**{name: spoilt}))


@pytest.mark.parametrize("name", ["add_rms_norm", "store_mla_cache", "mhc_mix"])
def test_a_plain_result_does_not_get_the_tolerance_of_its_quantised_copy(name):
    def slightly_off(*arguments):
        plain, *rest = getattr(reference, name)(*arguments)
        return plain * 1.02, *rest

    with pytest.raises(ValueError, match="a row is off by"):
        compare(CASES[name], SimpleNamespace(**{name: slightly_off}))


def test_without_fp8_no_case_gives_its_kernels_any(monkeypatch):
    dtypes = set()

    def record(launcher, grid, tensors, *_, **__):
        dtypes.update(tensor.dtype for tensor in tensors if tensor is not None)

    force(monkeypatch, ARCHITECTURES[80])
    monkeypatch.setattr(Launcher, "__call__", record)
    for case in CASES.values():
        if not case.needs_a_gpu:
            list(case.use(gpu))
    assert dtypes and FP8 not in dtypes


@pytest.mark.gpu
def test_the_cases_pass_on_the_path_of_a_gpu_without_fp8(monkeypatch):
    force(monkeypatch, ARCHITECTURES[80])
    for case in CASES.values():
        compare(case, gpu)


def test_it_passes_on_the_cpu():
    lines = doctor("--device", "cpu", status=0)
    on_cpu = sum(not case.needs_a_gpu for case in CASES.values())
    for check in ("torch", "Triton", "NIXL", f"kernels {on_cpu} of {len(CASES)}", "all-reduce", "KV transfer"):
        assert has(lines, f"ok {check}"), lines


@pytest.mark.gpu
def test_it_passes_on_a_gpu():
    lines = doctor(status=0)
    for check in ("driver", "NCCL", "FlashInfer", "NVRTC", "power", f"kernels {len(CASES)} of", "all-reduce", "KV"):
        assert has(lines, f"ok {check}"), lines


@pytest.mark.gpu
def test_a_wrong_kernel_and_a_crash_are_caught_on_a_gpu(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_PLANT)
    lines = doctor(status=1, PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", str(ROOT))]))
    assert lines[-1] == "Failed: gated_norm, sample." and has(lines, "FAILED gated_norm on GPU 0: a row is off")


def test_a_wrong_kernel_a_crash_and_a_broken_link_are_each_named_with_advice(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_PLANT)
    lines = doctor("--device", "cpu", status=1, PYTHONPATH=f"{tmp_path}:{ROOT}", GLOO_SOCKET_IFNAME="absent0")
    assert lines[-1] == "Failed: gated_norm, sample, all-reduce." and has(lines, "ok KV transfer")
    advice = [lines[index + 1] for index, line in enumerate(lines) if line.startswith("FAILED")]
    assert ["install" in advice[0], "install" in advice[1], "GLOO_SOCKET_IFNAME" in advice[2]] == [True] * 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")
def test_asking_for_gpus_that_are_not_there_fails():
    lines = doctor("--device", "cuda", status=1)
    assert has(lines, "FAILED driver") and has(lines, "Install NVIDIA's driver") and has(lines, "skipped the rest")
