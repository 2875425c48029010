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
from glm_ray.memory.sizing import GIB, RESHARD_BYTES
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


SMALL_HOSTS = "--gpu-memory 12GiB --gpus-per-host 2"


def test_a_model_that_no_host_holds_gets_the_fewest_stages_and_the_file_has_them(plan):
    options = f"{SMALL_HOSTS} --gpus 8 --context 32K --host-memory 64GiB --json"
    shown = record(plan(HEAVY, f"{options} --kv-cache-dtype auto --host-cache-gib 50 --write a.yaml"))
    assert shapes(shown) == {("colocated", 2, 2), ("disaggregated", 2, 1, 1)}
    assert {layout["pipeline_parallel_size"] for layout in shown["layouts"]} == {2}
    pool = shown["pools"]["decode"]
    assert (shown["gpus"], shown["hosts"], pool["layers_by_stage"]) == (8, 4, [1, 1])
    assert pool["weights_bytes"] == pytest.approx(23.5 * GIB / 4, rel=0.01)
    assert (pool["host_cache_bytes"], pool["host_tokens"]) == (50 * GIB, 50 * GIB // 8192)
    assert record(invoke("plan", "a.yaml", *options.split())) == shown | {"layouts": []}
    text = invoke("plan", "a.yaml", *SMALL_HOSTS.split()).stdout
    assert re.search(r"Layers in decode\s+\S+\s+0( +0 to 0){2}\s+1( +1 to 1){2}\s", text)
    assert "8 GPUs of 12.00 GiB in all, on 4 hosts, for 1 Prefill and 1 Decode replicas of 2 stages x TP2." in text


@pytest.mark.full
def test_stages_are_advised_only_if_there_are_hosts_for_them(plan):
    flags = f"{SMALL_HOSTS} --tensor-parallel-size 2 --mode colocated --kv-cache-dtype auto"
    assert plan(HEAVY, flags).stderr.endswith("It fits with --pipeline-parallel-size 2.\n")
    refused = plan(HEAVY, f"{flags} --gpus 3").stderr
    assert "--pipeline" not in refused and "it needs 4 GPUs of 12.00 GiB in all, on 2 hosts" in refused


def test_no_more_stages_are_tried_than_the_layers_make(plan):
    result = plan(HEAVY, "--gpu-memory 4GiB --gpus-per-host 2 --gpus 16 --kv-cache-dtype auto")
    assert result.exit_code == 1 and result.stderr.startswith("No layout on 16 GPUs")


def test_stages_that_are_asked_for_get_a_host_each(plan):
    flags = "--tensor-parallel-size 2 --pipeline-parallel-size 2 --kv-cache-dtype auto --context 8K --json"
    assert record(plan(HEAVY, f"{SMALL_HOSTS} {flags}"))["hosts"] == 2


UNLIKE = "--tensor-parallel-size 1 --prefill.accelerator-type H100 --decode.accelerator-type GB200"


def test_each_pool_has_the_plan_of_its_own_settings_on_its_own_gpus(plan):
    def pool_of(role, flags):
        return record(plan(GQA, f"{flags} --json"))["pools"][role]

    options = "--context 100k --host-memory 1TiB --json"
    flags = f"{UNLIKE} --decode.tensor-parallel-size 2 --prefill.max-prefill-tokens 4K"
    shown = record(plan(GQA, f"{flags} {options} --write a.yaml"))
    prefill = pool_of("prefill", "--gpu H100 --tensor-parallel-size 1 --max-prefill-tokens 4K")
    decode = pool_of("decode", "--gpu GB200 --tensor-parallel-size 2")
    keys = ("weights_bytes", "memory_bytes", "max_prefill_tokens", "tensor_parallel_size", "gpus")
    for own, alone in zip(shown["pools"].values(), (prefill, decode), strict=True):
        assert [own[key] for key in keys] == [alone[key] for key in keys]
    assert shown["pools"]["prefill"]["kv_tokens"] == prefill["kv_tokens"]
    assert shown["pools"]["decode"]["kv_tokens"] == decode["kv_tokens"] - RESHARD_BYTES // 4096
    assert (shown["gpus"], shown["hosts"]) == (3, 2)
    assert record(invoke("plan", "a.yaml", *options.split())) == shown
    assert "decode: TP2, on GB200 GPUs of" in invoke("plan", "a.yaml").stdout
    assert "It needs 3 GPUs in all, and --gpus is 2" in invoke("plan", "a.yaml", "--gpus", 2).stderr


def test_advice_names_the_key_of_each_pool_that_is_short(plan):
    lines = plan(GQA, f"{UNLIKE} --max-total-tokens 30m").stderr.splitlines()
    advice = [re.search(r"It fits with (--\w+\.max-total-tokens \d+)", line)[1] for line in lines]
    assert [flag.partition(".")[0] for flag in advice] == ["--prefill", "--decode"]
    assert plan(GQA, f"{UNLIKE} --max-total-tokens 30m {' '.join(advice)}").exit_code == 0
    alone = plan(GQA, "--gpu H100 --tensor-parallel-size 1 --mode colocated --decode.max-total-tokens 10m").stderr
    assert "with --decode.max-total-tokens" in alone and "with --tensor-parallel-size 2" in alone


def test_unlike_pools_on_one_host_share_its_memory(plan):
    options = (
        "--gpu H100 --tensor-parallel-size 1 --host-memory 256GiB --host-cache-gib 100 --prefill.host-cache-gib 200"
    )
    assert "beside the other pool's 100" in plan(GQA, options).stderr
    assert plan(GQA, f"{options} --gpus-per-host 1").exit_code == 0


@pytest.mark.parametrize(
    ("given", "accelerator_type", "planned"),
    [
        ("H200", "H100", "H100"),
        ("H100-NVL", "H100", "H100-NVL"),
        ("H200", "H20", "H20"),
        ("H200", "L4", "H200"),
        (None, "A100-40G", "A100-40GB"),
        (None, "GeForce-RTX-4090", "RTX-4090"),
    ],
)
def test_an_accelerator_type_that_is_known_chooses_the_gpu(given, accelerator_type, planned):
    assert gpus.pool_host(gpus.Description(given), accelerator_type).gpu_name == planned


def test_no_replica_spans_hosts_if_one_will_do_and_flags_stay(plan):
    found = record(plan(GQA, "--gpu H100 --gpus 4 --gpus-per-host 2 --mode colocated --kv-cache-dtype auto --json"))
    assert shapes(found) == {("colocated", 1, 4), ("colocated", 2, 2)}
    assert {(layout["kv_cache_dtype"], layout["pipeline_parallel_size"]) for layout in found["layouts"]} == {
        ("auto", 1)
    }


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
        ("--accelerator-type L4", "accelerator_type is L4, and plan knows only H100"),
        ("--prefill.accelerator-type H100", "Name the one to plan for"),
        ("--gpu H100 --decode.max-total-tokens 8000 --context 9000", "decode.max_total_tokens is 8,000"),
        ("--gpu H100 --pipeline-parallel-size 3", "make at most 2 stages"),
        ("--gpu H100 --gpus 8 --tensor-parallel-size 8 --pipeline-parallel-size 2", "needs 16 GPUs"),
        (
            "--decode.accelerator-type GB200 --gpu H100 --tensor-parallel-size 8",
            "needs 8 GPUs of accelerator_type GB200",
        ),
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
