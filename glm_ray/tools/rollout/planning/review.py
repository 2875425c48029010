"""Shows a plan to the operator, who must confirm one that takes API keys away."""

from collections.abc import Callable, Iterator
from typing import Any

from glm_ray.config.settings import Settings
from glm_ray.errors import CommandError
from glm_ray.tools.rollout.cluster import Cluster
from glm_ray.tools.rollout.configs import at_commit, differences, revision_of
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.planning.access import lost_protections
from glm_ray.tools.rollout.planning.plan import Plan
from glm_ray.tools.rollout.record import Method

Confirm = Callable[[str], bool]  # puts a question to the operator

_METHODS: dict[Method, str] = {
    "first": "Nothing runs under this name yet",
    "live": "Only num_replicas or user_config differ, if anything: it is changed in place, unless --restart",
    "side by side": "There is room for both: the candidate loads beside what runs",
    "stop first": "THERE WILL BE A GAP: what runs is stopped first, and clients get a 503 while the candidate loads",
}


def describe(cluster: Cluster, plan: Plan, settings: Settings, config_file: dict[str, Any]) -> Iterator[str]:
    yield from _describe_differences(plan)
    has_ceiling = any(settings.for_pool(role).power_limit_ceiling_watts for role in settings.roles)
    if has_ceiling and settings.device == "cuda":
        yield "The memory plan fits, and the GPUs are under the power ceiling."
    else:
        yield "The memory plan fits."
    if ignored := _ignored_http_options(cluster, config_file):
        yield f"http_options belong to the whole cluster, which keeps its {' and '.join(ignored)}."
    yield _describe_method(cluster, plan.method)
    if plan.closed and not plan.previous:
        yield "THE ROUTE IS CLOSED: a rollout was killed in its gap. Its record has the old config."


def _describe_differences(plan: Plan) -> Iterator[str]:
    candidate = plan.candidate
    if plan.method == "live":
        candidate = at_commit(candidate, plan.previous_commit)
    if plan.pinned_previous:
        lines = differences(plan.pinned_previous, candidate)
        yield "\n    ".join(["It differs from what runs in:", *lines]) if lines else "The config is unchanged."
    name, commit = revision_of(candidate)
    if commit and name != commit and plan.method == "live":
        yield f"It keeps commit {commit}. To load whatever {name} is by now, add --restart."
    elif commit:
        yield f"The candidate has commit {commit}."


def _ignored_http_options(cluster: Cluster, config_file: dict[str, Any]) -> list[str]:
    """The keys in which the file differs from a running Serve, which takes `http_options` only when it starts."""
    details = cluster.details()
    if not (details and details.http_options):
        return []
    written, running = config_file.get("http_options") or {}, details.http_options.model_dump()
    return [key for key, value in written.items() if str(running[key]) != str(value)]


def _describe_method(cluster: Cluster, method: Method) -> str:
    if method in ("side by side", "stop first") and cluster.uses_haproxy():
        return f"{_METHODS[method]}. UNDER HAPROXY, a request that comes as the route moves may get a 404."
    if method == "side by side":
        return f"{_METHODS[method]}, and no request is dropped."
    return f"{_METHODS[method]}."


def confirm_access(
    cluster: Cluster, plan: Plan, options: Options, say: Callable[[str], None], confirm: Confirm | None
) -> None:
    """Raises CommandError if the plan takes keys away and nobody agrees to that."""
    # After a rollout was killed in its gap, the closed application's config has the keys of the stopped version.
    before = plan.previous or plan.closed
    losses = lost_protections(cluster, before, plan.candidate) if before else []
    if not losses:
        return
    say(f"THIS CHANGES WHO HAS ACCESS. {' '.join(losses)}")
    if options.allows_key_removal:
        say("--allow-key-removal confirms it.")
    elif options.is_dry_run:
        say("A rollout would ask you to confirm it, unless --allow-key-removal is given.")
    elif confirm is None:
        raise CommandError("There is no terminal at which to confirm that. If it is meant, add --allow-key-removal.")
    elif confirm("Go ahead?"):
        say("The operator has confirmed it.")
    else:
        raise CommandError("The change of access was not confirmed.")
