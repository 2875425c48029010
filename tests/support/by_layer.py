"""A checkpoint saved as real ones are, so that a stage needs only some of its files."""

import json
import re
import shutil

from safetensors.torch import save_file

INDEX = "model.safetensors.index.json"


def _part_of(name):
    if "visual." in name:
        return "tower"
    if layer := re.search(r"\.layers\.(\d+)\.", name):
        return f"layer-{layer[1]}"
    return "embedding" if "embed_tokens" in name else "head"


def saved_by_layer(model, folder, changes=None):
    """A file for each layer, and for the `embedding`, the `head` with the last norm, and the `tower`."""
    shutil.copytree(model.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = dict(model.tensors) | (changes or {})
    files = {name: f"{_part_of(name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def parts_in(folder):
    return {path.stem for path in folder.glob("*.safetensors")}
