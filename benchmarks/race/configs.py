"""Completes a slice's config. vLLM reads it through transformers, which has other defaults than glm-ray, or none."""

from typing import Any

_ARCHITECTURES = {
    "glm4_moe": "Glm4MoeForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "glm5_next_text": "Glm5NextForCausalLM",
}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_INDEXER = {"indexer_rope_interleave": True, "moe_router_dtype": "float32"}
_BY_FAMILY: dict[str, dict[str, Any]] = {
    "glm4_moe": {"partial_rotary_factor": 0.5, "max_position_embeddings": 131072},
    "glm4_moe_lite": {"topk_method": "noaux_tc", "partial_rotary_factor": 1.0, "first_k_dense_replace": 1},
    "glm_moe_dsa": _ROUTER | _INDEXER | {"rope_interleave": True},
    "glm5_next_text": _ROUTER | _INDEXER | {"mhc": True, "mla_use_nope": True, "index_kpool_compress": True},
}
# Under `self_attn`, what GLM-5.3-Flash's release leaves in bf16. vLLM joins KDA's inputs into the last.
_PLAIN_IN_KDA = (
    *(f"{name}_proj" for name in ("q", "k", "v", "o", "b", "f_a", "f_b", "g_a", "g_b")),
    "in_proj_qkvbfg_a",
)
_PLAIN_IN_DSA = ("kv_b_proj", "indexer.wq_b", "indexer.wk", "indexer.weights_proj")


def complete(config: dict[str, Any]) -> dict[str, Any]:
    """No engine speculates in a race, so it has no draft layer."""
    family = config["model_type"]
    added = _BY_FAMILY[family] | {
        "architectures": [_ARCHITECTURES[family]],
        "dtype": "bfloat16",
        "pad_token_id": 0,
        "eos_token_id": [0],
        "num_key_value_heads": config["num_attention_heads"],
    }
    changed: dict[str, Any] = {"num_nextn_predict_layers": 0}
    if section := config.get("quantization_config"):
        changed["quantization_config"] = section | _quantisation(section, config)
    return added | config | changed


def _quantisation(section: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    if section["quant_method"] == "fp8":
        plain = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(config["num_hidden_layers"]))]
        for layer, kind in enumerate(config.get("layer_types", ())):
            modules = _PLAIN_IN_KDA if kind == "linear_attention" else _PLAIN_IN_DSA
            plain += [f"model.layers.{layer}.self_attn.{module}" for module in modules]
        return {"activation_scheme": "dynamic", "fmt": "e4m3", "modules_to_not_convert": plain}
    if section["quant_method"] == "compressed-tensors":
        [weights] = (group["weights"] | {"symmetric": True} for group in section["config_groups"].values())
        group = {
            "targets": ["Linear"],
            "weights": weights | {"dynamic": False},
            "input_activations": weights | {"strategy": "token", "dynamic": True},
        }
        return {
            "format": "float-quantized",
            "quantization_status": "compressed",
            "ignore": ["lm_head", "re:.*mlp.gate$"],
            "config_groups": {"all": group},
        }
    return {}
