"""Steps of made-up sequences, for captures, the profile run and the preflight.

Their sequences have no pages, and so write to the spare one.
"""

from glm_ray.ipc.scheduler_output import SchedulerOutput


def dummy_step(query_lens: list[int], lengths: list[int] | None = None, top_logprobs: int = 1) -> SchedulerOutput:
    return SchedulerOutput(
        starts=[],
        new_pages=[],
        slots=list(range(len(query_lens))),
        query_lens=query_lens,
        lengths=lengths or query_lens,
        num_fed_back=0,
        token_ids=[0] * sum(query_lens),
        top_logprobs=top_logprobs,
    )


def dummy_verify_step(num_seqs: int, num_drafts: int, length: int, top_logprobs: int = 1) -> SchedulerOutput:
    step = dummy_step([1 + num_drafts] * num_seqs, [length] * num_seqs, top_logprobs)
    step.token_ids = [0] * num_seqs  # the drafts are made on the device
    step.is_speculative = True
    return step
