"""The GPU operations, under the same names as their twins in `reference`."""

from glm_ray.kernels.triton.attention import PagedAttention, dense_attention
from glm_ray.kernels.triton.batched_gemm import multiply_by_head
from glm_ray.kernels.triton.custom_all_reduce import sum_add_rms_norm, sum_ranks
from glm_ray.kernels.triton.experts import routed_experts
from glm_ray.kernels.triton.gemm import linear, linear_float32, linear_plain, swiglu
from glm_ray.kernels.triton.gqa_decode import grouped_attention
from glm_ray.kernels.triton.index_keys import index_queries, store_index_keys
from glm_ray.kernels.triton.index_scores import index_scores
from glm_ray.kernels.triton.kda import delta_step, gated_norm
from glm_ray.kernels.triton.kda_chunks import delta_chunks
from glm_ray.kernels.triton.kda_verify import delta_trial
from glm_ray.kernels.triton.mhc import mix_streams
from glm_ray.kernels.triton.mla import latent_attention
from glm_ray.kernels.triton.mla_store import rotate_ends, store_latent
from glm_ray.kernels.triton.norm import add_rms_norm
from glm_ray.kernels.triton.process_logits import steer
from glm_ray.kernels.triton.quantise import quantise
from glm_ray.kernels.triton.rope import rope_and_store
from glm_ray.kernels.triton.sample import sample
from glm_ray.kernels.triton.selection import select_best
from glm_ray.kernels.triton.top_k import grouped_top_k
from glm_ray.kernels.triton.windows import keep_windows, slide_windows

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
