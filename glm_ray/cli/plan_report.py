"""What `glm-ray plan` prints: tables, or a record for JSON. A plan that doesn't fit has no sizes."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table

from glm_ray.cli import display
from glm_ray.cli.layouts import Layout
from glm_ray.cli.planning import ApplicationPlan
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.model_quantization import Scheme
from glm_ray.config.settings import Role, Settings
from glm_ray.memory.context_parallel import divided
from glm_ray.memory.remedies import show_bytes
from glm_ray.memory.sessions import Limit
from glm_ray.memory.sizing import GIB, MAX_CHUNK_TOKENS, MIN_CHUNK_TOKENS, Footprint, Memory, MemoryPlan, make_plans

_AUTO_POOL: dict[str, Any] = {"max_total_tokens": None, "max_model_len": None}
FP8_CACHE_NOTE = "Its cache is fp8, which changes results slightly. kv_cache_dtype: auto is exact, and holds less."
_LIMIT_NAMES: dict[Limit, str] = {
    "max_total_tokens": "the KV pool",
    "max_num_seqs": "the request slots",
    "max_state_checkpoints": "the state checkpoints",
    "host_cache_gib": "the host cache",
    "prefix_cache": "having no prefix cache",
}
_FORMAT_NAMES = {
    "fp8_channel": "FP8",
    "fp8_block": "FP8",
    "modelopt_nvfp4": "NVFP4",
    "nvfp4": "NVFP4",
    "mxfp4": "MXFP4",
    "packed_int": "INT{bits}",
    "awq": "AWQ INT{bits}",
    "gptq": "GPTQ INT{bits}",
    "gptq_v2": "GPTQ INT{bits}",
}


def weights_format(config: ModelConfig, settings: Settings) -> str:
    """The quantised formats that the checkpoint declares, the narrowest first, or else the dtype that it loads in."""
    schemes = sorted(config.quantisation.schemes, key=lambda scheme: scheme.bits)
    return " and ".join(dict.fromkeys(map(_format_name, schemes))) or settings.dtype


def _format_name(scheme: Scheme) -> str:
    return _FORMAT_NAMES[scheme.layout].format(bits=scheme.bits)


def _cache_format(settings: Settings) -> str:
    return settings.dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype


def record(name: str, layout: Layout, context_tokens: int | None, ranked: list[Layout]) -> dict[str, Any]:
    """Bytes are those of one rank, and tokens those of one replica. Sessions are those of the whole deployment."""
    plan = layout.plan
    keys = {"model", "revision", "mode", "tensor_parallel_size", "context_parallel_size", "device", "dtype"}
    return {
        "name": name,
        **plan.settings.model_dump(include=keys),
        "memory_bytes": plan.memory.total_bytes,
        "fits": plan.fits,
        "pools": {role: _pool_record(plan, role) for role in plan.pools},
        "weights_format": weights_format(plan.config, plan.settings),
        "context_tokens": context_tokens,
        "counts_host_cache": plan.is_host_cache_known,
        **_layout_record(layout, context_tokens),
        "layouts": [_layout_record(other, context_tokens) for other in ranked],
    }


def _layout_record(layout: Layout, context_tokens: int | None) -> dict[str, Any]:
    keys = {"mode", "tensor_parallel_size", "context_parallel_size", "kv_cache_dtype"}
    sessions = layout.sessions(context_tokens) if context_tokens and layout.plan.fits else None
    return layout.plan.settings.model_dump(include=keys) | {
        "replicas": layout.replicas,
        "gpus": layout.num_gpus,
        "running_sessions": sessions.running if sessions else None,
        "cached_sessions": sessions.cached if sessions else None,
        "running_limit": sessions.running_limit if sessions else None,
        "cached_limit": sessions.cached_limit if sessions else None,
    }


def _pool_record(plan: ApplicationPlan, role: Role) -> dict[str, Any]:
    pool = plan.pools[role]
    sizes = {
        "kv_tokens": pool.limits.pool_tokens,
        "host_tokens": pool.limits.host_tokens,
        "host_cache_bytes": pool.limits.num_host_pages * plan.footprint.host_page_bytes,
        "max_model_len": pool.limits.max_model_len,
        "max_prefill_tokens": pool.limits.max_prefill_tokens,
        "max_num_seqs": pool.limits.max_num_seqs,
        "max_state_checkpoints": pool.limits.num_checkpoints,
    }
    return (sizes if plan.fits else dict.fromkeys(sizes)) | {
        "weights_bytes": pool.items["weights"],
        "planned_bytes": pool.planned_bytes,
        "budget_bytes": pool.budget_bytes,
        "items_bytes": pool.items,
        "page_size": pool.limits.page_size,
        "kv_tokens_by_context_parallel_size": {
            size: plans[role].limits.pool_tokens if plans[role].fits else 0
            for size, plans in _plans_by_division(plan).items()
        },
    }


def show_tables(console: Console, name: str, plan: ApplicationPlan) -> None:
    settings, on_gpu = plan.settings, plan.settings.device == "cuda"
    where = f"{'GPUs' if on_gpu else 'a CPU host'} of {show_bytes(plan.memory.total_bytes)}"
    model = f"{settings.model} at {settings.revision}" if settings.revision else settings.model
    layout = f"{settings.mode}, TP{settings.tensor_parallel_size}"
    formats = f"{weights_format(plan.config, settings)} weights, {_cache_format(settings)} cache"
    console.print(f"{name}: {model}, {layout}, {formats}, on {where}", soft_wrap=True)
    if not plan.fits:
        console.print("It doesn't fit. This is the least that its settings would need.", soft_wrap=True)
        console.print(_items(settings, plan.pools, plan.memory))
        return
    console.print(_items(settings, plan.pools, plan.memory), _sizes(plan.pools, plan.footprint))
    if on_gpu:
        console.print(_chunk_sizes(settings, plan.footprint, plan.memory))
    if len(plan.footprints) > 1:
        console.print(_divisions(plan))
        if plan.host.linked_gpus < max(plan.footprints):
            console.print(f"auto takes no more than NVLink joins, which is {plan.host.linked_gpus}.", soft_wrap=True)


def show_ranking(console: Console, ranked: list[Layout], context_tokens: int) -> None:
    columns = ["Replicas", "TP", "CP", "Cache", "GPUs", "Chunk", "At once", "Cached"]
    table = display.table("Mode", columns)
    for layout in ranked:
        settings, sessions = layout.plan.settings, layout.sessions(context_tokens)
        chunk_tokens = layout.plan.pools[settings.roles[0]].limits.max_prefill_tokens
        table.add_row(
            settings.mode + ("*" if layout.plan.caveat else ""),
            "+".join(map(str, layout.replicas.values())),
            str(settings.tensor_parallel_size),
            str(settings.context_parallel_size),
            _cache_format(settings),
            *(f"{count:,}" for count in (layout.num_gpus, chunk_tokens, sessions.running, sessions.cached)),
        )
    num_gpus = count_gpus(ranked[0].plan.host.num_gpus)
    console.print(f"Layouts on {num_gpus}, by their sessions of {context_tokens:,} tokens. The first is planned above.")
    console.print(table)
    notes = ["CP is context_parallel_size. Speed is not ranked: more replicas are faster under load."]
    if any(layout.plan.caveat for layout in ranked):
        notes.append("* has a short context or few request slots, and so comes last.")
    if ranked[0].has_exact_cache and not all(layout.has_exact_cache for layout in ranked):
        notes.append("An fp8 cache changes results slightly, and so comes later. To take it, add --kv-cache-dtype fp8.")
    console.print("\n".join(notes), soft_wrap=True)


def count_gpus(count: int) -> str:
    return f"{count:,} {'GPU' if count == 1 else 'GPUs'}"


def needed_gpus(layout: Layout) -> str:
    settings = layout.plan.settings
    pools = " and ".join(f"{count} {role.capitalize()}" for role, count in layout.replicas.items())
    replicas = "replica" if sum(layout.replicas.values()) == 1 else "replicas"
    each = f"{pools} {replicas} of TP{settings.tensor_parallel_size}"
    return f"{count_gpus(layout.num_gpus)} of {show_bytes(layout.plan.memory.total_bytes)} in all, for {each}"


def show_verdict(console: Console, layout: Layout, context_tokens: int | None) -> None:
    """For a plan that fits."""
    plan = layout.plan
    lines = [f"It fits, {plan.caveat}." if plan.caveat else "It fits."]
    if layout.num_gpus:
        lines.append(f"It needs {needed_gpus(layout)}.")
    if context_tokens:
        sessions = layout.sessions(context_tokens)
        where = "" if plan.is_host_cache_known else " on the GPUs alone"
        lines += [
            f"Sessions of {context_tokens:,} tokens:",
            f"  {sessions.running:,} run at once{_limited_by(sessions.running_limit)}",
            f"  {sessions.cached:,} stay cached{where}{_limited_by(sessions.cached_limit)}",
        ]
    console.print("\n".join(lines), soft_wrap=True)


def _limited_by(limit: Limit | None) -> str:
    return f", limited by {_LIMIT_NAMES[limit]} ({limit})" if limit else ""


def _items(settings: Settings, plans: dict[Role, MemoryPlan], memory: Memory) -> Table:
    last_rank = settings.tensor_parallel_size - 1
    table = display.table(f"GiB on each rank (0 to {last_rank})" if last_rank else "GiB on rank 0", plans)

    def add(name: str, counts: Iterable[int]) -> None:
        table.add_row(name, *(f"{count / GIB:,.3f}" for count in counts))

    for name in plans["decode"].items:
        add(name, (plan.items[name] for plan in plans.values()))
    table.add_section()
    add("planned", (plan.planned_bytes for plan in plans.values()))
    fraction = f" (gpu_memory_fraction: {settings.gpu_memory_fraction:g})" if settings.device == "cuda" else ""
    add(f"budget{fraction}", (plan.budget_bytes for plan in plans.values()))
    add("headroom", (memory.share_bytes(settings) - plan.planned_bytes for plan in plans.values()))
    return table


def _sizes(plans: dict[Role, MemoryPlan], footprint: Footprint) -> Table:
    table, pools = display.table("Sizes", plans), [plan.limits for plan in plans.values()]
    table.add_row("max_total_tokens", *(f"{limits.pool_tokens:,}" for limits in pools))
    for key in ("max_model_len", "max_prefill_tokens", "max_num_seqs", "page_size"):
        table.add_row(key, *(f"{getattr(limits, key):,}" for limits in pools))
    table.add_row("context_parallel_size", *(str(limits.context_parallel_size) for limits in pools))
    host_bytes = (limits.num_host_pages * footprint.host_page_bytes for limits in pools)
    table.add_row("host_cache_gib", *(f"{size_bytes / GIB:,.2f}" for size_bytes in host_bytes))
    table.add_row("tokens on the host", *(f"{limits.host_tokens:,}" for limits in pools))
    if pools[0].has_state:
        table.add_row("max_state_checkpoints", *(f"{limits.num_checkpoints:,}" for limits in pools))
    return table


def _chunk_sizes(settings: Settings, footprint: Footprint, memory: Memory) -> Table:
    """The pool that each chunk size would leave, were the pool on `auto`."""
    table = display.table("max_prefill_tokens", (f"KV tokens in {role}" for role in settings.roles))
    powers = {2**exponent for exponent in range(MIN_CHUNK_TOKENS.bit_length() - 1, MAX_CHUNK_TOKENS.bit_length())}
    for chunk_tokens in sorted(powers | {settings.max_prefill_tokens or MAX_CHUNK_TOKENS}):
        changed = settings.model_copy(update=_AUTO_POOL | {"max_prefill_tokens": chunk_tokens})
        table.add_row(f"{chunk_tokens:,}", *map(_pool_tokens, make_plans(changed, footprint, memory).values()))
    return table


def _divisions(plan: ApplicationPlan) -> Table:
    table = display.table("Ranks that divide the cache", (f"KV tokens in {role}" for role in plan.settings.roles))
    for size, plans in _plans_by_division(plan).items():
        table.add_row(str(size), *map(_pool_tokens, plans.values()))
    return table


def _plans_by_division(plan: ApplicationPlan) -> dict[int, dict[Role, MemoryPlan]]:
    """For each `context_parallel_size` that `auto` chose from, were the pool on `auto`."""
    settings = plan.settings.model_copy(update=_AUTO_POOL)
    footprints = plan.footprints.items()
    return {size: make_plans(divided(settings, size), footprint, plan.memory) for size, footprint in footprints}


def _pool_tokens(plan: MemoryPlan) -> str:
    return f"{plan.limits.pool_tokens:,}" if plan.fits else "none fit"
