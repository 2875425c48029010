"""vLLM as a contender, as of 0.36. It chooses its own kernels, and keeps its engine in a process of its own."""

import json
from pathlib import Path
from typing import Any

import vllm
from vllm.platforms import current_platform

from benchmarks.race.cells import CHUNK_TOKENS, MAX_STREAMS, TOP_P, Cell, K, Reply

# Smaller steps are padded to one of these, so however requests arrive, they meet no size that has to be compiled.
# The last two are for a burst's final arrivals beside the requests that run already.
_GRAPH_TOKENS = [1, 4, 8, 16, 32, 64, 256, 512, 1024, 1536, 2048]
_MAX_GRAPH_TOKENS = 4 * K  # the host keeps up with a longer step
# With KDA, a block is as large as a state: over 1K tokens. By default, only whole ones are found in the cache.
_KDA_MATCH_TOKENS = 128


def _graph_tokens(cells: list[Cell]) -> list[int]:
    """No timed step is padded, except a burst's first and last few."""
    timed = {cell.prompt_tokens if cell.kind == "ttft" else cell.streams for cell in cells}
    return sorted(tokens for tokens in {*_GRAPH_TOKENS, *timed} if tokens <= _MAX_GRAPH_TOKENS)


class Theirs:
    def __init__(
        self, folder: Path, kv_cache_dtype: str, max_model_len: int, cells: list[Cell], changes: dict[str, Any]
    ) -> None:
        """A key of `changes` may have a dot, as in `kernel_config.moe_backend`."""
        settings: dict[str, Any] = {
            "load_format": "dummy",
            "worker_cls": "benchmarks.race.vllm_worker.RaceWorker",
            "skip_tokenizer_init": True,
            "kv_cache_dtype": kv_cache_dtype,
            "enable_prefix_caching": True,
            "max_model_len": max_model_len,
            "max_num_batched_tokens": CHUNK_TOKENS,
            "max_num_seqs": MAX_STREAMS,
            "compilation_config": {"cudagraph_capture_sizes": _graph_tokens(cells)},
            # These compile every shape ahead, which takes minutes. The race warms up the shapes that it times.
            "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        }
        config = json.loads((folder / "config.json").read_text())
        if "linear_attention" in config.get("text_config", config).get("layer_types", ()):
            settings["prefix_match_unit"] = _KDA_MATCH_TOKENS
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (settings.setdefault(section, {}) if section else settings)[name] = value
        self._llm = vllm.LLM(str(folder), **settings)
        self.version, self.device = vllm.__version__, current_platform.get_device_name()
        self.cache_tokens = self._llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens

    def generate(self, prompts: list[list[int]], output_tokens: int, is_sampled: bool) -> list[Reply]:
        sampling = {"temperature": 1.0, "top_p": TOP_P} if is_sampled else {"temperature": 0.0}
        params = vllm.SamplingParams(max_tokens=output_tokens, ignore_eos=True, detokenize=False, **sampling)
        outputs = self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [Reply(output.outputs[0].token_ids, output.num_cached_tokens or 0) for output in outputs]
