"""Starts an `LLM` with random weights on one GPU, as the engine's benchmarks all do."""

from pathlib import Path
from typing import Any

from glm_ray import LLM
from glm_ray.replica.engine import Engine

_FIXED: dict[str, Any] = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "prefix_cache": False}


def dummy_llm(folder: Path, **args: Any) -> LLM:
    return LLM(folder, **_FIXED | args)


def engine_of(llm: LLM) -> Engine:
    """For timings that leave out checking the prompts and making text."""
    assert isinstance(llm.engine, Engine), "only an LLM of one rank has its engine in this process"
    return llm.engine
