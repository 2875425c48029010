"""Decides how a rollout goes, and refuses one that can't work, before anything is touched."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from ray.serve.schema import ApplicationDetails

from glm_ray.actors.exposure import check_keys
from glm_ray.api.served_model import ServedModel
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import AdmissionSettings, Settings
from glm_ray.errors import CommandError
from glm_ray.models.loader.locating import locate, pin
from glm_ray.tools.rollout.cluster import Cluster, Config
from glm_ray.tools.rollout.configs import at_commit, differ_only_live, name_of, revision_of, route_of
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.planning.fit import check_fit
from glm_ray.tools.rollout.planning.gap import closed_config
from glm_ray.tools.rollout.record import Method


class Names(NamedTuple):
    """The Serve applications that belong to one config. Every other one is a neighbour."""

    configured: str
    alternate: str  # Serve can't rename an application, so rollouts alternate between two names
    closed: str  # answers 503 during a gap

    @classmethod
    def of(cls, application: Application) -> Self:
        return cls(application.name, f"{application.name}-rollout", f"{application.name}-closed")


class SideRoutes(NamedTuple):
    """Where a version can be reached while clients' requests go to another."""

    candidate: str
    retiring: str

    @classmethod
    def of(cls, application: Application) -> Self:
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", application.name)
        return cls(f"/{name}-candidate", f"/{name}-retiring")


@dataclass(frozen=True)
class Plan:
    method: Method
    candidate: Config  # with the name and the route that it will keep
    previous: Config | None  # exactly as Serve has it, since any other `args` would restart it
    previous_commit: str | None
    closed: Config | None  # answers 503 at the route, during a gap
    leftovers: list[str]  # the applications that a killed rollout has left behind
    side_routes: SideRoutes

    @property
    def pinned_previous(self) -> Config | None:
        """The config that brings the previous version back once it has been stopped, even if its branch has moved."""
        return at_commit(self.previous, self.previous_commit) if self.previous else None


def make_plan(
    cluster: Cluster, application: Application, http_host: str | None, options: Options, say: Callable[[str], None]
) -> Plan:
    names, side_routes = Names.of(application), SideRoutes.of(application)
    running, configs = cluster.applications(), cluster.configs()
    _check_names_and_routes(application, running)

    routed = [name for name in names if name in configs and route_of(configs[name]) not in side_routes]
    if len(routed) > 1:
        raise CommandError(f"Both {routed[0]} and {routed[1]} are serving, and a rollout needs one of these names.")
    leftovers = [name for name in names if name in running and name not in routed]
    serving = [name for name in routed if name != names.closed]
    closed = configs[names.closed] if names.closed in routed else None
    previous = configs[serving[0]] if serving else None
    previous_commit = cluster.commit_of(serving[0]) if serving else None

    settings, may_change_in_place = application.settings, False
    if previous and running[name_of(previous)].status == "RUNNING" and not (options.restarts or options.stops_first):
        may_change_in_place = differ_only_live(previous, application.config)
        if may_change_in_place and previous_commit and _names_the_same_branch(application.config, previous):
            # A push to the branch is no edit of the file, so it must not cause a reload.
            settings = settings.model_copy(update={"revision": previous_commit})
    settings, model = cluster.run_as_builder(partial(_read_model, application, settings, http_host), application.config)
    fits_beside = check_fit(cluster, replace(application, settings=settings), model, leftovers, serving, say)

    candidate = at_commit(application.config, settings.revision) | {"name": names.configured}
    method: Method
    if previous is None:
        method = "first"
    elif may_change_in_place and settings.revision == previous_commit:
        method = "live"
        candidate = previous | {"deployments": candidate.get("deployments", [])}
    else:
        method = _reload_method(application, fits_beside, options, say)
        if name_of(previous) == names.configured:
            candidate["name"] = names.alternate
        if method == "stop first":
            closed = closed_config(names.closed, previous)
    return Plan(method, candidate, previous, previous_commit, closed, leftovers, side_routes)


def _check_names_and_routes(application: Application, running: dict[str, ApplicationDetails]) -> None:
    if (route := route_of(application.config)) is None:
        raise CommandError("route_prefix is null, so no smoke request could reach the application. Give it a route.")
    names, routes = Names.of(application), (route, *SideRoutes.of(application))
    for name, details in running.items():
        if name in names and details.source != "declarative":
            raise CommandError(f"{name} was not deployed from a config file, so it could not be restored.")
        if name not in names and details.route_prefix in routes:
            raise CommandError(
                f"The route {details.route_prefix} belongs to the application {name}. To replace that one, give the "
                "config its name; else change route_prefix."
            )


def _names_the_same_branch(written: Config, previous: Config) -> bool:
    """Whether the file names the branch or tag that is running, and no commit of it."""
    (name, commit), (previous_name, _) = revision_of(written), revision_of(previous)
    return name == previous_name and commit is None


def _read_model(application: Application, settings: Settings, http_host: str | None) -> tuple[Settings, ModelConfig]:
    """Refuses what the builder would refuse, while nothing has been stopped yet. The settings come back pinned."""
    check_keys(settings, application.deployments, http_host)
    settings = pin(settings)
    return settings, ServedModel.read(settings, locate(settings, weights=False)).config


def _reload_method(application: Application, fits_beside: bool, options: Options, say: Callable[[str], None]) -> Method:
    if options.stops_first or not fits_beside:
        return "stop first"
    admission = AdmissionSettings.parse(application.deployments.get("Admission", {}).get("user_config") or {})
    if admission.power_budget_watts is not None and not options.allows_two_budgets:
        say("Side by side, each version could draw all of power_budget_watts. --allow-two-budgets accepts that.")
        return "stop first"
    return "side by side"
