"""Fields of OpenAI, Anthropic, vLLM and SGLang that would change a reply, and that a route may not have."""

from typing import Any


class Unsupported:
    """What to do instead, and the values that change nothing, which pass."""

    def __init__(self, advice: str, *neutral_values: Any) -> None:
        self.advice = advice
        self.neutral_values = (None, *neutral_values)


_USE_OPENAI_ROUTES = "use /v1/chat/completions or /v1/completions"
_USE_BUILT_IN_PROCESSORS = "use logit_bias, the penalties or structured_outputs"

# An entry holds only for the routes whose requests have no field of that name.
UNSUPPORTED = {
    "n": Unsupported(_USE_OPENAI_ROUTES, 1),
    "logprobs": Unsupported(_USE_OPENAI_ROUTES, False),
    "top_logprobs": Unsupported("use /v1/chat/completions, or logprobs in /v1/completions", 0),
    "prompt_logprobs": Unsupported(_USE_OPENAI_ROUTES),
    "logprob_token_ids": Unsupported("use top_logprobs", []),
    "echo": Unsupported("use /v1/completions", False),
    "tools": Unsupported("use /v1/chat/completions", []),
    "system": Unsupported("put it in a message of role system", "", []),
    "instructions": Unsupported("put them in a message of role system", ""),
    "previous_response_id": Unsupported("this server keeps no responses, so send the whole conversation"),
    "output_config": Unsupported("use /v1/chat/completions", {}),
    "functions": Unsupported("use tools", []),
    "response_format": Unsupported("use output_config.format", {"type": "text"}),
    "best_of": Unsupported("use n with logprobs, and choose", 1),
    "use_beam_search": Unsupported("use n with logprobs, and choose", False),
    "suffix": Unsupported("GLM can't fill in a middle, so put both sides in a chat message", ""),
    "moderation": Unsupported("this server moderates nothing, so call a moderation service yourself"),
    "documents": Unsupported("put their text in a message", []),
    "chat_template": Unsupported("render the prompt yourself, and use /v1/completions"),
    "prompt_embeds": Unsupported("send text or token ids"),
    "truncate_prompt_tokens": Unsupported("cut the prompt yourself, with /tokenize"),
    "bad_words": Unsupported("use logit_bias", []),
    "allowed_token_ids": Unsupported("use structured_outputs.choice or logit_bias"),
    "structural_tag": Unsupported("use strict tools, or structured_outputs.grammar"),
    "guided_whitespace_pattern": Unsupported("use structured_outputs.whitespace_pattern"),
    "stop_regex": Unsupported("use stop", [], ""),
    "no_stop_trim": Unsupported("use include_stop_str_in_output", False),
    "min_new_tokens": Unsupported("use min_tokens", 0),
    "thinking_token_budget": Unsupported("use /v1/chat/completions"),
    "thinking_budget": Unsupported("use thinking_token_budget"),
    "extra_key": Unsupported("use cache_salt"),
    "lora_path": Unsupported("merge the adapter into a checkpoint, and serve that"),
    "session_params": Unsupported("send the whole prompt, whose prefix is cached", {}),
    "kv_transfer_params": Unsupported("deploy with mode: disaggregated", {}),
    "sampling_params": Unsupported("send its members as fields of the request", {}),
    "repetition_detection": Unsupported("use the penalties"),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), Unsupported("use max_tokens")),
    **dict.fromkeys(("max_output_tokens", "max_new_tokens"), Unsupported("use max_tokens")),
    **dict.fromkeys(("logits_processors", "custom_logit_processor"), Unsupported(_USE_BUILT_IN_PROCESSORS, [])),
    **dict.fromkeys(("custom_params", "vllm_xargs"), Unsupported(_USE_BUILT_IN_PROCESSORS, {})),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts"), Unsupported("use logprobs", False)),
}
