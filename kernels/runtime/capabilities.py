"""What a GPU can compute, from its compute capability alone. No torch, so that a plan can ask before any CUDA call."""

from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime.architectures import ARCHITECTURES


def has_fp8(capability: int) -> bool:
    """A GPU that the table lacks goes by the newest one before it. One that is older than them all is refused."""
    earlier = [known for known in ARCHITECTURES if known <= capability]
    if not earlier:
        raise DeploymentError(
            f"This GPU is sm_{capability}, which has no bfloat16. Use one of sm_{min(ARCHITECTURES)} (an A100) or "
            "later, or set device: cpu."
        )
    return ARCHITECTURES[max(earlier)].has_fp8
