"""What each engine calls its counters. Checked against the source of vLLM 0.35.0 and SGLang 1.0.1.

vLLM has all its series from the start. It counts a prompt at its first token, output at every step, and a request at
its end. SGLang counts everything at a request's end, and has no series until there is something to count in it.
"""

from dataclasses import dataclass, field

from glm_ray.tools.bench.scrape import Scrape


@dataclass(frozen=True)
class Engine:
    name: str  # as in `owned_by` of /v1/models
    prefix: str
    counters: dict[str, str]  # by the field of Totals that each must equal
    in_progress: tuple[str, ...] = ()  # gauges that are zero when it is idle
    unanswered: tuple[str, ...] = ()  # counters of requests that ended without being counted in `counters`
    lazy_counters: frozenset[str] = frozenset()  # fields whose series is absent until it has counted something
    advice: dict[str, str] = field(default_factory=dict)


ENGINES = [
    Engine(
        "glm-ray",
        "glm_ray_",
        {
            "requests": "glm_ray_requests_total",
            "prompt_tokens": "glm_ray_prompt_tokens_total",
            "cached_tokens": "glm_ray_cached_tokens_total",
            "generated_tokens": "glm_ray_generation_tokens_total",
        },
        in_progress=("glm_ray_requests_in_progress",),
        unanswered=("glm_ray_cancelled_requests_total",),
    ),
    Engine(
        "vllm",
        "vllm:",
        {
            "requests": "vllm:request_success_total",
            "prompt_tokens": "vllm:prompt_tokens_total",
            "cached_tokens": "vllm:prompt_tokens_cached_total",
            "generated_tokens": "vllm:generation_tokens_total",
        },
        in_progress=("vllm:num_requests_running", "vllm:num_requests_waiting"),
        advice={
            "counters": " Start a recent vLLM, without --disable-log-stats.",
            "usage": " Start vLLM with --enable-prompt-tokens-details.",
        },
    ),
    Engine(  # its gauge of running requests lags by many seconds, so it is not used
        "sglang",
        "sglang:",
        {
            "requests": "sglang:num_requests_total",
            "prompt_tokens": "sglang:prompt_tokens_total",
            "cached_tokens": "sglang:cached_tokens_total",
            "generated_tokens": "sglang:generation_tokens_total",
        },
        lazy_counters=frozenset({"cached_tokens"}),
        advice={
            "counters": " Start SGLang with --enable-metrics.",
            "usage": " Start SGLang with --enable-cache-report.",
        },
    ),
]
UNKNOWN = Engine("unknown", "", {})


def recognise(owned_by: str, scrape: Scrape) -> Engine:
    """By its metrics first, since a gateway may rewrite the list of models."""
    by_metrics = (engine for engine in ENGINES if scrape.has_prefix(engine.prefix))
    return next(by_metrics, None) or next((engine for engine in ENGINES if engine.name == owned_by), UNKNOWN)
