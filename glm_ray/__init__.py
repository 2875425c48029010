"""An inference server for GLM mixture-of-experts models on Ray Serve, and a library for batch jobs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glm_ray.errors import DeploymentError, GenerationError
    from glm_ray.llm import LLM
    from glm_ray.offline.sampling_params import SamplingParams

__all__ = ["LLM", "DeploymentError", "GenerationError", "SamplingParams"]

_MODULES = {
    "LLM": "glm_ray.llm",
    "SamplingParams": "glm_ray.offline.sampling_params",
    "DeploymentError": "glm_ray.errors",
    "GenerationError": "glm_ray.errors",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since every process of a server imports this package and most need none of these."""
    if name not in _MODULES:
        raise AttributeError(f"module 'glm_ray' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
