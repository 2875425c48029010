"""Carries a plan out, and undoes it. What ran before is deleted last, so that every step until then can be undone."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from glm_ray.bench.server import Server
from glm_ray.errors import CommandError
from glm_ray.rollout import gates
from glm_ray.rollout.cluster import Cluster, Config
from glm_ray.rollout.options import Options
from glm_ray.rollout.plan import Plan, route_of
from glm_ray.rollout.record import Record
from glm_ray.rollout.watch import POLL_PERIOD_S, Watch
from glm_ray.settings import first_replicas

_SERVE_TIMEOUT_S = 120.0  # to move a route, or to stop replicas, which get a minute to finish their requests
_QUIET_S = 1.0  # a request that had just been routed may still be rendering its prompt


@asynccontextmanager
async def _within(timeout_s: float, failure: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise CommandError(f"{failure} ({timeout_s:g} s).") from None


def _at(config: Config, route: str) -> Config:
    return config | {"route_prefix": route}


class Change:
    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        options: Options,
        key: str | None,
        record: Record,
        say: Callable[[str], None],
    ) -> None:
        self._cluster, self._plan, self._options, self._key, self._record = cluster, plan, options, key, record
        self._say, self._root = say, (options.url or cluster.http_root()).rstrip("/")
        self._name, self._previous_name = plan.candidate["name"], (plan.previous or {}).get("name", "default")
        self._watch = Watch(cluster, self._name, say)
        self._previous_is_changed = self._has_route = False

    async def make(self, check_neighbours: Callable[[], Awaitable[None]]) -> None:
        """Up to the last moment at which it can be undone."""
        plan, options = self._plan, self._options
        async with self._server("/") as root:
            await root.fetch("/-/routes")  # an address that can't be reached should not cost a load
        await self._make_room()
        route = route_of(plan.candidate) if plan.method == "live" else plan.candidate_route
        self._say(f"Deploying {self._name} at {route}. It has {options.load_timeout_s:g} s to be ready.")
        self._previous_is_changed |= plan.method == "live"
        self._cluster.apply({self._name: _at(plan.candidate, route)})
        async with self._server(route) as server:
            await self._watch.during(self._load(server, route), server)
            self._say(f"It is ready, and has {options.inference_timeout_s:g} s for its gates.")
            await self._watch.during(self._pass_gates(server), server)
        await check_neighbours()
        if plan.method != "live":
            async with self._server(route_of(plan.candidate)) as server:
                await self._watch.during(self._hand_over(), server)
            await check_neighbours()

    async def finish(self) -> None:
        if self._plan.previous and self._plan.method != "live":
            await self._delete([self._previous_name])

    async def undo(self) -> None:
        """Each part is asked of Serve before it is waited for, so it goes on if the wait is cut short."""
        plan = self._plan
        changes: dict[str, Config | None] = {self._name: None}
        if self._has_route and plan.method == "side by side":  # clients' requests may be running on it
            changes[self._name] = _at(plan.candidate, plan.candidate_route)
        if plan.previous:
            changes[self._previous_name] = plan.previous
        self._say("Restoring what ran before.")
        self._cluster.apply(changes)
        if plan.method != "live":
            try:
                if changes[self._name]:
                    await self._drain(self._name, plan.candidate_route)
            finally:
                self._cluster.apply({self._name: None})
            await self._wait_until_gone([self._name])
        if plan.previous and self._previous_is_changed:
            watch, route = Watch(self._cluster, self._previous_name, self._say), route_of(plan.previous)
            async with self._server(route) as server, _within(self._options.load_timeout_s, "It is still loading"):
                await watch.during(watch.until_running(), server)
                await server.wait_until_ready(self._options.load_timeout_s)

    def _server(self, route: str) -> Server:
        return Server(self._root, self._key, self._options.inference_timeout_s, route)

    async def _make_room(self) -> None:
        plan = self._plan
        if plan.leftovers:
            await self._delete(plan.leftovers)
        if plan.previous and plan.method == "stop first":
            self._say(f"Stopping {self._previous_name}. Its route answers 503 until the candidate has it.")
            closed = {"name": self._previous_name, "import_path": "glm_ray.actors.closed:application"}
            closed["runtime_env"] = plan.candidate.get("runtime_env", {})
            self._previous_is_changed = True
            self._cluster.apply({self._previous_name: _at(closed, route_of(plan.previous))})
            async with _within(_SERVE_TIMEOUT_S, f"{self._previous_name} did not give up its GPUs"):
                await self._until(lambda: not self._cluster.held_gpus(self._previous_name))

    async def _load(self, server: Server, route: str) -> None:
        async with _within(self._options.load_timeout_s, f"{self._name} was not ready within --load-timeout"):
            await self._watch.until_running()
            await self._wait_for_route(self._name, route)
            while (answer := await server.fetch("/ready"))[0] != 200:
                if b"is impossible" in answer[1]:  # a power budget, which no waiting mends
                    await server.json("/ready")
                await asyncio.sleep(POLL_PERIOD_S)

    async def _pass_gates(self, server: Server) -> None:
        options, deployments = self._options, self._plan.candidate.get("deployments", [])
        decodes = all(first_replicas(each) for each in deployments if each["name"] == "Decode")
        async with _within(options.inference_timeout_s, f"{self._name} did not answer within --inference-timeout"):
            await gates.smoke(server, decodes, options, self._record)
            self._say(f"The smoke request got {self._record.smoke_text!r}.")
            if options.bench_concurrency or options.bench_min_tokens_per_s:
                await gates.bench(server, options, self._record, self._say)

    async def _hand_over(self) -> None:
        """Serve moves both routes in one pass of its controller, so a proxy never sees the route without an owner."""
        plan, route = self._plan, route_of(self._plan.candidate)
        changes: dict[str, Config | None] = {self._name: plan.candidate}
        if plan.previous:
            changes[self._previous_name] = _at(plan.previous, plan.retiring_route) if self._has_spare else None
        self._has_route = True
        self._cluster.apply(changes)
        await self._wait_for_route(self._name, route)
        self._say(f"{self._name} has the route {route}.")
        if self._has_spare:
            await self._drain(self._previous_name, plan.retiring_route)

    @property
    def _has_spare(self) -> bool:
        return self._plan.method == "side by side"

    async def _wait_for_route(self, name: str, route: str) -> None:
        async with self._server("/") as root, _within(_SERVE_TIMEOUT_S, f"{self._root} does not route to {name}"):
            while True:
                with suppress(CommandError):
                    if (await root.json("/-/routes", kind=dict[str, str])).get(route) == name:
                        return
                await asyncio.sleep(POLL_PERIOD_S)

    async def _drain(self, name: str, route: str) -> None:
        """Deleting it would stop its Admission at once, and its pools in a minute."""
        self._say(f"Waiting up to {self._options.drain_timeout_s:g} s for the requests that {name} has.")
        busy_at_s = started_s = time.monotonic()
        async with self._server(route) as server:
            while time.monotonic() - busy_at_s < _QUIET_S:
                await asyncio.sleep(POLL_PERIOD_S)
                if (scrape := await server.scrape()) and (count := scrape.total("glm_ray_requests_in_progress")):
                    busy_at_s = time.monotonic()
                    if busy_at_s - started_s > self._options.drain_timeout_s:
                        self._say(f"{count:.0f} requests have outlasted --drain-timeout, and may be cut off.")
                        return

    async def _delete(self, names: list[str]) -> None:
        self._say(f"Deleting {' and '.join(names)}.")
        self._cluster.apply(dict.fromkeys(names))
        await self._wait_until_gone(names)

    async def _wait_until_gone(self, names: list[str]) -> None:
        async with _within(_SERVE_TIMEOUT_S, f"Serve is still deleting {' and '.join(names)}"):
            await self._until(lambda: not self._cluster.applications().keys() & names)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(POLL_PERIOD_S)
