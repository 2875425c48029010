"""Images through `LLM`: the time to the first token, and the memory plan under a flood of the largest."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.dummy_llm import dummy_llm
from benchmarks.vision.images import SCREENSHOT, data_url, largest, random_image
from glm_ray import LLM, SamplingParams
from glm_ray.api.images.sizing import Size
from glm_ray.config.vision import VisionConfig
from glm_ray.kernels.runtime.launch import on_compilation
from glm_ray.worker.worker import Worker

_FLOOD_REQUESTS, _IMAGES_PER_REQUEST = 8, 2
_POOL_IMAGES = 32  # A pool that filled the GPU would hide any error in the rest of the plan.
_MAX_NUM_SEQS = 64


class Peak(NamedTuple):
    used_bytes: int  # of the whole GPU
    grown_bytes: int  # that torch took after the preflight


class EngineResults(NamedTuple):
    screenshot_times_ms: list[float]
    text_times_ms: list[float]  # for as many tokens
    planned_bytes: int
    peak: Peak | None  # None on the CPU
    compilations: list[str]  # after the start


def measure(folder: Path, vision: VisionConfig, device: torch.device, repeats: int) -> EngineResults:
    """The process must not have used the GPU yet, or what it left there would count."""
    llm, planned_bytes = _start(folder, vision, device)
    with llm:
        reserved_bytes, compilations = torch.cuda.memory_reserved(), list[str]()
        on_compilation(compilations.append)
        screenshot_times_ms, text_times_ms = _first_token_times_ms(llm, repeats)
        seeds = [
            range(index, _FLOOD_REQUESTS * _IMAGES_PER_REQUEST, _FLOOD_REQUESTS) for index in range(_FLOOD_REQUESTS)
        ]
        flood = [_conversation(largest(vision), each) for each in seeds]
        llm.chat(flood, SamplingParams(max_tokens=16, ignore_eos=True), use_tqdm=False)
        peak = _peak(reserved_bytes) if device.type == "cuda" else None
    return EngineResults(screenshot_times_ms, text_times_ms, planned_bytes, peak, list(compilations))


def _start(folder: Path, vision: VisionConfig, device: torch.device) -> tuple[LLM, int]:
    """With the bytes that it plans to use."""
    sizes = {"max_total_tokens": _POOL_IMAGES * vision.max_image_tokens, "max_num_seqs": _MAX_NUM_SEQS}
    planned_bytes, allocate = [], Worker.allocate

    def note_plan(worker: Worker, limits: Any) -> None:
        planned_bytes.append(worker.memory_plan.planned_bytes)
        allocate(worker, limits)

    with patch.object(Worker, "allocate", note_plan):
        return dummy_llm(folder, device=device.type, **sizes), planned_bytes[0]


def _conversation(size: Size, seeds: range) -> list[dict[str, Any]]:
    urls = (data_url(random_image(size, seed)) for seed in seeds)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def _first_token_times_ms(llm: LLM, repeats: int) -> tuple[list[float], list[float]]:
    """Each screenshot is new, so its time includes decoding it. The first of each kind is not counted."""
    params, screenshot_times_ms, text_times_ms = (
        SamplingParams(temperature=0, max_tokens=1),
        list[float](),
        list[float](),
    )

    def timed(call: Callable[..., Any], times_ms: list[float]) -> Any:
        started_s = time.perf_counter()
        [output] = call(params, use_tqdm=False)
        times_ms.append((time.perf_counter() - started_s) * 1e3)
        return output

    for seed in range(1 + repeats):
        output = timed(partial(llm.chat, _conversation(SCREENSHOT, range(seed, seed + 1))), screenshot_times_ms)
        text = torch.randint(256, (len(output.prompt_token_ids),)).tolist()
        timed(partial(llm.generate, text), text_times_ms)
    return screenshot_times_ms[1:], text_times_ms[1:]


def _peak(reserved_at_start_bytes: int) -> Peak:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    returned_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return Peak(total_bytes - free_bytes + returned_bytes, torch.cuda.memory_reserved() - reserved_at_start_bytes)
