"""Plain PyTorch twins of the GPU operations: their definition, and the CPU path."""

from glm_ray.kernels.reference.attention import PagedAttention
from glm_ray.kernels.reference.experts import routed_experts
from glm_ray.kernels.reference.gemm import linear, linear_float32, swiglu
from glm_ray.kernels.reference.norm import add_rms_norm
from glm_ray.kernels.reference.quantise import quantise
from glm_ray.kernels.reference.rope import rope_and_store
from glm_ray.kernels.reference.sample import sample
from glm_ray.kernels.reference.top_k import grouped_top_k

__all__ = [
    "PagedAttention",
    "add_rms_norm",
    "grouped_top_k",
    "linear",
    "linear_float32",
    "quantise",
    "rope_and_store",
    "routed_experts",
    "sample",
    "swiglu",
]
