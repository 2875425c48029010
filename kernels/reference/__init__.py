"""Plain PyTorch twins of the GPU operations: their definition, and the CPU path."""

from glm_ray.kernels.reference.attention import PagedAttention, dense_attention, grouped_attention
from glm_ray.kernels.reference.custom_all_reduce import sum_add_rms_norm, sum_ranks
from glm_ray.kernels.reference.experts import routed_experts
from glm_ray.kernels.reference.gemm import linear, linear_float32, linear_plain, multiply_by_head, swiglu
from glm_ray.kernels.reference.index_keys import index_queries, store_index_keys
from glm_ray.kernels.reference.index_scores import index_scores
from glm_ray.kernels.reference.kda import delta_chunks, delta_step, delta_trial, gated_norm
from glm_ray.kernels.reference.mhc import mix_streams
from glm_ray.kernels.reference.mla import latent_attention
from glm_ray.kernels.reference.mla_store import rotate_ends, store_latent
from glm_ray.kernels.reference.norm import add_rms_norm
from glm_ray.kernels.reference.process_logits import steer
from glm_ray.kernels.reference.quantise import quantise
from glm_ray.kernels.reference.rope import rope_and_store
from glm_ray.kernels.reference.sample import sample
from glm_ray.kernels.reference.selection import select_best
from glm_ray.kernels.reference.top_k import grouped_top_k
from glm_ray.kernels.reference.windows import keep_windows, slide_windows

__all__ = [
    "PagedAttention",
    "add_rms_norm",
    "delta_chunks",
    "delta_step",
    "delta_trial",
    "dense_attention",
    "gated_norm",
    "grouped_attention",
    "grouped_top_k",
    "index_queries",
    "index_scores",
    "keep_windows",
    "latent_attention",
    "linear",
    "linear_float32",
    "linear_plain",
    "mix_streams",
    "multiply_by_head",
    "quantise",
    "rope_and_store",
    "rotate_ends",
    "routed_experts",
    "sample",
    "select_best",
    "slide_windows",
    "steer",
    "store_index_keys",
    "store_latent",
    "sum_add_rms_norm",
    "sum_ranks",
    "swiglu",
]
