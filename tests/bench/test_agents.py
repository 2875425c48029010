"""`glm-ray bench agents` against stand-ins for vLLM and SGLang."""

import asyncio
import time

import pytest

from glm_ray.tools.bench import audit
from glm_ray.tools.bench.agents import load_figures, turn_figures
from glm_ray.tools.bench.prompts import Prompts
from glm_ray.tools.bench.server import Streamed, Usage
from glm_ray.tools.bench.sessions import Sessions, SessionShape
from glm_ray.tools.bench.sweep import Sweep
from tests.support.commands import invoke
from tests.support.stand_ins import Sglang, Vllm
from tests.support.virtual_clock import VirtualClock

# Prompts of 65, 97, 129 and 161 tokens. Requests 1 and 2 warm up.
SMALL = ["--system-tokens", 32, "--start-tokens", 65, "--turn-tokens", 30, "--output-tokens", 2]
SMALL += ["--session-tokens", 170, "--think-time", 0.005]
HIT_RATE_PERCENT = 100 * (64 + 96 + 128) / (97 + 129 + 161)
# Cold prompts of 65 tokens, among later turns that take over 0.4 s.
ARRIVING = [*SMALL, "--think-time", 0.1, "--sessions", 1, "--cold-every", 0.1]


@pytest.fixture(autouse=True)
def prompt_audits(monkeypatch):
    monkeypatch.setattr(audit, "_POLL_PERIOD_S", 0.02)


def carry_at_most(engine, most, overload):
    """Calls `overload` for each later turn of a set of more than `most` sessions."""

    def before_reply(_):
        prompt, engine.first_token_s = engine.bodies[-1]["prompt"], 0.001
        count = sum(len(body["prompt"]) == 65 and body["prompt"][:32] == prompt[:32] for body in engine.bodies)
        return overload() if count > most and len(prompt) > 65 else None

    engine.before_reply = before_reply


@pytest.mark.parametrize(("kind", "processes"), [(Vllm, 1), pytest.param(Sglang, 2, marks=pytest.mark.full)])
def test_each_turn_holds_the_last_and_its_reply_and_only_later_turns_count(bench, kind, processes):
    with kind().serving() as engine:
        saved = bench("agents", engine, *SMALL, "--sessions", "1,3", "--processes", processes)
    assert (saved["kind"], saved["version"], saved["is_complete"]) == ("agents", 1, True)
    prompts = [body["prompt"] for body in engine.bodies]
    histories = [prompt + engine.outputs[number] for number, prompt in enumerate(prompts, 1)]
    later = [prompt for prompt in prompts if len(prompt) > 65]
    assert len(later) == 1 + 3 + 9 and all(prompt[:-30] in histories for prompt in later)
    firsts = [prompt for prompt in prompts if len(prompt) == 65]
    assert len({prompt[0] for prompt in firsts}) == len({tuple(prompt[:32]) for prompt in firsts}) == 3
    assert len({prompt[32] for prompt in firsts}) == 5
    for cell, count in zip(saved["cells"], (1, 3), strict=True):
        assert cell["usage"] == cell["counters"] and cell["usage"]["requests"] == 3 * count
        assert cell["figures"]["hit_rate_percent"] == [pytest.approx(HIT_RATE_PERCENT)]
        assert {"ttft_p90_ms", "tpot_p99_ms", "cold_ttft_ms"} <= cell["figures"].keys()


def test_the_sweep_finds_the_most_gives_up_early_and_can_be_compared(vllm, bench, tmp_path):
    carry_at_most(vllm, 2, lambda: setattr(vllm, "first_token_s", 5))  # a hit takes a tenth of that
    *cells, answer = bench("agents", vllm, *SMALL, "--first-sessions", 2, "--ttft-limit", 0.45)["cells"]
    assert [cell["parameters"]["concurrency"] for cell in cells] == [2, 4, 3]
    assert answer["figures"] == {"most_sessions": [2]} and "did not carry: 3" in answer["notes"][0]
    assert cells[1]["usage"]["requests"] < 12 and "gave up early" in cells[1]["notes"][-1]
    assert cells[1]["figures"]["ttft_p90_ms"][0] >= 500
    result = invoke("bench", "compare", tmp_path / "run.json", tmp_path / "run.json")
    assert result.exit_code == 0 and "most_sessions" in result.stdout and "hit_rate_percent" in result.stdout


def test_a_failed_request_counts_against_its_sessions(vllm, bench):
    carry_at_most(vllm, 1, lambda: "overloaded")
    _, failed, answer = bench("agents", vllm, *SMALL, "--first-sessions", 1, status=1)["cells"]
    assert failed["status"] == answer["status"] == "failed request" and "overloaded" in failed["notes"][0]
    assert failed["figures"]["timely_turns_percent"] == [0] and answer["figures"] == {"most_sessions": [1]}


