"""A rollout from its lock to its record."""

import asyncio
import getpass
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ray.exceptions import RayError

from glm_ray.config import serve_config
from glm_ray.config.serve_config import Application
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.tools.bench.server import base_url
from glm_ray.tools.rollout import configs, neighbours
from glm_ray.tools.rollout.change import Change
from glm_ray.tools.rollout.cluster import Cluster, connected
from glm_ray.tools.rollout.lock import locked
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.planning import access
from glm_ray.tools.rollout.planning.plan import Plan, make_plan, own_names
from glm_ray.tools.rollout.record import Identity, Method, Record, Step, without_secrets
from glm_ray.tools.rollout.watch import POLL_PERIOD_S
from glm_ray.tools.saving import check_writable, save_json

_METHODS: dict[Method, str] = {
    "first": "Nothing runs under this name yet",
    "live": "Only num_replicas or user_config differ, if anything: it is changed in place, unless --restart",
    "side by side": "There is room for both: the candidate loads beside what runs",
    "stop first": "THERE WILL BE A GAP: what runs is stopped first, and clients get a 503 while the candidate loads",
}
_SETTLING_S = 10.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Ask = Callable[[str], bool]  # puts a question to the operator


def _choose(applications: list[Application], options: Options) -> Application:
    chosen = [each for each in applications if options.application in (None, each.name)]
    if len(chosen) != 1:
        raise CommandError(
            f"Name one of the config's applications with --app: {', '.join(a.name for a in applications)}."
        )
    return chosen[0]


def _operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}, pid {os.getpid()}"


