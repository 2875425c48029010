"""What each family's config holds, and what follows from it. No torch."""

import re
from collections.abc import Iterator
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from glm_ray.config.model_quantization import Quantisation, Scheme
from glm_ray.config.model_rope import RopeScaling
from glm_ray.config.vision import TOWER_ROOT, VisionConfig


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

    quantisation: Quantisation  # as config.json declares it; the loader checks each matrix against it
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]
    vision: VisionConfig | None = None
    no_vision_reason: str | None = None  # why a vision model is served as a text one: a clause that clients may see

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

    @property
    def rope_amplitude(self) -> float:
        return self.rope_scaling.amplitude if self.rope_scaling else 1.0

    @property
    def draft_selection_size(self) -> int:
        """How many selected pools a step's first draft hands to the later ones. 0 if each selects for itself."""
        return 0

    def is_draft(self, layer: int) -> bool:
        return layer == self.num_hidden_layers

    def is_dense(self, layer: int) -> bool:
        if self.is_draft(layer):
            return False
        return self.mlp_layer_types[layer] == "dense" if self.mlp_layer_types else layer < self.first_k_dense_replace

    def has_pages(self, layer: int) -> bool:
        """Whether the layer caches anything for each token."""
        return True

    def shares_selection(self, layer: int) -> bool:
        """Whether a layer with pages attends to the positions that an earlier layer has selected."""
        return False

    def is_quantised_in_releases(self, name: str) -> bool:
        """Whether the family's official FP8 releases keep this tensor in FP8."""
        return name.endswith(("_proj.weight", "_with_mqa.weight")) and not re.search("indexer|eh_proj", name)

    def attention_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        """The shapes of the weights under the layer's `self_attn`."""
        raise NotImplementedError

    def scheme_of(self, name: str) -> Scheme | None:
        """The format in which config.json leads one to expect this tensor. None: unquantised."""
        if name.startswith(TOWER_ROOT):
            return None
        if self.quantisation.fp8:
            return self.quantisation.fp8 if self.is_quantised_in_releases(name) else None
        return self.quantisation.scheme_by_rules(name, f".layers.{self.num_hidden_layers}." in name)

    def matrix_elements(self) -> int:
        """Before any padding or replication, and without the draft layer."""
        return sum(elements for _, elements in self._matrices())

    def weight_bytes(self, element_bytes: int, routed_only: bool = False) -> int:
        """The size of those matrices without their scales, if an unquantised element takes `element_bytes`."""
        chosen = (matrix for matrix in self._matrices() if not routed_only or ".experts." in matrix[0])
        return self._bytes_of(chosen, element_bytes)

    def layer_bytes(self, layer: int, element_bytes: int) -> int:
        """The same for one layer, which may be the draft layer."""
        return self._bytes_of(self._layer_matrices(layer), element_bytes)

    def _bytes_of(self, matrices: Iterator[tuple[str, int]], element_bytes: int) -> int:
        schemes = ((self.scheme_of(f"{module}.weight"), elements) for module, elements in matrices)
        return sum(elements * (scheme.bits if scheme else 8 * element_bytes) // 8 for scheme, elements in schemes)

    def _matrices(self) -> Iterator[tuple[str, int]]:
        """Each one's module and elements. An MLP's gate stands for its three, and the first expert for all."""
        yield from ((module, self.vocab_size * self.hidden_size) for module in ("model.embed_tokens", "lm_head"))
        for layer in range(self.num_hidden_layers):
            yield from self._layer_matrices(layer)

    def _layer_matrices(self, layer: int) -> Iterator[tuple[str, int]]:
        prefix, neuron_elements = f"model.layers.{layer}", 3 * self.hidden_size
        if self.is_dense(layer):
            yield f"{prefix}.mlp.gate_proj", self.intermediate_size * neuron_elements
        else:
            expert_elements = self.moe_intermediate_size * neuron_elements
            yield f"{prefix}.mlp.experts.0.gate_proj", self.n_routed_experts * expert_elements
            yield f"{prefix}.mlp.shared_experts.gate_proj", self.n_shared_experts * expert_elements
            yield f"{prefix}.mlp.gate", self.n_routed_experts * self.hidden_size
        for name, (rows, columns) in self.attention_matrices(layer).items():
            yield f"{prefix}.self_attn.{name}", rows * columns


class GqaConfig(ModelConfig, frozen=True):
    """Grouped-query attention (GQA)."""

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
    """Multi-head latent attention (MLA). `head_dim` means something else in each such config, so it is not read."""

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
        """The factor on the attention scores, beside the usual 1 / sqrt(qk_head_dim)."""
        return self.rope_scaling.mla_softmax_gain if self.rope_scaling else 1.0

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
    """DeepSeek sparse attention (DSA): MLA over the positions that an indexer selects."""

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
        first = next((layer for layer in range(self.num_hidden_layers) if self.is_dsa(layer)), None)
        if first is None or not self.has_indexer(first):
            raise ValueError("there should be a DSA layer, and the first needs an indexer of its own")
        return self

    @property
    def pool_tokens(self) -> int:
        """How many neighbouring tokens share an indexer's key, and are selected together."""
        return 1

    @property
    def draft_selection_size(self) -> int:
        # With K-pool, drafts always share: running the indexer would put an unverified token into the unfinished pool.
        if self.index_share_for_mtp_iteration or self.pool_tokens > 1:
            return self.index_topk // self.pool_tokens
        return 0

    def is_dsa(self, layer: int) -> bool:
        return True

    def has_pages(self, layer: int) -> bool:
        return self.is_dsa(layer)

    def shares_selection(self, layer: int) -> bool:
        return not self.has_indexer(layer)

    def has_indexer(self, layer: int) -> bool:
        if self.is_draft(layer):
            return True
        if self.indexer_types:
            return self.indexer_types[layer] == "full"
        if self.index_topk_pattern:
            return self.index_topk_pattern[layer] == "F"
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def is_quantised_in_releases(self, name: str) -> bool:
        return super().is_quantised_in_releases(name) or name.endswith(("wq_b.weight", "wk.weight"))

    def attention_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        indexer = {
            "indexer.wq_b": (self.index_n_heads * self.index_head_dim, self.q_lora_rank),
            "indexer.wk": (self.index_head_dim, self.hidden_size),
            "indexer.weights_proj": (self.index_n_heads, self.hidden_size),
        }
        return super().attention_matrices(layer) | (indexer if self.has_indexer(layer) else {})


class HybridConfig(DsaConfig, frozen=True):
    """KDA in most layers, DSA with pooled keys (K-pool) in the rest, and mHC."""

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
    def pool_tokens(self) -> int:
        return self.index_kpool

    def is_dsa(self, layer: int) -> bool:
        return self.is_draft(layer) or self.layer_types[layer] != "linear_attention"

    def is_quantised_in_releases(self, name: str) -> bool:
        if not (attention := re.search(r"layers\.(\d+)\.self_attn\.(\w+)", name)):
            return super().is_quantised_in_releases(name)
        quantised = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")
        return self.is_dsa(int(attention[1])) and attention[2] in quantised

    def attention_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        if self.is_dsa(layer):
            return super().attention_matrices(layer)
        hidden, head = self.hidden_size, self.linear_head_dim
        width = self.linear_num_heads * head
        return (
            {f"{name}_proj": (width, hidden) for name in "qkv"}
            | {f"{name}_a_proj": (head, hidden) for name in "fg"}
            | {f"{name}_b_proj": (width, head) for name in "fg"}
            | {"b_proj": (self.linear_num_heads, hidden), "o_proj": (hidden, width)}
        )
