"""Reads whether a glm5_next checkpoint can take images, and how. No torch.

A checkpoint that can't is served as a text model. The reasons name no path, since they are hashed with the config,
which every host must agree on, and are shown to clients.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from glm_ray.config.checkpoint_files import INDEX_FILE, absence_note, read_index, read_json, required_files, tower_files
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.vision import TOWER_ROOT, VisionConfig
from glm_ray.errors import DeploymentError, describe

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_FIRST_TENSOR = f"{TOWER_ROOT}.patch_embed.proj.weight"  # a convolution's, which no quantiser renames
_PROCESSOR_FIELDS = ("min_image_tokens", "max_image_tokens", "image_mean", "image_std")
_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
# The only values that are implemented, which are also transformers' defaults.
_FIXED_IN_TOWER = {"hidden_act": "silu", "attention_bias": True, "in_channels": 3}
_FIXED_IN_PROCESSOR = {
    "do_convert_rgb": True,
    "do_resize": True,
    "resample": 3,  # bicubic
    "patch_expand_factor": 1,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}


class NoVisionError(Exception):
    """Its message is the reason, as a clause."""


def read_vision(folder: Path, outer: dict[str, Any], text: ModelConfig) -> VisionConfig:
    """`outer` is the contents of config.json."""
    tower = _object(outer.get("vision_config"), "vision_config")
    if not tower:
        raise NoVisionError("its config.json has no vision_config")
    _check_tensors(folder, text.num_hidden_layers)
    processor = _read_processor(folder)
    fields = {_ALIASES.get(key, key): value for key, value in tower.items() if key not in _PROCESSOR_FIELDS}
    fields |= _rope(tower) | {"image_token_id": outer.get("image_token_id")}
    fields |= {key: processor.get(key) for key in _PROCESSOR_FIELDS}
    try:
        vision = VisionConfig.model_validate({key: value for key, value in fields.items() if value is not None})
    except ValidationError as error:
        raise NoVisionError(f"its vision_config or image processor can't be served ({describe(error)})") from None

    _require("vision_config", tower, _FIXED_IN_TOWER)
    _require("vision_config", vision.model_dump(), {"out_hidden_size": text.hidden_size})
    patches = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
    _require("image processor", processor, _FIXED_IN_PROCESSOR | patches | {"merge_size": vision.spatial_merge_size})
    if not str(kind := processor.get("image_processor_type") or "Glm5Next").startswith("Glm5Next"):
        raise NoVisionError(f"its image_processor_type is {kind!r}, and glm-ray needs 'Glm5NextImageProcessor'")
    if vision.image_token_id >= text.vocab_size:
        raise NoVisionError(f"its image_token_id, {vision.image_token_id}, is beyond its vocab_size")
    return vision


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise NoVisionError(f"its {name} is not a JSON object")
    return value or {}


def _require(name: str, values: dict[str, Any], needed: dict[str, Any]) -> None:
    """A key that is null counts as absent."""
    for key, expected in needed.items():
        value = values.get(key)
        is_close = (
            isinstance(value, float) and isinstance(expected, float) and math.isclose(value, expected, rel_tol=1e-6)
        )
        if value not in (None, expected) and not is_close:
            raise NoVisionError(f"its {name} has {key}: {value!r}, and glm-ray needs {expected!r}")


def _rope(tower: dict[str, Any]) -> dict[str, Any]:
    rope = _object(tower.get("rope_scaling") or tower.get("rope_parameters"), "vision_config's rope_parameters")
    if (rope_type := rope.get("rope_type") or rope.get("type") or "default") not in ("default", "axial"):
        raise NoVisionError(f"its vision_config has rope_type: {rope_type!r}, and glm-ray needs 'axial'")
    return {"rope_theta": rope.get("rope_theta") or tower.get("rope_theta")}


def _read_processor(folder: Path) -> dict[str, Any]:
    """As in transformers, the older file counts only if the newer has no such section. With neither, it is empty."""
    newer, older = PROCESSOR_FILES
    section = _read(folder, newer).get("image_processor")
    return _read(folder, older) if section is None else _object(section, "image_processor")


def _read(folder: Path, name: str) -> dict[str, Any]:
    try:
        return read_json(folder / name, required=False)
    except DeploymentError:
        raise NoVisionError(f"its {name} can't be read as a JSON object") from None


def _check_tensors(folder: Path, draft_layer: int) -> None:
    """Raises if the files show that the tower was dropped. A folder with no weights, as for dummy ones, doesn't."""
    is_in_hub_cache = folder.parent.name == "snapshots"
    if not (_will_have_tower(folder) if is_in_hub_cache else _has_tower(folder, draft_layer)):
        raise NoVisionError("its checkpoint has no vision tower")


def _will_have_tower(snapshot: Path) -> bool:
    """In the hub's cache, the answer must not depend on which weights have arrived."""
    index = _read(snapshot, INDEX_FILE).get("weight_map")
    if not isinstance(index, dict):
        return True
    is_dropped = any(absence_note(snapshot, file).exists() for file in tower_files(index))
    return _FIRST_TENSOR in index and not is_dropped


def _has_tower(folder: Path, draft_layer: int) -> bool:
    try:
        index = read_index(folder)
    except DeploymentError:
        raise NoVisionError(f"its {INDEX_FILE} can't be read") from None
    if not index:
        paths = list(folder.glob("*.safetensors"))
        return not paths or _may_hold_first_tensor(paths)
    if _FIRST_TENSOR not in index:
        return False
    if not all((folder / file).exists() for file in required_files(index, draft_layer)):
        return True  # it has one stage's files, or none, so only the index can tell
    has_files = all((folder / file).exists() for file in tower_files(index))
    return has_files and _may_hold_first_tensor([folder / index[_FIRST_TENSOR]])


def _may_hold_first_tensor(paths: Iterable[Path]) -> bool:
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                names = file.keys()
        except (OSError, SafetensorError):
            return True  # the loader says what is wrong with the file
        if _FIRST_TENSOR in names:
            return True
    return False
