"""Chooses between the GPU kernels and their twins: once, by device, with no fallback."""

from importlib import import_module
from types import ModuleType

import torch

from glm_ray.errors import DeploymentError


def operations_for(device: torch.device) -> ModuleType:
    if device.type == "cuda":
        try:
            import_module("flashinfer")
        except ModuleNotFoundError as error:
            raise DeploymentError(
                f"Serving on a GPU needs {error.name}: install glm-ray with its `gpu` extra, or set device: cpu."
            ) from error
    return import_module("glm_ray.kernels." + {"cpu": "reference", "cuda": "gpu", "meta": "meta"}[device.type])