class _Rollout:
    def __init__(self, options: Options, echo: Callable[[str], None], ask: Ask | None) -> None:
        self._options, self._echo, self._ask, self._cluster = options, echo, ask, Cluster()
        self._config: dict[str, Any] = serve_config.load(options.config)
        chosen = _choose(serve_config.applications(self._config, options.config), options)
        self._application = replace(chosen, config=configs.as_serve_stores(chosen.config, self._config))
        self._key: str | None = None
        self._secrets = access.secrets_of(chosen.config)
        for url in filter(None, [options.url, *options.neighbour_urls]):
            base_url(url)
        now, self._started_s = datetime.now(UTC), time.monotonic()
        self._record = Record(
            started_at=now.isoformat(timespec="seconds"),
            operator=_operator(),
            config_path=str(options.config.absolute()),
        )
        default_path = None if options.is_dry_run else Path(f"rollout-{now:%Y%m%d-%H%M%S}-{os.getpid()}.json")
        self._path = options.record or default_path
        if self._path:
            check_writable(self._path)

    def run(self) -> None:
        record = self._record
        holder = f"{record.operator}, with {record.config_path} since {record.started_at}"
        with connected(self._options.address), locked(holder):
            try:
                plan = self._prepare()
                if not self._options.is_dry_run:
                    asyncio.run(self._carry_out(plan))
            except (CommandError, DeploymentError, RayError) as error:
                record.outcome, record.error = "refused", f"{error} Nothing was changed."
            except KeyboardInterrupt:
                record.outcome, record.error = "interrupted", "Interrupted."
            record.error = record.error and access.masked(record.error, self._secrets)
            self._save()
            if self._path:
                self._echo(f"The record is in {self._path}")
        if record.error:
            raise CommandError(record.error)

    def _say(self, text: str) -> None:
        text, elapsed_s = access.masked(text, self._secrets), time.monotonic() - self._started_s
        self._record.steps.append(Step(round(elapsed_s, 1), text))
        with suppress(OSError, CommandError):  # neither a lost terminal nor a full disk may stop a restoration
            self._echo(f"[{elapsed_s:4.0f} s] {text}")
        with suppress(CommandError):
            self._save()

    def _save(self) -> None:
        if self._path:
            save_json(self._path, self._record)

    def _prepare(self) -> Plan:
        record = self._record
        self._secrets.update(*map(access.secrets_of, self._cluster.configs().values()))
        record.candidate = without_secrets(self._application.config)
        record.neighbours_before = before = asyncio.run(self._neighbours())
        if problems := neighbours.disturbances(before, before):
            raise CommandError(f"{' '.join(problems)} It must be healthy before a rollout, to be checked after it.")
        self._say(f"Neighbours: {', '.join(before) or 'none'}.")
        host = self._cluster.http_host(self._config)
        plan = make_plan(self._cluster, self._application, host, self._options, self._say)
        record.method, record.candidate = plan.method, without_secrets(plan.candidate)
        record.previous = plan.pinned_previous and without_secrets(plan.pinned_previous)
        self._key = access.gate_key(self._cluster, plan.candidate)
        self._show_differences(plan)
        self._say("The memory plan fits" + ", and the GPUs are under the power ceiling" * self._has_ceiling + ".")
        if (details := self._cluster.details()) and details.http_options:
            asked, running = self._config.get("http_options") or {}, details.http_options.model_dump()
            if keys := [key for key, value in asked.items() if str(running[key]) != str(value)]:
                self._say(f"http_options belong to the whole cluster, which keeps its {' and '.join(keys)}.")
        if plan.method in ("side by side", "stop first") and self._cluster.uses_haproxy():
            self._say(f"{_METHODS[plan.method]}. UNDER HAPROXY, a request that comes as the route moves may get a 404.")
        else:
            self._say(_METHODS[plan.method] + ", and no request is dropped" * (plan.method == "side by side") + ".")
        if plan.closed and not plan.previous:
            self._say("THE ROUTE IS CLOSED: a rollout was killed in its gap. Its record has the old config.")
        self._confirm_access(plan)
        if self._options.is_dry_run:
            record.outcome = "dry run"
            self._say("This was a dry run: nothing was changed.")
        return plan

    def _show_differences(self, plan: Plan) -> None:
        candidate = plan.candidate
        if plan.method == "live":
            candidate = configs.at_commit(candidate, plan.previous_commit)
        if plan.pinned_previous:
            lines = configs.differences(plan.pinned_previous, candidate)
            self._say("\n    ".join(["It differs from what runs in:", *lines]) if lines else "The config is unchanged.")
        name, commit = configs.revision_of(candidate)
        if commit and name != commit and plan.method == "live":
            self._say(f"It keeps commit {commit}. To load whatever {name} is by now, add --restart.")
        elif commit:
            self._say(f"The candidate has commit {commit}.")

    def _confirm_access(self, plan: Plan) -> None:
        before = plan.previous or plan.closed  # which names the keys of the version that it replaced
        if not (losses := before and access.lost_protections(self._cluster, before, plan.candidate)):
            return
        self._say(f"THIS CHANGES WHO HAS ACCESS. {' '.join(losses)}")
        if self._options.allows_key_removal:
            self._say("--allow-key-removal confirms it.")
        elif self._options.is_dry_run:
            self._say("A rollout would ask you to confirm it, unless --allow-key-removal is given.")
        elif self._ask is None:
            raise CommandError(
                "There is no terminal at which to confirm that. If it is meant, add --allow-key-removal."
            )
        elif self._ask("Go ahead?"):
            self._say("The operator has confirmed it.")
        else:
            raise CommandError("The change of access was not confirmed.")

    @property
    def _has_ceiling(self) -> bool:
        settings = self._application.settings
        return bool(settings.power_limit_ceiling_watts) and settings.device == "cuda"

    async def _carry_out(self, plan: Plan) -> None:
        record, task = self._record, asyncio.current_task()
        assert task
        if self._cluster.details() is None:
            self._say("Starting Serve.")
            self._cluster.start_serve(self._config)
        change = Change(self._cluster, plan, self._options, self._key, record, self._say)
        for stop in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(stop, task.cancel)
        try:
            await change.make(self._check_neighbours)
        except asyncio.CancelledError:
            task.uncancel()
            record.outcome, record.error = "interrupted", "Interrupted."
        except Exception as error:  # whatever it is, the candidate must not be left behind
            record.outcome = "failed"
            record.error = str(error) if isinstance(error, CommandError) else f"{type(error).__name__}: {error}"
        if record.error:
            await self._undo(change, record.error)
        else:
            await self._finish(change, plan)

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
        record.error = cause = access.masked(cause, self._secrets)
        self._say(cause)
        record.is_restored = False
        try:
            await change.undo()
            record.is_restored, ending = True, "The candidate is stopped, and what ran before is restored."
            if not record.previous:
                record.is_restored, ending = None, "The candidate is stopped, and no model serves its route."
            with suppress(CommandError):
                await self._check_neighbours()
        except (CommandError, RayError, asyncio.CancelledError) as error:
            ending = f"What ran before is NOT known to be back; see `serve status`. {error}"
        others = neighbours.disturbances(record.neighbours_before, record.neighbours_after or record.neighbours_before)
        record.error = " ".join([cause, ending, *(each for each in others if each not in cause)]).strip()

    async def _neighbours(self) -> dict[str, Identity]:
        """Whenever its config is sent, Serve calls every application DEPLOYING for a moment."""
        own, deadline_s = own_names(self._application), time.monotonic() + _SETTLING_S
        while True:
            others = {name: each for name, each in self._cluster.applications().items() if name not in own}
            if all(each.status != "DEPLOYING" for each in others.values()) or time.monotonic() > deadline_s:
                break
            await asyncio.sleep(POLL_PERIOD_S)
        return await neighbours.identify(others, self._options.neighbour_urls)

    async def _check_neighbours(self) -> None:
        record = self._record
        record.neighbours_after = await self._neighbours()
        if problems := neighbours.disturbances(record.neighbours_before, record.neighbours_after):
            raise CommandError(" ".join(problems))


def roll_out(options: Options, echo: Callable[[str], None], ask: Ask | None) -> None:
    """Raises CommandError or DeploymentError unless it succeeds. `ask` is None where there is no one to ask."""
    _Rollout(options, echo, ask).run()
