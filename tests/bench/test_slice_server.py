"""`benchmarks.slice_server` as a program, with a tiny model."""

import asyncio
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks import tiny_model
from benchmarks.short_turns import Sizes, measure


@pytest.fixture
def server(tmp_path):
    tiny_model.write_config(tmp_path, vocab_size=512, max_position_embeddings=8192)
    command = [sys.executable, "-m", "benchmarks.slice_server", tmp_path, "--port", "0", "--set", "device=cpu"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


def url_once_ready(server):
    return server.stdout.readline().removeprefix("Ready at ").partition(",")[0]


def test_it_serves_a_benchmark_and_takes_its_rank_along_when_terminated(server, capsys):
    sizes = Sizes(cold_tokens=1024, history_tokens=256, turn_tokens=16, stream_tokens=8000)
    asyncio.run(measure(url_once_ready(server), sizes, rounds=1, idle_s=0))
    assert capsys.readouterr().out.count("256 of 272 tokens cached") == 3
    [rank] = psutil.Process(server.pid).children()
    server.terminate()
    assert server.wait(30) == 0 and not rank.is_running()


def test_it_fails_when_its_rank_dies(server):
    url_once_ready(server)
    [rank] = psutil.Process(server.pid).children()
    rank.kill()
    assert server.wait(30) == 1
