"""The `KernelBackend` of every GPU. Each launcher takes a CUDA kernel from sm90/ where one suits, else Triton's."""

from glm_ray.kernels.triton.attention import PagedAttention
from glm_ray.kernels.triton.batched_gemm import batched_gemm
from glm_ray.kernels.triton.expanded_attention import expanded_attention
from glm_ray.kernels.triton.experts import routed_experts
from glm_ray.kernels.triton.gemm import linear, linear_float32, linear_plain, swiglu
from glm_ray.kernels.triton.gqa_decode import gqa_decode
from glm_ray.kernels.triton.index_keys import index_queries, store_index_keys
from glm_ray.kernels.triton.index_scores import index_scores
from glm_ray.kernels.triton.kda import gated_norm, kda_decode
from glm_ray.kernels.triton.kda_chunks import kda_chunks
from glm_ray.kernels.triton.kda_verify import kda_verify
from glm_ray.kernels.triton.mhc import mhc_mix
from glm_ray.kernels.triton.mla import mla_attention
from glm_ray.kernels.triton.mla_store import absorb_queries, rotate_ends, store_mla_cache
from glm_ray.kernels.triton.norm import add_rms_norm
from glm_ray.kernels.triton.partial_attention import list_keys, merge_partials, partial_attention
from glm_ray.kernels.triton.process_logits import process_logits
from glm_ray.kernels.triton.quantise import quantise
from glm_ray.kernels.triton.rope import rope_and_store
from glm_ray.kernels.triton.sample import sample
from glm_ray.kernels.triton.selection import select_best
from glm_ray.kernels.triton.top_k import grouped_top_k
from glm_ray.kernels.triton.vision import clamped_swiglu, image_attention, norm_and_rotate_heads
from glm_ray.kernels.triton.windows import keep_windows, slide_windows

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
