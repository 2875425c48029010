"""`python -m benchmarks`: with a tiny model for glm-ray, and a stand-in for vLLM."""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from transformers import AutoConfig

from benchmarks import tiny_model
from benchmarks.__main__ import main
from benchmarks.race import results
from benchmarks.race.cells import K, Reply, Stopwatch, parse_cell, repeat_until_steady
from benchmarks.race.configs import complete
from benchmarks.race.results import OURS, VLLM, Result
from benchmarks.race.run import Run
from benchmarks.slices import BY_NAME
from glm_ray.config.model_files import parse_config

STAND_IN = """
import json, os, subprocess, sys
from types import SimpleNamespace as SamplingParams

__version__ = "0.0"

class LLM:
    def __init__(self, folder, **settings):
        engine = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        with open(os.environ["SEEN"], "w") as file:
            json.dump({"settings": settings, "environment": dict(os.environ), "engine": engine.pid}, file)
        config = SamplingParams(cache_config=SamplingParams(kv_cache_size_tokens=10_000))
        self.llm_engine, self.failing = SamplingParams(vllm_config=config), settings.get("fail_at")

    def generate(self, prompts, params, use_tqdm):
        assert params.max_tokens != self.failing, "the stand-in was told to fail"
        output = SamplingParams(token_ids=[1] * params.max_tokens)
        return [SamplingParams(outputs=[output], num_cached_tokens=None) for _ in prompts]
"""
PLATFORMS = "class current_platform:\n    get_device_name = lambda: 'CPU'\n"


@pytest.fixture
def race(tmp_path):
    (tmp_path / "tiny").mkdir(), (tmp_path / "site/vllm").mkdir(parents=True)
    tiny_model.write_config(tmp_path / "tiny", vocab_size=512, max_position_embeddings=131072)
    (tmp_path / "site/vllm/__init__.py").write_text(STAND_IN)
    (tmp_path / "site/vllm/platforms.py").write_text(PLATFORMS)
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sys.executable} "$@"\n')
    python.chmod(0o755)

    def run(*arguments):
        command = [sys.executable, "-m", "benchmarks", "--vllm-python", "./python", "--save", "saved", *arguments]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "SEEN": str(tmp_path / "seen")}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done, results.load([tmp_path / "saved"]), json.loads((tmp_path / "seen").read_text())

    return run


def test_both_engines_run_every_cell_that_fits_and_leave_no_process(race):
    cells = ["ttft-1k", "turn-1k", "tpot-2-sampled", "burst-3", "tpot-64"]
    settings = ["--set", "device=cpu", "--set", "max_model_len=4096", "--set", "max_total_tokens=16384"]
    settings += ["--set-vllm", "kernel_config.moe_backend=triton"]
    done, saved, seen = race("--against", "vllm", "tiny", "--cells", ",".join(cells), *settings)
    assert done.returncode == 0, done.stderr
    assert [(each.engine, each.cell) for each in saved] == [(engine, cell) for engine in (OURS, VLLM) for cell in cells]
    assert [each.fewest_cached_tokens for each in saved[:4]] == [0, K, K, 0]
    assert [len(each.seconds) > 1 for each in saved] == 2 * [True, True, True, True, False]
    assert done.stdout == results.tables(saved) + "\n" and "| tpot-64 | no room | no room |  |" in done.stdout
    assert all(each.line() in done.stderr for each in saved)
    assert seen["settings"]["kernel_config"]["moe_backend"] == "triton" and seen["settings"]["enable_prefix_caching"]
    assert {2, 3} < set(seen["settings"]["compilation_config"]["cudagraph_capture_sizes"])
    assert "prefix_match_unit" not in seen["settings"]
    assert seen["environment"]["VLLM_NO_USAGE_STATS"] == "1" and seen["environment"]["VLLM_HOST_IP"] == "127.0.0.1"
    assert not psutil.pid_exists(seen["engine"]) or psutil.Process(seen["engine"]).status() == psutil.STATUS_ZOMBIE


def test_an_engine_that_fails_keeps_its_finished_cells_and_the_next_model_runs(race):
    arguments = ["--only", "vllm", "--cells", "ttft-1k,burst-2", "--set-vllm", "fail_at=128"]
    done, saved, seen = race("glm-5.2-rank8", *arguments, "tiny:fp8")
    assert [(each.model, each.cell) for each in saved] == [("glm-5.2-rank8", "ttft-1k"), ("tiny:fp8", "ttft-1k")]
    assert done.returncode == 1 and "told to fail" in done.stderr and "vllm failed on tiny:fp8" in done.stderr
    assert seen["settings"]["kv_cache_dtype"] == "fp8"


def test_vllm_can_find_1k_tokens_of_a_kda_model_in_its_cache_and_has_graphs_for_short_prompts(race):
    done, _, seen = race("--only", "vllm", "glm-5.3-flash-rank", "--cells", "ttft-3k,ttft-8k")
    assert done.returncode == 0 and K % seen["settings"]["prefix_match_unit"] == 0
    assert max(seen["settings"]["compilation_config"]["cudagraph_capture_sizes"]) == 3 * K


class Counting:
    """A step takes one second, and a prompt's new tokens a millisecond each."""

    cache_tokens = 10**6

    def __init__(self):
        self.now_s, self.computed_tokens, self._seen = 0.0, 0, set()

    def generate(self, prompts, output_tokens, is_sampled):
        for prompt in prompts:
            keys = [hash(tuple(prompt[:stop])) for stop in range(K, len(prompt) + 1, K)]
            new_tokens = len(prompt) - K * len(self._seen.intersection(keys))
            self._seen.update(keys)
            self.now_s, self.computed_tokens = self.now_s + new_tokens / 1000, self.computed_tokens + new_tokens
        self.now_s += output_tokens
        return [Reply([0] * output_tokens, 0) for _ in prompts]


