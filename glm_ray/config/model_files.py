"""Reads a checkpoint's `config.json` and `generation_config.json`, before any weight is fetched. No torch."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from glm_ray.config.checkpoint_files import read_json
from glm_ray.config.model_config import DsaConfig, GqaConfig, HybridConfig, MlaConfig, ModelConfig
from glm_ray.config.model_quantization import MODELOPT_FILE, declared_quantisation
from glm_ray.config.vision_files import NoVisionError, read_vision
from glm_ray.errors import DeploymentError, describe

_CLASSES: dict[str, type[ModelConfig]] = {
    "glm4_moe": GqaConfig,
    "glm4_moe_lite": MlaConfig,
    "glm_moe_dsa": DsaConfig,
    "glm5_next": HybridConfig,
    "glm5_next_text": HybridConfig,  # the same, saved without its vision tower
}
_LINEAR_ATTENTION_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p")
_NULL_MATTERS = ("linear_lower_bound",)  # null asks for another formula, not for the default


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    values, generation = read_json(path), read_json(folder / "generation_config.json", required=False)
    if not (_section(values, "text_config", path) | values).get("quantization_config"):
        path_of_modelopt = folder / MODELOPT_FILE
        section = _section(read_json(path_of_modelopt, required=False), "quantization", path_of_modelopt)
        if section.get("quant_algo"):  # without one, only the KV cache is quantised
            values["quantization_config"] = section | {"quant_method": "modelopt"}
            declared_quantisation(values["quantization_config"], path_of_modelopt)  # so that an error names that file
    config = parse_config(values, generation, path)
    if config.model_type != "glm5_next":
        return config
    try:
        return config.model_copy(update={"vision": read_vision(folder, values, config)})
    except NoVisionError as error:
        return config.model_copy(update={"no_vision_reason": str(error)})


def parse_config(outer: dict[str, Any], generation: dict[str, Any], path: Path) -> ModelConfig:
    """From the contents of config.json and generation_config.json, and as a text model. Errors name `path`."""
    model_type = outer.get("model_type")
    if not isinstance(model_type, str) or model_type not in _CLASSES:
        raise DeploymentError(
            f"{path} has model_type {model_type!r}. glm-ray serves glm4_moe (GLM-4.5 to 4.7), glm4_moe_lite "
            "(4.7-Flash), glm_moe_dsa (5 to 5.3) and glm5_next (5.3-Flash)."
        )
    raw = _section(outer, "text_config", path) | outer
    try:
        config = _CLASSES[model_type].model_validate(_fields(raw, generation, path))
    except ValidationError as error:
        raise DeploymentError(f"{path} can't be served. {_with_stored_keys(describe(error), raw, path)}.") from None
    if config.rope_scaling and config.rope_scaling.positions > config.max_position_embeddings:
        return config.model_copy(update={"max_position_embeddings": config.rope_scaling.positions})
    return config


def _fields(raw: dict[str, Any], generation: dict[str, Any], path: Path) -> dict[str, Any]:
    """The values of a `ModelConfig`, whose fields are flat. A key that is null counts as absent."""
    linear = _section(raw, "linear_attn_config", path)
    flat = raw | _rope(raw, path) | {name: linear[key] for key, name in _LINEAR_ATTENTION_KEYS.items() if key in linear}
    fields = {key: value for key, value in flat.items() if value is not None or key in _NULL_MATTERS}
    hidden_size, num_heads = raw.get("hidden_size"), raw.get("num_attention_heads")
    if isinstance(hidden_size, int) and isinstance(num_heads, int) and num_heads:
        fields.setdefault("head_dim", hidden_size // num_heads)
    return fields | {
        "vision": None,
        "no_vision_reason": None,
        "quantisation": declared_quantisation(_section(raw, "quantization_config", path), path),
        "eos_token_ids": list(dict.fromkeys(_eos_ids(raw) + _eos_ids(generation))),
        "sampling_defaults": {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None},
    }


def _with_stored_keys(findings: str, raw: dict[str, Any], path: Path) -> str:
    """An error should name a key as the file spells it, and not as our field does."""
    findings = findings.replace("rope_scaling", _rope_key(raw))
    for key, name in _LINEAR_ATTENTION_KEYS.items():
        if key in _section(raw, "linear_attn_config", path):
            findings = findings.replace(name, f"linear_attn_config.{key}")
    return findings


def _rope_key(raw: dict[str, Any]) -> str:
    return "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"


def _rope(raw: dict[str, Any], path: Path) -> dict[str, Any]:
    """A `rope_scaling` that was added beside `rope_parameters` keeps the model's theta, which transformers loses."""
    if _CLASSES[raw["model_type"]] is HybridConfig:  # it has no rope
        return {"rope_scaling": None}
    rope = _section(raw, _rope_key(raw), path)
    merged = _section(raw, "rope_parameters", path) | rope
    unscaled = {key: merged[key] for key in ("rope_theta", "partial_rotary_factor") if merged.get(key) is not None}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type == "default":
        return unscaled | {"rope_scaling": None}
    if rope_type not in ("yarn", "linear", "llama3"):
        raise DeploymentError(
            f"{path}: {_rope_key(raw)} has the type {rope_type!r}. glm-ray serves default, yarn, linear and llama3."
        )
    key = "original_max_position_embeddings"
    original = raw.get(key) or rope.get(key) or raw.get("max_position_embeddings")
    scaling = rope | {"rope_type": rope_type, key: original}
    return unscaled | {"rope_scaling": {name: value for name, value in scaling.items() if value is not None}}


def _section(values: dict[str, Any], key: str, path: Path) -> dict[str, Any]:
    if not isinstance(section := values.get(key) or {}, dict):
        raise DeploymentError(f"{path}: {key} should be a JSON object.")
    return section


def _eos_ids(values: dict[str, Any]) -> list[int]:
    ids = values.get("eos_token_id")
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]
