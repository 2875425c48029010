"""Where transformers keeps a tensor of the official releases. No torch.

In memory transformers stacks a layer's experts, joins some tensors and renames others. `save_pretrained` undoes that
unless `save_original_format` is false, and trainers that write a state dict themselves don't.
"""

import re
from typing import NamedTuple


class Location(NamedTuple):
    """Where a tensor is stored, if need be inside a larger one."""

    name: str
    expert: int | None = None  # its index on the first axis, where experts are stacked
    part: int = 0  # which of `parts` tensors it is, where their rows are concatenated
    parts: int = 1


def in_transformers(name: str) -> Location:
    """A suffix of a weight's name, such as `_scale`, stays at the end."""
    if found := re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight(\w*)", name):
        prefix, expert, projection, suffix = found[1], int(found[2]), found[3], found[4]
        if projection == "down":
            return Location(f"{prefix}.down_proj{suffix}", expert)
        return Location(f"{prefix}.gate_up_proj{suffix}", expert, part=["gate", "up"].index(projection), parts=2)
    if found := re.fullmatch(r"(.+)\.([qkv])_conv1d\.weight", name):
        return Location(f"{found[1]}.conv1d.weight", part="qkv".index(found[2]), parts=3)
    name = re.sub(r"\.(f_[ab]_proj\.weight\w*|dt_bias|A_log)$", r".forget_gate.\1", name)
    return Location(re.sub(r"\.hc_(attn|ffn)_(\w+)$", r".\1_hc.\2", name))
