"""A checkpoint that says a fixed script, with GLM's tags and a template in the manner of GLM-4.7's.

Each token of a script chooses the next. One attention head looks for the word that the tool's result holds, and
when it finds it, the second script wins wherever the two part.
"""

import os
from itertools import pairwise
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from glm_ray.api.chat.tags import TAGS
from tests.support.checkpoints import SPECIAL, Checkpoint
from tests.support.families import CONFIGS, RandomTensors

CALLING = (
    "<think>Need data</think>"
    "<tool_call>weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call><|observation|>"
)
ANSWERING = "<think>Got it</think>Bring sunglasses<|user|>"
RESULT = "zsunny"
_WORDS = ["Need", "Ġdata", "weather", "city", "Paris", "Got", "Ġit", "Bring", "Ġsunglasses", RESULT]

TEMPLATE = """[gMASK]<sop>
{%- if reasoning_effort is defined %}<|system|>Effort: {{ reasoning_effort }}{% endif %}
{%- if tools %}<|system|>{% for tool in tools %}{{ tool | tojson }};{% endfor %}{% endif %}
{%- for m in messages %}
    {%- if m.role == 'tool' %}<|observation|><tool_response>{{ m.content }}</tool_response>
    {%- elif m.role != 'assistant' %}<|{{ m.role }}|>{{ m.content }}
    {%- else %}<|assistant|><think>{{ m.reasoning_content }}</think>{{ m.content.strip() }}
        {%- for made in m.tool_calls %}<tool_call>{{ made.function.name }}
            {%- for key, value in made.function.arguments.items() -%}
<arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
            {%- endfor %}</tool_call>
        {%- endfor %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|><think>{{ '</think>' if enable_thinking is false }}{% endif %}"""

TEMPLATES = {"scripted": TEMPLATE}
if _folder := os.environ.get("GLM_CHECKPOINTS"):
    TEMPLATES |= {path.parent.name: path.read_text() for path in sorted(Path(_folder).glob("*/chat_template.jinja"))}


def tagged_tokenizer():
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *_WORDS]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, "/nothink"])
    tokenizer.add_tokens([AddedToken(tag, special=False) for tag in TAGS])
    return tokenizer


def write_scripted(folder, **overrides):
    tokenizer = tagged_tokenizer()
    eos = [tokenizer.token_to_id(token) for token in ("<|endoftext|>", "<|user|>", "<|observation|>")]
    config = CONFIGS["glm4_moe"] | {"num_hidden_layers": 1, "use_qk_norm": False, "eos_token_id": eos}
    config |= {"max_position_embeddings": 16384} | overrides
    tensors = {name: torch.full_like(x, 1 if "norm" in name else 0) for name, x in RandomTensors(config).items()}
    calling, answering = (tokenizer.encode(script).ids for script in (CALLING, ANSWERING))
    result = tokenizer.token_to_id(RESULT)
    # Axis 0 stands for any other token, and axis 1 for having seen the result. A lone 1 is 16 after a norm.
    axes = {token_id: axis for axis, token_id in enumerate({*calling, *answering, result}, 2)}
    for token_id in range(config["vocab_size"]):
        tensors["model.embed_tokens.weight"][token_id, axes.get(token_id, 0)] = 1
    head, attention, width = tensors["lm_head.weight"], "model.layers.0.self_attn", config["head_dim"]
    for script, weight in ((calling, 10), (answering, 8)):
        for token_id, next_id in pairwise(script):
            head[next_id, axes[token_id]] = weight
    head[[token_id for token_id in answering if token_id not in calling], 1] = 4
    tensors[f"{attention}.q_proj.bias"][width - 1] = 32  # an axis that the rotary embedding leaves alone
    tensors[f"{attention}.k_proj.weight"][width - 1, axes[result]] = 1
    tensors[f"{attention}.v_proj.weight"][0, axes[result]] = 1
    tensors[f"{attention}.o_proj.weight"][1, 0] = 1 / 16
    Checkpoint.write(folder, tensors, config)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
