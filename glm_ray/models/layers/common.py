"""Layers that the families share. Outputs of MLPs are one rank's part: the caller adds the ranks up."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from glm_ray.kernels.interface import Activations, Routing, Weight
from glm_ray.models.interface import Batch, CacheSpec, Parts


class RankSum:
    """The all-reduce of hidden states, where no norm follows at once."""

    def __init__(self, parts: Parts) -> None:
        self._ops, self._group = parts.ops, parts.group

    def __call__(self, part: Tensor) -> Tensor:
        all_reduce_buffers = self._group.all_reduce_buffers_for(part)
        return (
            self._ops.one_shot_all_reduce(part, all_reduce_buffers)
            if all_reduce_buffers
            else self._group.all_reduce(part)
        )


class Norm:
    def __init__(self, parts: Parts, name: str) -> None:
        self._ops, self._ranks, self._eps = parts.ops, parts.group, parts.config.rms_norm_eps
        self._weight = parts.loader.vector(f"{name}.weight", parts.config.hidden_size)

    def __call__(self, residual: Tensor, part: Tensor | None, group: int | None) -> tuple[Tensor, Activations]:
        """Add all ranks' `part` to `residual` in place. Returns the norm, plain and quantised for the next product."""
        if part is not None and (all_reduce_buffers := self._ranks.all_reduce_buffers_for(part)):
            return self._ops.all_reduce_add_rms_norm(residual, part, self._weight, self._eps, group, all_reduce_buffers)
        update = None if part is None else self._ranks.all_reduce(part)
        return self._ops.add_rms_norm(residual, update, self._weight, self._eps, group)


class Vocabulary:
    """The embedding and the output head, each split by token."""

    def __init__(self, parts: Parts, embedding_name: str, head_name: str) -> None:
        config = parts.config
        self._ops, self._group, self._sum = parts.ops, parts.group, RankSum(parts)
        self._share = parts.group.share(config.vocab_size, alignment=8)
        shape = (config.vocab_size, config.hidden_size)
        self._embedding = self._head = parts.loader.plain_matrix(embedding_name, shape, self._share)
        if not config.tie_word_embeddings:
            self._head = parts.loader.plain_matrix(head_name, shape, self._share)
        self.width = self._share.size * parts.group.size

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._embedding.index_select(0, token_ids)
        offsets = token_ids - self._share.start
        own = (offsets >= 0) & (token_ids < self._share.stop)
        return self._sum(self._embedding.index_select(0, offsets * own) * own[:, None])

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        if self._group.size == 1:
            self._ops.linear_float32(hidden, self._head, logits)
        else:
            own = logits.new_empty((len(hidden), self._share.size))
            self._group.gather_columns(self._ops.linear_float32(hidden, self._head, own), logits)


def _load_swiglu(parts: Parts, prefix: str, width: int) -> tuple[Weight, Weight]:
    """This rank's neurons, padded to a width that suits the tensor cores and the grid of block scales."""
    loader, hidden = parts.loader, parts.config.hidden_size
    neurons = parts.group.share(width, alignment=64 if parts.config.quantisation == "block" else 32)
    gate, up = (loader.matrix(f"{prefix}.{name}_proj.weight", (width, hidden), neurons) for name in ("gate", "up"))
    down = loader.matrix(f"{prefix}.down_proj.weight", (hidden, width), columns=neurons)
    return loader.concatenate([gate, up]), down


class DenseMlp:
    def __init__(self, parts: Parts, weights: tuple[Weight, Weight]) -> None:
        self._ops, self._limit = parts.ops, parts.config.swiglu_limit
        self._gate_up, self._down = weights
        self.input_group = self._gate_up.input_group

    def __call__(self, plain: Tensor, x: Activations) -> Tensor:
        hidden = self._ops.swiglu(x, self._gate_up, plain.dtype, self._limit)  # [rows, width / ranks]
        return self._ops.linear(self._ops.quantise(hidden, self._down.input_group), self._down, plain.dtype)


class MixtureOfExperts:
    """Every rank holds a slice of every expert, and routes alike. A shared expert like the others is one of them."""

    def __init__(self, parts: Parts, prefix: str) -> None:
        config, loader = parts.config, parts.loader
        experts, width = config.n_routed_experts, config.moe_intermediate_size
        self._ops, self._limit = parts.ops, config.swiglu_limit
        self._router = loader.plain_matrix(f"{prefix}.gate.weight", (experts, config.hidden_size))
        self._bias = loader.float32(f"{prefix}.gate.e_score_correction_bias", (experts,))
        first = _load_swiglu(parts, f"{prefix}.experts.0", width)
        shared = _load_swiglu(parts, f"{prefix}.shared_experts", width * config.n_shared_experts)
        is_alike = all(map(Weight.is_like, first, shared))
        loaded = {0: first, experts: shared}
        self._gate_up, self._down = loader.stack(
            experts + is_alike, lambda n: loaded.get(n) or _load_swiglu(parts, f"{prefix}.experts.{n}", width)
        )
        self._shared = None if is_alike else DenseMlp(parts, shared)
        self._routing = Routing(
            top_k=config.num_experts_per_tok,
            scoring=config.scoring_func,
            renormalise=config.norm_topk_prob,
            num_groups=config.n_group,
            kept_groups=config.topk_group,
            factor=config.routed_scaling_factor,
            adds_shared=is_alike,
        )
        self.input_group = self._gate_up.input_group

    def __call__(self, plain: Tensor, x: Activations) -> Tensor:
        ops, shared = self._ops, None
        logits = ops.linear_float32(plain, self._router)  # [rows, experts]
        expert_ids, weights = ops.grouped_top_k(logits, self._bias, self._routing)  # [rows, routes]
        if self._shared:
            group = self._shared.input_group
            shared = self._shared(plain, x if group == self.input_group else ops.quantise(plain, group))
        return ops.routed_experts(x, expert_ids, weights, self._gate_up, self._down, plain.dtype, shared, self._limit)


def load_mlp(parts: Parts, prefix: str, layer: int) -> DenseMlp | MixtureOfExperts:
    if parts.config.is_dense(layer):
        return DenseMlp(parts, _load_swiglu(parts, prefix, parts.config.intermediate_size))
    return MixtureOfExperts(parts, prefix)


class Attention(Protocol):
    @property
    def cache(self) -> Sequence[CacheSpec]: ...

    @property
    def input_group(self) -> int | None: ...

    def __call__(self, plain: Tensor, x: Activations, batch: Batch) -> Tensor:
        """From the normed input, plain and quantised by `input_group`, to this rank's part of the output."""


LoadAttention = Callable[[str, int], Attention]  # from its tensors' prefix and the layer's index


class Layer:
    """Attention and an MLP around one residual stream."""

    def __init__(self, parts: Parts, root: str, index: int, load_attention: LoadAttention) -> None:
        prefix = f"{root}.layers.{index}"
        self._attention_norm = Norm(parts, f"{prefix}.input_layernorm")
        self.attention = load_attention(f"{prefix}.self_attn", index)
        self._mlp_norm = Norm(parts, f"{prefix}.post_attention_layernorm")
        self._mlp = load_mlp(parts, f"{prefix}.mlp", index)

    def __call__(self, residual: Tensor, part: Tensor | None, batch: Batch) -> Tensor:
        """Each norm first adds the output before it to `residual`, so a layer returns this rank's part of its last."""
        plain, x = self._attention_norm(residual, part, self.attention.input_group)
        return self._mlp(*self._mlp_norm(residual, self.attention(plain, x, batch), self._mlp.input_group))
