"""The demo model, padded with zeros to shapes that the Hopper kernels take at TP1 and at TP4.

It computes the same function. The hidden size grows from 576 to 640, so RMSNorm's weight and epsilon make up for the
smaller mean square. Heads grow from 64 to 128, so the queries make up for the smaller softmax scale, and rope rotates
only the first half, as in GLM. Each rank's quarter of an expert grows from 192 neurons to 256. The first three layers
are dense again, also as in GLM. The rescaled tensors are stored in float32, and a bf16 engine rounds them.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from benchmarks.loading import weight_shapes
from benchmarks.slices import QUANTISATION_CONFIGS
from glm_ray.config.checkpoint_files import read_json
from glm_ray.config.model_files import read_config
from glm_ray.config.model_quantization import declared_quantisation
from glm_ray.config.settings import Settings
from glm_ray.integers import round_up
from glm_ray.models.loader import demo, download
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Safetensors
from glm_ray.models.loader.weights import WeightLoader
from glm_ray.models.quantization.formats import format_of

_TILE = 128
_RANKS = 4
_DENSE_LAYERS = 3


def demo_source() -> Path:
    """The model that the demo is made from. On a host with no network, $GLM_RAY_DEMO_SOURCE names a copy."""
    if folder := os.environ.get("GLM_RAY_DEMO_SOURCE"):
        return Path(folder)
    return demo.fetch_source(download.Snapshot(demo.SOURCE, download.resolve(demo.SOURCE, "main")))


def recast(source: Path, target: Path, quantisation: str | None) -> Path:
    scheme = declared_quantisation(QUANTISATION_CONFIGS[quantisation], target).schemes[0] if quantisation else None
    with tempfile.TemporaryDirectory() as scratch:
        demo.rewrite(source, folder := Path(scratch, "demo"))
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
        config, tensors = read_json(folder / "config.json"), load_file(folder / "model.safetensors")
        for layer in range(_DENSE_LAYERS):
            _make_dense(tensors, f"model.layers.{layer}.mlp")
        stored: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            padded = _padded(name, tensor, config)
            if scheme and name.endswith("_proj.weight"):
                stored |= format_of(scheme).quantise(name, padded.float())
            else:
                stored[name] = padded
        save_file(stored, target / "model.safetensors", metadata={"format": "pt"})
    (target / "config.json").write_text(json.dumps(_padded_config(config, quantisation), indent=2))
    return target


def dequantise(folder: Path, target: Path) -> Path:
    """The float32 checkpoint that a quantised recast stands for, which transformers can load."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
    config, values = read_config(folder), read_json(folder / "config.json")
    reader = TensorReader(Safetensors(folder), torch.device("cpu"), torch.float32, lambda _: None)
    loader, tensors = WeightLoader(reader, config), load_file(folder / "model.safetensors")
    plain = {name: tensor for name, tensor in tensors.items() if "_proj." not in name}
    for name, shape in weight_shapes(config, Settings(model=str(folder), dtype="bfloat16")).items():
        if name.endswith("_proj.weight"):
            plain[name] = loader.dequantised(name, shape)
    save_file(plain, target / "model.safetensors", metadata={"format": "pt"})
    del values["quantization_config"]
    (target / "config.json").write_text(json.dumps(values, indent=2))
    return target


def _whole_tiles(size: int) -> int:
    return round_up(size, _TILE)


def _padded_config(config: dict[str, Any], quantisation: str | None) -> dict[str, Any]:
    hidden_size = _whole_tiles(config["hidden_size"])
    changes = {
        "hidden_size": hidden_size,
        "rms_norm_eps": config["rms_norm_eps"] * config["hidden_size"] / hidden_size,
        "head_dim": _TILE,
        "partial_rotary_factor": config["head_dim"] / _TILE,
        "first_k_dense_replace": _DENSE_LAYERS,
        "moe_intermediate_size": _RANKS * _whole_tiles(config["moe_intermediate_size"] // _RANKS),
    }
    return config | changes | ({"quantization_config": QUANTISATION_CONFIGS[quantisation]} if quantisation else {})


def _make_dense(tensors: dict[str, Tensor], prefix: str) -> None:
    """The shared expert and any one routed expert are the two halves of the source's MLP."""
    parts = {name: tensors.pop(name) for name in list(tensors) if name.startswith(f"{prefix}.")}
    for matrix, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
        halves = [parts[f"{prefix}.{owner}.{matrix}.weight"] for owner in ("shared_experts", "experts.0")]
        tensors[f"{prefix}.{matrix}.weight"] = torch.cat(halves, axis)


def _pad_pieces(tensor: Tensor, piece_size: int) -> Tensor:
    """Pads each run of `piece_size` columns to whole tiles."""
    pieces = tensor.unflatten(-1, (-1, piece_size))
    return functional.pad(pieces, (0, _whole_tiles(piece_size) - piece_size)).flatten(-2)


def _padded(name: str, tensor: Tensor, config: dict[str, Any]) -> Tensor:
    hidden_size, head_dim = config["hidden_size"], config["head_dim"]
    if name.endswith("e_score_correction_bias"):
        return tensor
    if name.endswith("norm.weight"):
        tensor = tensor.float() * (hidden_size / _whole_tiles(hidden_size)) ** 0.5
    if name.endswith("q_proj.weight"):
        tensor = tensor.float() * (_TILE / head_dim) ** 0.5
    if not name.endswith("_proj.weight"):
        return _pad_pieces(tensor, hidden_size)
    writes_residual = name.endswith(("o_proj.weight", "down_proj.weight"))
    matrix = tensor.T if writes_residual else tensor  # [heads' columns or neurons, hidden]
    piece_size = head_dim if ".self_attn." in name else len(matrix) // _RANKS
    transposed = _pad_pieces(_pad_pieces(matrix, hidden_size).T, piece_size)
    return (transposed if writes_residual else transposed.T).contiguous()
