"""Which of a checkpoint's tensors a stage reads, by their names. No torch."""

import re
from typing import NamedTuple, Self

from glm_ray.config.checkpoint_files import is_of_tower
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Role, Settings
from glm_ray.config.stages import Stage


def layer_of(name: str) -> int | None:
    return int(found[1]) if (found := re.search(r"\.layers\.(\d+)\.", name)) else None


class StageTensors(NamedTuple):
    """The draft layer belongs to the last stage, whether or not the replica drafts."""

    stage: Stage
    has_embedding: bool
    has_tower: bool

    @classmethod
    def of(cls, settings: Settings, config: ModelConfig, role: Role, stage: Stage) -> Self:
        last_embeds = config.tie_word_embeddings or settings.uses_draft_layer(config)
        has_tower = stage.is_first and settings.takes_prompts(role) and settings.vision(config) is not None
        return cls(stage, stage.is_first or (stage.is_last and last_embeds), has_tower)

    @classmethod
    def of_whole_model(cls, settings: Settings, config: ModelConfig) -> Self:
        return cls.of(settings, config, settings.roles[0], Stage(range(config.num_hidden_layers)))

    @property
    def draft_layer(self) -> int | None:
        return self.stage.layers.stop if self.stage.is_last else None

    def includes(self, name: str) -> bool:
        if is_of_tower(name):
            return self.has_tower
        if (layer := layer_of(name)) is not None:
            return layer in self.stage.layers or (self.stage.is_last and layer >= self.stage.layers.stop)
        return self.has_embedding if "embed_tokens" in name else self.stage.is_last
