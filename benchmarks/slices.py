"""The models that the engine is timed on. A `-rank` is one TP4 rank's share of a model's first layers, run at TP1."""

import json
from pathlib import Path
from typing import Any

_RANKS = 4
QUANTISATION_CONFIGS: dict[str, dict[str, Any]] = {
    "channel": {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
    },
    "block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "int4": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "all": {
                "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
            }
        },
    },
}
_RANK = {
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "intermediate_size": 12288 // _RANKS,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
}
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
_DSA_RANK = (_RANK | _MLA) | {
    "vocab_size": 154880 // _RANKS,
    "num_attention_heads": 64 // _RANKS,
    "moe_intermediate_size": 2048 // _RANKS,
    "max_position_embeddings": 1048576,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_share_for_mtp_iteration": True,
    "quantization_config": QUANTISATION_CONFIGS["block"],
}
_GLM_46 = _RANK | {
    "model_type": "glm4_moe",
    "num_hidden_layers": 11,
    "hidden_size": 5120,
    "vocab_size": 151552 // _RANKS,
    "num_attention_heads": 96 // _RANKS,
    "num_key_value_heads": 8 // _RANKS,
    "moe_intermediate_size": 1536 // _RANKS,
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "rope_theta": 1e6,
    "n_routed_experts": 160,
    "quantization_config": QUANTISATION_CONFIGS["channel"],
}
_GLM_47_FLASH = _MLA | {
    "model_type": "glm4_moe_lite",
    "num_hidden_layers": 47,
    "num_nextn_predict_layers": 1,
    "hidden_size": 2048,
    "vocab_size": 154880,
    "max_position_embeddings": 202752,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "rope_theta": 1e6,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
_GLM_52: dict[str, Any] = _DSA_RANK | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 11,
    "hidden_size": 6144,
    "q_lora_rank": 2048,
    "rope_theta": 8e6,
    "n_routed_experts": 256,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
}
_GLM_53_FLASH = _DSA_RANK | {
    "model_type": "glm5_next_text",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "n_routed_experts": 288,
    "index_kpool": 4,
    "layer_types": (["linear_attention"] * 3 + ["deepseek_sparse_attention"]) * 2,
    "linear_attn_config": {"num_heads": 64 // _RANKS},
}
# Changes that give that slice the whole of the release's vision tower.
WITH_TOWER: dict[str, Any] = {
    "model_type": "glm5_next",
    "vision_config": {"out_hidden_size": 4096},
    "image_token_id": 256,
}
SLICES: dict[str, dict[str, Any]] = {
    "glm-4.6-rank": _GLM_46,
    "glm-4.7-flash": _GLM_47_FLASH,
    "glm-5.2-rank": _GLM_52,
    "glm-5.3-flash-rank": _GLM_53_FLASH,
}
# One TP8 rank's share, which is how GLM-5.2 runs on Hopper.
_GLM_52_RANK8 = _GLM_52 | {
    "vocab_size": 154880 // 8,
    "num_attention_heads": 64 // 8,
    "intermediate_size": 12288 // 8,
    "moe_intermediate_size": 2048 // 8,
}
# The same with all of its layers. It needs an H200.
GLM_52_RANK8_DEEP = _GLM_52_RANK8 | {"num_hidden_layers": 78}
DEEP_SLICE = "glm-5.2-rank8-deep"
# `glm-5.2-rank` with nothing changed but its routed experts.
_FP8_MODULES = ("self_attn", *(f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj", "shared_experts")))
_GLM_52_NVFP4 = _GLM_52 | {
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            f"model.layers.{layer}.{module}": {"quant_algo": "FP8_PB_WO" if module in _FP8_MODULES else "NVFP4"}
            for layer in range(_GLM_52["num_hidden_layers"] + 1)
            for module in (*_FP8_MODULES, "mlp.experts")
        },
    }
}
BY_NAME = SLICES | {"glm-5.2-rank8": _GLM_52_RANK8, DEEP_SLICE: GLM_52_RANK8_DEEP, "glm-5.2-rank-nvfp4": _GLM_52_NVFP4}


def write_config(name: str, folder: Path, **changes: Any) -> Path:
    (folder / "config.json").write_text(json.dumps(BY_NAME[name] | changes))
    return folder


def folder_of(model: str, scratch: Path) -> Path:
    """`model` is one of these, or a folder."""
    return write_config(model, scratch) if model in BY_NAME else Path(model)
