"""What each family's config holds, and what follows from it. No torch."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from glm_ray.errors import DeploymentError

Quantisation = Literal["channel", "block"]
SCALE_BLOCK = 128


class _Scaling(BaseModel, frozen=True, allow_inf_nan=False):
    """Rope that is slowed by `factor`, for a longer context than the model was first trained on."""

    factor: float = Field(ge=1, le=1024)
    original_max_position_embeddings: PositiveInt
    mscale_all_dim: float = Field(0, ge=0)

    def _mscale(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(self.factor)

    @property
    def positions(self) -> int:
        return round(self.original_max_position_embeddings * self.factor)

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""
        return 1.0

    @property
    def latent_softmax_gain(self) -> float:
        return self._mscale(self.mscale_all_dim) ** 2


class LinearScaling(_Scaling, frozen=True):
    rope_type: Literal["linear"]


class Llama3Scaling(_Scaling, frozen=True):
    rope_type: Literal["llama3"]
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor should be more than low_freq_factor")
        return self

    @property
    def positions(self) -> int:
        """Its factor says nothing of the context."""
        return self.original_max_position_embeddings


class YarnScaling(_Scaling, frozen=True):
    rope_type: Literal["yarn"]
    attention_factor: PositiveFloat | None = None
    mscale: float = Field(0, ge=0)
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True

    @property
    def amplitude(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._mscale(self.mscale) / self._mscale(self.mscale_all_dim)
        return self._mscale(1)


RopeScaling = Annotated[LinearScaling | Llama3Scaling | YarnScaling, Field(discriminator="rope_type")]


class ModelConfig(BaseModel, frozen=True):
    """What all families have. Fields keep their on-disk names and transformers' defaults."""

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_nextn_predict_layers: NonNegativeInt = 0  # draft layers, of which the first has the index num_hidden_layers
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 131072  # with what rope_scaling adds
    rms_norm_eps: float = 1e-5
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = Field(10000.0, gt=1)
    rope_scaling: RopeScaling | None = None

    intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: PositiveInt = 1
    num_experts_per_tok: PositiveInt
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    scoring_func: Literal["sigmoid", "softmax"] = "sigmoid"
    swiglu_limit: float | None = None

    quantisation: Quantisation | None  # what the config says; the loader goes by each tensor
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.n_routed_experts % self.n_group:
            raise ValueError("n_routed_experts should be a multiple of n_group")
        if self.num_experts_per_tok > self.n_routed_experts // self.n_group * self.topk_group:
            raise ValueError("num_experts_per_tok is more than the experts to choose from")
        for key, value in self:
            if key.endswith("_types") and value is not None and len(value) < self.num_hidden_layers:
                raise ValueError(f"{key} has {len(value)} entries, and num_hidden_layers is {self.num_hidden_layers}")
        return self

    def check_drafts(self, speculative_tokens: int) -> None:
        if speculative_tokens and not self.num_nextn_predict_layers:
            raise DeploymentError(
                f"speculative_tokens is {speculative_tokens}, but this checkpoint has no MTP layer to draft with "
                "(num_nextn_predict_layers in its config.json is 0 or missing). Set speculative_tokens: 0."
            )

    @property
    def rope_amplitude(self) -> float:
        return self.rope_scaling.amplitude if self.rope_scaling else 1.0

    @property
    def shared_draft_selection(self) -> int:
        """How many choices of its indexer a step's first draft hands to the later ones."""
        return 0

    def is_draft(self, layer: int) -> bool:
        return layer == self.num_hidden_layers

    def is_dense(self, layer: int) -> bool:
        if self.is_draft(layer):
            return False
        return self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else layer < self.first_k_dense_replace

    def quantises(self, name: str) -> bool:
        """Whether the family's official FP8 releases keep this tensor in FP8."""
        return name.endswith(("_proj.weight", "_with_mqa.weight")) and not re.search("indexer|eh_proj", name)

    def attention_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        """The shapes of the weights under the layer's `self_attn`."""
        raise NotImplementedError

    def weight_bytes(self, element_bytes: int) -> int:
        """The size of all matrices together, before any padding or replication."""
        narrow, wide = 0, 2 * self.vocab_size * self.hidden_size
        for layer in range(self.num_hidden_layers):
            if self.is_dense(layer):
                narrow += 3 * self.intermediate_size * self.hidden_size
            else:
                neurons = (self.n_routed_experts + self.n_shared_experts) * self.moe_intermediate_size
                narrow += 3 * neurons * self.hidden_size
                wide += self.n_routed_experts * self.hidden_size
            for name, (rows, columns) in self.attention_matrices(layer).items():
                if self.quantises(f"model.layers.{layer}.self_attn.{name}.weight"):
                    narrow += rows * columns
                else:
                    wide += rows * columns
        return narrow * (1 if self.quantisation else element_bytes) + wide * element_bytes


class GqaConfig(ModelConfig, frozen=True):
    """Grouped-query attention."""

    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    attention_bias: bool = False
    use_qk_norm: bool = False
    partial_rotary_factor: float = 0.5

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads should be a multiple of num_key_value_heads")
        return self

    def attention_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        query = (self.num_attention_heads * self.head_dim, self.hidden_size)
        key_value = (self.num_key_value_heads * self.head_dim, self.hidden_size)
        return {"q_proj": query, "k_proj": key_value, "v_proj": key_value, "o_proj": query[::-1]}


