"""A rollout from its lock to its record: plan the change, make it, and then finish it or undo it."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from ray.exceptions import RayError

from glm_ray.config import serve_config
from glm_ray.config.serve_config import Application
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.tools.bench.server import base_url
from glm_ray.tools.rollout import neighbours
from glm_ray.tools.rollout.change import Change
from glm_ray.tools.rollout.cluster import Cluster
from glm_ray.tools.rollout.configs import as_serve_stores
from glm_ray.tools.rollout.journal import Journal
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.planning import access, review
from glm_ray.tools.rollout.planning.plan import Names, Plan, make_plan
from glm_ray.tools.rollout.planning.review import Confirm
from glm_ray.tools.rollout.record import Identity, without_secrets

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_Result = TypeVar("_Result")


class Clock:
    """Every wait and deadline of a rollout is on the event loop that `run` starts, so tests can skip through them."""

    def now_s(self) -> float:
        return time.monotonic()

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run(work)


def _choose_application(applications: list[Application], name: str | None) -> Application:
    chosen = [application for application in applications if name in (None, application.name)]
    if len(chosen) != 1:
        names = ", ".join(application.name for application in applications)
        raise CommandError(f"Name one of the config's applications with --app: {names}.")
    return chosen[0]


class Rollout:
    def __init__(
        self, options: Options, echo: Callable[[str], None], confirm: Confirm | None, cluster: Cluster, clock: Clock
    ) -> None:
        self._options, self._confirm, self._cluster, self._clock = options, confirm, cluster, clock
        self._config_file = serve_config.load(options.config)
        chosen = _choose_application(serve_config.applications(self._config_file, options.config), options.application)
        self._application = replace(chosen, config=as_serve_stores(chosen.config, self._config_file))
        for url in filter(None, [options.url, *options.neighbour_urls]):
            base_url(url)  # refuses a malformed address before the lock is taken
        self._journal = Journal(options, echo, clock.now_s)
        self._journal.hide_secrets_of(chosen.config)
        self._record, self._say = self._journal.record, self._journal.say

    def run(self) -> None:
        record = self._record
        lock_holder = f"{record.operator}, with {record.config_path} since {record.started_at}"
        with self._cluster.exclusive_session(self._options.address, lock_holder):
            try:
                plan = self._plan()
                api_key = access.gate_key(self._cluster, plan.candidate)
                self._review(plan)
                if self._options.is_dry_run:
                    record.outcome = "dry run"
                    self._say("This was a dry run: nothing was changed.")
                else:
                    self._clock.run(self._carry_out(plan, api_key))
            except (CommandError, DeploymentError, RayError) as error:
                record.outcome, record.error = "refused", f"{error} Nothing was changed."
            except KeyboardInterrupt:
                record.outcome, record.error = "interrupted", "Interrupted."
            self._journal.close()
        if record.error:
            raise CommandError(record.error)

    def _plan(self) -> Plan:
        record = self._record
        for running_config in self._cluster.configs().values():
            self._journal.hide_secrets_of(running_config)
        record.candidate = without_secrets(self._application.config)
        record.neighbours_before = before = self._clock.run(self._identify_neighbours())
        # Compared with themselves, the neighbours show only what is wrong with them already.
        if problems := neighbours.disturbances(before, before):
            raise CommandError(f"{' '.join(problems)} It must be healthy before a rollout, to be checked after it.")
        self._say(f"Neighbours: {', '.join(before) or 'none'}.")
        http_host = self._cluster.http_host(self._config_file)
        plan = make_plan(self._cluster, self._application, http_host, self._options, self._say)
        record.method = plan.method
        record.candidate = without_secrets(plan.candidate)
        record.previous = without_secrets(plan.pinned_previous)
        return plan

    def _review(self, plan: Plan) -> None:
        for line in review.describe(self._cluster, plan, self._application.settings, self._config_file):
            self._say(line)
        review.confirm_access(self._cluster, plan, self._options, self._say, self._confirm)

    async def _carry_out(self, plan: Plan, api_key: str | None) -> None:
        record, task = self._record, asyncio.current_task()
        assert task
        if self._cluster.details() is None:
            self._say("Starting Serve.")
            self._cluster.start_serve(self._config_file)
        change = Change(self._cluster, plan, self._options, api_key, self._journal)
        for stop_signal in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
        try:
            await change.make(self._check_neighbours)
        except asyncio.CancelledError:
            task.uncancel()
            record.outcome, cause = "interrupted", "Interrupted."
        except Exception as error:  # whatever it is, the candidate must not be left behind
            record.outcome = "failed"
            cause = str(error) if isinstance(error, CommandError) else f"{type(error).__name__}: {error}"
        else:
            await self._finish(change, plan)
            return
        await self._undo(change, cause)

    async def _finish(self, change: Change, plan: Plan) -> None:
        self._record.outcome = "succeeded"
        try:
            await change.finish()
        except (CommandError, RayError, asyncio.CancelledError) as error:
            self._say(f"{str(error) or 'Interrupted.'} If the old version stays, the next rollout deletes it.")
        try:
            await self._check_neighbours()
            self._say(f"Done: {plan.candidate['name']} is serving, and every neighbour is as it was.")
        except (CommandError, RayError, asyncio.CancelledError) as error:
            cause = str(error) or "The last check of the neighbours was interrupted."
            self._record.outcome, self._record.error = "failed", f"The candidate is serving, too late to undo. {cause}"

    async def _undo(self, change: Change, cause: str) -> None:
        record = self._record
        record.error = cause = self._journal.masked(cause)
        self._say(cause)
        record.is_restored = False
        try:
            await change.undo()
            if record.previous:
                record.is_restored, ending = True, "The candidate is stopped, and what ran before is restored."
            else:
                record.is_restored, ending = None, "The candidate is stopped, and no model serves its route."
            with suppress(CommandError):  # what it finds goes into the error below
                await self._check_neighbours()
        except (CommandError, RayError, asyncio.CancelledError) as error:
            ending = f"What ran before is NOT known to be back; see `serve status`. {error}"
        latest = record.neighbours_after or record.neighbours_before
        problems = neighbours.disturbances(record.neighbours_before, latest)
        record.error = " ".join([cause, ending, *(problem for problem in problems if problem not in cause)]).strip()

    async def _identify_neighbours(self) -> dict[str, Identity]:
        applications = await neighbours.settled_applications(self._cluster, Names.of(self._application))
        return await neighbours.identify(applications, self._options.neighbour_urls)

    async def _check_neighbours(self) -> None:
        record = self._record
        record.neighbours_after = await self._identify_neighbours()
        if problems := neighbours.disturbances(record.neighbours_before, record.neighbours_after):
            raise CommandError(" ".join(problems))


def roll_out(options: Options, echo: Callable[[str], None], confirm: Confirm | None) -> None:
    """Raises CommandError or DeploymentError unless it succeeds. `confirm` is None where there is no one to ask."""
    Rollout(options, echo, confirm, Cluster(), Clock()).run()
