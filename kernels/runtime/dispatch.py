"""Chooses between the GPU kernels and their twins: once, by device, with no fallback."""

from importlib import import_module
from importlib.util import find_spec

import torch

from glm_ray.errors import DeploymentError
from glm_ray.kernels.interface import KernelBackend


def backend_for(device: torch.device) -> KernelBackend:
    if device.type == "cuda" and not find_spec("flashinfer"):  # importing it takes seconds, and few models need it
        raise DeploymentError(
            "Serving on a GPU needs flashinfer: install glm-ray with its `gpu` extra, or set device: cpu."
        )
    return import_module(
        "glm_ray.kernels." + {"cpu": "reference", "cuda": "triton.backend", "meta": "runtime.meta"}[device.type]
    )
