"""Ray, Serve and the servers on them, as a rollout sees them, in one process and on a virtual clock.

`FakeCluster` overrides only those methods of `Cluster` that call Ray. Like Serve, it takes time to load, to move a
route and to delete; it restarts an application whose `args` change; and it deletes whatever a config leaves out.
tests/serving/test_rollout.py runs the same rollout on it and on a real cluster, and compares what the two report.
"""

import asyncio
import json
import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from types import SimpleNamespace
from unittest.mock import patch

from ray.serve.config import HTTPOptions
from ray.serve.schema import ApplicationStatus, ServeDeploySchema
from yarl import URL

from glm_ray.api.http.keys import KEYS_VARIABLE, ApiKeys
from glm_ray.config.hardware import Node, total_gpus, wanted_replicas
from glm_ray.config.serve_config import IMPORT_PATHS
from glm_ray.config.settings import Settings, first_replicas
from glm_ray.errors import CommandError
from glm_ray.models.loader import download
from glm_ray.models.loader.locating import split_revision
from glm_ray.power.telemetry import GpuFacts
from glm_ray.tools.bench.server import Response, Server, Streamed, Usage
from glm_ray.tools.rollout.cluster import Cluster
from glm_ray.tools.rollout.configs import flatten
from glm_ray.tools.rollout.planning import plan
from tests.support.virtual_clock import VirtualClock

ROOT_URL = "http://127.0.0.1:8000"  # nothing connects to it: `install` keeps every request in this process
_NODE = "node"
_RECONCILING_S = 0.5  # for which Serve calls every application DEPLOYING, and its proxies keep their old routes
_DELETING_S = 2.0
_FREEING_GPUS_S = 1.0  # after an application is gone
_RESTARTING_KEYS = {"import_path", "args", "runtime_env", "logging_config"}


@dataclass
class Behaviour:
    """Of one start of an application. The defaults are a healthy one's."""

    load_s: float = 5.0
    load_failure: str | None = None
    unready_reason: str | None = None  # /ready answers 503 with this, although Serve says RUNNING
    answer_s: float = 0.1
    answer_status: int = 200
    text: str = " Paris"
    logprob: float | None = -0.5  # the server writes null for one that is not finite
    token_s: float = 0.01
    counts_twice: bool = False
    has_metrics: bool = True


@dataclass
class _Stream:
    ends_at_s: float
    stalls_at_s: float


def _what_restarts(schema):
    return dict(flatten(schema.model_dump(include=_RESTARTING_KEYS)))


def _json(content, status=200):
    return Response(status, json.dumps(content).encode())


def _error(message, status):
    return _json({"error": {"message": message}}, status)


