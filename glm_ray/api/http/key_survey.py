"""Decides, from which nodes have API keys, whether a deployment must require one."""

from typing import NamedTuple

from glm_ray.api.http.keys import KEYS_VARIABLE, ApiKeys, missing_key_error
from glm_ray.config.settings import Settings


class NodeKeys(NamedTuple):
    hostname: str
    are_set: bool


def require_keys_if_found(settings: Settings, nodes: list[NodeKeys]) -> Settings:
    """If any node or this process has keys, all nodes must, including those that join later."""
    with_keys = [node.hostname for node in nodes if node.are_set]
    without_keys = [node.hostname for node in nodes if not node.are_set]
    if settings.require_api_key is False or not (with_keys or ApiKeys(settings).are_set):
        return settings
    if without_keys:
        owner = with_keys[0] if with_keys else "the process that builds the application"
        raise missing_key_error(f"{KEYS_VARIABLE} is set for {owner}", without_keys[0])
    return settings.model_copy(update={"require_api_key": True})
