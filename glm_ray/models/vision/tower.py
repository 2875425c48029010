"""GLM-5.3-Flash's vision tower: from an image's canvas to the embeddings of its placeholder tokens."""

from torch import Tensor

from glm_ray.config.vision import TOWER_ROOT, VisionConfig
from glm_ray.errors import DeploymentError
from glm_ray.models.interface import BuildContext
from glm_ray.models.vision.block import Block
from glm_ray.models.vision.merger import Merger
from glm_ray.models.vision.patches import PatchEmbedding, PatchRope


class VisionTower:
    """One rank's share. All ranks make the same calls, and each gets the whole result.

    A result is all that one call hands to the next, which may overwrite it. So the blocks can be spread over steps, and
    how they are changes no bit. No call waits for the device, or compiles anything for a new size.
    """

    def __init__(self, context: BuildContext, config: VisionConfig) -> None:
        self._rope = PatchRope(config, context.device)
        try:
            self._embedding = PatchEmbedding(context, config)
            self._blocks = [Block(context, config, f"{TOWER_ROOT}.blocks.{index}") for index in range(config.depth)]
            self._merger = Merger(context, config)
        except DeploymentError as error:
            raise DeploymentError(f"{error} To do without the vision tower, set language_model_only: true.") from None

    def embed_patches(self, canvas: Tensor) -> Tensor:
        """From uint8 [height, width, 3] to [patches, hidden_size]."""
        return self._embedding(canvas)

    def run_blocks(self, hidden: Tensor, rows: int, columns: int, blocks: range) -> Tensor:
        """`rows` and `columns` count the canvas's tokens."""
        cos_sin = self._rope.cos_sin(rows, columns)
        for index in blocks:
            self._blocks[index](hidden, cos_sin)
        return hidden

    def merge(self, hidden: Tensor) -> Tensor:
        """To [tokens, out_hidden_size]."""
        return self._merger(hidden)
