"""What a race changes inside vLLM's engine process, which imports this file by name."""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.workspace import current_workspace_manager

_DEVIATION, _FP8_DEVIATION, _FP8_MAX = 0.02, 64.0, 448.0
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")  # which vLLM settles after loading
_DRAWN_AT_ONCE = 2**27


@register_model_loader("dummy")
class SpreadWeights(DummyModelLoader):
    """Weights as large as glm-ray's random ones. With vLLM's own, every token would go to the same few experts."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            if weight.dtype == torch.uint8:  # packed codes, whose scales this does not know how to size
                raise ValueError(f"{name} is packed, and a race can give vLLM only bf16 and FP8 weights")
            if weight.is_floating_point() and name.rpartition(".")[2] not in _CACHE_SCALES:
                _fill(name, weight)


def _fill(name: str, weight: torch.Tensor) -> None:
    kind = name.rpartition(".")[2]
    if weight.dtype == torch.float8_e4m3fn:
        for piece in weight.view(-1).split(_DRAWN_AT_ONCE):
            drawn = torch.empty_like(piece, dtype=torch.float32).normal_(0, _FP8_DEVIATION)
            piece.copy_(drawn.clamp_(-_FP8_MAX, _FP8_MAX))
    elif "weight_scale" in kind:
        weight.fill_(_DEVIATION / _FP8_DEVIATION)
    elif kind.endswith(("bias", "_base", "A_log")):
        weight.zero_()
    elif kind.endswith("_scale") or "norm" in name:
        weight.fill_(1.0)
    else:
        weight.normal_(0, 1.0 if "embed_tokens" in name else _DEVIATION)


class RaceWorker(Worker):
    def load_model(self, **options: Any) -> None:
        """KDA's workspace can't grow once graphs are captured. Only the warm-up that a race skips would size it."""
        super().load_model(**options)
        for module in self.get_model().modules():
            if buffers := getattr(module, "_flashkda_buffer_specs", None):
                current_workspace_manager().get_simultaneous(*buffers)
