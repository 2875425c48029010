"""Mends Triton's interpreter, in which the kernels run on a host with no GPU."""

from functools import cache
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter


@cache
def mend_interpreter() -> None:
    convert, patch_tensor = interpreter._convert_float, interpreter._patch_lang_tensor

    def to_nearest(array: Any, source: Any, target: Any, rounding: Any) -> Any:
        """Its own conversion to FP8 loses the carry when rounding up: 1.97 becomes 1."""
        if (source, target) == (tl.float32, tl.float8e4nv):
            return torch.tensor(array).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return convert(array, source, target, rounding)

    def patch_index_too(tensor: Any, scope: Any) -> None:
        """For a loop's bound, Triton 3.6 calls int() on an array of one element, which recent numpy refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._convert_float, interpreter._patch_lang_tensor = to_nearest, patch_index_too
