"""`glm-ray plan` for a number of GPUs and a length of session: the ranking, its advice, and the file that it writes."""

import json
import re

import pytest
import yaml

from glm_ray.cli import gpus, plan_file
from glm_ray.cli.plan_report import weights_format
from glm_ray.config import serve_config
from glm_ray.config.model_files import parse_config
from glm_ray.config.settings import Settings
from glm_ray.errors import CommandError
from glm_ray.memory.profiles import footprint_key
from glm_ray.memory.sizing import GIB
from glm_ray.power.telemetry import GpuFacts
from glm_ray.worker import profile_run
from tests.models.test_published_totals import GLM_46, GLM_53, INT4_47_FLASH, MIXED_FLASH, NVFP4_52
from tests.support.commands import invoke

# Two layers of each. GLM-4.6's have 1.9 GiB of weights and 8 KiB a token.
GQA = GLM_46 | {"num_hidden_layers": 2, "first_k_dense_replace": 2}
LATENT = INT4_47_FLASH | {"num_hidden_layers": 2}
HEAVY = GQA | {"vocab_size": 1_200_000}  # 23.5 GiB of weights: on GPUs of 12 GiB, TP4 is the least
_measured = {}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """plan(model's config, options) in an empty folder. Tests share their profile runs."""

    def measure(settings, config, has_fp8=True, real=profile_run.measure):
        if (key := (repr(config), footprint_key(settings), has_fp8)) not in _measured:
            _measured[key] = real(settings, config, has_fp8)
        return _measured[key]

    def run(values, options):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(values))
        return invoke("plan", "model", *options.split())

    monkeypatch.setattr(profile_run, "measure", measure)
    monkeypatch.setattr(gpus, "survey_gpus", lambda: [])
    monkeypatch.chdir(tmp_path)
    return run


def record(result, status=0):
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)


def shapes(found):
    return {
        (layout["mode"], layout["tensor_parallel_size"], *layout["replicas"].values()) for layout in found["layouts"]
    }


