"""Comparisons with transformers that several deployments go through."""

import torch

PAGE, CHUNK = 16, 40
SMALL_SIZES = {"device": "cpu", "dtype": "float32", "page_size": PAGE, "max_prefill_tokens": CHUNK}
EDGE_LENGTHS = [1, PAGE - 1, PAGE, PAGE + 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 3 * CHUNK + 11]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_matches(model, prompt, reply):
    choice = reply["choices"][0]
    model.assert_greedy(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def mean_error(model, runs):
    """How far reported log-probabilities lie from the oracle's, for runs of (prompt, tokens, top log-probabilities).

    The oracle is fed each run's own tokens, so runs that part ways in low precision stay comparable.
    """
    errors = []
    for prompt, output, tops in runs:
        ids, reported = torch.tensor(tops, dtype=torch.float64).unbind(-1)
        errors.append((model.logprobs(prompt, output).gather(1, ids.long()) - reported).abs().flatten())
    return float(torch.cat(errors).mean())
