"""Decides how a rollout goes, and refuses one that can't work, before anything is touched."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from glm_ray.actors.exposure import check_keys
from glm_ray.api.served_model import ServedModel
from glm_ray.config import hardware
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import AdmissionSettings, Settings, pool_replicas
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.memory.remedies import refusal
from glm_ray.memory.sizing import Memory, make_plans
from glm_ray.models.loader.locating import locate, pin
from glm_ray.power.telemetry import check_ceiling
from glm_ray.tools.rollout.cluster import Cluster, Config
from glm_ray.tools.rollout.configs import at_commit, differ_only_live, revision_of
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.planning.gap import closed_config
from glm_ray.tools.rollout.record import Method

_SECOND_NAME = "{}-rollout"  # Serve can't rename an application, so rollouts take turns between two names
_CLOSED_NAME = "{}-closed"


@dataclass(frozen=True)
class Plan:
    method: Method
    candidate: Config  # with the name and the route that it will keep
    previous: Config | None  # as Serve has it: any other `args` would restart it
    previous_commit: str | None
    closed: Config | None  # answers 503 at the route, during a gap
    leftovers: list[str]  # of a rollout that was killed
    candidate_route: str
    retiring_route: str

    @property
    def pinned_previous(self) -> Config | None:
        """What brings it back once it has been stopped, wherever its branch has moved since."""
        return self.previous and at_commit(self.previous, self.previous_commit)


def name_of(config: Config) -> str:
    return config.get("name", "default")


def route_of(config: Config) -> str:
    return config.get("route_prefix", "/")


def _read_model(application: Application, settings: Settings, http_host: str | None) -> tuple[Settings, ModelConfig]:
    """Refuses what the builder would, while nothing has been stopped yet."""
    check_keys(settings, application.deployments, http_host)
    settings = pin(settings)
    return settings, ServedModel.read(settings, locate(settings, weights=False)).config


def _has_power_budget(application: Application) -> bool:
    user_config = application.deployments.get("Admission", {}).get("user_config")
    return AdmissionSettings.parse(user_config or {}).power_budget_watts is not None


def _check_gpus(cluster: Cluster, application: Application, settings: Settings, nodes: list[str]) -> Memory:
    """Ray may choose any GPU of these nodes, so each must be under the ceiling, and the smallest counts."""
    surveys = [cluster.gpus(node, application.config.get("runtime_env", {})) for node in nodes]
    if not all(surveys):
        raise DeploymentError("NVML shows no GPU on a node that has GPUs. `glm-ray doctor` there says what to do.")
    gpus = [gpu for survey in surveys for gpu in survey]
    check_ceiling({gpu.id: gpu.limit_watts for gpu in gpus}, settings.power_limit_ceiling_watts)
    return Memory(min(gpu.memory_bytes for gpu in gpus))


def _check_memory(settings: Settings, config: ModelConfig, memory: Memory) -> None:
    from glm_ray.worker.profile_run import measure  # only now, since torch takes seconds to import

    footprint = measure(settings, config)
    if not all(plan.fits for plan in make_plans(settings, footprint, memory).values()):
        raise refusal(settings, footprint, memory, partial(measure, config=config))


def _check_fit(
    cluster: Cluster,
    application: Application,
    config: ModelConfig,
    leaving: list[str],
    staying: list[str],
    say: Callable[[str], None],
) -> bool:
    """Returns whether it also fits beside `staying`. Raises if it would not fit even without them."""
    settings, nodes = application.settings, cluster.nodes()
    replicas = pool_replicas(settings, application.deployments)
    notices: list[str] = []
    settings = hardware.resolve(settings, config, list(nodes.values()), replicas, notices.append, cluster.kind())
    if settings.device == "cuda" and (shortage := hardware.gpu_shortage(settings, list(nodes.values()), replicas)):
        raise DeploymentError(f"{shortage} A rollout checks the GPUs that it will use, so add their workers first.")
    for notice in notices:
        say(notice)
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
    _check_memory(settings, config, _check_gpus(cluster, application, settings, hosts))
    return not hardware.gpu_shortage(settings, list(free_without(leaving).values()), replicas)


def own_names(application: Application) -> tuple[str, str, str]:
    return application.name, _SECOND_NAME.format(application.name), _CLOSED_NAME.format(application.name)


def make_plan(
    cluster: Cluster, application: Application, http_host: str | None, options: Options, say: Callable[[str], None]
) -> Plan:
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

    previous, settings = (configs[serving[0]] if serving else None), application.settings
    previous_commit = cluster.commit_of(serving[0]) if serving else None
    may_stay = False
    if previous and running[serving[0]].status == "RUNNING" and not (options.restarts or options.stops_first):
        may_stay = differ_only_live(previous, application.config)
        if may_stay and previous_commit and revision_of(application.config) == (revision_of(previous)[0], None):
            settings = settings.model_copy(update={"revision": previous_commit})  # an upstream push is no edit
    read = partial(_read_model, application, settings, http_host)
    settings, model = cluster.run_as_builder(read, application.config)
    has_spare = _check_fit(cluster, replace(application, settings=settings), model, leftovers, serving, say)

    candidate = at_commit(application.config, settings.revision) | {"name": names[0]}
    method: Method = "first"
    if previous and may_stay and settings.revision == previous_commit:
        method, candidate = "live", previous | {"deployments": candidate.get("deployments", [])}
    elif previous:
        method = "side by side" if has_spare and not options.stops_first else "stop first"
        if method == "side by side" and _has_power_budget(application) and not options.allows_two_budgets:
            method = "stop first"
            say("Side by side, each version could draw all of power_budget_watts. --allow-two-budgets accepts that.")
        candidate["name"] = names[serving[0] == names[0]]
        if method == "stop first":
            closed = closed_config(names[2], previous)
    return Plan(method, candidate, previous, previous_commit, closed, leftovers, *side_routes)
