"""What `glm-ray plan` prints: tables, or a record for JSON. A plan that doesn't fit has no sizes."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from rich.console import Console
from rich.table import Table

from glm_ray.cli import display
from glm_ray.cli.layouts import Layout
from glm_ray.cli.planning import ApplicationPlan, replicas_by_host
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.model_quantization import Scheme
from glm_ray.config.settings import Role, Settings
from glm_ray.config.stages import cut_into_stages
from glm_ray.memory.pools import PoolPlan, Pools
from glm_ray.memory.remedies import show_bytes
from glm_ray.memory.sessions import Limit
from glm_ray.memory.sizing import GIB, MAX_CHUNK_TOKENS, MIN_CHUNK_TOKENS

_AUTO_POOL: dict[str, Any] = {"max_total_tokens": None, "max_model_len": None}
_SHAPE_KEYS = {"tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size"}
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


def shape(settings: Settings) -> str:
    """Of a pool's replicas."""
    stages = f"{settings.pipeline_parallel_size} stages x " if settings.pipeline_parallel_size > 1 else ""
    return f"{stages}TP{settings.tensor_parallel_size}"


def record(name: str, layout: Layout, context_tokens: int | None, ranked: list[Layout]) -> dict[str, Any]:
    """Bytes are those of one rank, and tokens those of one replica. Sessions are those of the whole deployment.

    Where the pools differ, the keys outside `pools` have Decode's values.
    """
    plan = layout.plan
    return {
        "name": name,
        **plan.settings.model_dump(include={"model", "revision", "device", "dtype"}),
        "memory_bytes": plan.pools["decode"].gpus.memory.total_bytes,
        "fits": plan.fits,
        "pools": {role: _pool_record(plan, role) for role in plan.pools},
        "weights_format": weights_format(plan.config, plan.settings),
        "context_tokens": context_tokens,
        "counts_host_cache": plan.is_host_cache_known,
        **_layout_record(layout, context_tokens),
        "layouts": [_layout_record(other, context_tokens) for other in ranked],
    }


def _layout_record(layout: Layout, context_tokens: int | None) -> dict[str, Any]:
    plan = layout.plan
    sessions = layout.sessions(context_tokens) if context_tokens and plan.fits else None
    return plan.pools["decode"].settings.model_dump(include={"mode", "kv_cache_dtype", *_SHAPE_KEYS}) | {
        "replicas": plan.replicas,
        "gpus": plan.num_gpus,
        "hosts": plan.num_hosts,
        "running_sessions": sessions.running if sessions else None,
        "cached_sessions": sessions.cached if sessions else None,
        "running_limit": sessions.running_limit if sessions else None,
        "cached_limit": sessions.cached_limit if sessions else None,
    }


def _pool_record(plan: ApplicationPlan, role: Role) -> dict[str, Any]:
    pool = plan.pools[role]
    limits, memory_plan = pool.limits, pool.memory_plan
    sizes = {
        "kv_tokens": limits.pool_tokens,
        "host_tokens": limits.host_tokens,
        "host_cache_bytes": pool.host_cache_bytes,
        "max_model_len": limits.max_model_len,
        "max_prefill_tokens": limits.max_prefill_tokens,
        "max_num_seqs": limits.max_num_seqs,
        "max_state_checkpoints": limits.num_checkpoints,
    }
    return (sizes if plan.fits else dict.fromkeys(sizes)) | {
        "weights_bytes": memory_plan.items["weights"],
        "planned_bytes": memory_plan.planned_bytes,
        "budget_bytes": memory_plan.budget_bytes,
        "items_bytes": memory_plan.items,
        "page_size": limits.page_size,
        "kv_tokens_by_context_parallel_size": {
            size: _auto_pool_tokens(pool, context_parallel_size=size) for size in pool.footprints
        },
        **pool.settings.model_dump(include={"accelerator_type", *_SHAPE_KEYS}),
        "layers_by_stage": [len(stage.layers) for stage in cut_into_stages(pool.settings, plan.config)],
        "memory_bytes": pool.gpus.memory.total_bytes,
        "gpus": plan.count_gpus({role: plan.replicas[role]}),
    }


