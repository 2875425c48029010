"""A replica's start-up with no ranks or hosts behind it: their answers are given."""

import asyncio
from pathlib import Path

from glm_ray.config.model_files import parse_config
from glm_ray.replica.hosts.stage_host import OpenedHost
from glm_ray.replica.startup import StartUp
from tests.support.families import CONFIGS, on_disk


class ScriptedExecutor:
    """Each method's answer is that of one rank, or host. It keeps the arguments of each method's last call."""

    def __init__(self, answers, hangs_in):
        self._answers, self._hangs_in, self.arguments = answers, hangs_in, {}

    async def call(self, method, *arguments):
        self.arguments[method] = arguments
        if method == self._hangs_in:
            await asyncio.sleep(60)
        return [self._answers[method]] if method in self._answers else []

    call_hosts = call


def opened_start_up(settings, role="decode", family="glm4_moe_lite", hangs_in=None, **answers):
    config = parse_config(on_disk(CONFIGS[family]), {}, Path("config.json"))
    host = OpenedHost("host", "127.0.0.1", config, "rendezvous")
    start_up = StartUp(f"{role}-0", settings, role, ScriptedExecutor({"open": host} | answers, hangs_in), print)
    asyncio.run(start_up.open())
    return start_up
