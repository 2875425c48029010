"""/metrics, `glm-ray bench` and `glm-ray status`, with two ingresses and a simulated GPU."""

import json
import os
import re
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from glm_ray.ipc.counters import KeyUsage
from glm_ray.tools.bench.scrape import Scrape
from tests.support.checkpoints import random_prompt
from tests.support.client import events, wait_until
from tests.support.commands import finish, invoke, read_until, start
from tests.support.deployment import Deployment, small
from tests.support.server import ROOT

ONE_CELL = ["decode", "--concurrency", 2, "--prompt-tokens", 20, "--output-tokens", 30, "--rounds", 1]


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    scratch, args = tmp_path_factory.mktemp("server"), small(checkpoint())
    with Deployment(scratch, args, ingresses=2, child_processes=True, simulated_gpu=True) as server:
        server.configure(power_budget_watts=1e6, gpu_power_budget_watts=1e6)
        yield server


def scrape(server):
    response = server.http.get("/metrics")
    assert response.status_code == 200 and response.headers["content-type"].startswith("text/plain; version=")
    return Scrape(response.text)


def assert_moves(server, before, expected):
    def moved():
        now = scrape(server)
        return {name: now.total(f"glm_ray_{name}") - before.total(f"glm_ray_{name}") for name in expected}

    try:
        wait_until(lambda: moved() == expected, "the counters", 30)
    finally:
        assert [moved() for _ in range(8)] == [expected] * 8  # whichever ingress answers


def first_tokens_less_replies(server):
    now = scrape(server)
    return now.total("glm_ray_time_to_first_token_seconds_count") - now.total("glm_ray_requests_total")


def bench(server, tmp_path, kind, *options, status=0, meanwhile=None):
    """`meanwhile` is called while the measured requests are held in decode, each after its first token.

    A request that is replayed before its first token finds its own prompt cached, and says so in its usage.
    """
    at_rest = first_tokens_less_replies(server)
    process = start("bench", kind, server.url, *options, "-o", tmp_path / "run.json")
    if meanwhile:
        (slow := server.faults / "slow-decode-0").write_text("0.05")
        read_until(process, "round 1 of")
        (hold := server.faults / "hold-decode-0").write_text("40")
        try:
            wait_until(lambda: first_tokens_less_replies(server) == at_rest + 2, "both first tokens")
            meanwhile()
        finally:
            slow.unlink()
            hold.unlink()
    finish(process, status)
    return json.loads((tmp_path / "run.json").read_text())["cells"]


def test_the_counters_equal_the_usage_of_every_protocol(server):
    before, prompt, text = scrape(server), random_prompt(70, "usage"), "a question that fills some pages " * 4
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 5, "ignore_eos": True}

    def openai(usage):
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]

    def ask(_):
        with server.stream(prompt, 9, stream_options={"include_usage": True}) as response:
            streamed = list(events(response))[-1]["usage"]
        message = server.http.post("/v1/messages", json=chat).json()["usage"]
        body = {"input": text, "max_output_tokens": 16, "ignore_eos": True}
        response = server.http.post("/v1/responses", json=body).json()["usage"]
        cached = message["cache_read_input_tokens"]
        return [
            openai(streamed),
            openai(server.complete([prompt, [1, 2]], 3, n=2)["usage"]),
            openai(server.http.post("/v1/chat/completions", json=chat).json()["usage"]),
            (message["input_tokens"] + cached, cached, message["output_tokens"]),
            (response["input_tokens"], response["input_tokens_details"]["cached_tokens"], response["output_tokens"]),
        ]

    with ThreadPoolExecutor(2) as pool:
        usages = [usage for of_one_client in pool.map(ask, range(3)) for usage in of_one_client]
    prompt_tokens, cached, generated = map(sum, zip(*usages, strict=True))
    choices = 3 * 8
    expected = {"requests_total": 15, "prompt_tokens_total": prompt_tokens, "cached_tokens_total": cached}
    expected |= {"generation_tokens_total": generated, "inter_token_seconds_count": generated - choices}
    expected |= {f"{name}_seconds_count": choices for name in ("time_to_first_token", "queue", "transfer")}
    assert cached > 0
    assert_moves(server, before, expected | {"refusals_total": 0, "cancelled_requests_total": 0})


def test_refused_and_cancelled_requests_are_counted_apart(server):
    before = scrape(server)
    for body in ({"prompt": []}, {"prompt": [1], "top_p": 7}, {"prompt": [1] * 5000}):
        assert server.http.post("/v1/completions", json=body).status_code == 400
    (hold := server.faults / "hold-decode-0").write_text("9")
    with server.stream([1, 2], 400) as response:
        next(response.iter_lines())
    assert_moves(server, before, {"cancelled_requests_total": 1})
    hold.unlink()
    wait_until(lambda: not scrape(server).total("glm_ray_requests_in_progress"), "the stream to end")
    with server.unread_request([1, 2], 4, unsent_bytes=9):
        wait_until(lambda: scrape(server).total("glm_ray_requests_in_progress") == 1, "the upload to show")
    expected = {"refusals_total": 3, "cancelled_requests_total": 2, "requests_total": 0, "generation_tokens_total": 0}
    assert_moves(server, before, expected)
    wait_until(lambda: not scrape(server).total("glm_ray_requests_in_progress"), "no request to be open")
    earlier, later = (Counter(read.by("cause", "glm_ray_refusals_total")) for read in (before, scrape(server)))
    assert later - earlier == {"invalid_request": 2, "too_long": 1}
    server.wait_idle()


