"""Command lines and keys of vLLM's and SGLang's."""

import re
import shlex

import pytest

from glm_ray import LLM
from glm_ray.cli.serve import command
from glm_ray.config import serve_config
from glm_ray.config.foreign_keys import RULES
from glm_ray.config.settings import AdmissionSettings, Settings
from glm_ray.errors import DeploymentError
from tests.support.commands import invoke
from tests.support.server import ROOT

PAGE = (ROOT / "docs/from-vllm.md").read_text()


@pytest.fixture
def settings_of(monkeypatch):
    def run(line):
        sources = []
        monkeypatch.setattr(command, "serve", lambda source, _: sources.append(source) or 0)
        result = invoke("serve", *shlex.split(line))
        assert result.exit_code == 0, result.stderr
        return sources[0].applications[0].settings

    return run


def answer_to(line, name="serve"):
    result = invoke(name, *shlex.split(line))
    assert result.exit_code == 2
    return result.stderr


@pytest.mark.parametrize(
    ("line", "args"),
    [
        (
            "org/m --tensor-parallel-size 4 --speculative-config.method mtp --tool-call-parser glm47 "
            "--speculative-config.num_speculative_tokens 1 --enable-auto-tool-choice --served-model-name a 'b c'",
            {"speculative_method": "mtp", "speculative_tokens": 1, "served_model_name": ["a", "b c"]},
        ),
        (
            "--trust-remote-code org/m -tp=4 --max_num_batched_tokens 8K --gpu-memory-utilization 0.9 -O3 "
            "--no-enable-prefix-caching --max-model-len -1 --kv-cache-dtype fp8_ds_mla -cc.cudagraph_mode=FULL",
            {"max_prefill_tokens": 8192, "gpu_memory_fraction": 0.9, "prefix_cache": False, "kv_cache_dtype": "fp8"},
        ),
        (
            """--model org/m -tp 4 --speculative-config '{"method": "ngram", "num_speculative_tokens": 16}' -dp 1""",
            {"speculative_method": "ngram", "speculative_tokens": 7},
        ),
        (
            "--model-path org/m --tp-size 4 --speculative-algorithm EAGLE --speculative-num-steps 2 --page-size 1 "
            "--speculative-eagle-topk 1 --mem-fraction-static 0.7 --cuda-graph-bs 1 2 4 --context-length 128k",
            {"speculative_method": "mtp", "speculative_tokens": 2, "max_model_len": 128_000},
        ),
        (
            "--model-path org/m --tp 4 --ep 4 --mem-frac 0.8 --speculative-algo NEXTN --context-len 1M "
            "--max-total-tokens 2Mi --chunked-prefill-size 8192 --max-prefill-tokens 32768",
            {"speculative_tokens": 3, "max_model_len": 10**6, "max_total_tokens": 2**21, "max_prefill_tokens": 8192},
        ),
    ],
)
def test_one_answer_gives_a_line_that_means_the_same(settings_of, line, args):
    ours = answer_to(line).splitlines()[-1].removeprefix("  glm-ray serve ")
    assert settings_of(ours) == Settings(model="org/m", tensor_parallel_size=4, mode="colocated", **args)
    assert answer_to(line, "plan").endswith(f"glm-ray plan {ours}\n")


def test_sglangs_flags_that_mean_something_else_here_say_so():
    answer = answer_to("m --tp 16 --enable-priority-scheduling --max-prefill-tokens 9 --chunked-prefill-size 64")
    assert "the lowest value goes first" in answer and "stages span hosts" in answer
    assert answer.endswith("-size 8 --pipeline-parallel-size 2 --max-prefill-tokens 64 --mode colocated\n")


@pytest.mark.parametrize(
    "line",
    [
        "org/m -tp 8 -pp 2 --distributed-executor-backend ray",
        "org/m --tensor-parallel-size 8 --pipeline-parallel-size 2 --nnodes 2 --node-rank 1 --headless",
        "org/m --tensor-parallel-size 16 --nnodes 2",
        "--model-path org/m --tp 8 --pp-size 2 --nnodes 2 --dist-init-addr head:5000 --pp-async-batch-depth 1",
    ],
)
def test_a_line_for_two_hosts_becomes_two_stages(settings_of, line):
    *advice, ours = answer_to(line).splitlines()
    expected = Settings(model="org/m", tensor_parallel_size=8, pipeline_parallel_size=2, mode="colocated")
    assert settings_of(ours.removeprefix("  glm-ray serve ")) == expected
    assert not re.search("unknown|not supported", " ".join(advice))
    assert ("--address" in " ".join(advice)) == ("--nnodes" in line)


def test_a_mode_that_is_chosen_elsewhere_stays():
    for line in (
        "deploy.yaml -tp 2",
        "m -tp 2 --mode disaggregated",
        "m -tp 2 --kv-transfer-config {}",
        "m -pp 2 --prefill.max-num-seqs 4",
    ):
        assert "colocated" not in answer_to(line)


def test_unknown_flags_are_named_too_and_no_secret_is_repeated():
    answer = answer_to("m --api-key hush1 hush2 --hf-token=hush3 --admin-api-key hush4 --max-num-seq 4 -dp 2")
    assert "hush" not in answer and answer.endswith("glm-ray serve m\n")
    for advice in ("GLM_RAY_API_KEY", "HF_TOKEN", "--admin-api-key: unknown,", "is --max-num-seqs", "-dp: ranks"):
        assert advice in answer
    with pytest.raises(DeploymentError, match="GLM_RAY_API_KEY") as caught:
        Settings.parse({"model": "m", "api_key": "hush"})
    assert "hush" not in str(caught.value)


