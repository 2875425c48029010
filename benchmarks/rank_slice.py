"""One TP4 rank's share of GLM-4.6-FP8's first 11 layers, as a model of its own."""

import json
from pathlib import Path

_RANKS = 4
_PER_CHANNEL_FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}


def write_config(folder: Path) -> Path:
    config = {
        "model_type": "glm4_moe",
        "num_hidden_layers": 11,
        "first_k_dense_replace": 3,
        "hidden_size": 5120,
        "vocab_size": 151552 // _RANKS,
        "num_attention_heads": 96 // _RANKS,
        "num_key_value_heads": 8 // _RANKS,
        "intermediate_size": 12288 // _RANKS,
        "moe_intermediate_size": 1536 // _RANKS,
        "head_dim": 128,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_theta": 1e6,
        "n_routed_experts": 160,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "config_groups": {"all": {"weights": _PER_CHANNEL_FP8}},
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
