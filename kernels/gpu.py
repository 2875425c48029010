"""The GPU operations, under the same names as their twins in `reference`."""

from glm_ray.kernels.attention import PagedAttention
from glm_ray.kernels.experts import routed_experts
from glm_ray.kernels.gemm import linear, linear_float32, swiglu
from glm_ray.kernels.norm import add_rms_norm
from glm_ray.kernels.quantise import quantise
from glm_ray.kernels.rope import rope_and_store
from glm_ray.kernels.sample import sample
from glm_ray.kernels.top_k import grouped_top_k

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
