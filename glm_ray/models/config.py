"""A checkpoint's `config.json` and `generation_config.json`, checked before any weight is fetched. No torch."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError, model_validator

from glm_ray.errors import DeploymentError, describe

Quantisation = Literal["channel", "block"]
SCALE_BLOCK = 128


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DeploymentError(f"Can't read {path}: {error}") from None
    if not isinstance(values, dict):
        raise DeploymentError(f"{path} should hold a JSON object.")
    return values


class ModelConfig(BaseModel, frozen=True):
    """Fields keep their on-disk names and transformers' defaults."""

    model_type: Literal["glm4_moe"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: float = 1e-5
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    attention_bias: bool = False
    use_qk_norm: bool = False
    rope_type: Literal["default"] = "default"
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 0.5

    intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: PositiveInt = 1
    num_experts_per_tok: PositiveInt
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    scoring_func: Literal["sigmoid", "softmax"] = "sigmoid"

    quantisation: Quantisation | None  # what the config says; the loader goes by each tensor
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads should be a multiple of num_key_value_heads")
        if self.n_routed_experts % self.n_group:
            raise ValueError("n_routed_experts should be a multiple of n_group")
        if self.num_experts_per_tok > self.n_routed_experts // self.n_group * self.topk_group:
            raise ValueError("num_experts_per_tok is more than the experts to choose from")
        return self

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        raw = read_json(path)
        if raw.get("model_type") != "glm4_moe":
            raise DeploymentError(
                f"{path} has model_type {raw.get('model_type')!r}. glm-ray serves glm4_moe: "
                "GLM-4.5, 4.5-Air, 4.6 and 4.7."
            )
        generation = read_json(folder / "generation_config.json", required=False)
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        derived = {
            "rope_type": rope.get("type", "default"),
            **rope,
            "quantisation": _quantisation(raw.get("quantization_config"), path),
            "eos_token_ids": list(dict.fromkeys(_eos_ids(raw) + _eos_ids(generation))),
            "sampling_defaults": {
                key: generation[key]
                for key in ("temperature", "top_p", "top_k", "min_p")
                if generation.get(key) is not None
            },
        }
        values = {key: value for key, value in (raw | derived).items() if value is not None}
        if isinstance(hidden := raw.get("hidden_size"), int) and (heads := raw.get("num_attention_heads")):
            values.setdefault("head_dim", hidden // int(heads))
        try:
            return cls.model_validate({"quantisation": None} | values)
        except ValidationError as error:
            raise DeploymentError(f"{path} can't be served. {describe(error)}.") from None

    def weight_bytes(self, element_bytes: int) -> int:
        """The size of all matrices together, before any padding or replication."""
        dense_layers = min(self.first_k_dense_replace, self.num_hidden_layers)
        expert_layers = self.num_hidden_layers - dense_layers
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        experts = 3 * (self.n_routed_experts + self.n_shared_experts) * self.moe_intermediate_size
        projections = (
            self.num_hidden_layers * attention + dense_layers * 3 * self.intermediate_size + expert_layers * experts
        )
        never_quantised = 2 * self.vocab_size + expert_layers * self.n_routed_experts
        projection_bytes = 1 if self.quantisation else element_bytes
        return self.hidden_size * (projections * projection_bytes + never_quantised * element_bytes)


def _eos_ids(values: dict[str, Any]) -> list[int]:
    ids = values.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _quantisation(section: dict[str, Any] | None, path: Path) -> Quantisation | None:
    if not section:
        return None
    method, block = section.get("quant_method"), [SCALE_BLOCK, SCALE_BLOCK]
    if method == "fp8" and section.get("weight_block_size") == block:
        return "block"
    if method == "compressed-tensors":
        schemes = [group.get("weights") or {} for group in (section.get("config_groups") or {}).values()]
        if schemes and all(scheme.get("type") == "float" and scheme.get("num_bits") == 8 for scheme in schemes):
            if all(scheme.get("strategy") == "channel" for scheme in schemes):
                return "channel"
            if all(scheme.get("block_structure") == block for scheme in schemes):
                return "block"
    raise DeploymentError(
        f"{path} asks for a {method!r} quantisation that glm-ray can't load. "
        "Use a bf16, per-channel FP8 or 128x128-block FP8 checkpoint."
    )