class MlaConfig(ModelConfig, frozen=True):
    """Latent attention. `head_dim` means something else in each of these configs, so it is not read."""

    q_lora_rank: PositiveInt
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: NonNegativeInt
    v_head_dim: PositiveInt
    attention_bias: Literal[False] = False
    rope_interleave: Literal[True] = True

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def softmax_gain(self) -> float:
        """On the scores, beside the usual 1 / sqrt(qk_head_dim)."""
        return self.rope_scaling.latent_softmax_gain if self.rope_scaling else 1.0

    def attention_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        heads = self.num_attention_heads
        return {
            "q_a_proj": (self.q_lora_rank, self.hidden_size),
            "q_b_proj": (heads * self.qk_head_dim, self.q_lora_rank),
            "kv_a_proj_with_mqa": (self.kv_lora_rank + self.qk_rope_head_dim, self.hidden_size),
            "kv_b_proj": (heads * (self.qk_nope_head_dim + self.v_head_dim), self.kv_lora_rank),
            "o_proj": (self.hidden_size, heads * self.v_head_dim),
        }


class DsaConfig(MlaConfig, frozen=True):
    """Latent attention over the positions that an indexer selects."""

    first_k_dense_replace: NonNegativeInt = 3
    index_topk: PositiveInt
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | None = Field(None, pattern="^[FS]+$")
    indexer_rope_interleave: Literal[True] = True
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: NonNegativeInt = 2
    index_share_for_mtp_iteration: bool = False

    @model_validator(mode="after")
    def _something_to_share(self) -> Self:
        if self.index_topk_pattern and len(self.index_topk_pattern) < self.num_hidden_layers:
            raise ValueError("index_topk_pattern is shorter than num_hidden_layers")
        first = next((layer for layer in range(self.num_hidden_layers) if self.is_latent(layer)), None)
        if first is None or not self.has_indexer(first):
            raise ValueError("there should be a sparse attention layer, and the first needs an indexer of its own")
        return self

    @property
    def pool(self) -> int:
        """Tokens that are scored and selected together."""
        return 1

    @property
    def shared_draft_selection(self) -> int:
        """With K-pool they always share: an indexer's pass would move the unfinished pool past a mere draft."""
        return self.index_topk // self.pool * (self.index_share_for_mtp_iteration or self.pool > 1)

    def is_latent(self, layer: int) -> bool:
        return True

    def has_indexer(self, layer: int) -> bool:
        if self.is_draft(layer):
            return True
        if self.indexer_types:
            return self.indexer_types[layer] == "full"
        if self.index_topk_pattern:
            return self.index_topk_pattern[layer] == "F"
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def quantises(self, name: str) -> bool:
        return super().quantises(name) or name.endswith(("wq_b.weight", "wk.weight"))

    def attention_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        indexer = {
            "indexer.wq_b": (self.index_n_heads * self.index_head_dim, self.q_lora_rank),
            "indexer.wk": (self.index_head_dim, self.hidden_size),
            "indexer.weights_proj": (self.index_n_heads, self.hidden_size),
        }
        return super().attention_matrices(layer) | (indexer if self.has_indexer(layer) else {})


class HybridConfig(DsaConfig, frozen=True):
    """KDA in most layers, sparse latent attention with pooled keys in the rest, and several residual streams."""

    layer_types: list[Literal["linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"]]
    swiglu_limit: float | None = 10.0
    qk_rope_head_dim: Literal[0] = 0
    index_kpool: Literal[2, 4, 8, 16]
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: Literal[True] = True
    linear_num_heads: PositiveInt = 64
    linear_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = Field(4, ge=2)
    linear_lower_bound: float = Field(-5.0, ge=-5, lt=0)  # any lower, and a tile's decay would leave float32's range
    mhc: Literal[True] = True
    hc_mult: Literal[4] = 4
    hc_eps: float = 1e-6
    hc_sinkhorn_iters: PositiveInt = 20

    @model_validator(mode="after")
    def _whole_pools(self) -> Self:
        if self.index_topk % self.index_kpool:
            raise ValueError("index_topk should be a multiple of index_kpool")
        return self

    @property
    def pool(self) -> int:
        return self.index_kpool

    def is_latent(self, layer: int) -> bool:
        return self.is_draft(layer) or self.layer_types[layer] != "linear_attention"

    def quantises(self, name: str) -> bool:
        if not (attention := re.search(r"layers\.(\d+)\.self_attn\.(\w+)", name)):
            return super().quantises(name)
        narrow = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")
        return self.is_latent(int(attention[1])) and attention[2] in narrow

    def attention_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        if self.is_latent(layer):
            return super().attention_matrices(layer)
        hidden, head, width = self.hidden_size, self.linear_head_dim, self.linear_num_heads * self.linear_head_dim
        return (
            {f"{name}_proj": (width, hidden) for name in "qkv"}
            | {f"{name}_a_proj": (head, hidden) for name in "fg"}
            | {f"{name}_b_proj": (width, head) for name in "fg"}
            | {"b_proj": (self.linear_num_heads, hidden), "o_proj": (hidden, width)}
        )