class FakeApplication:
    def __init__(self, schema, behaviour, commit, pids, clock):
        self.schema, self.behaviour, self.commit, self._pids, self._clock = schema, behaviour, commit, pids, clock
        self.source = "declarative"
        self.is_glm_ray = schema.import_path in IMPORT_PATHS
        self.is_closed = schema.import_path.endswith("gap:build")
        self.loaded_at_s = self.gone_at_s = None  # the first is set once it has its GPUs
        self.last_failure = None
        self.api_keys_seen = set()
        self.streams, self.counters = [], Counter()
        self.replicas = {}  # the pids of each deployment
        self.scale()

    @property
    def config(self):
        return self.schema.model_dump(exclude_unset=True)

    @property
    def _deployments(self):
        return {deployment["name"]: deployment for deployment in self.config.get("deployments", [])}

    def scale(self):
        """Brings each deployment to its `num_replicas`, and keeps the processes that it has."""
        names, self.gpus = ["Closed" if self.is_closed else "Neighbour"], 0
        if self.is_glm_ray:
            settings = Settings.parse(self.schema.args)
            names = ["Admission", *(role.capitalize() for role in settings.roles), "Ingress"]
            if settings.device != "cpu":
                self.gpus = total_gpus(settings, wanted_replicas(settings, self._deployments))
        self.targets = {name: first_replicas(self._deployments.get(name, {})) for name in names}
        for name, target in self.targets.items():
            kept = self.replicas.get(name, [])[:target]
            self.replicas[name] = kept + [next(self._pids) for _ in range(target - len(kept))]
            for bundle in self._deployments.get(name, {}).get("placement_group_bundles", []):
                self.gpus += target * bundle.get("GPU", 0)

    def kill_replica(self, deployment, cause=None):
        self.replicas[deployment].pop()
        self.last_failure = cause

    @property
    def _has_loaded(self):
        return self.loaded_at_s is not None and self._clock.now_s() >= self.loaded_at_s

    @property
    def is_up(self):
        return self._has_loaded and not self.behaviour.load_failure

    def details(self, is_reconciling):
        status, message = "RUNNING", ""
        if self.gone_at_s is not None:
            status = "DELETING"
        elif self._has_loaded and self.behaviour.load_failure:
            status = "DEPLOY_FAILED"
            message = f"Traceback:\n\x1b[31mglm_ray.errors.DeploymentError: {self.behaviour.load_failure}\x1b[39m"
        elif is_reconciling or not self.is_up:
            status = "DEPLOYING"
        elif any(len(self.replicas[name]) < target for name, target in self.targets.items()):
            status = "UNHEALTHY"
        state = "RUNNING" if self.is_up else "STARTING"
        deployments = {
            name: SimpleNamespace(
                status=status,
                message=message,
                target_num_replicas=self.targets[name],
                deployment_config=SimpleNamespace(
                    num_replicas=None if "autoscaling_config" in self._options_set_for(name) else self.targets[name]
                ),
                replicas=[
                    SimpleNamespace(replica_id=f"replica-{pid}", pid=pid, node_ip="127.0.0.1", state=state)
                    for pid in pids
                ],
            )
            for name, pids in self.replicas.items()
        }
        return SimpleNamespace(
            status=ApplicationStatus(status),
            message="",
            source=self.source,
            route_prefix=self.schema.route_prefix,
            deployed_app_config=self.schema,
            external_scaler_enabled=False,
            deployments=deployments,
        )

    def _options_set_for(self, name):
        return next((entry.model_fields_set for entry in self.schema.deployments if entry.name == name), set())

    def status_for_clients(self):
        return 200 if self.is_up and not self.is_closed else 503

    async def answer(self, path, body, api_key):
        if self.status_for_clients() != 200:
            return _error("The model is not ready.", 503)
        if not self.is_glm_ray:
            return _json("a neighbour")
        behaviour = self.behaviour
        self.api_keys_seen.add(api_key)
        match path:
            case "/ready":
                return _error(behaviour.unready_reason, 503) if behaviour.unready_reason else _json({})
            case "/status":
                return _json({"last_failure": self.last_failure})
            case "/metrics":
                return Response(200, self._metrics().encode()) if behaviour.has_metrics else _error("No answer.", 503)
            case "/v1/models":
                return _json({"data": [{"id": "model", "owned_by": "glm-ray"}]})
            case "/tokenize":
                return _json({"tokens": list(body["prompt"].encode())})
            case "/v1/completions":
                await asyncio.sleep(behaviour.answer_s)
                if behaviour.answer_status != 200:
                    return _error("A step has failed.", behaviour.answer_status)
                logprobs = {"token_logprobs": [behaviour.logprob] * body["max_tokens"]}
                return _json({"choices": [{"text": behaviour.text, "logprobs": logprobs}]})
        return _error("No such route.", 404)

    async def stream(self, prompt, output_tokens, with_token_ids=False):
        sent_at_s, token_s = self._clock.now_s(), self.behaviour.token_s
        await asyncio.sleep(output_tokens * token_s)
        counted = {"requests": 1, "prompt_tokens": len(prompt), "generation_tokens": output_tokens}
        self.counters.update(counted)
        if self.behaviour.counts_twice:
            self.counters.update(counted)
        arrivals_s = [sent_at_s + number * token_s for number in range(1, output_tokens + 1)]
        return Streamed(sent_at_s, arrivals_s, usage=Usage(len(prompt), output_tokens))

    def _metrics(self):
        names = ("requests", "prompt_tokens", "cached_tokens", "generation_tokens")
        values = {f"{name}_total": self.counters[name] for name in names}
        values["requests_in_progress"] = len(self.streams)
        values["inter_token_seconds_count"] = self.counters["streamed_tokens"]
        return "".join(f"glm_ray_{name} {value}\n" for name, value in values.items())


