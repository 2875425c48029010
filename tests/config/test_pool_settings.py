"""`prefill`, `decode`, `pipeline_parallel_size` and `accelerator_type`, as people type them."""

import shlex

import pytest
import yaml

from glm_ray.cli.serve import command
from glm_ray.config import serve_config
from glm_ray.config.settings import POOL_KEYS, Settings
from glm_ray.errors import DeploymentError
from tests.support.commands import invoke
from tests.support.server import ROOT


def parse(text):
    return Settings.parse(yaml.safe_load(f"model: m\n{text}"))


@pytest.mark.parametrize("text", ["prefill:\ndecode:", "prefill: {}\ndecode: null", "mode: colocated\nprefill:"])
def test_an_empty_section_is_none(text):
    settings = parse(text)
    assert not settings.has_unlike_pools and settings.for_pool("decode") == settings


def test_a_pools_values_are_read_as_those_of_args_and_leave_the_other_pool_alone():
    settings = parse(
        "max_num_seqs: 64\nhost_cache_gib: 8\naccelerator_type: H200\n"
        "prefill: {max_total_tokens: 128k, max_num_seqs: auto, pipeline_parallel_size: '2', accelerator_type: h100}\n"
        "decode: {host_cache_gib: null, accelerator_type: auto}"
    )
    keys = ("max_total_tokens", "max_num_seqs", "pipeline_parallel_size", "host_cache_gib", "accelerator_type")
    prefill, decode = ([getattr(settings.for_pool(role), key) for key in keys] for role in settings.roles)
    assert (prefill, decode) == ([128_000, None, 2, 8, "H100"], [None, 64, 1, None, None])
    assert Settings.parse(settings.model_dump()) == settings


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("prefill: 8", "prefill: should hold keys, such as {tensor_parallel_size: 8}, not 8"),
        ("decode: [max_num_seqs: 8]", "decode: should hold keys"),
        ("prefill: {tensor_paralel_size: 8}", "paralel_size: unknown key (the nearest is tensor_parallel_size)"),
        ("prefill: {max-num-seqs: 8}", "prefill.max-num-seqs: unknown key (the nearest is max_num_seqs)"),
        ("prefill: {tp: 8}", "prefill.tp: use `prefill.tensor_parallel_size: 8`."),
        ("decode: {gpu_memory_utilization: 0.9}", "use `decode.gpu_memory_fraction: 0.9`."),
        ("decode: {tensor_parallel_size: 16}", "`decode.tensor_parallel_size: 8` `decode.pipeline_parallel_size: 2`"),
        ("decode: {block_size: 32}", "use `page_size: 32` under the application's `args`."),
        ("decode: {kv_cache_dtype: fp8}", "decode.kv_cache_dtype: both pools share it"),
        ("decode: {num_replicas: 2}", "decode.num_replicas: belongs in an entry of the application's `deployments`"),
        ("decode: {max_num_seqs: 0}", "decode.max_num_seqs: should be a whole number above zero"),
        ("decode: {pipeline_parallel_size: true}", "decode.pipeline_parallel_size: should be a whole number, not true"),
        ("decode.max_num_seqs: 4", "write it as a section, decode: {max_num_seqs: ...}"),
        ("prefill_tensor_parallel_size: 4", "write it as a section, prefill: {tensor_parallel_size: ...}"),
        ("mode: colocated\nprefill: {max_num_seqs: 4}", "a colocated deployment has only `decode`"),
        (
            "context_parallel_size: 4\ndecode: {tensor_parallel_size: 2}",
            "decode.context_parallel_size: should be a divisor of tensor_parallel_size (2), or auto. It inherits 4",
        ),
        ("prefix_cache: false\nprefill: {host_cache_gib: 4}", "prefill.host_cache_gib: keeps prefixes"),
        ("accelerator_type: NVIDIA H100", "should be Ray's name for one kind of GPU, such as H100"),
        ("prefill: {accelerator_type: NVIDIA-H100-80GB-HBM3}", "prefill.accelerator_type: should be Ray's name"),
        ("pipeline_parallel_size: 0", "pipeline_parallel_size: Input should be greater than or equal to 1"),
    ],
)
def test_a_mistake_is_named_with_what_to_write(text, advice):
    with pytest.raises(DeploymentError) as caught:
        parse(text)
    assert advice in str(caught.value) and len(str(caught.value).splitlines()) == 1


def test_a_pools_key_beside_its_num_replicas_is_sent_to_its_section(tmp_path):
    text = (ROOT / "deploy.yaml").read_text().replace("name: Prefill,", "name: Prefill, accelerator_type: H100,")
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(DeploymentError, match=r"accelerator_type: belongs under the application's `args\.prefill`"):
        serve_config.check(serve_config.load(path))


@pytest.mark.parametrize(
    ("flags", "prefill", "decode"),
    [
        ("--prefill.max-num-seqs 8 --prefill.max_total_tokens=1K", {"max_num_seqs": 8, "max_total_tokens": 1024}, {}),
        (
            "--prefill '{max_num_seqs: 8}' --decode.accelerator-type H200",
            {"max_num_seqs": 8},
            {"accelerator_type": "H200"},
        ),
        ("--prefill null", None, {}),
        ("--mode colocated --decode.max-num-seqs 8", None, {"max_num_seqs": 8}),
    ],
)
def test_a_flag_changes_one_key_of_a_files_pool(tmp_path, monkeypatch, flags, prefill, decode):
    text = (ROOT / "deploy.yaml").read_text().replace("device: auto", "prefill: {accelerator_type: H100}")
    (path := tmp_path / "a.yaml").write_text(text)
    sources = []
    monkeypatch.setattr(command, "serve", lambda source, _: sources.append(source) or 0)
    assert invoke("serve", path, *shlex.split(flags)).exit_code == 0
    settings = sources[0].applications[0].settings
    assert (settings.prefill, settings.decode) == (prefill | {"accelerator_type": "H100"} if prefill else {}, decode)


def test_advice_on_a_pools_flag_is_a_pools_flag():
    assert "use `--prefill.tensor-parallel-size 8`" in invoke("plan", "m", "--prefill.tp", 8).stderr


def test_the_page_lists_the_keys_of_a_pool():
    section = (ROOT / "docs/configuration.md").read_text().split("### One pool's own keys")[1].split("###")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert sorted(rows.split("`")[1::2]) == sorted(POOL_KEYS)
