"""vLLM's and SGLang's settings, and what takes the place of each here. docs/from-vllm.md has the commonest."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal

from glm_ray.integers import cdiv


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


def _renamed(key: str) -> Rule:
    return Rule(lambda value: Advice({key: value}))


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


def _ranks(count: Any) -> Advice:
    if str(count).isdecimal() and int(count) > _MAX_RANKS:
        layout = {"tensor_parallel_size": _MAX_RANKS, "pipeline_parallel_size": cdiv(int(count), _MAX_RANKS)}
        return Advice(layout, "a layer is divided within one host, and stages span hosts")
    return Advice({"tensor_parallel_size": count})


def _context_length(tokens: Any) -> Advice:
    """SGLang's `1M` is a million, and ours is 2**20."""
    return Advice({"max_model_len": tokens[:-1] + "m" if str(tokens).endswith("M") else tokens})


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


_MAX_DRAFTS, _MAX_RANKS = 7, 8
_AUTO_PAGES = Advice({"page_size": "auto"}, "a page has 8 to 128 tokens")
_NO_DRAFT_MODEL = "not supported: drafts come from the checkpoint's MTP layer or by lookup; see speculative_method"
_REPLICAS = "for more replicas, set num_replicas of Decode under `deployments` in a Serve config"
_DATA_PARALLEL = f"ranks that share the experts are one replica, of tensor_parallel_size GPUs; {_REPLICAS}"
_HOSTS = (
    "not needed: join the hosts in one Ray cluster, and start this once, with --address. A replica spans as many as it "
    "has stages (pipeline_parallel_size)"
)

RULES: dict[str, Rule] = {
    "model_path": _renamed("model"),
    **dict.fromkeys(("tp", "tp_size"), Rule(_ranks)),
    **dict.fromkeys(("dcp", "dcp_size", "decode_context_parallel_size"), _renamed("context_parallel_size")),
    "context_length": Rule(_context_length),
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
    "speculative_adaptive": _switch("adaptive_speculation"),
    **dict.fromkeys(("speculative_config", "sc"), Rule(_speculative_config)),
    **dict.fromkeys(("speculative_algorithm", "spec_method"), Rule(_speculative_method)),
    **dict.fromkeys(("num_speculative_tokens", "speculative_num_steps", "spec_tokens"), Rule(_speculative_tokens)),
    **dict.fromkeys(("generation_config", "sampling_defaults"), Rule(_generation_config)),
    **dict.fromkeys(("dp", "dp_size", "data_parallel_size"), _only_one(_DATA_PARALLEL)),
    **dict.fromkeys(("pp", "pp_size"), _renamed("pipeline_parallel_size")),
    "nnodes": _only_one(_HOSTS),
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
        "enable_metrics enable_request_id_headers enable_mixed_chunk schedule_low_priority_values_first",
    ),
    **_noted(
        "not needed: a request's priority always counts, but the lowest value goes first, and in SGLang the highest",
        switches="enable_priority_scheduling",
    ),
    **_noted(
        "not needed: every shard holds a slice of every expert",
        switches="enable_expert_parallel ep enable_ep_moe enable_eplb",
        keys="ep_size expert_parallel_size all2all_backend moe_a2a_backend moe_dense_tp_size moe_dp_size deepep_mode "
        "deepep_config ep_num_redundant_experts ep_dispatch_algorithm",
    ),
    **_noted(
        "not needed: context_parallel_size divides a latent cache, by default as far as it must",
        switches="enable_dp_attention enable_dp_lm_head enable_prefill_cp",
        keys="attn_dp_size attn_cp_size attention_context_parallel_size cp_strategy dcp_comm_backend",
    ),
    **_noted(
        "not needed: kernels and CUDA graphs are chosen for the GPU",
        switches="enforce_eager disable_cuda_graph enable_torch_compile disable_shared_experts_fusion "
        "enable_flashinfer_autotune enable_flashinfer_allreduce_fusion disable_overlap_schedule O0 O1 O2 O3 "
        "disable_flashinfer_autotune disable_prefill_cuda_graph disable_decode_cuda_graph enable_symm_mem "
        "enable_nccl_nvls enable_two_batch_overlap enable_p2p_check",
        keys="compilation_config cc O optimization_level attention_backend attention_config moe_backend "
        "moe_runner_backend nsa_prefill_backend nsa_decode_backend sampling_backend cuda_graph_max_bs "
        "max_cudagraph_capture_size max_seq_len_to_capture kernel_config performance_mode "
        "dsa_prefill_backend dsa_decode_backend dsa_topk_backend prefill_attention_backend decode_attention_backend "
        "linear_attn_backend mamba_backend cuda_graph_max_bs_decode cuda_graph_max_bs_prefill cuda_graph_config",
        lists="cuda_graph_bs cuda_graph_bs_decode cuda_graph_bs_prefill cudagraph_capture_sizes",
    ),
    **_noted(
        "not needed: llguidance enforces structured output",
        keys="guided_decoding_backend structured_outputs_config grammar_backend",
    ),
    **_noted(
        "not needed: API keys get fair shares, and a request's priority counts",
        keys="scheduling_policy schedule_policy schedule_conservativeness long_prefill_token_threshold",
    ),
    **_noted("not needed: a request goes where its prefix is cached, or the load is least", keys="load_balance_method"),
    **_noted("for more processes, set num_replicas of Ingress in a Serve config", keys="tokenizer_worker_num"),
    **_noted(
        "not needed: max_num_seqs and max_state_checkpoints size the recurrent state, by default from the memory",
        keys="max_mamba_cache_size mamba_full_memory_ratio mamba_radix_cache_strategy",
    ),
    **_noted(
        "not needed: drafts are one chain, of up to speculative_tokens",
        keys="speculative_eagle_topk speculative_num_draft_tokens",
    ),
    **_noted(
        _NO_DRAFT_MODEL,
        keys="speculative_model spec_model speculative_draft_model_path speculative_draft_model_quantization "
        "speculative_draft_attention_backend",
    ),
    **_noted(
        "not needed: Ray places the shards",
        switches="headless",
        keys="distributed_executor_backend node_rank dist_init_addr nccl_init_addr nccl_port master_addr master_port",
    ),
    **_noted(
        "not needed: stages are cut by their bytes, and each keeps a batch in flight",
        switches="enable_dynamic_chunking",
        keys="pp_max_micro_batch_size pp_async_batch_depth",
    ),
    **_noted(
        "not needed: the default mode, disaggregated, runs both pools and moves KV between them",
        keys="kv_transfer_config disaggregation_mode disaggregation_transfer_backend disaggregation_ib_device "
        "disaggregation_bootstrap_port",
    ),
    **_noted(
        "not needed: the host cache is on by default, and host_cache_gib sizes it for a whole replica",
        switches="enable_hierarchical_cache",
        keys="swap_space kv_offloading_backend hicache_ratio hicache_size hicache_write_policy hicache_io_backend "
        "hicache_mem_layout",
    ),
    **_noted(
        "not supported: prefixes are kept on the GPUs and in the host's memory only",
        switches="enable_lmcache",
        keys="hicache_storage_backend",
    ),
    **_noted("not supported: a prompt that is too long gets a 400", switches="allow_auto_truncate"),
    **_noted("set max_total_tokens, which is in tokens", keys="kv_cache_memory_bytes num_gpu_blocks_override"),
    **_noted("not needed: weights are read in parallel", keys="model_loader_extra_config safetensors_load_strategy"),
    **_noted(
        "not needed: the limits on images are fixed (docs/images.md), and language_model_only refuses them all",
        keys="limit_mm_per_prompt limit_mm_data_per_request",
    ),
    **_noted("not needed: a model that has a vision tower takes images", switches="enable_multimodal"),
    **_noted(
        "not needed: the vision tower is divided between the shards, and is in the memory plan",
        switches="skip_mm_profiling mm_enable_dp_encoder",
        keys="mm_encoder_tp_mode mm_encoder_attn_backend mm_attention_backend",
    ),
    **_noted(
        "not needed: each ingress remembers the images that it has decoded",
        switches="disable_mm_preprocessor_cache",
        keys="mm_processor_cache_type mm_processor_cache_gb",
    ),
    **_noted(
        "not supported: images are sized as the checkpoint's processor_config.json says, and video is not served",
        keys="mm_processor_kwargs mm_process_config media_io_kwargs",
    ),
    **_noted("not supported: no request may read the server's files, so send base64", keys="allowed_local_media_path"),
    **_noted(
        "not needed: no prompt is logged, and glm-ray serve --verbose shows the full log",
        switches="disable_log_requests enable_log_requests log_requests disable_log_stats disable_uvicorn_access_log",
        keys="uvicorn_log_level log_level log_level_http log_requests_level decode_log_interval max_log_len",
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
    **_noted("set CUDA_VISIBLE_DEVICES in the environment", keys="base_gpu_id gpu_id_step"),
    **_noted(
        "set OTEL_EXPORTER_OTLP_ENDPOINT in the environment", switches="enable_trace", keys="otlp_traces_endpoint"
    ),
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
        keys="max_loras max_loras_per_batch max_lora_rank",
        lists="lora_modules lora_paths",
    ),
}

