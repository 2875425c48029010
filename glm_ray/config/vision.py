"""GLM-5.3-Flash's vision tower, and how images are sized for it. No torch."""

from typing import Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

TOWER_ROOT = "model.visual"  # the prefix of its tensors' names
_HEAD_WIDTHS = (16, 32, 64, 128)  # which the kernels take
MAX_CANVAS_PIXELS = 20 * 2**20  # A canvas goes to its replica in one frame, and a link ends at one that is too long.


class VisionConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """Fields keep their on-disk names and transformers' defaults."""

    # From `vision_config` in config.json.
    depth: PositiveInt = 24
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_heads: PositiveInt = 16
    out_hidden_size: PositiveInt = 1536
    projection_intermediate_size: PositiveInt = 10240
    patch_size: PositiveInt = 14
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    rms_norm_eps: PositiveFloat = 1e-5
    swiglu_limit: PositiveFloat = 10.0
    rope_theta: float = Field(default=10000.0, gt=1)

    # From the top level of that file.
    image_token_id: int = Field(default=154854, ge=0)

    # From `image_processor` in processor_config.json.
    min_image_tokens: PositiveInt = 16
    max_image_tokens: PositiveInt = 8000
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.26862954, 0.26130258, 0.27577711)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden_size / self.num_heads not in _HEAD_WIDTHS:
            raise ValueError("hidden_size should be num_heads times 16, 32, 64 or 128")
        if self.min_image_tokens > self.max_image_tokens:
            raise ValueError("min_image_tokens is more than max_image_tokens")
        if self.max_image_tokens > (max_tokens := MAX_CANVAS_PIXELS // self.token_side_pixels**2):
            raise ValueError(f"max_image_tokens should be at most {max_tokens}")
        return self

    @property
    def head_width(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def token_side_pixels(self) -> int:
        """One token stands for a square of this side."""
        return self.patch_size * self.spatial_merge_size

    @property
    def num_embedding_rows(self) -> int:
        """How many images' tokens a replica can hold at once."""
        return 2 * self.max_image_tokens

    @property
    def patches_per_token(self) -> int:
        return self.spatial_merge_size**2
