"""glm-ray as a contender: the engine of an `LLM`, which makes no text, as vLLM makes none."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.dummy_llm import dummy_llm, engine_of
from benchmarks.race.cells import CHUNK_TOKENS, MAX_STREAMS, TOP_P, Reply
from glm_ray.ipc.requests import Request, Sampling
from glm_ray.version import VERSION


class Ours:
    def __init__(self, folder: Path, kv_cache_dtype: str, max_model_len: int, changes: dict[str, Any]) -> None:
        settings = {
            "dtype": "auto",
            "kv_cache_dtype": kv_cache_dtype,
            "prefix_cache": True,
            "max_model_len": max_model_len,
            "max_prefill_tokens": CHUNK_TOKENS,
            "max_num_seqs": MAX_STREAMS,
        } | changes
        self._llm = dummy_llm(folder, **settings)
        self._engine = engine_of(self._llm)
        self.device = "CPU" if settings.get("device") == "cpu" else torch.cuda.get_device_name()
        self.cache_tokens = self._engine.scheduler.limits.pool_tokens
        self.version = VERSION

    def generate(self, prompts: list[list[int]], output_tokens: int, is_sampled: bool) -> list[Reply]:
        requests = [
            Request(str(index), prompt, output_tokens, Sampling(1.0, TOP_P, seed=index) if is_sampled else Sampling())
            for index, prompt in enumerate(prompts)
        ]
        outputs = self._engine.generate(requests).values()
        return [Reply([token.token_id for token in tokens], tokens[0].cached_tokens) for tokens in outputs]
