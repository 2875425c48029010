"""The mixture of experts. Every rank routes alike and holds a slice of every expert, so the output is a partial sum."""

from torch import Tensor

from glm_ray.kernels.interface import Activations, Routing
from glm_ray.models.interface import BuildContext
from glm_ray.models.layers.halves import Gathered
from glm_ray.models.layers.linear import Normed
from glm_ray.models.layers.mlp import DenseMlp, SwigluMatrices, load_swiglu
from glm_ray.models.quantization.interface import Matrix


class MixtureOfExperts:
    """A shared expert of the routed ones' shape and format is stacked after them, and every token is routed to it too.

    That saves its own launches. Any other shared expert is a dense MLP beside them.
    """

    def __init__(self, context: BuildContext, prefix: str) -> None:
        config, loader = context.config, context.loader
        num_routed, num_neurons = config.n_routed_experts, config.moe_intermediate_size
        self._ops = context.ops
        self._dtype = context.dtype
        self._limit = config.swiglu_limit
        self._router = loader.dequantised(f"{prefix}.gate.weight", (num_routed, config.hidden_size))
        self._router_bias = loader.float32(f"{prefix}.gate.e_score_correction_bias", (num_routed,))

        first = load_swiglu(context, f"{prefix}.experts.0", num_neurons)
        shared = load_swiglu(context, f"{prefix}.shared_experts", num_neurons * config.n_shared_experts)
        stacks_shared = all(map(Matrix.can_stack_with, first, shared))
        self._shared = None if stacks_shared else DenseMlp(context, shared)

        def load_expert(expert: int) -> SwigluMatrices:
            if expert == 0:
                return first
            if expert == num_routed:
                return shared
            return load_swiglu(context, f"{prefix}.experts.{expert}", num_neurons)

        gate_up, down = loader.stack_experts(num_routed + 1 if stacks_shared else num_routed, load_expert)
        self._gate_up = gate_up.weight  # [experts, 2 * local neurons, hidden]
        self._down = down.weight  # [experts, hidden, local neurons]
        self.input_group = self._gate_up.input_group
        # A shared expert that takes its input in another form makes it from the plain one.
        self._needs_plain = self._shared is not None and self._shared.input_group != self.input_group
        self._routing = Routing(
            top_k=config.num_experts_per_tok,
            scoring=config.scoring_func,
            renormalise=config.norm_topk_prob,
            num_groups=config.n_group,
            kept_groups=config.topk_group,
            factor=config.routed_scaling_factor,
            adds_shared=stacks_shared,
        )

    def __call__(self, x: Normed) -> Tensor:
        return self._run_experts(x.quantised, x.plain if self._needs_plain else None, *self._route(x))

    def prepare_share(self, x: Normed) -> Gathered:
        inputs = Activations(x.plain) if self._needs_plain else x.quantised
        return [*inputs, *self._route(x)]

    def apply(self, inputs: Gathered) -> Tensor:
        values, scale, *routes = inputs
        if self._needs_plain:
            return self._run_experts(self._ops.quantise(values, self.input_group), values, *routes)
        return self._run_experts(Activations(values, scale), None, *routes)

    def _route(self, x: Normed) -> tuple[Tensor, Tensor]:
        ops = self._ops
        logits = ops.linear_float32(x.plain, self._router)  # [tokens, routed experts]
        expert_ids, weights = ops.grouped_top_k(logits, self._router_bias, self._routing)  # [tokens, routes]
        return expert_ids, weights

    def _run_experts(self, x: Activations, plain: Tensor | None, expert_ids: Tensor, weights: Tensor) -> Tensor:
        ops, shared_output = self._ops, None
        if shared := self._shared:
            shared_output = shared.apply(x if plain is None else ops.quantise(plain, shared.input_group))
        return ops.routed_experts(
            x, expert_ids, weights, self._gate_up, self._down, self._dtype, shared_output, self._limit
        )  # [tokens, hidden]
