"""Chooses between the GPU kernels and their twins: once, by device, with no fallback."""

from types import ModuleType

import torch

from glm_ray.errors import DeploymentError
from glm_ray.kernels import reference


def operations_for(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return reference
    try:
        from glm_ray.kernels import gpu
    except ModuleNotFoundError as error:
        raise DeploymentError(
            f"Serving on a GPU needs {error.name}: install glm-ray with its `gpu` extra, or set device: cpu."
        ) from error
    return gpu
