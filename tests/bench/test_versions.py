"""The releases that a benchmark's file records."""

import pytest
from aiohttp import web

from glm_ray.version import VERSION
from tests.support.commands import invoke
from tests.support.stand_ins import Vllm


class Versioned(Vllm):
    answer = None

    @web.middleware
    async def _guard(self, request, handler):
        if request.path == "/version" and self.answer is not None:
            return web.Response(text=self.answer)
        return await handler(request)


@pytest.mark.parametrize(("answer", "expected"), [('{"version": "0.36.0"}', "0.36.0"), (None, None), ("<html>", None)])
def test_a_file_has_the_clients_release_and_the_servers_if_it_says(bench, tmp_path, answer, expected):
    with Versioned().serving() as engine:
        engine.answer = answer
        saved = bench("decode", engine, "--concurrency", 1, "--output-tokens", 2, "--rounds", 1)
    assert (saved["version"], saved["bench_version"], saved.get("engine_version")) == (1, VERSION, expected)
    compared = invoke("bench", "compare", tmp_path / "run.json", tmp_path / "run.json")
    assert f"({f'vllm {expected}' if expected else 'vllm'}, m, " in compared.stdout
