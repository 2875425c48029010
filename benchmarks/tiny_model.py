"""For the benchmarks that measure the API, and never run a model."""

import json
from pathlib import Path

_SMALLEST_MODEL = {
    "model_type": "glm4_moe",
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 1,
    "num_experts_per_tok": 1,
}


def write_config(folder: Path, vocab_size: int, max_position_embeddings: int, **other_keys: object) -> None:
    sizes = {"vocab_size": vocab_size, "max_position_embeddings": max_position_embeddings}
    (folder / "config.json").write_text(json.dumps(_SMALLEST_MODEL | sizes | other_keys))
