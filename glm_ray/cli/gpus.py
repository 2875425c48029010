"""The GPUs to plan for: by their name, by their memory, or those of this host."""

import os
from dataclasses import replace
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter, ValidationError

from glm_ray.cli.planning import MAX_HOST_GPUS, Host
from glm_ray.errors import DeploymentError
from glm_ray.memory.sizing import GIB, MIB
from glm_ray.power.telemetry import GpuFacts, count_linked, survey_gpus


class GpuKind(NamedTuple):
    capability: int
    memory_mib: int  # what CUDA can use, which is some 600 MiB less than nvidia-smi's total
    linked_gpus: int = MAX_HOST_GPUS  # how many of a host's NVLink joins
    gpus_per_host: int = MAX_HOST_GPUS


# The sizes of all but the H200 are estimates.
GPU_KINDS = {
    "H100": GpuKind(90, 81_000),
    "H100-NVL": GpuKind(90, 95_200, linked_gpus=2),
    "H20": GpuKind(90, 97_200),
    "H200": GpuKind(90, 143_155),
    "B200": GpuKind(100, 182_600),
    "B300": GpuKind(103, 274_000),
    "GB200": GpuKind(100, 188_700, linked_gpus=4, gpus_per_host=4),  # NVLink spans the rack, but a stage one host
    "GB300": GpuKind(103, 283_100, linked_gpus=4, gpus_per_host=4),
    "RTX-PRO-6000": GpuKind(120, 97_200, linked_gpus=1),
    "RTX-5090": GpuKind(120, 32_000, linked_gpus=1),
    "L40S": GpuKind(89, 45_400, linked_gpus=1),
    "RTX-4090": GpuKind(89, 24_000, linked_gpus=1),
    "A100": GpuKind(80, 81_000),
    "A100-80GB": GpuKind(80, 81_000),
    "A100-40GB": GpuKind(80, 40_300),
}
# Where Ray's name for an accelerator_type is not the key above.
_RAY_NAMES = {
    "A100-40G": "A100-40GB",
    "A100-80G": "A100-80GB",
    "GEFORCE-RTX-4090": "RTX-4090",
    "GEFORCE-RTX-5090": "RTX-5090",
}


class Description(NamedTuple):
    """The options of `glm-ray plan` that say what to plan for."""

    gpu: str | None = None
    gpu_memory: str | None = None
    gpus: int | None = None
    gpus_per_host: int | None = None
    host_memory: str | None = None


def described_host(description: Description) -> Host:
    """What the description leaves out is as on this machine, if it names no GPU."""
    host = _host_of_kind(description.gpu, description.gpu_memory) or this_host()
    for name in ("gpus", "gpus_per_host", "host_memory"):
        if getattr(description, name) is not None and not host.gpu_bytes:
            raise no_gpu_error()
    if per_host := description.gpus_per_host:
        host = replace(host, gpus_per_host=per_host, num_gpus=host.num_gpus if host.is_counted else per_host)
    if description.gpus:
        host = replace(host, num_gpus=description.gpus, is_counted=True)
    if description.host_memory is not None:
        host = replace(host, memory_bytes=_parse("--host-memory", description.host_memory, "a host's", "2TiB"))
    return host


def kind_of(accelerator_type: str | None) -> str | None:
    """Its key in GPU_KINDS, if it has one."""
    name = (accelerator_type or "").upper()
    return name if name in GPU_KINDS else _RAY_NAMES.get(name)


def pool_host(description: Description, accelerator_type: str | None) -> Host:
    """A known accelerator_type takes the place of --gpu, unless that is a variety of it, as H100-NVL is of H100."""
    given, kind = _host_of_kind(description.gpu, description.gpu_memory), kind_of(accelerator_type)
    if kind and not (given and f"{given.gpu_name}-".startswith(f"{kind}-")):
        description = description._replace(gpu=kind, gpu_memory=None)
    elif accelerator_type and not given and not this_host().gpu_bytes:
        raise DeploymentError(
            f"accelerator_type is {accelerator_type}, and plan knows only {', '.join(GPU_KINDS)}. "
            "Give its memory, as in --gpu-memory 48GiB."
        )
    return described_host(description)


def no_gpu_error() -> DeploymentError:
    return DeploymentError("This machine has no GPU. Name the one to plan for: --gpu H200, or --gpu-memory 141GiB.")


def _host_of_kind(name: str | None, size: str | None) -> Host | None:
    """A host full of such GPUs, with NVLink unless their name says otherwise. None: neither is given."""
    if name and size:
        raise DeploymentError("Give --gpu or --gpu-memory, not both.")
    host = Host(MAX_HOST_GPUS, None, MAX_HOST_GPUS, is_counted=False, is_this_machine=False)
    if name is not None:
        key = "-".join(name.upper().removeprefix("NVIDIA").replace("_", " ").split())
        if key not in GPU_KINDS:
            raise DeploymentError(f"--gpu {name} is not one of {', '.join(GPU_KINDS)}. Use --gpu-memory.")
        kind = GPU_KINDS[key]
        host = replace(host, num_gpus=kind.gpus_per_host, gpus_per_host=kind.gpus_per_host, gpu_name=key)
        return replace(host, gpu_bytes=kind.memory_mib * MIB, linked_gpus=kind.linked_gpus, capability=kind.capability)
    return None if size is None else replace(host, gpu_bytes=_parse("--gpu-memory", size, "a GPU's", "141GiB"))


def _parse(option: str, size: str, whose: str, example: str) -> int:
    try:
        count = TypeAdapter(ByteSize).validate_python(size)
    except ValidationError:
        count = ByteSize(0)
    if not GIB <= count <= 2**50 or not size.strip().upper().endswith("B"):
        raise DeploymentError(f"{option} should be {whose} memory with its unit, such as {example}, not {size!r}.")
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
    if not gpus:
        return Host(0, None)
    smallest_bytes, oldest = min(gpu.memory_bytes for gpu in gpus), min(gpu.capability for gpu in gpus)
    return Host(len(gpus), smallest_bytes, count_linked(gpus), oldest)