def test_the_ranking_has_what_the_gpus_allow_with_exact_caches_and_the_most_sessions_first(plan):
    found = record(plan(GQA, "--gpu H100 --gpus 3 --context 100k --json"))
    assert shapes(found) == {("colocated", 1, 3), ("colocated", 2, 1), ("disaggregated", 1, 1, 2)}
    counts = [layout["running_sessions"] for layout in found["layouts"]]
    assert [layout["kv_cache_dtype"] for layout in found["layouts"]] == 3 * ["auto"] + 3 * ["fp8"]
    assert counts[3] > counts[0] >= counts[1] > counts[2] and counts[3] >= counts[4] > counts[5]
    assert {key: found[key] for key in found["layouts"][0]} == found["layouts"][0]
    assert (found["kv_cache_dtype"], found["replicas"], found["gpus"]) == ("auto", {"decode": 3}, 3)
    assert found["running_sessions"] == 3 * (found["pools"]["decode"]["kv_tokens"] // 100_032) > 0

    text = plan(GQA, "--gpu H100 --gpus 3 --context 100k").stdout
    assert f"100,000 tokens:\n  {counts[0]:,} run at once, limited by the KV pool (max_total_tokens)\n" in text
    assert "It needs 3 GPUs of" in text and "FP8 weights, bfloat16 cache" in text
    assert "changes results slightly, and so comes later. To take it, add --kv-cache-dtype fp8." in text


def test_the_limit_on_the_sessions_is_named(plan):
    found = record(plan(GQA, "--gpu H100 --gpus 1 --context 8K --max-num-seqs 20 --host-cache-gib 500 --json"))
    assert (found["running_sessions"], found["running_limit"]) == (20, "max_num_seqs")
    assert (found["cached_sessions"], found["cached_limit"]) == (8000, "host_cache_gib")


@pytest.mark.parametrize(("size", "cache"), [("80GiB", "auto"), ("9GiB", "fp8")])
def test_an_fp8_cache_is_written_only_if_no_exact_one_will_do_and_then_says_so(plan, tmp_path, size, cache):
    values = GQA | {"max_position_embeddings": 2**20}
    result = plan(values, f"--gpu-memory {size} --gpus 1 --context 700K --write a.yaml --json")
    written = (tmp_path / "a.yaml").read_text()
    assert record(result)["kv_cache_dtype"] == cache and f"    kv_cache_dtype: {cache}\n" in written
    assert ("changes results" in result.stderr) == ("changes results" in written) == (cache == "fp8")


def test_the_advice_for_a_session_that_is_too_long_holds_one(plan):
    values, options = GQA | {"max_position_embeddings": 2**20}, "--gpu-memory 9GiB --gpus 1 --kv-cache-dtype auto"
    result = plan(values, f"{options} --context 420K")
    fraction = re.search(r"--gpu-memory-fraction [\d.]*\d", result.stderr)[0]
    assert record(plan(values, f"{options} --context 420K {fraction} --json"))["running_sessions"] == 1


def test_a_gb200s_host_has_four_gpus():
    assert [node.gpus for node in gpus.described_host(gpus.Description("GB200")).nodes] == [4]
    assert [node.gpus for node in gpus.described_host(gpus.Description("gb200", gpus=8)).nodes] == [4, 4]


@pytest.mark.full
def test_more_gpus_are_not_advised_where_a_host_cannot_hold_a_replica(plan):
    result = plan(HEAVY, "--gpu-memory 12GiB --gpus 2 --gpus-per-host 2 --kv-cache-dtype auto")
    assert result.exit_code == 1 and "4 of them on one host" in result.stderr and "in all" not in result.stderr


def test_no_replica_spans_hosts_and_flags_stay(plan):
    found = record(plan(GQA, "--gpu H100 --gpus 4 --gpus-per-host 2 --mode colocated --kv-cache-dtype auto --json"))
    assert shapes(found) == {("colocated", 1, 4), ("colocated", 2, 2)}
    assert {layout["kv_cache_dtype"] for layout in found["layouts"]} == {"auto"}


def test_a_gpu_without_fp8_gets_no_fp8_cache(plan):
    found = record(plan(GQA, "--gpu A100 --gpus 1 --json"))
    assert [layout["kv_cache_dtype"] for layout in found["layouts"]] == ["auto"]


@pytest.mark.parametrize(("gpu", "ranks"), [("H100", 2), ("L40S", 1)])
def test_a_latent_cache_is_divided_as_far_as_nvlink_goes(plan, gpu, ranks):
    found = record(plan(LATENT, f"--gpu {gpu} --gpus 2 --tensor-parallel-size 2 --kv-cache-dtype auto --json"))
    assert found["context_parallel_size"] == ranks


def test_only_a_host_cache_of_a_known_size_is_counted(plan):
    options = "--gpu H100 --gpus 1 --context 100k --kv-cache-dtype auto --json"
    unknown, large, given = (
        record(plan(GQA, f"{options} {more}")) for more in ("", "--host-memory 1TiB", "--host-cache-gib 200")
    )
    assert not unknown["counts_host_cache"] and unknown["cached_sessions"] == unknown["running_sessions"]
    session_bytes = 100_032 * 8192
    assert large["counts_host_cache"] and large["cached_sessions"] == int(1024 * GIB * 0.9 * 0.6) // session_bytes
    assert given["cached_sessions"] == 200 * GIB // session_bytes


def test_a_layout_whose_host_caches_would_not_fit_is_left_out(plan):
    found = record(plan(GQA, "--gpu H100 --gpus 2 --host-memory 256GiB --host-cache-gib 200 --json"))
    assert shapes(found) == {("colocated", 2, 1)}


@pytest.mark.parametrize("more", ["", "--mode disaggregated --max-queue-seconds 9 --port 9000 --name team"])
def test_the_written_file_has_the_plan_that_was_shown(plan, tmp_path, more):
    options = "--gpu H100 --gpus 3 --context 100k --host-memory 1TiB --json"
    shown = record(plan(GQA, f"{options} {more} --served-model-name no --write new/team.yaml"))
    assert record(invoke("plan", "new/team.yaml", *options.split())) == shown | {"layouts": []}
    config = serve_config.load(path := tmp_path / "new/team.yaml")
    (application,) = serve_config.applications(config, path)
    assert application.settings.served_model_name == "no" and application.settings.model == str(tmp_path / "model")
    assert config["http_options"] == {"host": "127.0.0.1", "port": 9000 if more else 8000}
    assert not more or application.deployments["Admission"]["user_config"] == {"max_queue_seconds": 9}


def test_a_file_is_replaced_only_when_asked_and_by_a_plan_that_fits(plan, tmp_path):
    (path := tmp_path / "team.yaml").write_text("mine")
    result = plan(GQA, "--gpu H100 --gpus 1 --write team.yaml")
    assert result.exit_code == 1 and "add --overwrite" in result.stderr and not result.stdout
    assert plan(GQA, "--gpu-memory 1GiB --gpus 1 --write team.yaml --overwrite").exit_code == 1
    with pytest.raises(CommandError, match="already exists"):  # as if it had appeared during the planning
        plan_file.save(path, "new", overwrite=False)
    assert path.read_text() == "mine"
    assert plan(GQA, "--gpu H100 --gpus 1 --write team.yaml --overwrite").exit_code == 0
    assert "applications" in yaml.safe_load(path.read_text())
    assert {entry.name for entry in tmp_path.iterdir()} == {"model", "team.yaml"}


@pytest.mark.full
def test_the_chunk_gives_way_to_a_context_that_would_not_fit_beside_it(plan, tmp_path):
    options = "--gpu-memory 9GiB --gpus 1 --kv-cache-dtype auto --json"
    roomy = record(plan(GQA | {"max_position_embeddings": 2**20}, options))["pools"]["decode"]
    context_tokens = roomy["kv_tokens"] + 64
    found = record(
        plan(GQA | {"max_position_embeddings": 2**20}, f"{options} --context {context_tokens} --write a.yaml")
    )
    assert found["running_sessions"] == 1
    assert f"max_model_len: {context_tokens}\n" in (tmp_path / "a.yaml").read_text()


@pytest.mark.full
def test_too_few_gpus_get_the_number_that_is_needed_and_no_sizes(plan):
    result = plan(HEAVY, options := "--gpu-memory 12GiB --gpus 2 --kv-cache-dtype auto")
    assert result.exit_code == 1 and "it needs 4 GPUs of 12.00 GiB in all" in result.stderr
    assert "--tensor-parallel-size" not in result.stderr and "max_total_tokens" not in result.stdout
    found = record(plan(HEAVY, f"{options} --json"), status=1)
    pool = found["pools"]["decode"]
    assert not found["fits"] and not found["layouts"] and pool["planned_bytes"] > pool["budget_bytes"]
    assert pool["kv_tokens"] is pool["max_model_len"] is pool["max_num_seqs"] is found["running_sessions"] is None


@pytest.mark.parametrize(
    ("num_gpus", "advice"),
    [
        (3, None),
        (4, "--tensor-parallel-size 4 --mode colocated"),
        (8, "--tensor-parallel-size 4"),
    ],
)
def test_advice_is_what_this_machines_gpus_can_follow(plan, monkeypatch, num_gpus, advice):
    facts = [GpuFacts(f"GPU-{index}", 12 * GIB, 700, 90) for index in range(num_gpus)]
    monkeypatch.setattr(gpus, "survey_gpus", lambda: facts)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    result = plan(HEAVY, "--tensor-parallel-size 1")
    named = re.search(r"It fits with (.*)\.\n", result.stderr)
    assert result.exit_code == 1 and (named and named[1]) == advice
    if advice:
        assert record(plan(HEAVY, f"{advice} --json"))["gpus"] == num_gpus
    else:
        assert "it needs 4 of them on one host" in result.stderr


def test_a_file_needs_the_gpus_of_all_its_replicas(plan):
    plan(GQA, "--gpu H100 --gpus 3 --mode disaggregated --write team.yaml")
    assert (
        "It needs 3 GPUs of 79.10 GiB in all, for 1 Prefill and 2 Decode"
        in invoke("plan", "team.yaml", "--gpu", "H100").stdout
    )
    for options, cause in (("--gpus 2", "needs 3 GPUs"), ("--write other.yaml", "is one already")):
        result = invoke("plan", "team.yaml", "--gpu", "H100", *options.split())
        assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--gpus 8", "Name the one to plan for"),
        ("--write a.yaml", "Name the one to plan for"),
        ("--gpu H100 --context lots", "--context should be a whole number"),
        ("--gpu H100 --context auto", "--context should be a whole number"),
        ("--gpu H100 --context 0", "--context should be a whole number"),
        ("--gpu H100 --context 900K", "the model's positions are"),
        ("--gpu H100 --context 9000 --max-model-len 8000", "max_model_len is 8,000"),
        ("--gpu H100 --host-memory 512", "--host-memory should be a host's memory with its unit"),
        ("--gpu H100 --gpus 4 --tensor-parallel-size 8", "needs 8 GPUs"),
        ("--gpu A100 --gpus 1 --kv-cache-dtype fp8", "needs a GPU with FP8"),
        ("--gpu H100 --write model", "it is not a file"),
        ("--gpu H100 --write team.json", "should end in .yaml"),
        ("--gpu H100 --overwrite", "goes with --write"),
    ],
)
def test_bad_input_is_named(plan, options, cause):
    result = plan(GQA, options)
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (GLM_46, "FP8"),
        (GLM_53, "FP8"),
        (NVFP4_52, "NVFP4"),
        (MIXED_FLASH, "NVFP4 and FP8"),
        (INT4_47_FLASH, "INT4"),
        (GLM_46 | {"quantization_config": None}, "bfloat16"),
    ],
)
def test_the_weights_format_is_the_checkpoints(tmp_path, values, name):
    assert weights_format(parse_config(values, {}, tmp_path), Settings(model="m", dtype="bfloat16")) == name
