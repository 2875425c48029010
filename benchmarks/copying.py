"""What drafting from the prompt gains on trained weights, and costs where nothing matches.

    python -m benchmarks.copying [MODEL] [--repeats N] [--show]

Two `LLM`s, one plain and one with `speculative_method="ngram"`, take turns to answer each prompt, one stream at a time.
A reply's first token comes from its prompt's step, and is left out of the steps and the times. The cost compares each
reply's time per token with that of the plain reply next to it, so a host's slow drift cancels.
"""

import argparse
import time
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.dummy_llm import engine_of
from glm_ray import LLM, SamplingParams
from glm_ray.ipc.requests import Token

_NGRAM: dict[str, Any] = {"speculative_method": "ngram"}
# Small, so that both fit on one GPU.
_SETTINGS: dict[str, Any] = {
    "max_model_len": 1024,
    "max_prefill_tokens": 512,
    "max_total_tokens": 4096,
    "max_num_seqs": 4,
    "gpu_memory_fraction": 0.3,
    "prefix_cache": False,
}
_MAX_TOKENS = 128

_FERRY = (
    "The ferry leaves the north pier at seven, and reaches the island about forty minutes later. In winter the "
    "crossing can be rough, so the crew ties down every crate before they cast off. Most passengers are teachers and "
    "nurses who work on the island but live in town. They drink their coffee on the lower deck, and rarely look up "
    "when the lighthouse comes into view."
)
_BAKERY = (
    "Anna opens the bakery at five every morning. She lights the oven, weighs the flour, and writes the prices on a "
    "slate by the door. By six the first loaves are cooling on the rack, and Anna has time for a cup of tea. Her "
    "neighbours say that the street would never wake up if Anna took a holiday."
)
_ORDERS = '''def total_price(items, tax_rate):
    """Return the price of all items, with tax."""
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    return round(total * (1 + tax_rate), 2)'''
_LOADER = """def load_settings(path):
    settings = {}
    with open(path) as file:
        for line in file:
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            key, value = line.split("=", 1)
            settings[key.strip()] = value.strip()
    return settings"""


class Task(NamedTuple):
    prompt: str
    params: SamplingParams


_GREEDY = SamplingParams(temperature=0, max_tokens=_MAX_TOKENS)
_COPYING = {
    "repeat prose": Task(f"Repeat this text exactly, word for word:\n\n{_FERRY}", _GREEDY),
    "edit prose": Task(f"{_BAKERY}\n\nRewrite the text above, and replace the name Anna with Maria.", _GREEDY),
    "repeat code": Task(f"Repeat this code exactly:\n\n```python\n{_LOADER}\n```", _GREEDY),
    "edit code": Task(f"```python\n{_ORDERS}\n```\n\nRename the function `total_price` to `order_cost`.", _GREEDY),
}
_QUESTIONS = {"a story": "Begin a story about a dragon.", "an explanation": "Why do leaves fall?"}


def _sampled(temperature: float) -> dict[str, Task]:
    return {
        name: Task(prompt, SamplingParams(temperature=temperature, seed=seed, max_tokens=_MAX_TOKENS, ignore_eos=True))
        for seed, (name, prompt) in enumerate(_QUESTIONS.items())
    }


_TABLES = {
    "copying": _COPYING,
    "new text": _sampled(temperature=1),  # common words match, and what follows them rarely does
    "nothing matches": _sampled(temperature=4),  # nearly random tokens
}


class Reply(NamedTuple):
    text: str
    token_ids: list[int]
    decode_steps: int
    decode_s: float

    @property
    def decoded_tokens(self) -> int:
        return len(self.token_ids) - 1

    @property
    def ms_per_token(self) -> float:
        return 1000 * self.decode_s / self.decoded_tokens


class Pair(NamedTuple):
    plain: Reply
    drafted: Reply


def answer(llm: LLM, task: Task) -> Reply:
    scheduler = engine_of(llm).scheduler
    complete, steps_ended_s = scheduler.complete, []

    def timed_complete(*arguments: Any) -> list[Token]:
        if tokens := complete(*arguments):
            steps_ended_s.append(time.perf_counter())
        return tokens

    with patch.object(scheduler, "complete", timed_complete):
        [output] = llm.chat([{"role": "user", "content": task.prompt}], task.params, use_tqdm=False)[0].outputs
    return Reply(output.text, output.token_ids, len(steps_ended_s) - 1, steps_ended_s[-1] - steps_ended_s[0])


def answer_in_turn(plain_llm: LLM, ngram_llm: LLM, task: Task, repeats: int) -> list[Pair]:
    """Each goes first in every other pair."""
    pairs = []
    for repeat in range(repeats):
        order = (ngram_llm, plain_llm) if repeat % 2 else (plain_llm, ngram_llm)
        replies = {llm: answer(llm, task) for llm in order}
        pairs.append(Pair(replies[plain_llm], replies[ngram_llm]))
    return pairs


def row(name: str, pairs: list[Pair]) -> str:
    plain, drafted = [pair.plain for pair in pairs], [pair.drafted for pair in pairs]
    tokens_per_step = sum(reply.decoded_tokens for reply in drafted) / sum(reply.decode_steps for reply in drafted)
    plain_ms, drafted_ms = (median(reply.ms_per_token for reply in replies) for replies in (plain, drafted))
    costs = [pair.drafted.ms_per_token / pair.plain.ms_per_token - 1 for pair in pairs]
    low, cost, high = np.percentile(costs, [25, 50, 75])
    same = sum(pair.plain.token_ids == pair.drafted.token_ids for pair in pairs)
    return (
        f"| {name} | {tokens_per_step:.2f} | {plain_ms:.3f} | {drafted_ms:.3f} | {cost:+.1%} | "
        f"{low:+.1%} to {high:+.1%} | {same} of {len(pairs)} |"
    )


def measure(model: str, repeats: int, shows_replies: bool) -> None:
    with LLM(model, **_SETTINGS) as plain_llm, LLM(model, **_SETTINGS | _NGRAM) as ngram_llm:
        answer_in_turn(plain_llm, ngram_llm, _COPYING["repeat code"], repeats=1)  # to warm up
        for title, tasks in _TABLES.items():
            pairs_of = {name: answer_in_turn(plain_llm, ngram_llm, task, repeats) for name, task in tasks.items()}
            if shows_replies:
                for name, pairs in pairs_of.items():
                    print(f"\n{name}:\n{pairs[0].drafted.text}")
            print(f"\n| {title} | tokens a step | plain, ms a token | ngram | cost | its quartiles | same tokens |")
            print("|---" * 7 + "|")
            for name, pairs in pairs_of.items():
                print(row(name, pairs))
            print(row("all", [pair for pairs in pairs_of.values() for pair in pairs]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="demo", help="as for LLM; default: %(default)s")
    parser.add_argument("--repeats", type=int, default=10, help="of each prompt; default: %(default)s")
    parser.add_argument("--show", action="store_true", help="also print the replies")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats should be at least 1")
    measure(arguments.model, arguments.repeats, arguments.show)
