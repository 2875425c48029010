"""`glm-ray plan`: the memory plan that the server would make, the sessions that it holds, and the best layout."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from glm_ray.cli import display, gpus, plan_file, plan_report
from glm_ray.cli.layouts import Layout, LayoutSearch
from glm_ray.cli.planning import Host, choose_layout, plan_application
from glm_ray.cli.source import Source
from glm_ray.config import hardware, serve_config
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import Settings, first_replicas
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
    host = gpus.described_host(options.hardware)
    _check_options(source, options, host)
    console, gpus_in_use = display.console(stderr=options.as_json), 0
    for application in source.applications:
        settings, config = _read_model(application.settings, host, console)
        _check_context(options.context_tokens, settings, config)
        if _ranks_layouts(source, settings, options, host):
            _show_best(source, settings, config, host, options, console)
            continue
        if source.leaves_layout_open and host.is_this_machine:
            settings = settings.model_copy(update=choose_layout(settings, config, host))
        layout = _as_written(application, settings, config, host, options, console)
        _show(console, application.name, layout, options.context_tokens, [], options.as_json)
        gpus_in_use += layout.num_gpus
    if options.hardware.gpus and gpus_in_use > options.hardware.gpus:
        raise DeploymentError(f"The applications need {gpus_in_use} GPUs together, and --gpus is {host.num_gpus}.")


def _check_options(source: Source, options: Options, host: Host) -> None:
    if options.overwrite and not options.write:
        raise DeploymentError("--overwrite goes with --write FILE.yaml.")
    if not options.write:
        return
    if source.path:
        raise DeploymentError(f"--write makes a config for a model, and {source.path} is one already. Name its model.")
    if not host.gpu_bytes:
        raise gpus.no_gpu_error()
    if source.applications[0].settings.device == "cpu":
        raise DeploymentError("--write saves a layout for GPUs. To plan for them, use device: auto.")
    plan_file.check_target(options.write, options.overwrite)


def _read_model(settings: Settings, host: Host, console: Console) -> tuple[Settings, ModelConfig]:
    """The settings come back with the revision's commit."""
    if settings.device == "cpu" and not host.is_this_machine:
        raise DeploymentError("With device: cpu it would use no GPU. To plan for one, use device: auto.")
    if settings.device == "cuda" and not host.gpu_bytes:
        raise gpus.no_gpu_error()
    if settings.device == "auto" and not host.gpu_bytes:
        console.print("This machine has no GPU, so this is for its CPU. For GPUs, add --gpu or --gpu-memory.")
    pinned = pin(settings)
    return settings.model_copy(update={"revision": pinned.revision}), fetch_config(pinned)


def _check_context(context_tokens: int | None, settings: Settings, config: ModelConfig) -> None:
    bounds = {
        "the model's positions are": config.max_position_embeddings,
        "max_model_len is": settings.max_model_len,
        "max_total_tokens is": settings.max_total_tokens,
    }
    for name, bound in bounds.items():
        if context_tokens and bound and context_tokens > bound:
            raise DeploymentError(f"--context is {context_tokens:,} tokens, but {name} {bound:,}. Ask for no more.")


def _ranks_layouts(source: Source, settings: Settings, options: Options, host: Host) -> bool:
    is_asked = bool(options.hardware.gpus or options.context_tokens or options.write)
    return is_asked and not source.path and bool(host.gpu_bytes) and settings.device != "cpu"


def _show_best(
    source: Source, settings: Settings, config: ModelConfig, host: Host, options: Options, console: Console
) -> None:
    (application,) = source.applications
    longest = settings.max_model_len or settings.max_total_tokens or config.max_position_embeddings
    context_tokens = options.context_tokens or min(_DEFAULT_CONTEXT_TOKENS, longest)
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
            lines.append(f"To hold one{cache}, it needs {plan_report.needed_gpus(larger)}.")
        raise DeploymentError("\n".join(map(str, lines))) from None
    if not layout.has_exact_cache:
        console.print(plan_report.FP8_CACHE_NOTE, soft_wrap=True)
    if options.write:
        text = plan_file.config_text(source, layout, context_tokens, options.http_flags)
        plan_file.save(options.write, text, options.overwrite)
        console.print(f"Saved as {options.write}. `glm-ray serve` and `glm-ray plan` take it.", soft_wrap=True)


def _as_written(
    application: Application, settings: Settings, config: ModelConfig, host: Host, options: Options, console: Console
) -> Layout:
    """Without --gpus it assumes as many GPUs as the replicas need. A pool that starts empty counts as one replica."""
    deployments = application.deployments
    replicas = {role: max(1, first_replicas(deployments.get(role.capitalize(), {}))) for role in settings.roles}
    count = sum(replicas.values())
    if not host.gpu_bytes or settings.device == "cpu":
        count = len(replicas)  # the others may be on other hosts
    elif shortage := hardware.gpu_shortage(settings, host.nodes, count):
        if options.hardware.gpus or hardware.gpus_needed(settings, 1) > host.gpus_per_host:
            raise DeploymentError(f"{shortage} To rank the layouts that they allow, give plan a model and --gpus.")
        needed = hardware.gpus_needed(settings, count)
        assumed = needed if needed <= host.gpus_per_host else count * host.gpus_per_host
        host = replace(host, num_gpus=assumed, is_counted=False)
    return Layout(plan_application(settings, config, host, count, console.print), replicas, chosen={})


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
