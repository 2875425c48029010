"""Runs the vision tower's part of a step, on one rank. scheduler/images.py says what that is."""

import numpy as np
import torch
from torch import Tensor

from glm_ray.config.vision import VisionConfig
from glm_ray.distributed.group import Group
from glm_ray.ipc.scheduler_output import Encode
from glm_ray.kernels.interface import upload
from glm_ray.models.vision.tower import VisionTower


class ImageEncoder:
    def __init__(self, tower: VisionTower, config: VisionConfig, group: Group, embeddings: Tensor) -> None:
        """`embeddings` are the model's `image_embeddings`."""
        self._config, self._tower, self._group, self._embeddings = config, tower, group, embeddings
        # Between two steps, the patches of each token of an unfinished image.
        self._patches = embeddings.new_zeros((len(embeddings), config.patches_per_token, config.hidden_size))
        self.buffer_bytes = embeddings.nbytes + self._patches.nbytes

    def run(self, encode: Encode) -> None:
        token_ids = upload(np.array(encode.token_ids), self._embeddings.device)
        if encode.first_block == 0:
            hidden = self._tower.embed_patches(self._canvas(encode))
        else:
            hidden = self._patches[token_ids].flatten(0, 1)
        blocks = range(encode.first_block, encode.stop_block)
        hidden = self._tower.run_blocks(hidden, encode.rows, encode.columns, blocks)
        if encode.stop_block < self._config.depth:
            self._patches[token_ids] = hidden.unflatten(0, (len(token_ids), -1))
        else:
            self._embeddings[token_ids] = self._tower.merge(hidden)

    def _canvas(self, encode: Encode) -> Tensor:
        """Only rank 0 has the pixels. The GPUs' links pass them on far sooner than the ranks' sockets would."""
        side, device = self._config.token_side_pixels, self._embeddings.device
        shape = (encode.rows * side, encode.columns * side, 3)
        if encode.canvas:
            canvas = upload(np.frombuffer(bytearray(encode.canvas), np.uint8).reshape(shape), device)
        else:
            canvas = torch.zeros(shape, dtype=torch.uint8, device=device)
        return self._group.broadcast(canvas)
