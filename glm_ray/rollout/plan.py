"""Decides how a rollout goes, and refuses one that can't work, before anything is touched."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ray.serve.schema import ServeApplicationSchema

from glm_ray import hardware
from glm_ray.api.served_model import ServedModel
from glm_ray.engine.remedies import refusal
from glm_ray.engine.sizing import Memory, make_plans
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.models.config import ModelConfig
from glm_ray.models.locating import locate
from glm_ray.rollout.cluster import Cluster, Config
from glm_ray.rollout.options import Options
from glm_ray.rollout.record import Method
from glm_ray.serve_config import Application, tidy
from glm_ray.settings import Settings, pool_replicas
from glm_ray.telemetry import check_ceiling

_SECOND_NAME = "{}-rollout"  # Serve can't rename an application, so rollouts take turns between two names
_CLOSED_NAME = "{}-closed"
_LIVE_KEYS = ("name", "num_replicas", "user_config")


@dataclass(frozen=True)
class Plan:
    method: Method
    candidate: Config  # with the name and the route that it will keep
    previous: Config | None
    closed: Config | None  # answers 503 at the route, during a gap
    leftovers: list[str]  # of a rollout that was killed
    candidate_route: str
    retiring_route: str


def name_of(config: Config) -> str:
    return config.get("name", "default")


def route_of(config: Config) -> str:
    return config.get("route_prefix", "/")


def _what_needs_a_restart(config: Config) -> dict[str, Any]:
    schema = ServeApplicationSchema.model_validate(tidy(copy.deepcopy(config)))
    overrides = {each.name: each.model_dump(exclude_unset=True, exclude=set(_LIVE_KEYS)) for each in schema.deployments}
    overrides = {name: override for name, override in overrides.items() if override}
    return schema.model_dump(exclude={"name", "deployments"}) | {"deployments": overrides}


def _check_cards(cluster: Cluster, application: Application, settings: Settings, nodes: list[str]) -> Memory:
    """Ray may choose any card of these nodes, so each must be under the ceiling, and the smallest counts."""
    surveys = [cluster.cards(node, application.config.get("runtime_env", {})) for node in nodes]
    if not all(surveys):
        raise DeploymentError("NVML shows no card on a node that has GPUs. `glm-ray doctor` there says what to do.")
    cards = [card for survey in surveys for card in survey]
    check_ceiling({card.id: card.limit_watts for card in cards}, settings.power_limit_ceiling_watts)
    return Memory(min(card.memory_bytes for card in cards))


def _check_memory(settings: Settings, config: ModelConfig, memory: Memory) -> None:
    from glm_ray.engine.footprint import measure  # only now, since torch takes seconds to import

    footprint = measure(settings, config)
    if not all(plan.fits for plan in make_plans(settings, footprint, memory).values()):
        raise refusal(settings, footprint, memory, partial(measure, config=config))


def _check_fit(
    cluster: Cluster, application: Application, leaving: list[str], staying: list[str], say: Callable[[str], None]
) -> bool:
    """Returns whether it also fits beside `staying`. Raises if it would not fit even without them."""
    settings, nodes = application.settings, cluster.nodes()
    replicas = pool_replicas(settings, application.deployments)
    config = ServedModel.read(settings, locate(settings, weights=False)).config
    settings = hardware.resolve(settings, config, list(nodes.values()), replicas, say)
    if settings.device == "cpu":
        _check_memory(settings, config, Memory(max(node.memory_bytes for node in nodes.values())))
        return hardware.cpu_dtype(settings, config, list(nodes.values()), 2 * replicas) is not None

    def free_without(names: list[str]) -> dict[str, hardware.Node]:
        shares = [cluster.free_gpus(), *map(cluster.held_gpus, names)]
        counts = {node: int(sum(share.get(node, 0) for share in shares) + 0.01) for node in nodes}
        return {node: replace(nodes[node], gpus=count) for node, count in counts.items()}

    usable = free_without(leaving + staying)
    if shortage := hardware.gpu_shortage(settings, list(usable.values()), replicas):
        raise DeploymentError(f"{shortage} That leaves out the GPUs of its neighbours.")
    hosts = [node_id for node_id, node in usable.items() if not hardware.gpu_shortage(settings, [node], 1)]
    _check_memory(settings, config, _check_cards(cluster, application, settings, hosts))
    return not hardware.gpu_shortage(settings, list(free_without(leaving).values()), replicas)


def own_names(application: Application) -> tuple[str, str, str]:
    return application.name, _SECOND_NAME.format(application.name), _CLOSED_NAME.format(application.name)


def make_plan(cluster: Cluster, application: Application, options: Options, say: Callable[[str], None]) -> Plan:
    names, running, configs = own_names(application), cluster.applications(), cluster.configs()
    side_routes = [f"/{re.sub(r'[^A-Za-z0-9_.-]', '-', names[0])}-{role}" for role in ("candidate", "retiring")]
    if (route := route_of(application.config)) is None:
        raise CommandError("route_prefix is null, so no smoke request could reach the application. Give it a route.")
    for name, other in running.items():
        if name in names and other.source != "declarative":
            raise CommandError(f"{name} was not deployed from a config file, so it could not be restored.")
        if name not in names and other.route_prefix in (route, *side_routes):
            raise CommandError(
                f"The route {other.route_prefix} belongs to the application {name}. To replace that one, give the "
                "config its name; else change route_prefix."
            )
    routed = [name for name in names if name in configs and route_of(configs[name]) not in side_routes]
    if len(routed) > 1:
        raise CommandError(f"Both {routed[0]} and {routed[1]} are serving, and a rollout needs one of these names.")
    serving, closed = ([], configs[names[2]]) if routed == [names[2]] else (routed, None)
    leftovers = [name for name in names if name in running and name not in routed]
    has_spare = _check_fit(cluster, application, leftovers, serving, say)

    previous, candidate = (configs[serving[0]] if serving else None), application.config | {"name": names[0]}
    method: Method = "first"
    if previous:
        is_alike = _what_needs_a_restart(previous) == _what_needs_a_restart(candidate)
        if is_alike and running[serving[0]].status == "RUNNING" and not (options.restarts or options.stops_first):
            method, candidate = "live", previous | {"deployments": candidate.get("deployments", [])}
        else:
            method = "side by side" if has_spare and not options.stops_first else "stop first"
            candidate["name"] = names[serving[0] == names[0]]
        if method == "stop first":
            closed = {"name": names[2], "import_path": "glm_ray.actors.closed:application"}
            closed |= {key: previous[key] for key in ("route_prefix", "runtime_env") if key in previous}
    return Plan(method, candidate, previous, closed, leftovers, *side_routes)
