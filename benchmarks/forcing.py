"""Teacher forcing: an engine decodes given tokens, and reports the log-probabilities that the model gave them."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from glm_ray.ipc.requests import Request, Sampling, Token
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.replica.base_engine import Launched
from glm_ray.replica.engine import Engine
from glm_ray.sampling.logits_processors import Adjustment
from glm_ray.scheduler.scheduler import Scheduler

_OVERWHELMING_BIAS = np.array([1e6], np.float32)


def generate_forced(
    scheduler: Scheduler,
    launch: Callable[[SchedulerOutput], Launched],
    prompts: Sequence[list[int]],
    outputs: Sequence[list[int]],
    top_logprobs: int,
) -> list[list[Token]]:
    """Each forced token is fed back on the device as a sampled one is, so steps take their usual kernels and graphs."""
    texts = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
    text_by_slot: dict[int, list[int]] = {}

    def forcing_launch(step: SchedulerOutput) -> Launched:
        # Greedy sampling has no use for the seed, so it carries the request's index.
        text_by_slot.update((slot, texts[sampling.seed]) for slot, sampling in step.starts)
        next_ids = [text_by_slot[slot][length] for slot, length in zip(step.slots, step.lengths, strict=True)]
        launched = launch(msgspec.structs.replace(step, processes_logits=True))
        launched.resample(
            [
                Adjustment(index, None, None, 1.0, np.array([token_id], np.int32), _OVERWHELMING_BIAS)
                for index, token_id in enumerate(next_ids)
            ]
        )
        return launched

    requests = [
        Request(str(index), prompt, len(output), Sampling(seed=index, top_logprobs=top_logprobs))
        for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True))
    ]
    generated = list(Engine(scheduler, forcing_launch).generate(requests).values())
    if [[token.token_id for token in tokens] for tokens in generated] != list(outputs):
        raise RuntimeError("the engine did not produce the forced tokens")
    return generated
