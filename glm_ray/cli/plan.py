"""`glm-ray plan`: prints the memory plan that the server would make."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.table import Table

from glm_ray.cli import display, gpus
from glm_ray.cli.planning import ApplicationPlan, Host, choose_layout, plan_application
from glm_ray.cli.source import Source
from glm_ray.config import serve_config
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.memory.context_parallel import divided
from glm_ray.memory.host import read_host_memory
from glm_ray.memory.remedies import check_host_cache, show_bytes
from glm_ray.memory.sizing import GIB, MAX_CHUNK_TOKENS, MIN_CHUNK_TOKENS, Footprint, Memory, MemoryPlan, make_plans
from glm_ray.models.loader.locating import fetch_config, pin

_AUTO_POOL: dict[str, Any] = {"max_total_tokens": None, "max_model_len": None}


def show_plans(source: Source, gpu: str | None, gpu_memory: str | None, as_json: bool) -> None:
    """Raises DeploymentError for the first application that doesn't fit, after showing why."""
    if not source.applications:
        raise serve_config.no_application_error(source.path)
    described = gpus.described_host(gpu, gpu_memory)
    console = display.console(stderr=as_json)
    for application in source.applications:
        plan = _plan(application.settings, described, source.leaves_layout_open, console)
        if as_json:
            print(json.dumps(_record(application.name, plan)))
        else:
            _show_tables(console, application.name, plan)
        plan.check_fit()
        if not described:
            check_host_cache(plan.settings, plan.footprint, read_host_memory(), len(plan.pools))
        elif plan.settings.has_host_cache and plan.settings.host_cache_gib is None:
            console.print("host_cache_gib is auto, and is shown for this machine's free memory.", soft_wrap=True)
        if not as_json:
            console.print(f"It fits, {plan.caveat}." if plan.caveat else "It fits.", soft_wrap=True)


def _plan(settings: Settings, described: Host | None, chooses_layout: bool, console: Console) -> ApplicationPlan:
    """For the `described` host's GPUs, or else this one's. Either way it assumes as many as the layout needs."""
    if settings.device == "cpu" and described:
        raise DeploymentError("With device: cpu it would use no GPU. To plan for one, use device: auto.")
    host = described or gpus.this_host()
    gpu_bytes = host.gpu_bytes
    if settings.device == "cuda" and not gpu_bytes:
        raise DeploymentError("This machine has no GPU. Name the one to plan for: --gpu H200, or --gpu-memory 141GiB.")
    if settings.device == "auto" and not gpu_bytes:
        console.print("This machine has no GPU, so this is for its CPU. For GPUs, add --gpu or --gpu-memory.")
    pinned = pin(settings)
    config = fetch_config(pinned)
    settings = settings.model_copy(update={"revision": pinned.revision})
    if chooses_layout and not described:
        settings = settings.model_copy(update=choose_layout(settings, config, host))
    replicas = len(settings.roles)
    num_gpus = max(host.num_gpus, replicas * settings.tensor_parallel_size) if gpu_bytes else 0
    return plan_application(settings, config, replace(host, num_gpus=num_gpus), replicas, console.print)


def _record(name: str, plan: ApplicationPlan) -> dict[str, Any]:
    """Bytes are those of one rank, and tokens those of one replica."""
    divisions = _plans_by_division(plan)
    pools = {
        role: {
            "kv_tokens": pool.limits.pool_tokens,
            "host_tokens": pool.limits.host_tokens,
            "host_cache_bytes": pool.limits.num_host_pages * plan.footprint.host_page_bytes,
            "weights_bytes": plan.footprint.weight_bytes,
            "planned_bytes": pool.planned_bytes,
            "budget_bytes": pool.budget_bytes,
            "items_bytes": pool.items,
            "max_model_len": pool.limits.max_model_len,
            "max_prefill_tokens": pool.limits.max_prefill_tokens,
            "max_num_seqs": pool.limits.max_num_seqs,
            "max_state_checkpoints": pool.limits.num_checkpoints,
            "page_size": pool.limits.page_size,
            "kv_tokens_by_context_parallel_size": {
                size: plans[role].limits.pool_tokens if plans[role].fits else 0 for size, plans in divisions.items()
            },
        }
        for role, pool in plan.pools.items()
    }
    keys = {"model", "revision", "mode", "tensor_parallel_size", "context_parallel_size", "device", "dtype"}
    shown = plan.settings.model_dump(include=keys)
    return {"name": name, **shown, "memory_bytes": plan.memory.total_bytes, "fits": plan.fits, "pools": pools}


def _show_tables(console: Console, name: str, plan: ApplicationPlan) -> None:
    settings, on_gpu = plan.settings, plan.settings.device == "cuda"
    where = f"{'GPUs' if on_gpu else 'a CPU host'} of {show_bytes(plan.memory.total_bytes)}"
    model = f"{settings.model} at {settings.revision}" if settings.revision else settings.model
    layout = f"{settings.mode}, TP{settings.tensor_parallel_size}"
    console.print(f"{name}: {model}, {layout}, {settings.dtype}, on {where}", soft_wrap=True)
    console.print(_items(settings, plan.pools, plan.memory), _sizes(plan.pools, plan.footprint))
    if on_gpu:
        console.print(_chunk_sizes(settings, plan.footprint, plan.memory))
    if len(plan.footprints) > 1:
        console.print(_divisions(plan))
        if plan.linked_gpus < max(plan.footprints):
            console.print(f"auto takes no more than NVLink joins, which is {plan.linked_gpus}.", soft_wrap=True)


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
