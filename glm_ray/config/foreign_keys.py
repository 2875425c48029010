"""vLLM's and SGLang's settings, and what takes the place of each here. docs/from-vllm.md has the commonest."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal


@dataclass(frozen=True)
class Advice:
    settings: dict[str, Any] = field(default_factory=dict)  # ours, in its place
    note: str = ""

    def text(self, spell: Callable[[str, Any], str]) -> str:
        """`spell` writes a setting, as a key or as a flag."""
        use = " ".join(spell(key, value) for key, value in self.settings.items())
        if use and self.note:
            return f"use {use} ({self.note})"
        return f"use {use}" if use else self.note


@dataclass(frozen=True)
class Rule:
    advise: Callable[[Any], Advice]  # from its value. Only a value that becomes one of ours is ever repeated.
    values: Literal["none", "one", "many"] = "one"  # that follow its flag


def _renamed(key: str, note: str = "") -> Rule:
    return Rule(lambda value: Advice({key: value}, note))


def _switch(key: str, *, is_opposite: bool = False) -> Rule:
    return Rule(lambda value: Advice({key: (str(value).lower() != "false") != is_opposite}), "none")


def _noted(note: str, *, switches: str = "", keys: str = "", lists: str = "") -> dict[str, Rule]:
    """The same advice for several names, by how many values their flags take."""

    def advise(_: Any) -> Advice:
        return Advice(note=note)

    return (
        dict.fromkeys(switches.split(), Rule(advise, "none"))
        | dict.fromkeys(keys.split(), Rule(advise, "one"))
        | dict.fromkeys(lists.split(), Rule(advise, "many"))
    )


def _only_one(otherwise: str) -> Rule:
    return Rule(lambda size: Advice(note="not needed" if str(size) == "1" else otherwise))


def _chunk_size(tokens: Any) -> Advice:
    if str(tokens) == "-1":
        return Advice(note="not supported: prompts are always cut into chunks, of at most max_prefill_tokens")
    return Advice({"max_prefill_tokens": tokens})


def _speculative_method(method: Any) -> Advice:
    name = str(method).lower()
    if name.endswith("mtp") or name in ("eagle", "nextn"):  # SGLang runs GLM's MTP layer under the last two
        return Advice({"speculative_method": "mtp"})
    if name.startswith("ngram") or name == "suffix":
        return Advice({"speculative_method": "ngram"})
    return Advice(note=_NO_DRAFT_MODEL)


def _speculative_tokens(count: Any) -> Advice:
    if str(count).isdecimal() and int(count) > _MAX_DRAFTS:
        return Advice({"speculative_tokens": _MAX_DRAFTS}, "the most")
    return Advice({"speculative_tokens": count})


def _speculative_config(config: Any) -> Advice:
    if isinstance(config, str):
        with suppress(ValueError):
            config = json.loads(config)
    if not isinstance(config, dict):
        return Advice(note="use speculative_method and speculative_tokens")
    method = _speculative_method(config.get("method", "mtp"))
    has_draft_model = config.get("model") and not str(config.get("method")).endswith("mtp")
    if has_draft_model or not method.settings:
        return Advice(note=_NO_DRAFT_MODEL)
    if "num_speculative_tokens" not in config:
        return method
    count = _speculative_tokens(config["num_speculative_tokens"])
    return Advice(method.settings | count.settings, count.note)


def _generation_config(source: Any) -> Advice:
    if source in ("auto", "model"):
        return Advice(note="not needed: the checkpoint's generation_config.json is read")
    return Advice(note="give the defaults that you want in override_generation_config")


_MAX_DRAFTS = 7
_AUTO_PAGES = Advice({"page_size": "auto"}, "a page has 8 to 128 tokens")
_NO_DRAFT_MODEL = "not supported: drafts come from the checkpoint's MTP layer or by lookup; see speculative_method"
_REPLICAS = "for more replicas, set num_replicas of Decode under `deployments` in a Serve config"
_DATA_PARALLEL = f"ranks that share the experts are one replica, of tensor_parallel_size GPUs; {_REPLICAS}"
_ONE_HOST = "not supported: a replica is at most 8 GPUs of one host"

RULES: dict[str, Rule] = {
    "model_path": _renamed("model"),
    **dict.fromkeys(("tp", "tp_size"), _renamed("tensor_parallel_size")),
    **dict.fromkeys(("dcp", "dcp_size", "decode_context_parallel_size"), _renamed("context_parallel_size")),
    "context_length": _renamed("max_model_len"),
    **dict.fromkeys(("max_num_batched_tokens", "max_num_scheduled_tokens", "chunked_prefill_size"), Rule(_chunk_size)),
    "max_running_requests": _renamed("max_num_seqs"),
    "max_num_queued_reqs": _renamed("max_queued_requests"),
    "gpu_memory_utilization": _renamed("gpu_memory_fraction"),
    "block_size": Rule(
        lambda size: Advice({"page_size": size}) if str(size) in ("8", "16", "32", "64", "128") else _AUTO_PAGES
    ),
    "kv_offloading_size": _renamed("host_cache_gib"),
    "watchdog_timeout": _renamed("step_timeout_s"),
    "preferred_sampling_params": _renamed("override_generation_config"),
    "enable_prefix_caching": _switch("prefix_cache"),
    "disable_radix_cache": _switch("prefix_cache", is_opposite=True),
    "disable_custom_all_reduce": _switch("peer_all_reduce", is_opposite=True),
    **dict.fromkeys(("speculative_config", "sc"), Rule(_speculative_config)),
    **dict.fromkeys(("speculative_algorithm", "speculative_algo", "spec_method"), Rule(_speculative_method)),
    **dict.fromkeys(("num_speculative_tokens", "speculative_num_steps", "spec_tokens"), Rule(_speculative_tokens)),
    **dict.fromkeys(("generation_config", "sampling_defaults"), Rule(_generation_config)),
    **dict.fromkeys(("dp", "dp_size", "data_parallel_size"), _only_one(_DATA_PARALLEL)),
    **dict.fromkeys(("pp", "pp_size", "pipeline_parallel_size"), _only_one(_ONE_HOST)),
    "nnodes": _only_one(f"{_ONE_HOST}; {_REPLICAS}"),
    **_noted(
        "not needed: gpu_memory_fraction bounds all of a GPU's memory, scratch too, so keep its default",
        keys="mem_fraction_static",
    ),
    **_noted(
        "not needed: reasoning and tool calls are always parsed",
        switches="enable_auto_tool_choice enable_reasoning",
        keys="tool_call_parser reasoning_parser",
    ),
    **_noted("not needed: no code of a checkpoint's is run", switches="trust_remote_code"),
    **_noted("not needed: the checkpoint declares its format", keys="quantization q"),
    **_noted("not needed: the checkpoint's tokenizer.json is used", keys="tokenizer tokenizer_path tokenizer_mode"),
    **_noted("not needed: templates get every message as a string", keys="chat_template_content_format"),
    **_noted(
        "not needed: it is always on",
        switches="enable_chunked_prefill async_scheduling enable_prompt_tokens_details enable_cache_report "
        "enable_metrics enable_request_id_headers enable_mixed_chunk enable_priority_scheduling",
    ),
    **_noted(
        "not needed: every shard holds a slice of every expert",
        switches="enable_expert_parallel ep enable_ep_moe enable_eplb",
        keys="ep_size expert_parallel_size all2all_backend moe_a2a_backend moe_dense_tp_size",
    ),
    **_noted(
        "not needed: context_parallel_size divides a latent cache, by default as far as it must",
        switches="enable_dp_attention enable_dp_lm_head",
    ),
    **_noted(
        "not needed: kernels and CUDA graphs are chosen for the GPU",
        switches="enforce_eager disable_cuda_graph enable_torch_compile disable_shared_experts_fusion "
        "enable_flashinfer_autotune enable_flashinfer_allreduce_fusion disable_overlap_schedule O0 O1 O2 O3",
        keys="compilation_config cc O optimization_level attention_backend attention_config moe_backend "
        "moe_runner_backend nsa_prefill_backend nsa_decode_backend sampling_backend cuda_graph_max_bs "
        "max_cudagraph_capture_size max_seq_len_to_capture kernel_config performance_mode",
        lists="cuda_graph_bs cudagraph_capture_sizes",
    ),
    **_noted(
        "not needed: llguidance enforces structured output",
        keys="guided_decoding_backend structured_outputs_config grammar_backend",
    ),
    **_noted(
        "not needed: API keys get fair shares, and a request's priority counts",
        keys="scheduling_policy schedule_policy schedule_conservativeness long_prefill_token_threshold",
    ),
    **_noted(
        "not needed: drafts are one chain, of up to speculative_tokens",
        keys="speculative_eagle_topk speculative_num_draft_tokens",
    ),
    **_noted(_NO_DRAFT_MODEL, keys="speculative_model spec_model speculative_draft_model_path"),
    **_noted(
        "not needed: Ray places the shards",
        keys="distributed_executor_backend node_rank dist_init_addr master_addr master_port",
    ),
    **_noted(
        "not needed: the default mode, disaggregated, runs both pools and moves KV between them",
        keys="kv_transfer_config disaggregation_mode disaggregation_transfer_backend",
    ),
    **_noted(
        "not needed: the host cache is on by default, and host_cache_gib sizes it",
        switches="enable_hierarchical_cache",
        keys="swap_space kv_offloading_backend hicache_ratio hicache_size",
    ),
    **_noted("set max_total_tokens, which is in tokens", keys="kv_cache_memory_bytes num_gpu_blocks_override"),
    **_noted("not needed: weights are read in parallel", keys="model_loader_extra_config safetensors_load_strategy"),
    **_noted(
        "not needed: only text is served",
        keys="limit_mm_per_prompt allowed_local_media_path mm_encoder_tp_mode mm_processor_cache_type "
        "mm_processor_cache_gb media_io_kwargs",
    ),
    **_noted(
        "not needed: no prompt is logged, and glm-ray serve --verbose shows the full log",
        switches="disable_log_requests enable_log_requests log_requests disable_log_stats disable_uvicorn_access_log",
        keys="uvicorn_log_level log_level max_log_len",
    ),
    **_noted("not needed: each request takes its own seed", keys="seed random_seed"),
    **_noted("not needed: a request may ask for up to 20", keys="max_logprobs"),
    **_noted(
        "not needed: allowed_origins is all that CORS takes",
        switches="allow_credentials",
        keys="allowed_methods allowed_headers",
    ),
    **_noted("set GLM_RAY_API_KEY in the environment, or name an api_key_file", lists="api_key"),
    **_noted("set HF_TOKEN in the environment", keys="hf_token"),
    **_noted("set HF_HUB_CACHE in the environment", keys="download_dir"),
    **_noted("set OTEL_EXPORTER_OTLP_ENDPOINT in the environment", keys="otlp_traces_endpoint"),
    **_noted("set it under `http_options` in a Serve config", keys="ssl_keyfile ssl_certfile ssl_ca_certs root_path"),
    **_noted("write its keys under `args` in a Serve config, and give that file in place of the model", keys="config"),
    **_noted(
        "not supported: edit config.json in a folder of the checkpoint's files",
        keys="hf_overrides json_model_override_args rope_scaling",
    ),
    **_noted("not supported: the weights must fit on the GPUs", keys="cpu_offload_gb"),
    **_noted(
        "not supported: merge the adapter into the checkpoint",
        switches="enable_lora",
        keys="max_loras max_lora_rank",
        lists="lora_modules lora_paths",
    ),
}

_FOREIGN_VALUES: dict[tuple[str, str], Advice] = {  # of keys that have the same name here
    ("max_model_len", "-1"): Advice({"max_model_len": "auto"}),
    ("page_size", "1"): _AUTO_PAGES,
    ("load_format", "auto"): Advice({"load_format": "safetensors"}),
    ("dtype", "bf16"): Advice({"dtype": "bfloat16"}),
    **{("dtype", name): Advice({"dtype": "bfloat16"}, "there is no float16") for name in ("half", "float16")},
    **{("kv_cache_dtype", name): Advice({"kv_cache_dtype": "auto"}) for name in ("bf16", "bfloat16")},
    **{
        ("kv_cache_dtype", name): Advice({"kv_cache_dtype": "fp8"}, "which is E4M3")
        for name in ("fp8_e5m2", "fp8_ds_mla")
    },
}


def respelt(key: str, ours: Collection[str]) -> str:
    """Mends a slip in a key of theirs, which would otherwise be pointed at whichever of ours looks most like it."""
    nearest = get_close_matches(key, [*ours, *RULES], 1, cutoff=0.9)
    return nearest[0] if nearest and nearest[0] in RULES else key


def advice_for(key: str, value: Any) -> Advice | None:
    """None unless the key, or this value of it, is theirs and not ours."""
    if rule := RULES.get(key):
        return rule.advise(value)
    return _FOREIGN_VALUES.get((key, str(value)))
