"""What a candidate must do before it gets the route."""

from collections.abc import Callable
from statistics import median

from glm_ray.errors import CommandError
from glm_ray.tools.bench.bench import Bench
from glm_ray.tools.bench.kinds import Decode
from glm_ray.tools.bench.server import Server
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.record import Record

_SMOKE_TOKENS = 16
_BENCH_TOKENS = 64  # of each prompt, and of each reply
_BENCH_ROUNDS = 2


async def smoke(server: Server, has_decode: bool, options: Options, record: Record) -> None:
    """A request through both pools. A deployment that is meant to have no Decode replica is asked for one token."""
    count = _SMOKE_TOKENS if has_decode else 1
    body = {"prompt": options.smoke_prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    try:
        [choice] = (await server.json("/v1/completions", body, timeout_s=None))["choices"]
    except CommandError as error:
        raise CommandError(f"The smoke request failed. {error}") from None
    record.smoke_text, logprobs = choice["text"], choice["logprobs"]["token_logprobs"]
    if len(logprobs) != count or None in logprobs:
        raise CommandError(f"The smoke request should have {count} finite log-probabilities, and has {logprobs}.")
    if options.smoke_expect and options.smoke_expect not in choice["text"]:
        raise CommandError(f"The smoke request got {choice['text']!r}, without {options.smoke_expect!r}.")


async def bench(server: Server, options: Options, record: Record, say: Callable[[str], None]) -> None:
    workload = Decode(_BENCH_TOKENS, _BENCH_TOKENS, options.bench_concurrency or 1)
    opened = await Bench.open(server, None, options.inference_timeout_s)
    record.bench = cell = await opened.measure(workload, _BENCH_ROUNDS, lambda stage: say(f"{workload.name}: {stage}"))
    if cell.status != "reconciled":
        raise CommandError(f"The bench cell did not reconcile: {cell.status}. {' '.join(cell.notes)}")
    rate, min_rate = median(cell.figures["total_tokens_per_s"]), options.bench_min_tokens_per_s or 0
    if rate < min_rate:
        cause = f"The bench cell made {rate:,.1f} tokens/s, under --bench-min-rate ({min_rate:g})."
        raise CommandError(" ".join([cause, *cell.notes]))
    say(f"The bench cell reconciled, at {rate:,.1f} tokens/s.")
