"""Carries a plan out, and undoes it. What ran before is deleted last, so that every step until then can be undone."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from glm_ray.config.settings import first_replicas
from glm_ray.errors import CommandError
from glm_ray.tools.bench.server import Server
from glm_ray.tools.rollout import gates
from glm_ray.tools.rollout.cluster import Changes, Cluster, Config
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.planning.plan import Plan, name_of, route_of
from glm_ray.tools.rollout.record import Record
from glm_ray.tools.rollout.watch import POLL_PERIOD_S, Watch

_SERVE_TIMEOUT_S = 120.0  # to move a route, or to stop replicas, which get a minute to finish their requests
_QUIET_S = 1.0  # for every proxy to learn of a new route, and every ingress to report
_SILENT_S = 30.0  # after which a version that can't say how busy it is counts as dead
_STUCK_S = 600.0  # after which a version whose requests make no progress does
_SIGNS_OF_PROGRESS = ("requests_in_progress", "inter_token_seconds_count", "kv_tokens_in_use")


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
        self._name, self._previous_name = plan.candidate["name"], name_of(plan.previous or {})
        self._watch = Watch(cluster, self._name, say)
        self._holder = plan.closed or plan.previous  # of the route, while the candidate loads
        self._previous_is_stopped = self._has_route = False

    async def make(self, check_neighbours: Callable[[], Awaitable[None]]) -> None:
        """Up to the last moment at which it can be undone."""
        plan, options = self._plan, self._options
        async with self._server("/") as root:
            await root.fetch("/-/routes")  # an address that can't be reached should not cost a load
        await self._make_room()
        route = route_of(plan.candidate) if plan.method == "live" else plan.candidate_route
        self._say(f"Deploying {self._name} at {route}. It has {options.load_timeout_s:g} s to be ready.")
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
        if self._holder and self._plan.method != "live":
            await self._delete([name_of(self._holder)])

    async def undo(self) -> None:
        """If a wait is cut short, Serve is still told all that it has to do."""
        plan = self._plan
        previous = plan.pinned_previous if self._previous_is_stopped else plan.previous
        self._say("Restoring what ran before." if previous else "Stopping the candidate.")
        if previous and plan.method == "live":
            self._cluster.apply({self._name: previous})
            await self._wait_until_back(route_of(previous))
            return
        restored: Changes = {self._name: None} | ({plan.closed["name"]: plan.closed} if plan.closed else {})
        if previous:
            restored = dict.fromkeys(restored) | {self._previous_name: previous}
        try:
            interim = restored
            if plan.closed and self._previous_is_stopped:
                interim = {self._name: None, plan.closed["name"]: plan.closed}
            if self._has_route:  # clients' requests may be running on it
                self._cluster.apply(interim | {self._name: _at(plan.candidate, plan.candidate_route)})
                await self._drain(self._name, plan.candidate_route)
            if previous and self._previous_is_stopped:
                self._cluster.apply(interim)
                await self._wait_until_gone([self._name, self._previous_name])
                self._cluster.apply({self._previous_name: _at(previous, plan.retiring_route)})
                await self._wait_until_back(plan.retiring_route)
        finally:
            self._cluster.apply(restored)
        await self._wait_until_gone([name for name, config in restored.items() if not config])
        if previous and route_of(previous):
            await self._wait_for_route(self._previous_name, route_of(previous))

    async def _wait_until_back(self, route: str) -> None:
        watch, timeout_s = Watch(self._cluster, self._previous_name, self._say), self._options.load_timeout_s
        async with self._server(route) as server, _within(timeout_s, "It is still loading"):
            await watch.during(watch.until_running(), server)
            await server.wait_until_ready(timeout_s)

    def _server(self, route: str) -> Server:
        return Server(self._root, self._key, self._options.inference_timeout_s, route)

    async def _make_room(self) -> None:
        plan = self._plan
        if plan.leftovers:
            await self._delete(plan.leftovers)
        if plan.previous and plan.closed:
            await self._close(plan.previous, plan.closed)

    async def _close(self, previous: Config, closed: Config) -> None:
        plan, name = self._plan, closed["name"]
        self._cluster.apply({name: _at(closed, plan.candidate_route)})
        watch = Watch(self._cluster, name, lambda _: None)
        async with self._server(plan.candidate_route) as server, _within(_SERVE_TIMEOUT_S, f"{name} did not start"):
            await watch.during(watch.until_running(), server)
        self._cluster.apply({name: closed, self._previous_name: _at(previous, plan.retiring_route)})
        await self._wait_for_route(name, route_of(closed))
        self._say(f"The gap begins: {route_of(closed)} answers 503 until the candidate has it.")
        await self._drain(self._previous_name, plan.retiring_route)
        self._previous_is_stopped = True
        await self._delete([self._previous_name])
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
        changes: Changes = {self._name: plan.candidate}
        if self._holder:
            changes[name_of(self._holder)] = _at(self._holder, plan.retiring_route)
        self._has_route = True
        self._cluster.apply(changes)
        await self._wait_for_route(self._name, route)
        self._say(f"{self._name} has the route {route}.")
        if plan.method == "side by side":
            await self._drain(self._previous_name, plan.retiring_route)

    async def _wait_for_route(self, name: str, route: str) -> None:
        async with self._server("/") as root, _within(_SERVE_TIMEOUT_S, f"{self._root} does not route to {name}"):
            while True:
                with suppress(CommandError):
                    if (await root.json("/-/routes", kind=dict[str, str])).get(route) == name:
                        return
                await asyncio.sleep(POLL_PERIOD_S)

    async def _drain(self, name: str, route: str) -> None:
        """Deleting it would stop its Admission at once, and its pools in a minute."""
        timeout_s = self._options.drain_timeout_s
        self._say(f"Waiting{'' if timeout_s is None else f' up to {timeout_s:g} s'} for the requests that {name} has.")
        busy_at_s = heard_at_s = moved_at_s = started_s = time.monotonic()
        progress: list[float] = []
        async with self._server(route) as server:
            while time.monotonic() - busy_at_s < _QUIET_S:
                await asyncio.sleep(POLL_PERIOD_S)
                scrape, now_s = await server.scrape(), time.monotonic()
                counts = scrape.values("glm_ray_requests_in_progress") if scrape else []
                if scrape and counts:
                    heard_at_s = now_s
                    earlier, progress = progress, [scrape.total(f"glm_ray_{sign}") for sign in _SIGNS_OF_PROGRESS]
                    if progress != earlier:
                        moved_at_s = now_s
                if counts == [0]:
                    continue
                busy_at_s = now_s
                if now_s - heard_at_s > _SILENT_S:
                    reason = "does not answer"
                elif now_s - moved_at_s > _STUCK_S:
                    reason = f"has made no progress for {_STUCK_S:g} s"
                elif timeout_s is not None and now_s - started_s > timeout_s:
                    reason = "has outlasted --drain-timeout"
                else:
                    continue
                self._say(f"{name} {reason}: requests that it still has may be cut off.")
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