def test_a_failed_first_turn_ends_its_cell(vllm, bench):
    vllm.before_reply = lambda number: "overloaded" if number >= 3 else None
    [cell] = bench("agents", vllm, *SMALL, "--sessions", 50, status=1)["cells"]
    assert cell["figures"] == {} and "Not carried" in cell["notes"][-1] and len(vllm.bodies) <= 2 + 4


@pytest.mark.full
def test_other_traffic_spoils_the_answer(vllm, bench):
    vllm.before_reply = lambda number: vllm.on_token() if number == 5 else None
    _, answer = bench("agents", vllm, *SMALL, "--max-sessions", 1, status=1)["cells"]
    assert answer["status"] == "other traffic" and "raise --max-sessions" in answer["notes"][0]


def test_the_hit_rate_comes_from_the_counters_or_is_unknown(bench, monkeypatch):
    with Sglang().serving() as engine:
        engine.reports_cache = False

        def hit_rate(status=0):
            [cell] = bench("agents", engine, *SMALL, "--sessions", 1, status=status)["cells"]
            return cell["figures"].get("hit_rate_percent", cell["notes"][-2:][0])

        engine.before_reply = lambda _: engine.forget()
        assert hit_rate() == [0]
        engine.before_reply = lambda _: None
        assert hit_rate() == [pytest.approx(HIT_RATE_PERCENT)]
        engine.has_metrics = False
        monkeypatch.setattr(audit, "SETTLING_S", 0)
        assert "hit rate is unknown" in hit_rate(status=1)


@pytest.mark.full
def test_a_first_event_may_repeat_a_long_prompt(vllm, bench):
    vllm.max_model_len = 2**17
    options = ["--session-tokens", "128K", "--start-tokens", "126K", "--output-tokens", 2, "--think-time", 0]
    assert bench("agents", vllm, *options, "--sessions", 1)["cells"][0]["figures"]["hit_rate_percent"][0] > 99


def test_a_server_that_returns_no_token_ids_is_told_apart(vllm, tmp_path):
    vllm.returns_token_ids = False
    result = invoke("bench", "agents", vllm.url, *SMALL, "-o", tmp_path / "run.json")
    assert result.exit_code == 1 and "return_token_ids" in result.stderr and len(vllm.bodies) == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ([], "exceeds max_model_len (4096)"),
        (["--session-tokens", "4K"], "Raise it to 6544"),
        (["--start-tokens", "4K"], "must be over --system-tokens (4096)"),
        (["--turn-tokens", "1,2"], "--turn-tokens should be"),
        (["--sessions", "0"], "--sessions should be"),
        (["--sessions", 2, "--precision", 0], "replaces the sweep"),
        (["--first-sessions", 9, "--max-sessions", 8], "at most --max-sessions (8)"),
        (["--think-time", "inf"], "--think-time should be"),
        (["--cold-every", "inf"], "--cold-every should be"),
        (["--ttft-limit", "inf"], "--ttft-limit should be"),
    ],
)
def test_a_mistake_gets_one_line_before_any_load(vllm, tmp_path, options, named):
    result = invoke("bench", "agents", vllm.url, *options, "-o", tmp_path / "run.json")
    assert result.exit_code == 1 and named in result.stderr and result.stderr.count("\n") == 1 and not vllm.bodies


def test_a_cell_names_cold_arrivals_only_if_it_has_them(vllm, bench):
    [plain], [arriving] = (
        bench("agents", vllm, *options)["cells"] for options in ([*SMALL, "--sessions", 1], ARRIVING)
    )
    assert plain["name"] == "agents 1 x (65 to 170, 32 shared, 30 in, 2 out, think 0.005 s)"
    assert plain["parameters"] == {
        "system_tokens": 32,
        "start_tokens": 65,
        "session_tokens": 170,
        "turn_tokens": 30,
        "output_tokens": 2,
        "think_time_ms": 5,
        "ttft_limit_ms": 2000,
        "concurrency": 1,
        "processes": 1,
    }
    assert arriving["name"].endswith("think 0.1 s, cold every 0.1 s)")
    assert arriving["parameters"] == plain["parameters"] | {"think_time_ms": 100, "cold_every_ms": 100}
    assert {"warm_turns_per_s", "computed_tokens_per_s"} <= plain["figures"].keys()
    assert arriving["figures"].keys() - plain["figures"].keys() == {"arrival_ttft_ms"}


def test_cold_arrivals_reconcile_and_stay_out_of_the_turns_figures(vllm, bench):
    def slow_down_arrivals(number):
        is_arrival = number > 3 and len(vllm.bodies[-1]["prompt"]) == 65
        vllm.first_token_s = 10 if is_arrival else 0.01  # a hit, here on the system prompt, takes a tenth of that

    vllm.before_reply = slow_down_arrivals
    [cell] = bench("agents", vllm, *ARRIVING, "--ttft-limit", 1)["cells"]
    first, *arrivals = [body["prompt"] for body in vllm.bodies[2:] if len(body["prompt"]) == 65]
    assert len(arrivals) >= 4 and all(prompt[:32] == first[:32] for prompt in arrivals)
    assert cell["usage"] == cell["counters"] and cell["usage"]["requests"] == 3 + len(arrivals)
    assert cell["usage"]["cached_tokens"] == 64 + 96 + 128 + 32 * len(arrivals)
    figures = {name: value for name, [value] in cell["figures"].items()}
    assert figures["ttft_p99_ms"] < 1000 <= figures["arrival_ttft_ms"] and figures["timely_turns_percent"] == 100
    assert figures["hit_rate_percent"] == pytest.approx(HIT_RATE_PERCENT)
    assert cell["notes"][-2].endswith(f": {len(arrivals)}.") and cell["notes"][-1].startswith("Carried: 0 of 3")


