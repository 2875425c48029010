"""How much of a model's weights a step reads and multiplies, on all ranks together. No torch."""

from glm_ray.config.model_config import ModelConfig


class ModelCost:
    def __init__(self, config: ModelConfig) -> None:
        expert_layers = sum(not config.is_dense(layer) for layer in range(config.num_hidden_layers))
        routed = expert_layers * config.n_routed_experts * 3 * config.moe_intermediate_size * config.hidden_size
        head = config.vocab_size * config.hidden_size
        dense = config.weight_bytes(1) - routed - 2 * head
        self._chosen = config.num_experts_per_tok / config.n_routed_experts
        self._routed_share = routed / (dense + head + routed)
        self.weight_bytes, self.head_bytes = config.weight_bytes(2), 2 * head
        self.flops_per_token = 2 * (dense + routed * self._chosen)

    def share_read(self, rows: int) -> float:
        """Of the weights, if routing is uniform."""
        return 1 - self._routed_share * (1 - self._chosen) ** rows
