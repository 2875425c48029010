"""`glm-ray plan`: the memory plan that the server would make, the sessions that it holds, and the best layout."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from glm_ray.cli import display, gpus, plan_file, plan_report
from glm_ray.cli.layouts import Layout, LayoutSearch
from glm_ray.cli.planning import Host, Hosts, choose_layout, count_stages, plan_application, replicas_by_host
from glm_ray.cli.source import Source
from glm_ray.config import hardware, serve_config
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.models.loader.locating import fetch_config, pin

_DEFAULT_CONTEXT_TOKENS = 32768  # of a ranking with no --context


@dataclass(frozen=True)
class Options:
    hardware: gpus.Description
    context_tokens: int | None = None
    as_json: bool = False
    write: Path | None = None
    overwrite: bool = False
    http_flags: dict[str, Any] = field(default_factory=dict)  # for the file that it writes


def show_plans(source: Source, options: Options) -> None:
    """Raises DeploymentError for the first application that doesn't fit, after showing why."""
    if not source.applications:
        raise serve_config.no_application_error(source.path)
    _check_options(source, options)
    console, gpus_in_use = display.console(stderr=options.as_json), 0
    for application in source.applications:
        hosts = _hosts_of(application.settings, options, console)
        settings, config = _read_model(application.settings)
        _check_context(options.context_tokens, settings, config)
        host = hosts["decode"]
        if _ranks_layouts(source, settings, options, host):
            _show_best(source, settings, config, host, options, console)
            continue
        if source.leaves_layout_open and host.is_this_machine:
            settings = settings.model_copy(update=choose_layout(settings, config, host))
        layout = _as_written(application, settings, config, hosts, options, console)
        context_tokens = _context_tokens(options, settings, config) if options.write else options.context_tokens
        _show(console, application.name, layout, context_tokens, [], options.as_json)
        gpus_in_use += layout.plan.num_gpus
        if options.hardware.gpus and gpus_in_use > options.hardware.gpus:
            raise DeploymentError(f"It needs {gpus_in_use} GPUs in all, and --gpus is {options.hardware.gpus}.")
        _save(source, layout, config, options, console)


def _check_options(source: Source, options: Options) -> None:
    if options.overwrite and not options.write:
        raise DeploymentError("--overwrite goes with --write FILE.yaml.")
    if not options.write:
        return
    if source.path:
        raise DeploymentError(f"--write makes a config for a model, and {source.path} is one already. Name its model.")
    if source.applications[0].settings.device == "cpu":
        raise DeploymentError("--write saves a layout for GPUs. To plan for them, use device: auto.")
    plan_file.check_target(options.write, options.overwrite)


def _hosts_of(settings: Settings, options: Options, console: Console) -> Hosts:
    """What each pool is planned for."""
    described, on_cpu = options.hardware, settings.device == "cpu"
    kinds = {role: None if on_cpu else settings.for_pool(role).accelerator_type for role in settings.roles}
    hosts = {role: gpus.pool_host(described, kind) for role, kind in kinds.items()}
    if on_cpu and not hosts["decode"].is_this_machine:
        raise DeploymentError("With device: cpu it would use no GPU. To plan for one, use device: auto.")
    if not all(host.gpu_bytes for host in hosts.values()):
        if settings.device == "cuda" or options.write or any(kinds.values()):
            raise gpus.no_gpu_error()
        if not on_cpu:
            console.print("This machine has no GPU, so this is for its CPU. For GPUs, add --gpu or --gpu-memory.")
    if (described.gpu or described.gpu_memory) and gpus.described_host(described) not in hosts.values():
        option = "--gpu" if described.gpu else "--gpu-memory"
        console.print(f"{option} is not used: accelerator_type names the GPUs of every pool.", soft_wrap=True)
    return hosts


def _read_model(settings: Settings) -> tuple[Settings, ModelConfig]:
    """The settings come back with the revision's commit."""
    pinned = pin(settings)
    return settings.model_copy(update={"revision": pinned.revision}), fetch_config(pinned)


def _context_bounds(settings: Settings, config: ModelConfig) -> dict[str, int]:
    bounds = {"the model's positions are": config.max_position_embeddings, "max_model_len is": settings.max_model_len}
    for role in settings.roles:
        path = f"{role}.max_total_tokens" if "max_total_tokens" in getattr(settings, role) else "max_total_tokens"
        bounds[f"{path} is"] = settings.for_pool(role).max_total_tokens
    return {name: bound for name, bound in bounds.items() if bound}


def _check_context(context_tokens: int | None, settings: Settings, config: ModelConfig) -> None:
    for name, bound in _context_bounds(settings, config).items():
        if context_tokens and context_tokens > bound:
            raise DeploymentError(f"--context is {context_tokens:,} tokens, but {name} {bound:,}. Ask for no more.")


