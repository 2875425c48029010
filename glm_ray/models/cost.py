"""How much of a model's weights a step reads and multiplies, on all ranks together. No torch."""

from glm_ray.config.model_config import ModelConfig

FLOPS_PER_PAIR = 384  # of a query and a key, in one head
_BF16_BYTES = 2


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

    def share_read(self, num_tokens: int) -> float:
        """The fraction of the weights that a step reads, if routing is uniform."""
        unchosen_fraction = (1 - self._chosen_fraction) ** num_tokens
        return 1 - self._routed_fraction * unchosen_fraction
