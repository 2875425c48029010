"""Which weight format a checkpoint's config declares. models/quantization/ loads and runs the formats. No torch."""

from pathlib import Path
from typing import Any, Literal

from glm_ray.errors import DeploymentError

Quantisation = Literal["channel", "block"]  # FP8 with a scale per output channel, or per block
BYTES_PER_WEIGHT: dict[Quantisation, int] = {"channel": 1, "block": 1}  # for estimates, so without the scales
SCALE_BLOCK = 128  # rows and columns


def declared_quantisation(quantization_config: dict[str, Any], path: Path) -> Quantisation | None:
    """None for an unquantised checkpoint. `path` is the file that the section came from."""
    if not quantization_config:
        return None
    method, block = quantization_config.get("quant_method"), [SCALE_BLOCK, SCALE_BLOCK]
    if method == "fp8":
        is_e4m3 = quantization_config.get("fmt", "e4m3") == "e4m3"
        if is_e4m3 and quantization_config.get("weight_block_size") == block:
            return "block"
    if method == "compressed-tensors":
        groups = quantization_config.get("config_groups") or {}
        schemes = [group.get("weights") or {} for group in groups.values()]
        if schemes and all(scheme.get("type") == "float" and scheme.get("num_bits") == 8 for scheme in schemes):
            if all(scheme.get("strategy") == "channel" for scheme in schemes):
                return "channel"
            if all(scheme.get("block_structure") == block for scheme in schemes):
                return "block"
    raise DeploymentError(
        f"{path} asks for a {method!r} quantisation that glm-ray can't load. "
        "Use a bf16, per-channel FP8 or 128x128-block FP8 (e4m3) checkpoint."
    )
