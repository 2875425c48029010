"""The embedding and the output head. Ranks divide the vocabulary.

The embedding table ends in rows for images, which negative token ids therefore select. In a sum, rank 0's count.
"""

import torch
from torch import Tensor

from glm_ray.models.interface import BuildContext


class Vocabulary:
    """A stage loads only the tables that it reads."""

    def __init__(self, context: BuildContext, embedding_name: str, head_name: str) -> None:
        config, loader = context.config, context.loader
        self._ops = context.ops
        self._group = context.group
        self._share = context.group.share(config.vocab_size, alignment=8)
        self.padded_size = self._share.size * context.group.size

        shape = (config.vocab_size, config.hidden_size)
        has_tied_head = context.stage.is_last and config.tie_word_embeddings
        if context.stage.is_first or context.loads_draft_layer or has_tied_head:
            self._embedding = loader.dequantised(embedding_name, shape, self._share)
        if context.num_image_rows:
            image_rows = self._embedding.new_zeros((context.num_image_rows, config.hidden_size))
            self._embedding = torch.cat([self._embedding, image_rows])
        if has_tied_head:
            self._head = self._embedding[: self._share.size]
        elif context.stage.is_last:
            self._head = loader.dequantised(head_name, shape, self._share)

    @property
    def image_embeddings(self) -> Tensor:
        return self._embedding[self._share.size :]

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens, hidden]"""
        if self._group.size == 1:
            return self._embedding[token_ids]  # `index_select` would copy up to 16 rows one after the other
        return self._group.all_reduce(self.embed_partially(token_ids))

    def embed_partially(self, token_ids: Tensor) -> Tensor:
        """One rank has each token's embedding, and the others have zeros to add to it."""
        offsets = token_ids - self._share.start
        is_local = token_ids < self._share.stop
        if self._group.rank > 0:
            is_local &= offsets >= 0
        return self._embedding[offsets * is_local].mul_(is_local[:, None])

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Fill `logits` [tokens, padded size] on every rank."""
        if self._group.size == 1:
            self._ops.linear_float32(hidden, self._head, logits)
        else:
            local_logits = logits.new_empty((len(hidden), self._share.size))
            self._group.gather_columns(self._ops.linear_float32(hidden, self._head, local_logits), logits)