_FOREIGN_VALUES: dict[tuple[str, str], Advice] = {  # of keys that have the same name here
    ("max_model_len", "-1"): Advice({"max_model_len": "auto"}),
    **{("tensor_parallel_size", size): _ranks(size) for size in ("16", "32", "64")},
    ("page_size", "1"): _AUTO_PAGES,
    ("load_format", "auto"): Advice({"load_format": "safetensors"}),
    ("dtype", "float"): Advice({"dtype": "float32"}),
    ("dtype", "bf16"): Advice({"dtype": "bfloat16"}),
    **{("dtype", name): Advice({"dtype": "bfloat16"}, "there is no float16") for name in ("half", "float16")},
    **{("kv_cache_dtype", name): Advice({"kv_cache_dtype": "auto"}) for name in ("bf16", "bfloat16")},
    **{
        ("kv_cache_dtype", name): Advice({"kv_cache_dtype": "fp8"}, "which is E4M3")
        for name in ("fp8_e5m2", "fp8_ds_mla")
    },
}


def respelt(key: str, ours: Collection[str]) -> str:
    """Mends a slip in a key of theirs, which would otherwise be pointed at whichever of ours looks most like it.

    It also completes one that is cut short, as in `--mem-frac`, which their parsers allow.
    """
    longer = [name for name in (*ours, *RULES) if name.startswith(key)]
    if "_" in key and len(longer) == 1 and longer[0] in RULES:
        return longer[0]
    nearest = get_close_matches(key, [*ours, *RULES], 1, cutoff=0.9)
    return nearest[0] if nearest and nearest[0] in RULES else key


def advice_for(key: str, value: Any) -> Advice | None:
    """None unless the key, or this value of it, is theirs and not ours."""
    if rule := RULES.get(key):
        return rule.advise(value)
    return _FOREIGN_VALUES.get((key, str(value)))