@pytest.mark.parametrize(("think_time_s", "fails_from"), [(0.1, 7), (60, 4)], ids=["among turns", "before any"])
def test_a_failed_cold_arrival_fails_its_cell(vllm, bench, think_time_s, fails_from):
    def fail_an_arrival(number):
        return "overloaded" if number >= fails_from and len(vllm.bodies[-1]["prompt"]) == 65 else None

    vllm.before_reply = fail_an_arrival
    [cell] = bench("agents", vllm, *ARRIVING, "--think-time", think_time_s, status=1)["cells"]
    assert cell["status"] == "failed request" and cell["notes"][-1] == "Not carried: a request failed."
    assert "warm_turns_per_s" not in cell["figures"]


def test_counters_alone_give_computed_tokens_but_no_hit_rate_among_arrivals(vllm, bench):
    vllm.reports_cache = False
    [cell] = bench("agents", vllm, *ARRIVING)["cells"]
    assert "computed_tokens_per_s" in cell["figures"] and "hit_rate_percent" not in cell["figures"]


@pytest.mark.parametrize("cold_reply_s", [0.1, 50])
def test_cold_prompts_arrive_on_schedule_until_the_last_turn_has_ended(cold_reply_s):
    clock = VirtualClock()

    async def send(prompt, output_tokens):
        reply = Streamed(clock.now_s(), usage=Usage(len(prompt), output_tokens))
        await asyncio.sleep(cold_reply_s if len(prompt) == 10 else 4)
        return reply

    sessions = Sessions(SessionShape(4, 10, 316, 3, 100, 0, cold_every_ms=2000), 1, Prompts([1, 2]))
    assert len(clock.run(sessions.later_turns(send, None))) == 2
    assert [reply.sent_at_s for reply in sessions.arrivals] == pytest.approx([1, 3, 5, 7])
    assert all(reply.usage == Usage(10, 16) for reply in sessions.arrivals)


def test_putting_off_a_cold_prompt_lowers_the_rate_of_tokens():
    turns = [Streamed(1, [2, 3], 1, Usage(100, 10)), Streamed(3, [4, 5], 1, Usage(100, 10))]
    prompt, put_off = ([Streamed(2, [end_s], 1, Usage(379, 1))] for end_s in (4, 11))
    assert load_figures(turns, prompt, 200) == {
        "warm_turns_per_s": 0.5,
        "computed_tokens_per_s": 100,
        "arrival_ttft_ms": 2000,
    }
    assert load_figures(turns, put_off, 200) == {
        "warm_turns_per_s": 0.5,
        "computed_tokens_per_s": 40,
        "arrival_ttft_ms": 9000,
    }
    assert load_figures(turns, [], None) == {"warm_turns_per_s": 0.5}


def test_sessions_do_not_move_in_step():
    async def send(prompt, output_tokens):
        return Streamed(time.perf_counter())

    sessions = Sessions(SessionShape(1, 2, 8, 2, 2, think_time_ms=100), 20, Prompts([1, 2]))
    times_s = [reply.sent_at_s for reply in asyncio.run(sessions.later_turns(send, None))]
    assert len(times_s) == 20 and max(times_s) - min(times_s) > 0.05


@pytest.mark.parametrize(("late", "p90_ms"), [(2, 1000), (3, 5000)])
def test_a_tenth_of_the_turns_may_be_late(late, p90_ms):
    replies = [Streamed(0, [ttft_s, ttft_s + 1], 1, Usage(9, 5)) for ttft_s in [5] * late + [1] * (20 - late)]
    figures = turn_figures(replies, 2)
    assert (figures["ttft_p90_ms"], figures["tpot_median_ms"]) == (p90_ms, 250)
    assert figures["timely_turns_percent"] == 100 - 5 * late


@pytest.mark.parametrize("precision_percent", [0, 10])
def test_the_sweep_ends_within_its_precision_in_few_tries(precision_percent):
    for capacity in range(120):
        sweep, tried = Sweep(4, 100, precision_percent), []
        while count := sweep.next_count():
            tried.append(count)
            sweep.record(count, count <= capacity)
        assert sweep.most_carried <= min(capacity, 100) <= sweep.most_carried * (1 + precision_percent / 100)
        assert len(set(tried)) == len(tried) <= (9 if precision_percent else 12)
