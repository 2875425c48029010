"""The driver, the libraries and NVML."""

import os
import re
import shutil
import subprocess
import time
from functools import partial
from importlib import import_module, metadata

import pynvml

from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.capabilities import has_fp8
from glm_ray.power.telemetry import READ_PERIOD_S, open_meter
from glm_ray.tools.doctor.findings import Doubt, Skipped, run_check

_READING_TIMEOUT_S = 5.0
_REINSTALL = "Install glm-ray again, with its `gpu` extra for a host with GPUs."


def _library(module: str, distribution: str) -> str:
    import_module(module)
    return metadata.version(distribution)


def _driver() -> str:
    pynvml.nvmlInit()
    major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
    return f"{pynvml.nvmlSystemGetDriverVersion()}, for CUDA up to {major}.{minor // 10}"


def _cuda() -> str:
    import torch

    if torch.version.cuda is None:
        raise RuntimeError("this torch was built for the CPU only")
    torch.cuda.init()
    return f"{torch.version.cuda}, in torch"


def _gpu(index: int) -> str:
    import torch

    gpu = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    capability = 10 * gpu.major + gpu.minor
    kind = f"sm_{capability}" if has_fp8(capability) else f"sm_{capability} without FP8"
    text = f"{gpu.name}, {kind}, {free / 2**30:.0f} of {total / 2**30:.0f} GiB free"
    if capability not in ARCHITECTURES:
        raise Doubt(text)
    return text


def _nccl() -> str:
    import torch

    installed = {distribution.name for distribution in metadata.distributions()}
    builds = sorted(name for name in installed if re.fullmatch(r"nvidia.nccl.cu\d+", name))
    if len(builds) > 1:
        raise RuntimeError(f"{' and '.join(builds)} are both installed, and overwrite each other")
    return ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[attr-defined]


def _nvcc() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), *os.get_exec_path(), "/usr/local/cuda/bin"]
    if not (path := shutil.which("nvcc", path=os.pathsep.join(folders))):
        raise Doubt("not found, so only attention kernels that FlashInfer has cached can run")
    release = re.search(r"release ([\d.]+)", subprocess.check_output([path, "--version"], text=True))
    return f"{release[1] if release else 'an unknown release'}, at {path}"


def _nvrtc() -> str:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


def _power(gpu_ids: list[str]) -> str:
    if not gpu_ids:
        raise Skipped("no GPU is in use")
    if not (meter := open_meter(gpu_ids, None)):
        raise RuntimeError("NVML can't read the GPUs' energy, temperature or power limit")
    deadline_s = time.monotonic() + _READING_TIMEOUT_S
    while not (gpus := meter.read()):
        if time.monotonic() > deadline_s:
            raise RuntimeError("NVML's energy counter stands still")
        time.sleep(READ_PERIOD_S)
    return "; ".join(f"{gpu.watts:.0f} of {gpu.limit_watts:.0f} W at {gpu.temperature_c:.0f} °C" for gpu in gpus)


def check_power(gpu_ids: list[str]) -> None:
    advice = "Power budgets would not hold. Give a container the `utility` driver capability, and use whole GPUs."
    run_check("power telemetry", advice, partial(_power, gpu_ids))


def _check_gpus() -> list[str]:
    """Checks the driver, each GPU and the libraries that use them. Returns the GPUs' ids."""
    import torch

    from glm_ray.worker.gpu_device import gpu_id

    run_check("driver", "Install NVIDIA's driver, or restart after updating it. Give a container --gpus.", _driver)
    run_check("CUDA", "Install a CUDA build of torch whose major version the driver supports.", _cuda)
    indexes = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    architectures = ", ".join(f"sm_{capability}" for capability in ARCHITECTURES)
    for index in indexes:
        advice = f"The kernels are made for {architectures}. Use such a GPU, and hide others with CUDA_VISIBLE_DEVICES."
        run_check(f"GPU {index}", advice, partial(_gpu, index))
    run_check("NCCL", "Uninstall every nvidia-nccl package, and install only the one for torch's CUDA.", _nccl)
    run_check("FlashInfer", _REINSTALL, partial(_library, "flashinfer", "flashinfer-python"))
    run_check("nvcc", "Install the CUDA toolkit of torch's major version, and set CUDA_HOME.", _nvcc)
    run_check("NVRTC", "Install cuda-bindings and NVRTC of the CUDA release that torch was built for.", _nvrtc)
    return [gpu_id(torch.device("cuda", index)) for index in indexes]


def check_software(on_gpus: bool) -> None:
    for name in ("torch", "Triton", "NIXL"):
        run_check(name, _REINSTALL, partial(_library, name.lower(), name.lower()))
    check_power(_check_gpus() if on_gpus else [])
