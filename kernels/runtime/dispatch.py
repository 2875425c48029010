"""Chooses the kernel backend: once, by device, with no fallback."""

from importlib.util import find_spec

import torch

from glm_ray.errors import DeploymentError
from glm_ray.kernels import reference
from glm_ray.kernels.interface import KernelBackend


def backend_for(device: torch.device) -> KernelBackend:
    """Meta tensors get the GPU backend, which then allocates as on a GPU and launches nothing.

    The return statements are where mypy checks each backend against the protocol.
    """
    if device.type == "cpu":
        return reference
    if device.type == "cuda" and not find_spec("flashinfer"):  # importing it takes seconds, and few models need it
        raise DeploymentError(
            "Serving on a GPU needs flashinfer: install glm-ray with its `gpu` extra, or set device: cpu."
        )
    from glm_ray.kernels.triton import backend  # here, so that serving on the CPU does not import the Triton kernels

    return backend
