"""The command's own process. It runs the children, shows what they report, and turns signals into a drain."""

import asyncio
import json
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from glm_ray.api.http.keys import KEYS_VARIABLE, is_loopback
from glm_ray.cli.serve import child, listening, log_file
from glm_ray.cli.serve.events import Activity, Event, LayoutChosen, Notice, Ready, TakingRequests
from glm_ray.cli.serve.jobs import DriverJob, PrepareJob
from glm_ray.cli.serve.private_ray import private_environment
from glm_ray.cli.serve.progress import ProgressDisplay
from glm_ray.cli.source import Source
from glm_ray.errors import CommandError

PREPARE_MODULE, DRIVER_MODULE = "glm_ray.cli.serve.prepare", "glm_ray.cli.serve.driver"
_LOG_POLL_PERIOD_S = 0.2
_SAME_SIGNAL_S = 0.1  # `timeout` and some supervisors signal both the process and its group
_LONGEST_TEMP_FOLDER = 16  # Ray's sockets lie about 90 characters below it, and a socket's path has at most 107
_CHILD_VARIABLES = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "RAY_DEDUP_LOGS": "0"}


@dataclass(frozen=True)
class Options:
    http_flags: dict[str, Any]  # `host` and `port`, if given
    address: str | None
    drain_timeout_s: float
    log_path: Path | None
    is_verbose: bool


