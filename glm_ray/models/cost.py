"""How much of a model's weights a step reads and multiplies, on all ranks together. No torch."""

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.vision import VisionConfig

FLOPS_PER_PAIR = 384  # of a query and a key, in one head
_BF16_BYTES = 2
_BLOCK_LAUNCH_TOKENS = 16  # however small the image, the host takes about as long to launch a block


class ModelCost:
    def __init__(self, config: ModelConfig) -> None:
        moe_layers = sum(not config.is_dense(layer) for layer in range(config.num_hidden_layers))
        routed_elements = moe_layers * config.n_routed_experts * 3 * config.moe_intermediate_size * config.hidden_size
        head_elements = config.vocab_size * config.hidden_size
        embedding_elements = head_elements  # a step looks up a few of these, which costs next to nothing
        dense_elements = config.matrix_elements() - routed_elements - head_elements - embedding_elements

        self._chosen_fraction = config.num_experts_per_tok / config.n_routed_experts
        self.weight_bytes = config.weight_bytes(_BF16_BYTES)
        self.head_bytes = _BF16_BYTES * head_elements
        # By bytes, since the routed experts may have a quarter of the others' bits.
        read_bytes = self.weight_bytes - _BF16_BYTES * embedding_elements
        self._routed_fraction = config.weight_bytes(_BF16_BYTES, routed_only=True) / read_bytes
        self.flops_per_token = 2 * (dense_elements + routed_elements * self._chosen_fraction)

    def block_tokens(self, vision: VisionConfig, image_tokens: int) -> int:
        """How many tokens of a prompt cost as much as taking an image through one block of the vision tower."""
        patches, width = image_tokens * vision.patches_per_token, vision.hidden_size
        gemm_flops = 2 * patches * width * (4 * width + 3 * vision.intermediate_size)
        attention_flops = 4 * patches**2 * width
        return _BLOCK_LAUNCH_TOKENS + int((gemm_flops + attention_flops) / self.flops_per_token)

    def share_read(self, num_tokens: int) -> float:
        """The fraction of the weights that a step reads, if routing is uniform."""
        unchosen_fraction = (1 - self._chosen_fraction) ** num_tokens
        return 1 - self._routed_fraction * unchosen_fraction