@pytest.mark.parametrize(
    "arguments",
    [
        ["frontier", "--sizes", "64,256,1K", "--output-tokens", 4],
        ["decode", "--concurrency", "1,8", "--prompt-tokens", 20, "--output-tokens", 8, "--rounds", 1],
        ["burst", "--requests", 64, "--output-tokens", 2, "--rounds", 1],
        pytest.param(["burst", "--output-tokens", 2, "--rounds", 1], marks=pytest.mark.full, id="burst of 1024"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_each_benchmark_reconciles(server, tmp_path, arguments):
    cells = bench(server, tmp_path, *arguments)
    assert len(cells) == (1 if arguments[0] == "burst" else 2)
    for cell in cells:
        assert cell["status"] == "reconciled" and cell["usage"] == cell["counters"]
        assert cell["mean_watts"] >= 99 and cell["peak_temperature_c"] == 50
    assert arguments[0] != "frontier" or cells[1]["counters"]["cached_tokens"] == 3 * 240


def test_agents_sessions_reconcile_and_find_their_earlier_prompts_cached(server, tmp_path):
    lengths = ["--system-tokens", 32, "--start-tokens", 64, "--turn-tokens", 30, "--session-tokens", 130]
    options = ["--output-tokens", 2, "--think-time", 0.01, "--sessions", 1, "-o", tmp_path / "run.json"]
    assert invoke("bench", "agents", server.url, *lengths, *options).exit_code == 0
    [cell] = json.loads((tmp_path / "run.json").read_text())["cells"]
    totals = {"requests": 2, "prompt_tokens": 96 + 128, "cached_tokens": 64 + 96, "generated_tokens": 4}
    assert cell["usage"] == cell["counters"] == totals
    assert cell["figures"]["hit_rate_percent"] == [pytest.approx(100 * 160 / 224)]


def test_a_stray_request_is_other_traffic(server, tmp_path):
    [cell] = bench(server, tmp_path, *ONE_CELL, status=1, meanwhile=lambda: server.complete([1, 2, 3], 1))
    assert cell["status"] == "other traffic" and cell["counters"]["prompt_tokens"] == cell["usage"]["prompt_tokens"] + 3


def test_a_late_compilation_spoils_its_cell(server, tmp_path):
    [cell] = bench(server, tmp_path, *ONE_CELL, status=1, meanwhile=(server.faults / "compile-decode-0").touch)
    assert cell["status"] == "late compilation" and "compiles a_planted_kernel" in server.log


def test_a_cell_reconciles_across_a_killed_shard(server, tmp_path):
    [pid] = server.replicas("decode")[0]["shard_pids"]
    [cell] = bench(server, tmp_path, *ONE_CELL, meanwhile=lambda: os.kill(pid, signal.SIGKILL))
    assert cell["counters"] == {"requests": 2, "prompt_tokens": 40, "cached_tokens": 0, "generated_tokens": 60}
    assert "2 replays" in cell["notes"][0] and "a shard failed" in server.status()["last_failure"]


def test_the_dashboard_and_the_docs_name_only_metrics_that_exist_and_the_docs_name_all(server):
    text = server.http.get("/metrics").text
    files = [ROOT / "configs/grafana-dashboard.json", *(ROOT / "configs/prometheus").iterdir()]
    queried = {name for path in files for name in re.findall(r"(?<!job:)glm_ray_\w+", path.read_text())}
    by_key = {f"glm_ray_key_{name}_total" for name in KeyUsage._fields}  # this server has no keys
    assert len(queried) > 20 and {name for name in queried if name not in Scrape(text)} == by_key
    first_cells = re.findall(r"^\|[^|]*", (ROOT / "docs/metrics.md").read_text(), re.M)
    assert set(re.findall(r"`(\w+)`", "".join(first_cells))) == set(re.findall(r"^# TYPE glm_ray_(\w+)", text, re.M))


def test_status_shows_the_same_figures_and_rates_when_watching(server):
    server.complete([1, 2, 3])

    def status_that_agrees():
        """A request is counted a little after its reply, and that may fall between the two readings."""
        count, shown = scrape(server).total("glm_ray_generation_tokens_total"), invoke("status", server.url).stdout
        return re.search(rf"generation_tokens +{count:,.0f}\s", shown) and shown

    shown = wait_until(status_that_agrees, "the same count in both", 10)
    assert re.search(r"GPU-0 +700 ", shown)
    assert all(replica["id"] in shown for replica in server.replicas()) and "per second" not in shown
    watching = start("status", server.url, "--watch", "--interval", 0.2)
    read_until(watching, "per second")
    watching.send_signal(signal.SIGINT)
    finish(watching, 0)


def test_a_new_admission_is_a_counter_reset(server, tmp_path):
    [cell] = bench(server, tmp_path, *ONE_CELL, status=1, meanwhile=server.replace_admission)
    assert cell["status"] == "counter reset"
