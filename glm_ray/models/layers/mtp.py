"""The checkpoint's multi-token prediction (MTP) layer, which guesses the token after next.

Its row at a position takes the model's normed hidden state there and the token that follows, and has a cache of its
own. A row leaves leads: first its normed output, which is the input of both the head and the next draft's row, and
then the positions that it selected, in a model whose later drafts reuse them.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata
from glm_ray.models.interface import Batch, Parts, RecurrentStateSpec
from glm_ray.models.layers.common import Layer, LoadAttention, Norm, Vocabulary


class DraftLayer:
    def __init__(self, parts: Parts, root: str, embed: Callable[[Tensor], Tensor], attention: LoadAttention) -> None:
        config, hidden = parts.config, parts.config.hidden_size
        prefix = f"{root}.layers.{config.num_hidden_layers}"
        self._embed = embed
        self._input_norms = Norm(parts, f"{prefix}.enorm"), Norm(parts, f"{prefix}.hnorm")
        self._join = parts.loader.plain_matrix(f"{prefix}.eh_proj.weight", (hidden, 2 * hidden))
        self._layer = Layer(parts, root, config.num_hidden_layers, attention)
        self._norm = Norm(parts, f"{prefix}.shared_head.norm")
        self.cache = self._layer.attention.cache
        self.draft_states = [RecurrentStateSpec("hidden", (hidden,), parts.loader.dtype)]
        if config.shared_draft_selection:
            self.draft_states.append(RecurrentStateSpec("selected", (config.shared_draft_selection,), torch.int32))

    def forward(self, batch: Batch, hidden: Tensor) -> list[Tensor]:
        return self._forward(replace(batch, shared={}), hidden)

    def _forward(self, batch: Batch, hidden: Tensor) -> list[Tensor]:
        inputs = zip(self._input_norms, (self._embed(batch.token_ids), hidden), strict=True)
        residual = torch.mm(torch.cat([norm(x, None, None)[0] for norm, x in inputs], 1), self._join.T)
        normed = self._norm(residual, self._layer(residual, None, batch), None)[0]
        return [normed, *(batch.shared[lead.name] for lead in self.draft_states[1:])]

    def extend(self, batch: Batch, draft_states: list[Tensor], first: AttentionMetadata) -> list[Tensor]:
        if len(draft_states) > 1:
            batch = replace(batch, shared={"selected": draft_states[1]}, selected_by=first)
        return self._forward(batch, draft_states[0])


def load_draft(parts: Parts, root: str, vocabulary: Vocabulary, attention: LoadAttention) -> DraftLayer | None:
    """Call it before the other layers load, so that a checkpoint that lacks it is refused at once."""
    return DraftLayer(parts, root, vocabulary.embed, attention) if parts.drafts else None
