"""The class for each `model_type`."""

from collections.abc import Callable

from glm_ray.models.glm4_moe import Glm4Moe
from glm_ray.models.interface import Model, Parts

FAMILIES: dict[str, Callable[[Parts], Model]] = {"glm4_moe": Glm4Moe}
