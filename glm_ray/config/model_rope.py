"""The kinds of rope scaling that a checkpoint's config may ask for, with transformers' keys. No torch."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator


class _Scaling(BaseModel, frozen=True, allow_inf_nan=False):
    """Rope that is slowed by `factor`, for a longer context than the model was first trained on."""

    factor: float = Field(ge=1, le=1024)
    original_max_position_embeddings: PositiveInt
    mscale_all_dim: float = Field(0, ge=0)

    def _mscale(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(self.factor)

    @property
    def positions(self) -> int:
        """How long a context the scaled rope is meant for."""
        return round(self.original_max_position_embeddings * self.factor)

    @property
    def amplitude(self) -> float:
        """The factor on the cosines and sines."""
        return 1.0

    @property
    def mla_softmax_gain(self) -> float:
        return self._mscale(self.mscale_all_dim) ** 2


class LinearScaling(_Scaling, frozen=True):
    rope_type: Literal["linear"]


class Llama3Scaling(_Scaling, frozen=True):
    rope_type: Literal["llama3"]
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor should be more than low_freq_factor")
        return self

    @property
    def positions(self) -> int:
        """Unlike the others, this factor does not say how much longer the context is."""
        return self.original_max_position_embeddings


class YarnScaling(_Scaling, frozen=True):
    rope_type: Literal["yarn"]
    attention_factor: PositiveFloat | None = None
    mscale: float = Field(0, ge=0)
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True

    @property
    def amplitude(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._mscale(self.mscale) / self._mscale(self.mscale_all_dim)
        return self._mscale(1)


RopeScaling = Annotated[LinearScaling | Llama3Scaling | YarnScaling, Field(discriminator="rope_type")]
