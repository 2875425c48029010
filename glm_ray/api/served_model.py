"""What the API knows of the model: its names, its text handling and its defaults."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from llguidance import LLTokenizer

from glm_ray.api.chat.markup import MarkupEscaper
from glm_ray.api.chat.template import DUMMY_TEMPLATE, ChatTemplate
from glm_ray.api.images.cache import ImageCache
from glm_ray.api.tokenization.tokenizer import Tokenizer
from glm_ray.config.api_settings import GenerationOverrides
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.config.vision import VisionConfig
from glm_ray.errors import RequestError
from glm_ray.log import logger

_ROLE_MARKERS = ("<|endoftext|>", "<|user|>", "<|observation|>", "<|assistant|>", "<|system|>")


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    config: ModelConfig
    tokenizer: Tokenizer
    template: ChatTemplate | None
    template_defaults: dict[str, Any] = field(default_factory=dict)
    overrides: GenerationOverrides = field(default_factory=GenerationOverrides)
    vision: VisionConfig | None = None  # None if the replicas have no tower
    allowed_media_domains: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, settings: Settings, folder: Path) -> Self:
        config, template = read_config(folder), ChatTemplate.read(folder, settings.chat_template)
        if settings.load_format == "dummy" and not (folder / "tokenizer.json").exists():
            tokenizer, template = Tokenizer.stand_in(config.vocab_size), template or ChatTemplate(DUMMY_TEMPLATE)
        else:
            tokenizer = Tokenizer.read(folder)
        return cls(
            names=settings.served_names,
            config=config,
            tokenizer=tokenizer,
            template=template,
            template_defaults=settings.default_chat_template_kwargs,
            overrides=settings.override_generation_config,
            vision=settings.vision(config),
            allowed_media_domains=settings.allowed_media_domains,
        )

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def sampling_defaults(self) -> dict[str, float]:
        return self.config.sampling_defaults | self.overrides.sampling_defaults

    def capped(self, max_tokens: int) -> int:
        return min(max_tokens, self.overrides.max_new_tokens or max_tokens)

    @property
    def why_no_images(self) -> str | None:
        """None if it takes images."""
        if self.config.vision is None:
            return self.config.no_vision_reason or "it serves a text model"
        if self.vision is None:
            return "language_model_only is set"
        if self.template is None or self.template.image_frame is None:
            return "its chat template writes no placeholder for an image"
        return None

    @cached_property
    def image_cache(self) -> ImageCache:
        return ImageCache()

    @cached_property
    def markup_escaper(self) -> MarkupEscaper:
        return MarkupEscaper(self.tokenizer)

    @cached_property
    def chat_stop_ids(self) -> list[int]:
        """GLM ends its turn by starting the next one, and trainers often save only one of those ids as EOS."""
        marker_ids = map(self.tokenizer.backend.token_to_id, _ROLE_MARKERS)
        known_ids = [token_id for token_id in marker_ids if token_id is not None and token_id < self.config.vocab_size]
        return list(dict.fromkeys(self.config.eos_token_ids + known_ids))

    @cached_property
    def vocabulary(self) -> LLTokenizer | None:
        """The tokenizer as grammars need it, which takes a second to make. None if llguidance can't use this one.

        A grammar ends with any of `chat_stop_ids`, so a request that has one must stop at them all.
        """
        try:
            return LLTokenizer(self.tokenizer.backend.to_str(), self.config.vocab_size, self.chat_stop_ids)
        except ValueError as error:
            logger.warning("This checkpoint can't have structured output: %s", error)
            return None

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            message = f"The model {name[:256]!r} does not exist. This server has {', '.join(map(repr, self.names))}."
            raise RequestError(message, 404, "model", "model_not_found")
