"""Takes the launchers' Hopper branches without a GPU."""

import sys

import glm_ray.kernels.triton  # noqa: F401  (imports every launcher)


def pretend_hopper(monkeypatch):
    """The caller replaces `Kernel.__call__`."""
    for name, module in list(sys.modules.items()):
        if name.startswith("glm_ray.kernels.sm90."):
            for function, result in (("is_hopper", True), ("multiprocessors", 132)):
                monkeypatch.setattr(module, function, lambda *_, result=result: result, raising=False)
