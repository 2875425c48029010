"""Tells checkpoints apart by a few bytes of each tensor. Unlike the ranks' checksum, it is the same in every layout."""

import hashlib
import os
import re
from collections import defaultdict
from pathlib import Path

from glm_ray.config.checkpoint_files import DRAFT_FILE, is_of_tower, read_index
from glm_ray.models.loader.files import read_header
from glm_ray.models.loader.stage_tensors import StageTensors, layer_of

_SAMPLE_BYTES = 1024
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]\d*\.")


def sample_weights(folder: Path, tensors: StageTensors, uses_draft_layer: bool) -> set[str]:
    """A digest for each of the stage's layers, and for each tensor outside them. Only one pool has the tower."""
    num_layers = tensors.stage.layers.stop + uses_draft_layer

    def is_sampled(name: str) -> bool:
        is_loaded = tensors.includes(name) and (layer_of(name) or 0) < num_layers
        return is_loaded and not is_of_tower(name) and not _LATER_EXPERT.search(name)

    index = read_index(folder)
    files = {file for name, file in index.items() if is_sampled(name)} | {DRAFT_FILE}
    paths = [folder / file for file in files] if index else folder.glob("*.safetensors")
    samples: defaultdict[int | str, dict[str, bytes]] = defaultdict(dict)
    for path in sorted(filter(Path.exists, paths)):
        header, file_name = read_header(path), str(path.relative_to(folder))
        unlisted_file = file_name if file_name == DRAFT_FILE or not index else None
        with path.open("rb") as file:
            for name, entry in header.entries.items():
                if is_sampled(name) and index.get(name, unlisted_file) == file_name:
                    start, stop = entry.data_offsets
                    size_bytes = min(_SAMPLE_BYTES, stop - start)
                    middle = header.data_start + (start + stop - size_bytes) // 2
                    part = name if (layer := layer_of(name)) is None else layer
                    samples[part][name] = os.pread(file.fileno(), size_bytes, middle)
    return {hashlib.sha256(repr(sorted(by_name.items())).encode()).hexdigest() for by_name in samples.values()}