def _stop_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] if is_under_nohup else [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """For the first seconds, while the config is read and there is nothing to wind down."""
    handlers = {number: signal.signal(number, lambda *_: sys.exit(0)) for number in _stop_signals()}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def serve(source: Source, options: Options) -> int:
    """Returns the exit status once the server has stopped."""
    http = source.config["http_options"] = listening.http_options(source, options.http_flags)
    host, port = str(http["host"]), int(http["port"])
    if options.address:
        _pass_key_to_cluster(source)
    else:
        listening.check_keys_for(host, source.applications)
        listening.check_port(host, port)
    name = source.config["applications"][0].get("name", "default")
    temp_folder = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp"
    with (
        closing(log_file.LogFile(options.log_path or log_file.default_path(name, port))) as log,
        tempfile.TemporaryDirectory(prefix="glm-ray-", dir=temp_folder) as scratch,
    ):
        return asyncio.run(_Supervisor(source, options, log, Path(scratch)).run())


def _pass_key_to_cluster(source: Source) -> None:
    """A running cluster's processes don't have this command's environment, and would serve without the key."""
    for application in source.applications:
        if KEYS_VARIABLE in os.environ and KEYS_VARIABLE not in application.ingress_variables:
            variables = application.config.setdefault("runtime_env", {}).setdefault("env_vars", {})
            variables[KEYS_VARIABLE] = os.environ[KEYS_VARIABLE]


def curl_command(ready: Ready, needs_key: bool) -> str:
    """It names the variable only if the shell that started the server has one key there."""
    body = {"model": ready.model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    words = ["curl", f"{ready.url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    has_one_key = KEYS_VARIABLE in os.environ and "," not in os.environ[KEYS_VARIABLE]
    key = f"${KEYS_VARIABLE}" if has_one_key else "YOUR_KEY"
    key_header = f' -H "Authorization: Bearer {key}"' if needs_key else ""
    return shlex.join(words) + key_header


class _Supervisor:
    def __init__(self, source: Source, options: Options, log: log_file.LogFile, scratch: Path) -> None:
        self._source, self._options, self._log, self._scratch = source, options, log, scratch
        self._display = ProgressDisplay()
        self._started_s = time.monotonic()
        self._child: child.Child | None = None
        self._must_wind_down = False  # it may have requests, or has put an application on someone's cluster
        self._is_serving = False
        self._first_signal_s: float | None = None
        self._exit_status = 0
        self._notices: set[str] = set()  # the builder repeats the checks, and with them their warnings

    async def run(self) -> int:
        self._work = asyncio.create_task(self._start_and_serve())
        for number in _stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        self._display.say(f"The full log is {self._log.path}")
        try:
            while not (await asyncio.wait([self._work], timeout=_LOG_POLL_PERIOD_S))[0]:
                self._show_log()
            self._show_log()
        finally:
            self._display.finish()
        if not self._work.cancelled():
            self._work.result()
        self._display.say("glm-ray has stopped.")
        return self._exit_status

    def _on_signal(self, number: int) -> None:
        now_s = time.monotonic()
        if self._first_signal_s is None:
            self._first_signal_s, self._is_serving = now_s, False
            if self._child and self._must_wind_down:
                self._display.say("Stopping once the open requests have finished. A second signal stops it at once.")
                self._child.ask_to_stop()
            else:
                self._work.cancel()
        elif now_s - self._first_signal_s > _SAME_SIGNAL_S and not self._work.cancelling():
            self._exit_status = 128 + number
            self._work.cancel()
            if self._options.address:
                self._display.say("Its application may still be on the cluster. `serve status` shows it.", "yellow")

    async def _start_and_serve(self) -> None:
        source, options = self._source, self._options
        variables = _CHILD_VARIABLES
        if not options.address:  # on a running cluster, the builder and the replicas make these checks on their nodes
            host, port = str(source.config["http_options"]["host"]), int(source.config["http_options"]["port"])
            for application in source.applications:
                job = PrepareJob(application.config["args"], application.deployments, host, source.leaves_layout_open)
                await self._run_child(PREPARE_MODULE, job, variables | application.ingress_variables)
            listening.check_port(host, port)  # again, since a download can take an hour
            variables = variables | private_environment(self._scratch)
            variables["TMPDIR"] = str(self._scratch)  # a killed replica can't remove its own files
            variables["RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S"] = "0.01"  # for load balancers; it would delay the exit
        elif source.leaves_layout_open:
            settings = source.applications[0].settings
            layout = f"--mode {settings.mode} --tensor-parallel-size {settings.tensor_parallel_size}"
            self._display.say(f"On a running cluster it takes the defaults: {layout}.")
        self._display.update(Activity("Ray", f"joining {options.address}" if options.address else "starting"))
        self._must_wind_down = bool(options.address)
        driver_job = DriverJob(
            source.config, options.address, str(self._scratch), options.drain_timeout_s, options.http_flags
        )
        await self._run_child(DRIVER_MODULE, driver_job, variables)

    async def _run_child(self, module: str, job: msgspec.Struct, variables: dict[str, str]) -> None:
        try:
            async with child.running(module, job, variables, self._log.writer) as self._child:
                async for event in self._child.events():
                    self._show(event)
        except child.ChildDiedError as error:
            raise CommandError(f"{self._log.tail()}\n\nglm-ray failed: {error} The log's end is above.") from None
        except CommandError as error:
            raise CommandError(f"glm-ray failed: {error}") from None
        finally:
            self._child = None

    def _show(self, event: Event) -> None:
        match event:
            case Activity():
                self._display.update(event)
            case Notice(text):
                self._notices.add(text)
                self._log.writer.write(f"{text}\n".encode())
                if not self._options.is_verbose:
                    self._display.say(text)
            case LayoutChosen(args):
                self._source.applications[0].config["args"].update(args)
            case TakingRequests():
                self._must_wind_down = True
            case Ready() if self._first_signal_s is None:
                self._show_log()
                self._is_serving = True
                self._display.finish()
                self._announce(event)

    def _announce(self, ready: Ready) -> None:
        lines = []
        if ready.rollout_command:
            lines += ["To change it while it serves:", f"  {ready.rollout_command}"]
        if ready.model:
            needs_key = any(map(listening.has_key, self._source.applications))
            lines += ["To try it:", f"  {curl_command(ready, needs_key)}"]
        host = str(self._source.config["http_options"]["host"])
        if not self._options.address and not is_loopback(host):
            lines.append(f"It listens on {host}, so other hosts can reach it.")
        self._display.say("\n".join(["", *lines, ""]))
        elapsed_s = time.monotonic() - self._started_s
        self._display.say(f"glm-ray is ready at {ready.url}/v1 after {elapsed_s:.0f} s. Ctrl-C stops it.", "bold")

    def _show_log(self) -> None:
        for line in self._log.new_lines():
            if self._options.is_verbose:
                self._display.say(line)
            elif request := log_file.request_in(line):
                self._display.say(request)
            elif (warning := log_file.warning_in(line, self._is_serving)) and warning not in self._notices:
                self._display.say(f"Warning: {warning}", "yellow")