def test_a_slip_in_a_key_of_theirs_gets_that_keys_answer():
    assert answer_to("m --max-num-batch-tokens 64").endswith("m --max-prefill-tokens 64\n")
    assert answer_to("m --no-enable-prefix-cachng").endswith("m --no-prefix-cache\n")
    with pytest.raises(DeploymentError, match="use `max_prefill_tokens: 64`"):
        Settings.parse({"model": "m", "max_num_batch_tokens": 64})
    with pytest.raises(DeploymentError, match="the nearest is speculative_tokens"):
        Settings.parse({"model": "m", "speculative_token": 2})


def test_the_flags_for_images_keep_their_names(settings_of):
    settings = settings_of("org/m --allowed-media-domains a.example b.example:81 --language-model-only")
    assert (settings.allowed_media_domains, settings.language_model_only) == (["a.example", "b.example:81"], True)


def test_lists_and_mappings_are_read_as_vllm_writes_them(settings_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = settings_of(
        """org/m --served-model-name glm 4.50 --allowed-origins '["*"]' --chat-template t.jinja """
        "--default-chat-template-kwargs.enable_thinking false --override-generation-config "
        """'{"temperature":0.5,"max_new_tokens":"1K"}' --kv-cache-dtype fp8_e4m3"""
    )
    assert (settings.served_names, settings.allowed_origins) == (["glm", "4.50"], ["*"])
    assert (settings.chat_template, settings.kv_cache_dtype) == (str(tmp_path / "t.jinja"), "fp8")
    assert settings.default_chat_template_kwargs == {"enable_thinking": False}
    assert settings.override_generation_config.max_new_tokens == 1024
    assert Settings.parse(settings.model_dump()) == settings
    assert settings_of("--port 80 --served-model-name glm org/m") == Settings(model="org/m", served_model_name="glm")


def test_counts_take_vllms_suffixes():
    counts = {"128k": 128_000, "128K": 131_072, "25.6k": 25_600, "1M": 2**20, "1m": 10**6, "1.5K": 1536, "2Ki": 2048}
    assert {text: Settings.parse({"model": "m", "max_model_len": text}).max_model_len for text in counts} == counts
    for text in ("0k", "k", "1.5", "1.0001k", "128kb", "1ki", "-1k"):
        with pytest.raises(DeploymentError, match="max_model_len: should be a whole number"):
            Settings.parse({"model": "m", "max_model_len": text})


def test_all_of_an_llms_keys_are_answered_at_once():
    with pytest.raises(DeploymentError) as caught:
        LLM("m", max_num_batched_tokens=8192, trust_remote_code=True, enable_prefix_caching=False, max_num_seqs=0)
    assert str(caught.value).splitlines()[1:] == [
        "  max_num_batched_tokens: use `max_prefill_tokens: 8192`.",
        "  trust_remote_code: not needed: no code of a checkpoint's is run.",
        "  enable_prefix_caching: use `prefix_cache: false`.",
        "  max_num_seqs: should be a whole number above zero, or auto, not 0.",
    ]
    with pytest.raises(DeploymentError, match="LLM has none"):
        LLM("m", max_queue_seconds=5)


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("args: {model: m, max_queue_seconds: 5}", "max_queue_seconds: belongs under `user_config` of the Admission"),
        ("args: {model: m, port: 80}", "port: belongs under `http_options`"),
        ("args: {model: m, num_replicas: 2}", "num_replicas: belongs in an entry of the application's `deployments`"),
        ("args: {model: m, max-num-queued-reqs: 2}", "use `max_queued_requests: 2` under `user_config`"),
        ("args: {model: m}, max_model_len: 5", "max_model_len: belongs under the application's `args`"),
        ("args: {model: m}, deployments: [{name: Decode, tp: 2}]", "`tensor_parallel_size: 2` under the application's"),
        ("args: {model: m}, deployments: [{name: Admission, user_config: {mode: a}}]", "mode: belongs under the app"),
    ],
)
def test_a_key_in_the_wrong_section_is_told_the_right_one(tmp_path, entry, advice):
    (path := tmp_path / "a.yaml").write_text(f"applications: [{{import_path: 'glm_ray.app:build', {entry}}}]")
    with pytest.raises(DeploymentError, match=advice):
        serve_config.applications(serve_config.load(path), path)


def test_a_config_file_of_vllms_is_answered(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text("max-model-len: 8k\nblock-size: 32\n")
    with pytest.raises(DeploymentError, match=r"`args`, as max_model_len\.\n.*use `page_size: 32` under"):
        serve_config.load(path)


def test_the_rules_lead_only_to_our_keys_and_hide_none():
    ours = (Settings.model_fields | AdmissionSettings.model_fields).keys()
    assert not ours & RULES.keys()
    assert ours >= {key for rule in RULES.values() for key in rule.advise("16").settings}


def test_the_page_shows_what_the_command_says():
    line, answer = re.search(r"\$ glm-ray serve (.*?)\n(.*?)```", PAGE, re.DOTALL).groups()
    assert answer_to(line) == answer
    theirs = "".join(re.findall(r"^\|([^|\n]*\|[^|\n]*)\|[^|\n]*\|$", PAGE, re.MULTILINE))
    flags = re.findall(r"`(-[\w-]+)`", theirs)
    assert len(flags) > 30 and all("With those changes" in answer_to(f"m {flag} 2") for flag in flags)
