"""Serves a slice with random weights until it is terminated, so that one start serves several clients.

    python -m benchmarks.slice_server [MODEL] [--port PORT] [--set KEY=VALUE ...]

It runs one colocated replica on loopback, without Ray: the ingress and Admission share this process, and the rank has
its own. It prints a line that begins with "Ready" once the host cache is pinned. In a script:

    python -m benchmarks.slice_server > server.log 2>&1 & server=$!
    until grep -q ^Ready server.log; do kill -0 $server || exit 1; sleep 1; done
    python -m benchmarks.short_turns 127.0.0.1:8765
    kill $server; wait $server
"""

import argparse
import asyncio
import gc
import logging
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import uvicorn

from benchmarks.cluster import PORT
from benchmarks.slices import BY_NAME, DEEP_SLICE, folder_of
from glm_ray.admission.service import AdmissionService
from glm_ray.api.client import EngineClient
from glm_ray.api.http.routes import create_app
from glm_ray.api.served_model import ServedModel
from glm_ray.config import hardware
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.transport import AsyncEndpoint, new_secret
from glm_ray.log import logger
from glm_ray.replica.executor import LOOPBACK, RankError
from glm_ray.replica.process_executor import ProcessExecutor
from glm_ray.replica.replica import Replica

_DEFAULTS = {"load_format": "dummy", "mode": "colocated", "tensor_parallel_size": 1}
_TICK_PERIOD_S = 0.1
_SWITCH_INTERVAL_S = 0.0002  # as in actors/ingress.py


class _Overview:
    def __init__(self, admission: AdmissionService) -> None:
        self._admission = admission

    async def status(self) -> dict[str, Any]:
        return self._admission.controller.status()

    async def metrics(self, model_name: str, shows_keys: bool) -> bytes:
        return self._admission.metrics(model_name, shows_keys)


async def _announce(admission: AdmissionService, client: EngineClient, port: int) -> None:
    while True:
        replicas = admission.controller.status()["replicas"]
        is_pinned = replicas and replicas[0]["host_tokens_pinned"] == replicas[0]["host_tokens_total"]
        if is_pinned and client.capacity.max_model_len:
            print(f"Ready at http://{LOOPBACK}:{port}, with the host cache pinned: {replicas[0]}", flush=True)
            return
        await asyncio.sleep(_TICK_PERIOD_S)


async def _keep_connected(admission: AdmissionService, client: EngineClient, replica: Replica) -> None:
    while True:
        if client.admission is None:
            client.connect(admission.address)
        if replica.admission is None:
            replica.register(admission.address)
        client.report()
        await asyncio.sleep(_TICK_PERIOD_S)


async def _serve(settings: Settings, model: ServedModel, listener: socket.socket) -> None:
    """Runs until it is cancelled, or the rank fails."""
    secret, failure = new_secret(), asyncio.Future[None]()
    with ExitStack() as cleanup:
        admission = AdmissionService(settings.roles, LOOPBACK, secret)
        cleanup.callback(admission.stop)
        endpoint = AsyncEndpoint(LOOPBACK, secret, lambda *sent: client.handle(*sent))
        cleanup.callback(endpoint.close)
        client: EngineClient = EngineClient(endpoint.send)
        executor = ProcessExecutor(settings, "decode", secret)
        replica = Replica("decode-0", settings, "decode", executor, LOOPBACK, secret, failure.set_exception)
        cleanup.callback(replica.stop)
        links = asyncio.create_task(_keep_connected(admission, client, replica))
        cleanup.callback(links.cancel)
        await replica.start(on_progress=logger.info)
        gc.freeze()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        app = create_app(model, client, _Overview(admission))
        # A client must not race with the server to drop an idle connection.
        config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, timeout_keep_alive=3600)
        http = uvicorn.Server(config).serve([listener])
        await asyncio.gather(http, links, failure, _announce(admission, client, listener.getsockname()[1]))


def main(folder: Path, args: dict[str, str], port: int) -> None:
    settings = Settings.parse(_DEFAULTS | args | {"model": str(folder)})
    if settings.mode != "colocated":
        raise DeploymentError("It runs one replica, so it has no prefill pool. Leave `mode` out.")
    model = ServedModel.read(settings, folder)
    this_host = hardware.Node(torch.cuda.device_count(), psutil.virtual_memory().total)
    settings = hardware.resolve(settings, model.config, [this_host], 1, logger.warning)

    async def serve_until_terminated(listener: socket.socket) -> None:
        serving = asyncio.create_task(_serve(settings, model, listener))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving

    with socket.create_server((LOOPBACK, port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own
        asyncio.run(serve_until_terminated(listener))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEEP_SLICE, help="a slice, or a folder")
    parser.add_argument("--port", type=int, default=PORT, help="0 takes a free one; default: %(default)s")
    parser.add_argument("--set", nargs="+", default=[], dest="pairs", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.model not in BY_NAME and not Path(arguments.model).is_dir():
        parser.error(f"{arguments.model} is neither a folder nor one of {', '.join(BY_NAME)}")
    if not all("=" in pair for pair in arguments.pairs):
        parser.error("--set takes KEY=VALUE, such as max_num_seqs=32")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    pairs = dict(pair.split("=", 1) for pair in arguments.pairs)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            main(folder_of(arguments.model, Path(scratch)), pairs, arguments.port)
    except RankError as error:
        sys.exit(error.details)
    except (DeploymentError, OSError) as error:
        sys.exit(str(error))
