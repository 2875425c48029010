"""The checkpoint's multi-token prediction (MTP) layer, which guesses the token after next.

At each position it takes the model's normed hidden state there and the token that follows. It has a cache of its own,
and a plain residual connection in every family.

Its draft states are its normed output, which is the input of both the output head and the next draft, and, in a model
whose later drafts reuse them, the positions that its indexer selected.
"""

import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata
from glm_ray.models.interface import Batch, BuildContext, RecurrentStateSpec
from glm_ray.models.layers.attention.interface import CrossLayerState, LoadAttention
from glm_ray.models.layers.decoder_layer import DecoderLayer
from glm_ray.models.layers.residual import PlainResidual, RmsNorm
from glm_ray.models.layers.vocabulary import Vocabulary


class DraftLayer:
    def __init__(self, context: BuildContext, root: str, vocabulary: Vocabulary, load_attention: LoadAttention) -> None:
        config, hidden_size = context.config, context.config.hidden_size
        layer = config.num_hidden_layers
        prefix = f"{root}.layers.{layer}"
        self._ops, self._vocabulary = context.ops, vocabulary
        self._sees_images = context.stage.is_first
        self._residual_kind = PlainResidual()
        self._embedding_norm = RmsNorm(context, f"{prefix}.enorm")
        self._hidden_norm = RmsNorm(context, f"{prefix}.hnorm")
        self._eh_proj = context.loader.dequantised(f"{prefix}.eh_proj.weight", (hidden_size, 2 * hidden_size))
        self._layer = DecoderLayer(context, root, layer, load_attention, self._residual_kind)
        self._output = self._residual_kind.load_output_connection(
            context, RmsNorm(context, f"{prefix}.shared_head.norm")
        )

        self.cache = self._layer.attention.cache
        self.draft_states = [RecurrentStateSpec("hidden", (hidden_size,), context.dtype)]
        self._reuses_selection = config.draft_selection_size > 0
        if self._reuses_selection:
            self.draft_states.append(RecurrentStateSpec("selected", (config.draft_selection_size,), torch.int32))

    def forward(self, batch: Batch, hidden: Tensor) -> list[Tensor]:
        return self._forward(batch, hidden, CrossLayerState())

    def extend(self, batch: Batch, draft_states: list[Tensor], first: AttentionMetadata) -> list[Tensor]:
        if not self._reuses_selection:
            return self.forward(batch, draft_states[0])
        hidden, selected = draft_states
        return self._forward(batch, hidden, CrossLayerState(selected=selected, selected_for=first))

    def _forward(self, batch: Batch, hidden: Tensor, cross_layer: CrossLayerState) -> list[Tensor]:
        residual = self._residual_kind.start(self._combine_inputs(batch.token_ids, hidden))
        self._layer(residual, batch, cross_layer)
        output = self._output.add_norm(residual, input_group=None).plain  # [tokens, hidden]
        if not self._reuses_selection:
            return [output]
        assert cross_layer.selected is not None
        return [output, cross_layer.selected]

    def _combine_inputs(self, token_ids: Tensor, hidden: Tensor) -> Tensor:
        """Images' embeddings stay on the first stage. Elsewhere token 0 stands for them, which only drafts feel."""
        embeddings = self._vocabulary.embed(token_ids if self._sees_images else token_ids.clamp(min=0))
        both = torch.cat([self._embedding_norm(embeddings), self._hidden_norm(hidden)], 1)  # [tokens, 2 * hidden]
        return self._ops.linear_plain(both, self._eh_proj)
