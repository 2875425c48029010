"""`glm-ray bench` against stand-ins for vLLM and SGLang."""

import json

import pytest

from glm_ray.tools.bench import audit
from tests.support.commands import invoke
from tests.support.server import free_port
from tests.support.stand_ins import Sglang, Vllm

ONE_CELL = ["--concurrency", 2, "--output-tokens", 4, "--rounds", 2]  # requests 1 and 2 warm up


@pytest.fixture(params=[Vllm, Sglang])
def engine(request):
    with request.param().serving() as engine:
        yield engine


def test_the_frontier_leaves_out_what_the_model_cannot_hold_and_its_cold_prompts_are_cold(engine, bench):
    engine.first_token_s = 0.2
    saved = bench("frontier", engine, "--output-tokens", 8, "--rounds", 2)
    assert (saved["engine"], saved["version"], saved["is_complete"]) == (engine.name, 1, True)
    assert [cell["parameters"]["prompt_tokens"] for cell in saved["cells"]] == [1024, 2048]
    assert len(saved["left_out"]) == 6  # 4K and its output too
    for cell, size in zip(saved["cells"], (1024, 2048), strict=True):
        totals = {"requests": 4, "prompt_tokens": 4 * size, "cached_tokens": 2 * (size - 16), "generated_tokens": 32}
        assert cell["status"] == "reconciled" and cell["usage"] == cell["counters"] == totals
        figures = {name: min(values) for name, values in cell["figures"].items()}
        assert figures["warm_ttft_ms"] >= 20 and figures["cold_ttft_ms"] >= 200
        assert max(cell["figures"]["prefill_tokens_per_s"]) == pytest.approx(1000 * size / figures["cold_ttft_ms"])
    cold, warm = ([body["prompt"] for body in engine.bodies[first::2]] for first in (0, 1))
    assert cold == warm and len({prompt[0] for prompt in cold}) == 6 and min(map(min, cold)) >= 1000


def test_decode_forces_the_length_and_gives_both_rates(engine, bench):
    cells = bench("decode", engine, "--concurrency", "1,4", "--output-tokens", 10, "--rounds", 2)["cells"]
    assert [cell["counters"]["generated_tokens"] for cell in cells] == [20, 80]
    assert all(cell["figures"].keys() == {"stream_tokens_per_s", "total_tokens_per_s"} for cell in cells)


def test_a_burst_is_1024_requests_at_once(vllm, bench):
    [cell] = bench("burst", vllm, "--output-tokens", 3, "--rounds", 1)["cells"]
    assert cell["status"] == "reconciled" and cell["counters"]["requests"] == 1024
    assert cell["counters"]["prompt_tokens"] == 2048 and len(vllm.bodies) == 2048
    names = {
        f"{time}_{statistic}_ms" for time in ("ttft", "tpot", "inter_token") for statistic in ("mean", "median", "p99")
    }
    assert cell["figures"].keys() == names | {"total_tokens_per_s"}


def test_long_prompts_keep_arriving_for_as_long_as_the_streams_last(engine, bench):
    engine.token_s = 0.02
    options = ["--concurrency", 2, "--prompt-tokens", 2000, "--output-tokens", 50, "--rounds", 1]
    [cell] = bench("mixed", engine, *options)["cells"]
    long = cell["counters"]["requests"] - 2
    assert cell["status"] == "reconciled" and long > 1 and not cell["counters"]["cached_tokens"]
    assert (cell["counters"]["prompt_tokens"], cell["counters"]["generated_tokens"]) == (32 + 2000 * long, 100 + long)


def stray(engine):
    engine.on_first_token(5, 0)
    engine.on_end(5, 0, 1)


@pytest.mark.parametrize(
    ("event", "status", "note"),
    [
        (stray, "other traffic", "moved by 5 requests"),
        (lambda engine: engine.restart(), "counter reset", "from zero"),
        (lambda engine: "the engine died", "failed request", "the engine died"),
    ],
)
def test_what_happens_during_a_cell_is_named(engine, bench, event, status, note):
    for _ in range(5):  # earlier traffic, so that counters that start again can't catch up within the cell
        stray(engine)
    engine.before_reply = lambda number: event(engine) if number == 5 else None
    [cell] = bench("decode", engine, *ONE_CELL, status=1)["cells"]
    assert cell["status"] == status and note in cell["notes"][0]


def test_what_happens_during_the_warm_up_is_not_counted(engine, bench):
    engine.before_reply = lambda number: stray(engine) if number == 1 else None
    assert bench("decode", engine, *ONE_CELL)["cells"][0]["counters"]["requests"] == 4


@pytest.fixture
def never_settles(bench, monkeypatch):
    monkeypatch.setattr(audit, "SETTLING_S", 0.3)


def test_a_request_that_has_not_ended_is_other_traffic(vllm, bench, never_settles):
    vllm.running.inc()
    assert bench("decode", vllm, *ONE_CELL, status=1)["cells"][0]["status"] == "other traffic"


def test_without_metrics_it_still_measures_and_names_the_flag(engine, bench, never_settles):
    engine.has_metrics = False
    saved = bench("decode", engine, *ONE_CELL, status=1)
    [cell] = saved["cells"]
    assert (saved["engine"], cell["status"]) == (engine.name, "missing counters") and cell["figures"]
    assert {"vllm": "--disable-log-stats", "sglang": "--enable-metrics"}[engine.name] in cell["notes"][0]


def test_usage_without_cached_tokens_is_a_note(engine, bench):
    engine.reports_cache = False
    [cell] = bench("frontier", engine, "--sizes", 64, "--output-tokens", 2, "--rounds", 1)["cells"]
    assert cell["status"] == "reconciled" and "48 cached tokens could not be checked" in cell["notes"][0]


def test_a_key_comes_from_the_environment_and_an_sdks_address_works(vllm, bench, monkeypatch, tmp_path):
    vllm.key, vllm.url = "secret", vllm.url.removeprefix("http://") + "/v1/"
    assert "GLM_RAY_API_KEY" in invoke("bench", "decode", vllm.url, "-o", tmp_path / "no.json").stderr
    monkeypatch.setenv("GLM_RAY_API_KEY", "secret\nanother,other")
    assert "secret" not in json.dumps(bench("decode", vllm, *ONE_CELL))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["bench", "decode", "ftp://x"], "not a server's address"),
        (["bench", "decode", "CLOSED"], "Can't reach"),
        (["bench", "decode", "URL", "--concurrency", "1,,x"], "--concurrency should be"),
        (["bench", "decode", "URL", "--model", "other"], "It has: m."),
        (["bench", "frontier", "URL", "--sizes", "8K"], "max_model_len (4096)"),
        (["bench", "burst", "URL", "-o", "."], "not a file"),
        (["status", "CLOSED"], "Can't reach"),
        (["status", "URL"], "not glm-ray's"),
    ],
)
def test_a_mistake_gets_one_line(vllm, arguments, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    urls = {"URL": vllm.url, "CLOSED": f"http://127.0.0.1:{free_port()}"}
    result = invoke(*(urls.get(argument, argument) for argument in arguments))
    assert result.exit_code == 1 and named in result.stderr and result.stderr.count("\n") == 1
    assert vllm.bodies == [] and list(tmp_path.iterdir()) == []
