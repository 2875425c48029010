"""One block of the vision tower: attention among all of an image's patches, and then an MLP."""

import torch
from torch import Tensor

from glm_ray.config.vision import VisionConfig
from glm_ray.distributed.group import Share
from glm_ray.models.interface import BuildContext
from glm_ray.models.vision.layers import Mlp, load_columns, load_rows


class Block:
    """Ranks divide the heads and the neurons."""

    def __init__(self, context: BuildContext, config: VisionConfig, prefix: str) -> None:
        self._ops, self._group = context.ops, context.group
        self._eps, self._head_width = config.rms_norm_eps, config.head_width
        loader, hidden = context.loader, config.hidden_size
        start, stop, size = own = context.group.share(config.num_heads).times(config.head_width)
        parts = [(f"{prefix}.attn.qkv", Share(part * hidden + start, part * hidden + stop, size)) for part in range(3)]
        head_norms = [loader.vector(f"{prefix}.attn.{name}_norm.weight", config.head_width) for name in "qk"]

        self._attention_norm = loader.vector(f"{prefix}.norm1.weight", hidden)
        self._qkv = load_rows(context, (3 * hidden, hidden), parts)
        self._head_norms = torch.stack(head_norms)
        self._output = load_columns(context, f"{prefix}.attn.proj", (hidden, hidden), own)
        self._mlp_norm = loader.vector(f"{prefix}.norm2.weight", hidden)
        self._mlp = Mlp(context, f"{prefix}.mlp", hidden, config.intermediate_size, config.swiglu_limit, has_bias=True)

    def __call__(self, hidden: Tensor, cos_sin: Tensor) -> None:
        """Updates `hidden` in place. The last sum is not left to the next block's norm, which may be steps later."""
        normed, _ = self._ops.add_rms_norm(hidden, None, self._attention_norm, self._eps, None)
        normed, _ = self._ops.add_rms_norm(hidden, self._attend(normed, cos_sin), self._mlp_norm, self._eps, None)
        hidden += self._mlp(normed)

    def _attend(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        qkv = self._qkv(x).unflatten(1, (3, -1, self._head_width))
        q, k = self._ops.norm_and_rotate_heads(qkv, self._head_norms, self._eps, cos_sin).unbind(1)
        return self._group.all_reduce(self._output(self._ops.image_attention(q, k, qkv[:, 2]).flatten(1)))
