"""A small config for each family, and random tensors for it under the real on-disk names."""

import math

import pytest
import torch

EOS_IDS = [256, 260, 262]
# No width is a multiple of 4 x 32, and the vocabulary has more rows than the tokenizer has tokens.
_COMMON = {
    "vocab_size": 301,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "intermediate_size": 456,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 240,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
    "eos_token_id": EOS_IDS,
    "pad_token_id": 256,
    "torch_dtype": "bfloat16",
}
_GQA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "rope_theta": 1000000,
    "rope_scaling": None,
}
_MLA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
_DSA = _MLA | {"num_hidden_layers": 4, "index_topk": 16, "index_n_heads": 32, "index_head_dim": 32}
_BY_FAMILY = {
    "glm4_moe": _GQA,
    "glm4_moe_lite": _MLA | {"num_attention_heads": 20, "num_key_value_heads": 20, "rope_theta": 1000000},
    "glm_moe_dsa": _DSA
    | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 8000000},
        "indexer_types": ["full", "shared", "full", "shared"],
        "index_share_for_mtp_iteration": True,
    },
    "glm5_next": _DSA
    | {
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "index_share_for_mtp_iteration": True,
        "indexer_types": ["full"] * 4,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        "linear_attn_config": {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
        "swiglu_limit": 1.0,
    },
}
CONFIGS = {name: _COMMON | config | {"model_type": name} for name, config in _BY_FAMILY.items()}
# Real widths of heads, which FlashInfer needs.
_REAL_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
_REAL_DSA = _REAL_MLA | {"index_head_dim": 128, "index_topk": 128}
REAL_HEADS = {
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": _REAL_MLA,
    "glm_moe_dsa": _REAL_DSA,
    "glm5_next": _REAL_DSA
    | {"qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "linear_attn_config": {"num_heads": 4, "head_dim": 128}},
}
# Some pairs keep their speed and some are slowed in part. The amplitude and the softmax's gain both differ from 1.
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"beta_fast": 4, "mscale": 2.0, "mscale_all_dim": 0.7}
# A vision tower for glm5_next. TP8 doesn't divide its heads, and no TP4 share of its MLPs is a multiple of 32.
TOWER = {"depth": 3, "hidden_size": 64, "num_heads": 4, "intermediate_size": 88, "projection_intermediate_size": 120}
TOWER |= {
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "rms_norm_eps": 0.01,
    "swiglu_limit": 1.5,
}
IMAGE_PROCESSOR = {"image_processor_type": "Glm5NextImageProcessor", "min_image_tokens": 4, "max_image_tokens": 64}
IMAGE_PROCESSOR |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
# By config.json's keys. Their ids follow those of the other tokens.
MEDIA_TOKENS = {
    "image_start_token_id": "<|begin_of_image|>",
    "image_token_id": "<|image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_token_id": "<|video|>",
    "video_end_token_id": "<|end_of_video|>",
}
MEDIA_IDS = {key: 265 + index for index, key in enumerate(MEDIA_TOKENS)}
FAMILIES = list(CONFIGS)
MLA_FAMILIES = FAMILIES[1:]
# Enough for three stages, whose cuts then differ from that of two.
SIX_LAYERS = {
    "glm4_moe": {},
    "glm4_moe_lite": {},
    "glm_moe_dsa": {"indexer_types": ["full", "shared", "full", "full", "full", "shared"]},
    "glm5_next": {
        "indexer_types": ["full"] * 6,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 3,
        "mlp_layer_types": ["dense"] + ["sparse"] * 5,
    },
}


def full_unless(is_quick, *values):
    """One case of a matrix of tests. `make test` runs only the quick ones."""
    return pytest.param(*values, marks=() if is_quick else pytest.mark.full)


def on_disk(config):
    """GLM-5.3-Flash nests its text model's config beside that of a vision tower."""
    if config["model_type"] != "glm5_next":
        return config
    text = {key: value for key, value in config.items() if key not in ("quantization_config", "vision_config")}
    outer = {key: config[key] for key in ("model_type", "tie_word_embeddings", "quantization_config") if key in config}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "projection_intermediate_size": 8}
    vision |= {"out_hidden_size": config["hidden_size"], "patch_size": 2} | config.get("vision_config", {})
    outer |= MEDIA_IDS if "vision_config" in config else {}
    return outer | {"text_config": text | {"model_type": "glm5_next_text"}, "vision_config": vision}