class FakeCluster(Cluster):
    """One node. From `start_clients` on, a request goes to `/` whenever time moves, and streams for three seconds."""

    def __init__(self):
        self.clock = VirtualClock()
        self.clock.on_advance = self._tick
        self.node = Node(gpus=0, memory_bytes=2**40)
        self.gpu = GpuFacts("GPU-0", memory_bytes=24 << 30, limit_watts=700, capability=90)  # None: NVML doesn't work
        self.cluster_kind = "local"
        self.has_haproxy = False
        self.node_keys = None  # GLM_RAY_API_KEY as `ray start` had it
        self.refs = {}  # the hub's branches and tags, with their commits
        self.lock_holder = None
        self.apps = {}
        self.upcoming = []  # the Behaviour of each glm-ray application that starts from now on; then healthy ones
        self.other_servers = {}  # by URL, each a dict of Responses by path
        self.statuses = []  # that clients have got, without repeats in a row
        self.cut_requests = 0
        self.configs_sent = 0
        self._http_options = None
        self._has_clients = False
        self._routes, self._reconciled_at_s = {}, 0.0
        self._gpu_holders = []  # applications, deleted ones included
        self._pids = count(100)
        self._timers = []

    def install(self, monkeypatch, model_folder):
        """Replaces what a rollout reaches other than through `Cluster`: HTTP, the hub and the nodes' API keys."""
        monkeypatch.setattr(Server, "fetch", lambda server, *request, **_: self._fetch(server, *request))
        monkeypatch.setattr(Server, "stream", lambda server, _, *request: self._find(server.url)[0].stream(*request))
        monkeypatch.setattr(download, "resolve", lambda _, revision: self.refs.get(revision, revision))
        monkeypatch.setattr(plan, "locate", lambda *_, **__: model_folder)
        monkeypatch.setattr(plan, "check_keys", lambda settings, _, http_host: ApiKeys(settings, http_host))

    # What tests do to it.

    def serve_run(self, *applications):
        self.start_serve({"http_options": {"host": "127.0.0.1"}, "applications": list(applications)})
        self._deploy(ServeDeploySchema.model_validate({"applications": list(applications)}))
        self.wait()
        self.configs_sent = 0

    def start_clients(self):
        self._has_clients = True

    def start_stream(self, duration_s, stalls_after_s=float("inf")):
        now_s = self.clock.now_s()
        self.apps[self._routes["/"]].streams.append(_Stream(now_s + duration_s, now_s + stalls_after_s))

    def later(self, delay_s, action):
        self._timers.append((self.clock.now_s() + delay_s, action))

    def wait(self, seconds=20):
        for _ in range(seconds):
            self.clock.advance(1)

    def routes(self):
        return dict(self._routes)

    def pids(self):
        return {name: sorted(chain(*app.replicas.values())) for name, app in self.apps.items()}

    # The methods of Cluster that call Ray.

    @contextmanager
    def exclusive_session(self, address, lock_holder):
        if self.lock_holder:
            raise CommandError(f"Another rollout holds the lock: {self.lock_holder}.")
        self.lock_holder = lock_holder
        try:
            yield
        finally:
            self.lock_holder = None

    def details(self):
        if self._http_options is None:
            return None
        is_reconciling = self.clock.now_s() < self._reconciled_at_s
        return SimpleNamespace(
            applications={name: app.details(is_reconciling) for name, app in self.apps.items()},
            http_options=self._http_options,
            controller_info=SimpleNamespace(node_ip="127.0.0.1"),
            target_capacity=None,
        )

    def commit_of(self, application):
        return self.apps[application].commit if application in self.apps else None

    def _deploy(self, config):
        self.configs_sent += 1
        self._reconciled_at_s = self.clock.now_s() + _RECONCILING_S
        wanted = {schema.name: schema for schema in config.applications}
        for name, app in self.apps.items():
            if name not in wanted and app.source == "declarative":
                self._stop(app)
        for name, schema in wanted.items():
            app = self.apps.get(name)
            stays = app and app.gone_at_s is None
            if stays and _what_restarts(app.schema) == _what_restarts(schema):
                earlier, app.schema = app.schema, schema
                if schema.deployments != earlier.deployments:
                    app.scale()
                continue
            if app:
                self._stop(app)
            self.apps[name] = self._start(schema)

    def start_serve(self, config):
        self._http_options = HTTPOptions(**ServeDeploySchema.model_validate(config).http_options.model_dump())

    def http_host(self, config):
        return self._http_options.host if self._http_options else super().http_host(config)

    def uses_haproxy(self):
        return self.has_haproxy

    def nodes(self):
        return {_NODE: self.node}

    def kind(self):
        return self.cluster_kind

    def free_gpus(self):
        return {_NODE: self.node.gpus - sum(self._gpus_of(app) for app in self._gpu_holders)}

    def held_gpus(self, application):
        holders = [app for app in self._gpu_holders if app.schema.name == application]
        return {_NODE: sum(map(self._gpus_of, holders))} if holders else {}

    def run_as_builder(self, work, config):
        inherited = {KEYS_VARIABLE: self.node_keys} if self.node_keys else {}
        with patch.dict(os.environ):
            os.environ.pop(KEYS_VARIABLE, None)
            os.environ.update(inherited | config.get("runtime_env", {}).get("env_vars", {}))
            return work()

    def gpus(self, node_id, runtime_env):
        return [self.gpu] * self.node.gpus if self.gpu else []

    # Serve's controller, its proxy and the clients.

    def _gpus_of(self, app):
        return app.gpus if self.node.gpus else 0  # `device: auto` takes the CPU where there is no GPU

    def _start(self, schema):
        if schema.import_path not in IMPORT_PATHS:
            return FakeApplication(schema, Behaviour(load_s=1), None, self._pids, self.clock)
        name, commit = split_revision(schema.args.get("revision"))
        behaviour = self.upcoming.pop(0) if self.upcoming else Behaviour()
        return FakeApplication(schema, behaviour, commit or self.refs.get(name), self._pids, self.clock)

    def _stop(self, app):
        """Admission stops at once, which ends the requests under way."""
        if app.gone_at_s is None:
            app.gone_at_s = self.clock.now_s() + _DELETING_S
            self.cut_requests += len(app.streams)
            app.streams.clear()

    def _tick(self):
        now_s = self.clock.now_s()
        self.apps = {name: app for name, app in self.apps.items() if app.gone_at_s is None or now_s < app.gone_at_s}
        self._gpu_holders = [
            app for app in self._gpu_holders if app.gone_at_s is None or now_s < app.gone_at_s + _FREEING_GPUS_S
        ]
        living = {name: app for name, app in self.apps.items() if app.gone_at_s is None}
        for app in living.values():
            if app.loaded_at_s is None and self._gpus_of(app) <= self.free_gpus()[_NODE]:
                app.loaded_at_s = now_s + app.behaviour.load_s
                self._gpu_holders.append(app)
            app.streams = [stream for stream in app.streams if now_s < stream.ends_at_s]
            app.counters["streamed_tokens"] += sum(now_s < stream.stalls_at_s for stream in app.streams)
        if now_s >= self._reconciled_at_s:
            self._routes = {app.schema.route_prefix: name for name, app in living.items()}
        if self._has_clients:
            self._send_a_request()
        due = [action for at_s, action in self._timers if at_s <= now_s]
        self._timers = [(at_s, action) for at_s, action in self._timers if at_s > now_s]
        for action in due:
            action()

    def _send_a_request(self):
        app, _ = self._find(ROOT_URL + "/v1/completions")
        status = app.status_for_clients() if app else 404
        if status == 200 and app.gone_at_s is not None:
            self.cut_requests += 1
        elif status == 200:
            self.start_stream(duration_s=3)
        if self.statuses[-1:] != [status]:
            self.statuses.append(status)

    def _find(self, url):
        """The application that the proxy gives a request to, by the longest route, and the rest of the path."""
        path = URL(url).path
        for route in sorted(self._routes, key=len, reverse=True):
            if f"{path}/".startswith(f"{route.rstrip('/')}/"):
                return self.apps.get(self._routes[route]), path.removeprefix(route.rstrip("/"))
        return None, path

    async def _fetch(self, server, path, body=None, timeout_s=None):
        if server.url in self.other_servers:
            return self.other_servers[server.url].get(path, Response(404, b""))
        url = server.url + path
        if not (self._http_options and url.startswith(ROOT_URL)):
            raise CommandError(f"Can't reach {url}: connection refused")
        if url == f"{ROOT_URL}/-/routes":
            return _json(self._routes)
        app, rest = self._find(url)
        _, api_key, *_ = server.arguments
        return await app.answer(rest, body, api_key) if app else Response(404, b"")
