"""The GPUs to plan for: by their name, by their memory, or those of this host."""

import os

from pydantic import ByteSize, TypeAdapter, ValidationError

from glm_ray.cli.planning import Host
from glm_ray.config.settings import TENSOR_PARALLEL_SIZES
from glm_ray.errors import DeploymentError
from glm_ray.memory.sizing import GIB, MIB
from glm_ray.power.telemetry import GpuFacts, count_linked, survey_gpus

# What CUDA can use, which is some 600 MiB less than nvidia-smi's total. All but the H200's are estimates.
GPU_MEMORY_MIB = {
    "H100": 81_000,
    "H100-NVL": 95_200,
    "H20": 97_200,
    "H200": 143_155,
    "B200": 182_600,
    "B300": 274_000,
    "RTX-PRO-6000": 97_200,
    "L40S": 45_400,
    "RTX-4090": 24_000,
}
# Of the others, NVLink joins all in a host.
_FEWER_LINKED = {"H100-NVL": 2, "RTX-PRO-6000": 1, "L40S": 1, "RTX-4090": 1}


def described_host(name: str | None, size: str | None) -> Host | None:
    """A host full of such GPUs, with NVLink unless their name says otherwise. None: neither is given."""
    if name and size:
        raise DeploymentError("Give --gpu or --gpu-memory, not both.")
    num_gpus = max(TENSOR_PARALLEL_SIZES)
    if name is not None:
        key = "-".join(name.upper().removeprefix("NVIDIA").replace("_", " ").split())
        if key not in GPU_MEMORY_MIB:
            raise DeploymentError(f"--gpu {name} is not one of {', '.join(GPU_MEMORY_MIB)}. Use --gpu-memory.")
        return Host(num_gpus, GPU_MEMORY_MIB[key] * MIB, _FEWER_LINKED.get(key, num_gpus))
    return None if size is None else Host(num_gpus, _parse(size), num_gpus)


def _parse(size: str) -> int:
    try:
        count = TypeAdapter(ByteSize).validate_python(size)
    except ValidationError:
        count = ByteSize(0)
    if not GIB <= count <= 2**50 or not size.strip().upper().endswith("B"):
        raise DeploymentError(f"--gpu-memory should be a GPU's memory with its unit, such as 141GiB, not {size!r}.")
    return int(count)


def visible() -> list[GpuFacts]:
    """This host's GPUs that CUDA_VISIBLE_DEVICES leaves. Like CUDA, it stops at the first entry that names none."""
    gpus = survey_gpus()
    if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    found = []
    for entry in map(str.strip, mask.split(",")):
        named = [gpu for index, gpu in enumerate(gpus) if entry == str(index) or (entry and gpu.id.startswith(entry))]
        if not named:
            break
        found.append(named[0])
    return found


def this_host() -> Host:
    gpus = visible()
    return Host(len(gpus), min((gpu.memory_bytes for gpu in gpus), default=None), count_linked(gpus))
