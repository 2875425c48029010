"""Carries a plan out, and undoes it. What ran before is deleted last, so that every step until then can be undone."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from glm_ray.config.settings import first_replicas
from glm_ray.errors import CommandError
from glm_ray.tools.bench.server import Server
from glm_ray.tools.rollout import gates
from glm_ray.tools.rollout.cluster import Changes, Cluster, Config
from glm_ray.tools.rollout.configs import name_of, route_of
from glm_ray.tools.rollout.drain import drain
from glm_ray.tools.rollout.journal import Journal
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.planning.plan import Plan
from glm_ray.tools.rollout.watch import POLL_PERIOD_S, Watch

_SERVE_TIMEOUT_S = 120.0  # to move a route, or to stop replicas, which get a minute to finish their requests


@asynccontextmanager
async def _within(timeout_s: float, failure: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise CommandError(f"{failure} ({timeout_s:g} s).") from None


async def _until(condition: Callable[[], bool]) -> None:
    while not await asyncio.to_thread(condition):
        await asyncio.sleep(POLL_PERIOD_S)


def _at_route(config: Config, route: str) -> Config:
    return config | {"route_prefix": route}


class Change:
    def __init__(self, cluster: Cluster, plan: Plan, options: Options, api_key: str | None, journal: Journal) -> None:
        self._cluster, self._plan, self._options, self._api_key = cluster, plan, options, api_key
        self._record, self._say = journal.record, journal.say
        self._root_url = (options.url or cluster.http_root()).rstrip("/")
        self._name = name_of(plan.candidate)
        self._watch = Watch(cluster, self._name, self._say)
        self._route_holder = plan.closed or plan.previous  # has the clients' route while the candidate loads
        # How far `make` has come, which decides what `undo` has to do.
        self._previous_is_stopped = False
        self._candidate_has_route = False

    async def make(self, check_neighbours: Callable[[], Awaitable[None]]) -> None:
        """Goes up to the last moment at which the change can be undone."""
        plan, options = self._plan, self._options
        async with self._server("/") as root:
            await root.fetch("/-/routes")  # an address that can't be reached should fail now, not after the load
        if plan.leftovers:
            await self._delete(plan.leftovers)
        if plan.previous and plan.closed:
            await self._begin_gap(plan.previous, plan.closed)
        route = route_of(plan.candidate) if plan.method == "live" else plan.side_routes.candidate
        self._say(f"Deploying {self._name} at {route}. It has {options.load_timeout_s:g} s to be ready.")
        self._cluster.apply({self._name: _at_route(plan.candidate, route)})
        async with self._server(route) as server:
            await self._watch.during(self._load(server, route), server)
            self._say(f"It is ready, and has {options.inference_timeout_s:g} s for its gates.")
            await self._watch.during(self._pass_gates(server), server)
        await check_neighbours()
        if plan.method != "live":
            async with self._server(route_of(plan.candidate)) as server:
                await self._watch.during(self._switch_route(), server)
            await check_neighbours()

    async def finish(self) -> None:
        if self._route_holder and self._plan.method != "live":
            await self._delete([name_of(self._route_holder)])

    async def undo(self) -> None:
        plan = self._plan
        previous = plan.pinned_previous if self._previous_is_stopped else plan.previous
        self._say("Restoring what ran before." if previous else "Stopping the candidate.")
        if previous and plan.method == "live":
            self._cluster.apply({self._name: previous})
            await self._wait_until_back(self._name, route_of(previous))
            return

        # The clients' route goes back to its holder, or stays closed for as long as the previous version loads.
        meanwhile = self._route_given_to(plan.closed if self._previous_is_stopped or not previous else previous)
        finally_restored = self._route_given_to(previous or plan.closed)
        try:
            if self._candidate_has_route:  # clients' requests may be running on it
                self._cluster.apply(meanwhile | {self._name: _at_route(plan.candidate, plan.side_routes.candidate)})
                await self._drain(self._name, plan.side_routes.candidate)
            if previous and self._previous_is_stopped:
                self._cluster.apply(meanwhile)
                await self._wait_until_gone([self._name, name_of(previous)])
                self._cluster.apply({name_of(previous): _at_route(previous, plan.side_routes.retiring)})
                await self._wait_until_back(name_of(previous), plan.side_routes.retiring)
        finally:  # even if a second Ctrl-C cuts a wait short, Serve is told all that it has to do
            self._cluster.apply(finally_restored)
        await self._wait_until_gone([name for name, config in finally_restored.items() if config is None])
        if previous and route_of(previous):
            await self._wait_for_route(name_of(previous), route_of(previous))

    def _route_given_to(self, config: Config | None) -> Changes:
        """Deletes the candidate and the closed application, and then deploys `config`, which may be the latter."""
        changes: Changes = {self._name: None}
        if self._plan.closed:
            changes[name_of(self._plan.closed)] = None
        if config:
            changes[name_of(config)] = config
        return changes

    async def _wait_until_back(self, name: str, route: str) -> None:
        watch, timeout_s = Watch(self._cluster, name, self._say), self._options.load_timeout_s
        async with self._server(route) as server, _within(timeout_s, "It is still loading"):
            await watch.during(watch.until_running(), server)
            await server.wait_until_ready(timeout_s)

    def _server(self, route: str) -> Server:
        return Server(self._root_url, self._api_key, self._options.inference_timeout_s, route)

    async def _begin_gap(self, previous: Config, closed: Config) -> None:
        """Gives the route to the application that answers 503, and stops the previous version to free its GPUs."""
        side_routes, closed_name, previous_name = self._plan.side_routes, name_of(closed), name_of(previous)
        self._cluster.apply({closed_name: _at_route(closed, side_routes.candidate)})
        watch = Watch(self._cluster, closed_name, say=lambda _: None)
        deadline = _within(_SERVE_TIMEOUT_S, f"{closed_name} did not start")
        async with self._server(side_routes.candidate) as server, deadline:
            await watch.during(watch.until_running(), server)
        self._cluster.apply({closed_name: closed, previous_name: _at_route(previous, side_routes.retiring)})
        await self._wait_for_route(closed_name, route_of(closed))
        self._say(f"The gap begins: {route_of(closed)} answers 503 until the candidate has it.")
        await self._drain(previous_name, side_routes.retiring)
        self._previous_is_stopped = True
        await self._delete([previous_name])
        async with _within(_SERVE_TIMEOUT_S, f"{previous_name} did not give up its GPUs"):
            await _until(lambda: not self._cluster.held_gpus(previous_name))

    async def _load(self, server: Server, route: str) -> None:
        async with _within(self._options.load_timeout_s, f"{self._name} was not ready within --load-timeout"):
            await self._watch.until_running()
            await self._wait_for_route(self._name, route)
            while (response := await server.fetch("/ready")).status != 200:
                if b"is impossible" in response.body:  # a power budget that is too low, which no waiting mends
                    raise server.error_from("/ready", response)
                await asyncio.sleep(POLL_PERIOD_S)

    async def _pass_gates(self, server: Server) -> None:
        options, deployments = self._options, self._plan.candidate.get("deployments", [])
        has_decode = all(first_replicas(deployment) for deployment in deployments if deployment["name"] == "Decode")
        async with _within(options.inference_timeout_s, f"{self._name} did not answer within --inference-timeout"):
            await gates.smoke(server, has_decode, options, self._record)
            self._say(f"The smoke request got {self._record.smoke_text!r}.")
            if options.bench_concurrency or options.bench_min_tokens_per_s:
                await gates.bench(server, options, self._record, self._say)

    async def _switch_route(self) -> None:
        """Serve moves both routes in one pass of its controller, so a proxy never sees the route without an owner."""
        plan, route = self._plan, route_of(self._plan.candidate)
        changes: Changes = {self._name: plan.candidate}
        if self._route_holder:
            changes[name_of(self._route_holder)] = _at_route(self._route_holder, plan.side_routes.retiring)
        self._candidate_has_route = True
        self._cluster.apply(changes)
        await self._wait_for_route(self._name, route)
        self._say(f"{self._name} has the route {route}.")
        if plan.previous and plan.method == "side by side":
            await self._drain(name_of(plan.previous), plan.side_routes.retiring)

    async def _wait_for_route(self, name: str, route: str) -> None:
        async with self._server("/") as root, _within(_SERVE_TIMEOUT_S, f"{self._root_url} does not route to {name}"):
            while True:
                with suppress(CommandError):
                    if (await root.json("/-/routes", kind=dict[str, str])).get(route) == name:
                        return
                await asyncio.sleep(POLL_PERIOD_S)

    async def _drain(self, name: str, route: str) -> None:
        timeout_s = self._options.drain_timeout_s
        limit = "" if timeout_s is None else f" up to {timeout_s:g} s"
        self._say(f"Waiting{limit} for the requests that {name} has.")
        async with self._server(route) as server:
            if reason := await drain(server, timeout_s):
                self._say(f"{name} {reason}: requests that it still has may be cut off.")

    async def _delete(self, names: list[str]) -> None:
        self._say(f"Deleting {' and '.join(names)}.")
        self._cluster.apply(dict.fromkeys(names))
        await self._wait_until_gone(names)

    async def _wait_until_gone(self, names: list[str]) -> None:
        async with _within(_SERVE_TIMEOUT_S, f"Serve is still deleting {' and '.join(names)}"):
            await _until(lambda: self._cluster.applications().keys().isdisjoint(names))
