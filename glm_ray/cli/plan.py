"""`glm-ray plan`: prints the memory plan that the server would make."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from glm_ray.cli import display, gpus
from glm_ray.config import hardware, serve_config
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.memory.remedies import cramped, refusal, show_bytes
from glm_ray.memory.sizing import GIB, MAX_CHUNK_TOKENS, MIN_CHUNK_TOKENS, Footprint, Memory, MemoryPlan, make_plans
from glm_ray.models.loader.locating import fetch_config, pin


def show_plans(path: Path, gpu: str | None, gpu_memory: str | None) -> None:
    """Raises DeploymentError for the first application that doesn't fit, after showing why."""
    gpu_bytes = gpus.memory_bytes(gpu, gpu_memory)
    for application in serve_config.applications(serve_config.load(path), path):
        if application.settings.device == "cpu" and (gpu or gpu_memory):
            raise DeploymentError(f"{path} has device: cpu, so it would use no GPU. Set device: auto to plan for one.")
        _show_application(display.console(), application.name, application.settings, gpu_bytes)


def _show_application(console: Console, name: str, settings: Settings, gpu_bytes: int | None) -> None:
    if settings.device == "cuda" and not gpu_bytes:
        raise DeploymentError("This machine has no GPU. Name the one to plan for: --gpu H200, or --gpu-memory 141GiB.")
    if settings.device == "auto" and not gpu_bytes:
        console.print("This machine has no GPU, so this is for its CPU. For GPUs, add --gpu or --gpu-memory.")
    pinned = pin(settings)
    config = fetch_config(pinned)
    on_gpu = bool(gpu_bytes) and settings.device != "cpu"
    memory, replicas = Memory(gpu_bytes) if gpu_bytes and on_gpu else Memory.of_host(), len(settings.roles)
    host = hardware.Node(replicas * settings.tensor_parallel_size * on_gpu, memory.total_bytes)
    settings = hardware.resolve(settings, config, [host], replicas, console.print)

    from glm_ray.worker.profile_run import measure  # only now, since torch takes seconds to import

    footprint = measure(settings, config)
    plans = make_plans(settings, footprint, memory)
    where = f"{'gpus' if on_gpu else 'a CPU host'} of {show_bytes(memory.total_bytes)}"
    ranks = settings.tensor_parallel_size
    model = f"{settings.model} at {pinned.revision}" if pinned.revision else settings.model
    console.print(f"{name}: {model}, {settings.mode}, TP{ranks}, {settings.dtype}, on {where}", soft_wrap=True)
    console.print(_items(settings, plans, memory), _sizes(plans))
    if on_gpu:
        console.print(_chunk_sizes(settings, footprint, memory))
    if not all(plan.fits for plan in plans.values()):
        raise refusal(settings, footprint, memory, partial(measure, config=config))
    caveat = cramped(settings, footprint, plans)
    console.print(f"It fits, {caveat}." if caveat else "It fits.", soft_wrap=True)


def _items(settings: Settings, plans: dict[Role, MemoryPlan], memory: Memory) -> Table:
    last_rank = settings.tensor_parallel_size - 1
    table = display.table(f"GiB on each rank (0 to {last_rank})" if last_rank else "GiB on rank 0", plans)

    def add(name: str, counts: Iterable[int]) -> None:
        table.add_row(name, *(f"{count / GIB:,.3f}" for count in counts))

    for name in plans["decode"].items:
        add(name, (plan.items[name] for plan in plans.values()))
    table.add_section()
    add("planned", (plan.planned_bytes for plan in plans.values()))
    fraction = f" (gpu_memory_fraction: {settings.gpu_memory_fraction:g})" * (settings.device == "cuda")
    add(f"budget{fraction}", (plan.budget_bytes for plan in plans.values()))
    add("headroom", (memory.share_bytes(settings) - plan.planned_bytes for plan in plans.values()))
    return table


def _sizes(plans: dict[Role, MemoryPlan]) -> Table:
    table, limits = display.table("Sizes", plans), [plan.limits for plan in plans.values()]
    table.add_row("max_total_tokens", *(f"{each.num_pages * each.page_size:,}" for each in limits))
    for key in ("max_model_len", "max_prefill_tokens", "max_num_seqs", "page_size"):
        table.add_row(key, *(f"{getattr(each, key):,}" for each in limits))
    if limits[0].has_state:
        table.add_row("max_state_checkpoints", *(f"{each.num_checkpoints:,}" for each in limits))
    return table


def _chunk_sizes(settings: Settings, footprint: Footprint, memory: Memory) -> Table:
    """The pool that each chunk size would leave, were the pool on `auto`."""
    table = display.table("max_prefill_tokens", (f"KV tokens in {role}" for role in settings.roles))
    powers = {2**exponent for exponent in range(MIN_CHUNK_TOKENS.bit_length() - 1, MAX_CHUNK_TOKENS.bit_length())}
    for rows in sorted(powers | {settings.max_prefill_tokens or MAX_CHUNK_TOKENS}):
        changed = settings.model_copy(
            update={"max_prefill_tokens": rows, "max_total_tokens": None, "max_model_len": None}
        )
        plans = make_plans(changed, footprint, memory).values()
        tokens = [f"{plan.limits.num_pages * plan.limits.page_size:,}" if plan.fits else "none fit" for plan in plans]
        table.add_row(f"{rows:,}", *tokens)
    return table