def _context_tokens(options: Options, settings: Settings, config: ModelConfig) -> int:
    return options.context_tokens or min(_DEFAULT_CONTEXT_TOKENS, *_context_bounds(settings, config).values())


def _ranks_layouts(source: Source, settings: Settings, options: Options, host: Host) -> bool:
    """A file, or a pool with keys of its own, is planned as it is written."""
    is_asked = bool(options.hardware.gpus or options.context_tokens or options.write)
    is_open = not (source.path or settings.prefill or settings.decode)
    return is_asked and is_open and bool(host.gpu_bytes) and settings.device != "cpu"


def _show_best(
    source: Source, settings: Settings, config: ModelConfig, host: Host, options: Options, console: Console
) -> None:
    (application,) = source.applications
    context_tokens = _context_tokens(options, settings, config)
    if not host.is_counted:
        host = host.with_gpus(host.num_gpus * settings.pipeline_parallel_size)
    with display.console(stderr=True).status("Planning") as status:
        given = application.config["args"].keys()
        search = LayoutSearch(settings, given, config, host, context_tokens, status.update)
        ranked = search.ranked()
        layout = ranked[0] if ranked else search.nearest()
        larger = None if ranked else search.on_fewest_gpus()
    try:
        _show(console, application.name, layout, context_tokens, ranked, options.as_json)
    except DeploymentError as error:
        gpus_given = plan_report.count_gpus(host.num_gpus)
        lines = [
            f"No layout on {gpus_given} holds a session of {context_tokens:,} tokens. The nearest is shown.",
            error,
        ]
        if larger:
            cache = "" if larger.has_exact_cache else " with an fp8 cache"
            lines.append(f"To hold one{cache}, it needs {plan_report.needed_gpus(larger.plan)}.")
        raise DeploymentError("\n".join(map(str, lines))) from None
    if not layout.has_exact_cache:
        console.print(plan_report.FP8_CACHE_NOTE, soft_wrap=True)
    _save(source, layout, config, options, console)


def _save(source: Source, layout: Layout, config: ModelConfig, options: Options, console: Console) -> None:
    if options.write:
        context_tokens = _context_tokens(options, layout.plan.settings, config)
        text = plan_file.config_text(source, layout, context_tokens, options.http_flags)
        plan_file.save(options.write, text, options.overwrite)
        console.print(f"Saved as {options.write}. `glm-ray serve` and `glm-ray plan` take it.", soft_wrap=True)


def _as_written(
    application: Application, settings: Settings, config: ModelConfig, hosts: Hosts, options: Options, console: Console
) -> Layout:
    """Without --gpus it assumes as many GPUs as the replicas need. A pool that starts empty counts as one replica."""
    wanted = hardware.wanted_replicas(settings, application.deployments)
    replicas = {role: max(1, count) for role, count in wanted.items()}
    hosts = {role: hosts[role] for role in settings.roles}
    if not hosts["decode"].gpu_bytes or settings.device == "cpu":  # the other replicas may be on other hosts
        plan = plan_application(settings, config, hosts, dict.fromkeys(replicas, 1), console.print)
        return Layout(replace(plan, replicas=replicas), chosen={})
    shares = replicas_by_host(hosts, replicas)
    for host, share in shares.items():
        shortage = hardware.gpu_shortage(settings, host.nodes, share)
        if len(shares) == 1 and not shortage:
            break
        ample = host.with_gpus(count_stages(settings, share) * host.gpus_per_host)
        is_counted = options.hardware.gpus and len(shares) == 1  # --gpus doesn't say how many are of each kind
        if is_counted or hardware.gpu_shortage(settings, ample.nodes, share):
            raise DeploymentError(f"{shortage} To rank the layouts that they allow, give plan a model and --gpus.")
        hosts |= dict.fromkeys(share, ample)
    return Layout(plan_application(settings, config, hosts, replicas, console.print), chosen={})


def _show(
    console: Console, name: str, layout: Layout, context_tokens: int | None, ranked: list[Layout], as_json: bool
) -> None:
    plan = layout.plan
    if as_json:
        print(json.dumps(plan_report.record(name, layout, context_tokens, ranked)))
    else:
        plan_report.show_tables(console, name, plan)
    plan.check_fit()
    plan.check_host_cache()
    if context_tokens and context_tokens > plan.max_model_len:
        raise DeploymentError(
            f"Its longest context is {plan.max_model_len:,} tokens, which is less than {context_tokens:,}."
        )
    if not plan.is_host_cache_known:
        note = (
            "host_cache_gib is auto, and is shown for this machine's free memory. For your hosts', add --host-memory."
        )
        console.print(note, soft_wrap=True)
    if not as_json:
        if ranked and context_tokens:
            plan_report.show_ranking(console, ranked, context_tokens)
        plan_report.show_verdict(console, layout, context_tokens)
