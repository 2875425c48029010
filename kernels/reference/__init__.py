"""The `KernelBackend` in plain PyTorch. It defines what each GPU kernel must compute, and serves on the CPU.

`interface.KernelBackend` describes the operations and their shapes.
"""

from glm_ray.kernels.reference.attention import PagedAttention, expanded_attention, gqa_decode
from glm_ray.kernels.reference.experts import routed_experts
from glm_ray.kernels.reference.gemm import batched_gemm, linear, linear_float32, linear_plain, swiglu
from glm_ray.kernels.reference.index_keys import index_queries, store_index_keys
from glm_ray.kernels.reference.index_scores import index_scores
from glm_ray.kernels.reference.kda import gated_norm, kda_chunks, kda_decode, kda_verify
from glm_ray.kernels.reference.mhc import mhc_mix
from glm_ray.kernels.reference.mla import mla_attention
from glm_ray.kernels.reference.mla_store import absorb_queries, rotate_ends, store_mla_cache
from glm_ray.kernels.reference.norm import add_rms_norm
from glm_ray.kernels.reference.partial_attention import list_keys, merge_partials, partial_attention
from glm_ray.kernels.reference.process_logits import process_logits
from glm_ray.kernels.reference.quantise import quantise
from glm_ray.kernels.reference.rope import rope_and_store
from glm_ray.kernels.reference.sample import sample
from glm_ray.kernels.reference.selection import select_best
from glm_ray.kernels.reference.top_k import grouped_top_k
from glm_ray.kernels.reference.vision import clamped_swiglu, image_attention, norm_and_rotate_heads
from glm_ray.kernels.reference.windows import keep_windows, slide_windows

__all__ = [
    "PagedAttention",
    "absorb_queries",
    "add_rms_norm",
    "batched_gemm",
    "clamped_swiglu",
    "expanded_attention",
    "gated_norm",
    "gqa_decode",
    "grouped_top_k",
    "image_attention",
    "index_queries",
    "index_scores",
    "kda_chunks",
    "kda_decode",
    "kda_verify",
    "keep_windows",
    "linear",
    "linear_float32",
    "linear_plain",
    "list_keys",
    "merge_partials",
    "mhc_mix",
    "mla_attention",
    "norm_and_rotate_heads",
    "partial_attention",
    "process_logits",
    "quantise",
    "rope_and_store",
    "rotate_ends",
    "routed_experts",
    "sample",
    "select_best",
    "slide_windows",
    "store_index_keys",
    "store_mla_cache",
    "swiglu",
]