def test_cells_time_what_they_say_and_share_their_cached_prompts(monkeypatch):
    stopwatch = Stopwatch(contender := Counting(), vocab_size=1000)
    monkeypatch.setattr("benchmarks.race.cells.time.perf_counter", lambda: contender.now_s)
    expected = {"ttft-4k": 5.096, "turn-4k": 2.024, "tpot-3": 1, "tpot-2-at-2k": 1, "burst-5": 128.01}
    for name, seconds in expected.items():
        assert stopwatch.measure(parse_cell(name)) == pytest.approx([seconds] * 5)
    before = contender.computed_tokens
    stopwatch.measure(parse_cell("tpot-2-sampled"))
    assert contender.computed_tokens - before < K


def test_the_lock_outlasts_the_childs_own_hold_on_it(tmp_path):
    program, lock = tmp_path / "python", tmp_path / "lock"
    program.write_text(f'#!/bin/bash\nfd=$4; flock "$fd" && exec {{fd}}>&- && ! flock -n {lock} true\n')
    program.chmod(0o755)
    assert Run(OURS, "m", "", "auto", [], {}, "", str(lock)).in_child(str(program))
    assert subprocess.call(["flock", "-n", lock, "true"]) == 0


def test_a_history_is_cached_with_a_token_after_it():
    contender = Mock(wraps=Counting())
    Stopwatch(contender, vocab_size=1000).measure(parse_cell("turn-4k"))
    first, turn, *_ = (call.args[0][0] for call in contender.generate.call_args_list)
    assert len(first) == 4 * K + 1 and first[:-1] == turn[: 4 * K]


@pytest.mark.parametrize(
    ("run_s", "figures", "kept"),
    [
        (0.1, [9, 1, 1, 1, 1, 1], [1] * 5),
        (1, [9, 1, 9, 1, 1, 1], [1] * 3),
        (5, [1, 1.05], [1, 1.05]),
        (5, [-3, 1, 1], [1, 1]),
        (5, [1, 2, 3, 4, 5], [4, 5]),
    ],
)
def test_runs_are_repeated_until_they_agree_but_not_for_ever(run_s, figures, kept):
    left = iter(figures)
    assert repeat_until_steady(left.__next__, count(step=run_s).__next__) == kept and not list(left)


def result(engine, cell, *milliseconds, device="H200"):
    return Result(engine, "1", device, "m", cell, [each / 1e3 for each in milliseconds], {})


def test_a_lead_that_comes_from_a_cache_miss_is_flagged_and_changed_settings_are_shown():
    def table(cached_tokens):
        ours = result(OURS, "turn-64k", 10, 10)._replace(fewest_cached_tokens=64 * K, due_cached_tokens=64 * K)
        theirs = ours._replace(engine=VLLM, seconds=[0.3, 0.3], settings={"enforce_eager": True})
        return results.tables([ours, theirs._replace(fewest_cached_tokens=cached_tokens)])

    assert "| 300 | 30.00 |" in table(63 * K) and "| 300 \\* | 30.00 \\* |" in table(0)
    assert 'Changed settings of vllm: {"enforce_eager": true}' in table(0)


def test_saved_results_are_merged_and_doubtful_cells_are_flagged(tmp_path, capsys):
    ours = [result(OURS, "a", 99), *(result(OURS, cell, 10, 11, 11) for cell in "abcd")]
    theirs = [result(VLLM, "a", 22, 22), result(VLLM, "b", 20, 22, 40), result(VLLM, "c", 10.5, 12.1, 12.1)]
    for each in [*ours, *theirs, result(VLLM, "d", 1234, device="H100")]:
        each.save(tmp_path / each.engine)
    assert main(["--report", str(tmp_path / VLLM), str(tmp_path / OURS), "--chart", str(tmp_path / "c.svg")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:6] == [
        "| `m` on H200, ms | glm-ray 1 | vllm 1 | vllm / glm-ray |",
        "|---|---|---|---|",
        "| a | 11.0 | 22.0 | 2.00 |",
        "| b | 11.0 | 22.0 \\* | 2.00 \\* |",
        "| c | 11.0 | 12.1 | 1.10 \\* |",
        "| d | 11.0 |  |  |",
    ]
    assert lines[7:10] == ["| `m` on H100, ms | vllm 1 |", "|---|---|", "| d | 1,234 |"] and "claimed" in lines[-1]
    chart = (tmp_path / "c.svg").read_text()
    assert "1.10" in chart and "Grey" in chart and "H100" not in chart


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["glm-9"], "neither a folder"),
        (["--cells", "tpot-0"], "is no cell"),
        (["--cells", "burst-2000"], "more streams"),
        (["--set", "device"], "KEY=VALUE"),
        (["--against", "vllm", "--vllm-python", "/no/python"], "is no program"),
        (["--report", __file__], "line 1 of"),
        (["--report", os.devnull, "--chart", "chart.png"], "both engines"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", BY_NAME)
def test_transformers_reads_the_same_model_from_a_completed_slice(name):
    values, path = complete(BY_NAME[name]), Path(name)
    ours, theirs = parse_config(values, {}, path), AutoConfig.for_model(**values)
    bare = parse_config(BY_NAME[name] | {"num_nextn_predict_layers": 0, "eos_token_id": 0}, {}, path)
    assert ours == bare
    differing = {key for key, value in ours if value is not None and getattr(theirs, key, value) != value}
    assert differing <= {"layer_types"}  # which it spells in its own way
    if hasattr(theirs, "mlp_layer_types"):
        assert [kind == "dense" for kind in theirs.mlp_layer_types] == list(
            map(ours.is_dense, range(ours.num_hidden_layers))
        )