class RandomTensors(dict):
    """`quantisable` lists those that the family's FP8 releases quantise."""

    def __init__(self, config):
        self._config, self._hidden, self.quantisable = config, config["hidden_size"], []
        self.root = "model.language_model" if config["model_type"] == "glm5_next" else "model"
        self._matrix(f"{self.root}.embed_tokens.weight", config["vocab_size"], self._hidden, self._hidden**0.5 / 2)
        if not config["tie_word_embeddings"]:
            self._matrix("lm_head.weight", config["vocab_size"], self._hidden, gain=2)
        self._vector(f"{self.root}.norm.weight", self._hidden, 1)
        for index in range(config["num_hidden_layers"]):
            self._layer(f"{self.root}.layers.{index}", index)

    def add_draft_layer(self, gain):
        """The model then goes mostly by its last token, and so does the draft layer, as far as `gain` says."""
        index, root = self._config["num_hidden_layers"], self.root
        prefix = f"{root}.layers.{index}"
        self._layer(prefix, index, is_draft=True)
        for name in ("enorm", "hnorm"):
            self._vector(f"{prefix}.{name}.weight", self._hidden, 1)
        self[f"{root}.embed_tokens.weight"] *= 12
        self[f"{prefix}.shared_head.norm.weight"] = self[f"{root}.norm.weight"] * 1.125
        self._matrix(f"{prefix}.eh_proj.weight", self._hidden, 2 * self._hidden)
        self[f"{prefix}.eh_proj.weight"][:, : self._hidden] += torch.diag(gain / self[f"{prefix}.enorm.weight"])

    def add_tower(self):
        """About one gate in six is clamped. An image's embeddings are larger than a token's."""
        tower, root = self._config["vision_config"], "model.visual"
        hidden, out, neurons = tower["hidden_size"], self._hidden, tower["intermediate_size"]
        patch, merge = tower["patch_size"], tower["spatial_merge_size"]
        self._with_bias(f"{root}.patch_embed.proj", (hidden, 3, tower["temporal_patch_size"], patch, patch))
        for prefix in (f"{root}.blocks.{index}" for index in range(tower["depth"])):
            for name in ("norm1", "norm2"):
                self._vector(f"{prefix}.{name}.weight", hidden, 1)
            for name in ("q_norm", "k_norm"):
                self._vector(f"{prefix}.attn.{name}.weight", hidden // tower["num_heads"], 1.3)
            self._with_bias(f"{prefix}.attn.qkv", (3 * hidden, hidden))
            self._with_bias(f"{prefix}.attn.proj", (hidden, hidden))
            self._with_bias(f"{prefix}.mlp.gate_proj", (neurons, hidden), gain=1.5)
            self._with_bias(f"{prefix}.mlp.up_proj", (neurons, hidden), gain=1.5)
            self._with_bias(f"{prefix}.mlp.down_proj", (hidden, neurons))
        self._vector(f"{root}.post_layernorm.weight", hidden, 1)
        self._with_bias(f"{root}.downsample", (out, hidden, merge, merge))
        prefix, neurons = f"{root}.merger", tower["projection_intermediate_size"]
        self._matrix(f"{prefix}.proj.weight", out, out)
        self._vector(f"{prefix}.post_projection_norm.weight", out, 1)
        self._vector(f"{prefix}.post_projection_norm.bias", out, 0)
        self._matrix(f"{prefix}.gate_proj.weight", neurons, out, gain=2)
        self._matrix(f"{prefix}.up_proj.weight", neurons, out, gain=2)
        self._matrix(f"{prefix}.down_proj.weight", out, neurons, gain=2)

    def _with_bias(self, name, shape, gain=1.0):
        self._matrix(f"{name}.weight", shape[0], math.prod(shape[1:]), gain)
        self[f"{name}.weight"] = self[f"{name}.weight"].view(shape)
        self._vector(f"{name}.bias", shape[0], 0)

    def _matrix(self, name, rows, columns, gain=1.0):
        self[name] = (torch.randn(rows, columns) * gain / columns**0.5).bfloat16()

    def _projection(self, name, rows, columns, gain=1.0, quantisable=True):
        self._matrix(f"{name}.weight", rows, columns, gain)
        if quantisable:
            self.quantisable.append(f"{name}.weight")

    def _vector(self, name, size, mean):
        self[name] = (mean + 0.2 * torch.randn(size)).bfloat16()

    def _layer(self, prefix, index, is_draft=False):
        config = self._config
        self._vector(f"{prefix}.input_layernorm.weight", self._hidden, 1)
        self._vector(f"{prefix}.post_attention_layernorm.weight", self._hidden, 1)
        if config["model_type"] == "glm4_moe":
            self._gqa(f"{prefix}.self_attn")
        elif "layer_types" in config and not is_draft and config["layer_types"][index] == "linear_attention":
            self._kda(f"{prefix}.self_attn")
        else:
            self._mla(f"{prefix}.self_attn")
            if "indexer_types" in config and (is_draft or config["indexer_types"][index] == "full"):
                self._indexer(f"{prefix}.self_attn.indexer")
        if config["model_type"] == "glm5_next" and not is_draft:
            self._mhc(f"{prefix}.hc_attn")
            self._mhc(f"{prefix}.hc_ffn")
        if index < config["first_k_dense_replace"]:
            self._mlp(f"{prefix}.mlp", config["intermediate_size"])
            return
        self._matrix(f"{prefix}.mlp.gate.weight", config["n_routed_experts"], self._hidden)
        self[f"{prefix}.mlp.gate.e_score_correction_bias"] = 0.1 * torch.randn(config["n_routed_experts"])
        self._mlp(f"{prefix}.mlp.shared_experts", config["moe_intermediate_size"] * config["n_shared_experts"])
        for expert in range(config["n_routed_experts"]):
            self._mlp(f"{prefix}.mlp.experts.{expert}", config["moe_intermediate_size"])

    def _mhc(self, prefix):
        self._matrix(f"{prefix}_fn", 24, 4 * self._hidden)
        self[f"{prefix}_base"] = torch.randn(24)
        self[f"{prefix}_scale"] = torch.rand(3) + 0.5

    def _mlp(self, prefix, width):
        self._projection(f"{prefix}.gate_proj", width, self._hidden)
        self._projection(f"{prefix}.up_proj", width, self._hidden)
        self._projection(f"{prefix}.down_proj", self._hidden, width, gain=0.5)

    def _gqa(self, prefix):
        config, head = self._config, self._config["head_dim"]
        for name, kind in (("q", "attention"), ("k", "key_value"), ("v", "key_value")):
            self._projection(f"{prefix}.{name}_proj", config[f"num_{kind}_heads"] * head, self._hidden)
            if config["attention_bias"]:
                self._vector(f"{prefix}.{name}_proj.bias", config[f"num_{kind}_heads"] * head, 0)
            if config["use_qk_norm"] and name != "v":
                self._vector(f"{prefix}.{name}_norm.weight", head, 1.3)
        self._projection(f"{prefix}.o_proj", self._hidden, config["num_attention_heads"] * head)

    def _mla(self, prefix):
        """The latents are so small that their norms' epsilon shows."""
        keys = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
        heads, query_rank, rank, nope, rope, value = map(self._config.get, (*keys, "v_head_dim"))
        self._projection(f"{prefix}.q_a_proj", query_rank, self._hidden, gain=0.01)
        self._vector(f"{prefix}.q_a_layernorm.weight", query_rank, 1.3)
        self._projection(f"{prefix}.q_b_proj", heads * (nope + rope), query_rank)
        gains = torch.tensor([0.01] * rank + [1.0] * rope)[:, None]
        self._projection(f"{prefix}.kv_a_proj_with_mqa", rank + rope, self._hidden, gains)
        self._vector(f"{prefix}.kv_a_layernorm.weight", rank, 1)
        self._projection(f"{prefix}.kv_b_proj", heads * (nope + value), rank, quantisable=rope > 0)
        self._projection(f"{prefix}.o_proj", self._hidden, heads * value)

    def _indexer(self, prefix):
        heads, width, pool = map(self._config.get, ("index_n_heads", "index_head_dim", "index_kpool"))
        self._projection(f"{prefix}.wq_b", heads * width, self._config["q_lora_rank"], quantisable=not pool)
        self._projection(f"{prefix}.wk", width, self._hidden, quantisable=not pool)
        self._vector(f"{prefix}.k_norm.weight", width, 1)
        self._vector(f"{prefix}.k_norm.bias", width, 0)
        self._matrix(f"{prefix}.weights_proj.weight", heads, self._hidden)
        if pool:
            self._matrix(f"{prefix}.index_kpool_compress_gate", width, self._hidden)
            self._matrix(f"{prefix}.index_kpool_compress_ape", pool, width, gain=width**0.5)

    def _kda(self, prefix):
        """Some channels forget at once, and others remember a whole prompt."""
        heads, width = map(self._config["linear_attn_config"].get, ("num_heads", "head_dim"))
        for name in "qkv":
            self._matrix(f"{prefix}.{name}_proj.weight", heads * width, self._hidden)
            self[f"{prefix}.{name}_conv1d.weight"] = (0.5 * torch.randn(heads * width, 1, 4)).bfloat16()
        for name in "fg":
            self._matrix(f"{prefix}.{name}_a_proj.weight", width, self._hidden)
            self._matrix(f"{prefix}.{name}_b_proj.weight", heads * width, width)
        self._matrix(f"{prefix}.b_proj.weight", heads, self._hidden)
        self[f"{prefix}.A_log"] = 0.3 * torch.randn(heads)
        self[f"{prefix}.dt_bias"] = 3 * torch.randn(heads * width) - 4
        self._vector(f"{prefix}.o_norm.weight", width, 1)
        self._matrix(f"{prefix}.o_proj.weight", self._hidden, heads * width)
