"""Launches top_k.cu."""

from torch import Tensor

from glm_ray.kernels.interface import Routing
from glm_ray.kernels.runtime.nvrtc import Kernel

_MAX_TOKENS, _MAX_EXPERTS, _MAX_CHOICES = 512, 1024, 8
_kernel = Kernel("top_k", uses_pdl=True)


def suits(logits: Tensor, routing: Routing) -> bool:
    """It has the shorter chain, and Triton's kernel the fewer instructions."""
    tokens, experts = logits.shape
    is_plain = routing.scoring == "sigmoid" and routing.num_groups == 1 and routing.top_k <= _MAX_CHOICES
    return is_plain and tokens <= _MAX_TOKENS and experts <= _MAX_EXPERTS and _kernel.runs_on(logits.device)


def choose(logits: Tensor, bias: Tensor, routing: Routing, expert_ids: Tensor, weights: Tensor) -> None:
    _kernel(
        (len(logits), 1),
        0,
        (logits, bias, expert_ids, weights),
        (float(routing.factor),),
        EXPERTS=len(bias),
        TOP_K=routing.top_k,
        ROUTES=expert_ids.shape[1],
        RENORMALISES=routing.renormalise,
    )
