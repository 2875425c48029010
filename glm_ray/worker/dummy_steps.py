"""Steps of made-up sequences, for captures, the profile run and the preflight.

Their sequences have no pages, and so write to the spare one.
"""

from collections.abc import Sequence

from glm_ray.ipc.scheduler_output import Drafts, Encode, SchedulerOutput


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


def dummy_image_step(num_tokens: int, depth: int) -> SchedulerOutput:
    """A black image, one token high, goes through the vision tower's first block and its last."""
    step, token_ids = dummy_step([1]), list(range(-num_tokens, 0))
    step.encodes = [Encode(token_ids, 1, num_tokens, block, block + 1) for block in (0, depth - 1)]
    return step


def dummy_verify_step(
    num_seqs: int, num_drafts: int, length: int, top_logprobs: int = 1, chunks: Sequence[int] = ()
) -> SchedulerOutput:
    """The drafts are the draft layer's, or zeros if there is none. `chunks` are the lengths of whole prompts."""
    step = dummy_step([1 + num_drafts] * num_seqs + [*chunks], [length] * num_seqs + [*chunks], top_logprobs)
    step.num_fed_back, step.token_ids = num_seqs, [0] * sum(chunks)
    step.drafts = Drafts(in_flight=[0] * num_seqs, copied=[[]] * num_seqs)
    step.fed_back_ids = [0] * num_seqs
    return step