def _device(plan: ApplicationPlan, role: Role) -> str:
    size = show_bytes(plan.pools[role].gpus.memory.total_bytes)
    if plan.settings.device != "cuda":
        return f"a CPU host of {size}"
    name = plan.hosts[role].gpu_name
    return f"{name} GPUs of {size}" if name else f"GPUs of {size}"


def show_tables(console: Console, name: str, plan: ApplicationPlan) -> None:
    settings, pools = plan.settings, plan.pools
    model = f"{settings.model} at {settings.revision}" if settings.revision else settings.model
    formats = f"{weights_format(plan.config, settings)} weights, {_cache_format(settings)} cache"
    if settings.has_unlike_pools:
        lines = [f"{name}: {model}, {settings.mode}, {formats}"]
        lines += [f"  {role}: {shape(pool.settings)}, on {_device(plan, role)}" for role, pool in pools.items()]
    else:
        layout = f"{settings.mode}, {shape(pools['decode'].settings)}"
        lines = [f"{name}: {model}, {layout}, {formats}, on {_device(plan, 'decode')}"]
    console.print("\n".join(lines), soft_wrap=True)
    if _has_stages(plan):
        console.print(_stages(plan))
    if not plan.fits:
        console.print("It doesn't fit. This is the least that its settings would need.", soft_wrap=True)
        console.print(_items(plan))
        return
    console.print(_items(plan), _sizes(pools))
    if settings.device == "cuda":
        console.print(_chunk_sizes(pools))
    if any(len(pool.footprints) > 1 for pool in pools.values()):
        console.print(_divisions(pools))
        bounds = {pool.gpus.linked_gpus for pool in pools.values() if pool.gpus.linked_gpus < max(pool.footprints)}
        if bounds:
            linked = " or ".join(map(str, sorted(bounds)))
            console.print(f"auto takes no more than NVLink joins, which is {linked}.", soft_wrap=True)


def _has_stages(plan: ApplicationPlan) -> bool:
    return any(pool.settings.pipeline_parallel_size > 1 for pool in plan.pools.values())


def show_ranking(console: Console, ranked: list[Layout], context_tokens: int) -> None:
    has_stages = any(_has_stages(layout.plan) for layout in ranked)
    columns = [
        "Replicas",
        *(["Stages"] if has_stages else []),
        "TP",
        "CP",
        "Cache",
        "GPUs",
        "Chunk",
        "At once",
        "Cached",
    ]
    table = display.table("Mode", columns)
    for layout in ranked:
        plan, sessions = layout.plan, layout.sessions(context_tokens)
        settings, chunk_tokens = (
            plan.pools["decode"].settings,
            plan.pools[plan.settings.roles[0]].limits.max_prefill_tokens,
        )
        table.add_row(
            settings.mode + ("*" if plan.caveat else ""),
            "+".join(map(str, plan.replicas.values())),
            *([str(settings.pipeline_parallel_size)] if has_stages else []),
            str(settings.tensor_parallel_size),
            str(settings.context_parallel_size),
            _cache_format(settings),
            *(f"{count:,}" for count in (plan.num_gpus, chunk_tokens, sessions.running, sessions.cached)),
        )
    num_gpus = count_gpus(ranked[0].plan.hosts["decode"].num_gpus)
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


def needed_gpus(plan: ApplicationPlan) -> str:
    def replicas_of(roles: tuple[Role, ...]) -> str:
        counts = " and ".join(f"{plan.replicas[role]} {role.capitalize()}" for role in roles)
        noun = "replica" if sum(plan.replicas[role] for role in roles) == 1 else "replicas"
        return f"{counts} {noun} of {shape(plan.pools[roles[0]].settings)}"

    shares = list(replicas_by_host(plan.hosts, plan.replicas).values())
    total = f"{count_gpus(plan.num_gpus)} of {show_bytes(plan.pools['decode'].gpus.memory.total_bytes)} in all"
    if len(shares) > 1:
        kinds = " and ".join(f"{plan.count_gpus(share):,} {_device(plan, next(iter(share)))}" for share in shares)
        total = f"{count_gpus(plan.num_gpus)} in all ({kinds})"
    hosts = f", on {plan.num_hosts:,} hosts" if plan.num_hosts > 1 else ""
    alike = dict.fromkeys(map(plan.settings.roles_like, plan.pools))
    return f"{total}{hosts}, for {' and '.join(map(replicas_of, alike))}"


