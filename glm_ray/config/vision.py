"""GLM-5.3-Flash's vision tower, and how images are sized for it. No torch."""

from pydantic import BaseModel, PositiveInt


class VisionConfig(BaseModel, frozen=True):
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
    rms_norm_eps: float = 1e-5
    swiglu_limit: float = 10.0

    # From the top level of that file.
    image_token_id: int = 154854

    # From `image_processor` in processor_config.json.
    min_image_tokens: PositiveInt = 16
    max_image_tokens: PositiveInt = 8000
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)

    @property
    def token_side_pixels(self) -> int:
        """One token stands for a square of this side."""
        return self.patch_size * self.spatial_merge_size

    @property
    def patches_per_token(self) -> int:
        return self.spatial_merge_size**2
