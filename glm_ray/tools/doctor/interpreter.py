"""Mends Triton's interpreter, in which the kernels run on a host with no GPU."""

from functools import cache
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter


@cache
def mend_interpreter() -> None:
    _round_fp8_to_nearest()
    _allow_tensors_as_loop_bounds()
    _patch_once_in_each_launch()


def _round_fp8_to_nearest() -> None:
    """The interpreter's own conversion to FP8 loses the carry when rounding up: 1.97 becomes 1."""
    convert = interpreter._convert_float

    def to_nearest(array: Any, source: Any, target: Any, rounding: Any) -> Any:
        if (source, target) == (tl.float32, tl.float8e4nv):
            return torch.tensor(array).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return convert(array, source, target, rounding)

    interpreter._convert_float = to_nearest


def _allow_tensors_as_loop_bounds() -> None:
    """For a loop's bound, Triton 3.6 calls int() on an array of one element, which recent numpy refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


def _patch_once_in_each_launch() -> None:
    """The interpreter patches `triton.language` anew whenever a program calls a function, even `tl.sum`.

    That takes most of its time. What it patches depends only on the function's module, and lasts until the launch ends.
    """
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched_modules: set[str] = set()

    def launch_afresh(*arguments: Any, **options: Any) -> Any:
        patched_modules.clear()
        return launch(*arguments, **options)

    def patch_if_new(function: Any) -> Any:
        if function.__module__ in patched_modules:
            return None  # only a launch uses the result, and its call is the first
        patched_modules.add(function.__module__)
        return patch_language(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_if_new
