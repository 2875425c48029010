"""The class for each `model_type`."""

from collections.abc import Callable
from typing import Any

from glm_ray.models.glm4_moe import Glm4Moe
from glm_ray.models.glm4_moe_lite import Glm4MoeLite
from glm_ray.models.glm5_next import Glm5Next
from glm_ray.models.glm_moe_dsa import GlmMoeDsa
from glm_ray.models.interface import Model, Parts

FAMILIES: dict[str, Callable[[Parts[Any]], Model]] = {
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "glm_moe_dsa": GlmMoeDsa,
    "glm5_next": Glm5Next,
    "glm5_next_text": Glm5Next,
}