def show_verdict(console: Console, layout: Layout, context_tokens: int | None) -> None:
    """For a plan that fits."""
    plan = layout.plan
    lines = [f"It fits, {plan.caveat}." if plan.caveat else "It fits."]
    if plan.num_gpus:
        lines.append(f"It needs {needed_gpus(plan)}.")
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


def _stages(plan: ApplicationPlan) -> Table:
    table = display.table("Stage", (f"Layers in {role}" for role in plan.pools))
    cuts = [cut_into_stages(pool.settings, plan.config) for pool in plan.pools.values()]
    for number, stages in enumerate(zip_longest(*cuts)):
        table.add_row(str(number), *(f"{stage.layers[0]} to {stage.layers[-1]}" if stage else "" for stage in stages))
    return table


def _items(plan: ApplicationPlan) -> Table:
    pools = plan.pools.values()
    table = display.table("GiB on each rank, at most" if _has_stages(plan) else "GiB on each rank", plan.pools)

    def add(name: str, counts: Iterable[int]) -> None:
        table.add_row(name, *(f"{count / GIB:,.3f}" for count in counts))

    for name in plan.pools["decode"].memory_plan.items:
        add(name, (pool.memory_plan.items[name] for pool in pools))
    table.add_section()
    add("planned", (pool.memory_plan.planned_bytes for pool in pools))
    fractions = ", ".join(dict.fromkeys(f"{pool.settings.gpu_memory_fraction:g}" for pool in pools))
    note = f" (gpu_memory_fraction: {fractions})" if plan.settings.device == "cuda" else ""
    add(f"budget{note}", (pool.memory_plan.budget_bytes for pool in pools))
    add("headroom", (pool.gpus.memory.share_bytes(pool.settings) - pool.memory_plan.planned_bytes for pool in pools))
    return table


def _sizes(pools: Pools) -> Table:
    table, by_pool = display.table("Sizes", pools), [pool.limits for pool in pools.values()]
    table.add_row("max_total_tokens", *(f"{limits.pool_tokens:,}" for limits in by_pool))
    for key in ("max_model_len", "max_prefill_tokens", "max_num_seqs", "page_size"):
        table.add_row(key, *(f"{getattr(limits, key):,}" for limits in by_pool))
    table.add_row("context_parallel_size", *(str(limits.context_parallel_size) for limits in by_pool))
    table.add_row("host_cache_gib", *(f"{pool.host_cache_bytes / GIB:,.2f}" for pool in pools.values()))
    table.add_row("tokens on the host", *(f"{limits.host_tokens:,}" for limits in by_pool))
    if by_pool[0].has_state:
        table.add_row("max_state_checkpoints", *(f"{limits.num_checkpoints:,}" for limits in by_pool))
    return table


def _chunk_sizes(pools: Pools) -> Table:
    table = display.table("max_prefill_tokens", (f"KV tokens in {role}" for role in pools))
    powers = {2**exponent for exponent in range(MIN_CHUNK_TOKENS.bit_length() - 1, MAX_CHUNK_TOKENS.bit_length())}
    for size in sorted(powers | {pool.settings.max_prefill_tokens or MAX_CHUNK_TOKENS for pool in pools.values()}):
        table.add_row(f"{size:,}", *(_tokens_cell(pool, max_prefill_tokens=size) for pool in pools.values()))
    return table


def _divisions(pools: Pools) -> Table:
    """For each `context_parallel_size` that `auto` chose from."""
    table = display.table("Ranks that divide the cache", (f"KV tokens in {role}" for role in pools))
    for size in sorted({size for pool in pools.values() for size in pool.footprints}):
        cells = (
            _tokens_cell(pool, context_parallel_size=size) if size in pool.footprints else "" for pool in pools.values()
        )
        table.add_row(str(size), *cells)
    return table


def _auto_pool_tokens(pool: PoolPlan, **changes: int) -> int:
    """The KV pool that the changes would leave, were it on `auto`. 0 if none fits."""
    changed = pool.with_settings(**_AUTO_POOL, **changes)
    return changed.limits.pool_tokens if changed.memory_plan.fits else 0


def _tokens_cell(pool: PoolPlan, **changes: int) -> str:
    return f"{tokens:,}" if (tokens := _auto_pool_tokens(pool, **changes)) else "none fit"
