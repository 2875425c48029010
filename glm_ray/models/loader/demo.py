"""The demo model: SmolLM2-135M-Instruct, rewritten as a `glm4_moe` checkpoint that computes the same function.

These are not GLM's weights. Heads are padded with zeros from 9/3 to 12/4, so that four ranks divide them. Half
of each MLP becomes the shared expert. Every routed expert is the other half with its neurons in another order,
and the routing weights add up to one, so the result is the same whichever two experts the router picks.

It uses numpy because the builder and the ingress, which also need the folder, load no torch.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from glm_ray.config.checkpoint_files import read_json
from glm_ray.models.loader.download import Snapshot

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VERSION = "1"  # of the rewriting; a change must not find the old result in the cache
_EXPERTS = 4
COPIED = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


def fetch_source(snapshot: Snapshot) -> Path:
    snapshot.fetch(["config.json", *COPIED])
    return snapshot.fetch_weights()


def checkpoint(snapshot: Snapshot) -> Path:
    """The rewritten folder, which is made once on each host for each commit of the source."""
    cache = Path(constants.HF_ASSETS_CACHE, "glm-ray", "demo")
    folder = cache / f"{snapshot.commit}-{_VERSION}"
    if folder.exists():
        return folder
    source = fetch_source(snapshot)
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not folder.exists():  # another process may have made it meanwhile
            unfinished = cache / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            rewrite(source, unfinished)
            unfinished.rename(folder)
    return folder


def rewrite(source: Path, target: Path) -> None:
    import ml_dtypes  # noqa: F401  # gives numpy bfloat16; at the top, it would cost every actor a second

    target.mkdir()
    for name in COPIED:
        shutil.copyfile(source / name, target / name)
    config = config_from(read_json(source / "config.json"))
    (target / "config.json").write_text(json.dumps(config, indent=2))
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    random = np.random.default_rng(0)
    for layer in range(config["num_hidden_layers"]):
        _pad_heads(tensors, f"model.layers.{layer}.self_attn", config)
        _split_mlp(tensors, f"model.layers.{layer}.mlp", random)
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    save_file(contiguous, target / "model.safetensors", metadata={"format": "pt"})


def config_from(source: dict[str, Any]) -> dict[str, Any]:
    kept = (
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
        *("rms_norm_eps", "rope_theta", "eos_token_id", "pad_token_id", "torch_dtype"),
    )
    return {key: source[key] for key in kept} | {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "head_dim": source["hidden_size"] // source["num_attention_heads"],
        "partial_rotary_factor": 1.0,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": source["intermediate_size"] // 2,
        "n_routed_experts": _EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "tie_word_embeddings": False,
    }


def _pad_heads(tensors: dict[str, np.ndarray], prefix: str, config: dict[str, Any]) -> None:
    query = config["num_attention_heads"] * config["head_dim"]
    key_value = config["num_key_value_heads"] * config["head_dim"]
    for name, axis, width in (("q", 0, query), ("k", 0, key_value), ("v", 0, key_value), ("o", 1, query)):
        matrix = tensors[f"{prefix}.{name}_proj.weight"]
        padding = [(0, 0), (0, 0)]
        padding[axis] = (0, width - matrix.shape[axis])
        tensors[f"{prefix}.{name}_proj.weight"] = np.pad(matrix, padding)


def _split_mlp(tensors: dict[str, np.ndarray], prefix: str, random: np.random.Generator) -> None:
    gate, up, down = (tensors.pop(f"{prefix}.{name}_proj.weight") for name in ("gate", "up", "down"))
    half, hidden = len(gate) // 2, gate.shape[1]
    neurons_of = {"shared_experts": np.arange(half)}
    neurons_of |= {f"experts.{expert}": half + random.permutation(half) for expert in range(_EXPERTS)}
    for expert_name, neurons in neurons_of.items():
        tensors[f"{prefix}.{expert_name}.gate_proj.weight"] = gate[neurons]
        tensors[f"{prefix}.{expert_name}.up_proj.weight"] = up[neurons]
        tensors[f"{prefix}.{expert_name}.down_proj.weight"] = down[:, neurons]
    tensors[f"{prefix}.gate.weight"] = random.normal(0, 0.02, (_EXPERTS, hidden)).astype(gate.dtype)
    tensors[f"{prefix}.gate.e_score_correction_bias"] = np.zeros(_EXPERTS, np.float32)
