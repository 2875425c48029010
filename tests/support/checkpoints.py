"""Small random checkpoints under the real on-disk names, and transformers as the oracle for them."""

import json
import random
from functools import cached_property

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
EOS_IDS = [256, 260, 262]
TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
# No width is a multiple of 4 x 32, and the vocabulary has more rows than the tokenizer has tokens.
CONFIG = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "vocab_size": 301,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "intermediate_size": 456,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 240,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
    "eos_token_id": EOS_IDS,
    "pad_token_id": 256,
    "torch_dtype": "bfloat16",
}
QUANTISATION_CONFIGS = {
    "block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "channel": {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
    },
}


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, special=False) for tag in ("<think>", "</think>")])
    return tokenizer


def quantise_weight(matrix, quantisation):
    """FP8 values, their scales, and the float32 matrix that they stand for. Neighbouring scales differ widely."""
    rows, columns = matrix.shape
    block = (1, columns) if quantisation == "channel" else (128, 128)
    peaks = torch.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]
    scale = peaks / 448 * (1 + 3 * torch.rand_like(peaks))
    spread = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
    values = (matrix / spread).to(torch.float8_e4m3fn)
    return values, scale, values.float() * spread


def _random_tensors(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    tensors = {}

    def matrix(name, rows, columns, gain=1.0):
        tensors[f"{name}.weight"] = (torch.randn(rows, columns) * gain / columns**0.5).bfloat16()

    def vector(name, size, mean):
        tensors[name] = (mean + 0.2 * torch.randn(size)).bfloat16()

    def mlp(prefix, width):
        matrix(f"{prefix}.gate_proj", width, hidden)
        matrix(f"{prefix}.up_proj", width, hidden)
        matrix(f"{prefix}.down_proj", hidden, width, gain=0.5)

    matrix("model.embed_tokens", config["vocab_size"], hidden, gain=hidden**0.5 / 2)
    if not config["tie_word_embeddings"]:
        matrix("lm_head", config["vocab_size"], hidden, gain=2)
    vector("model.norm.weight", hidden, 1)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        vector(f"{layer}.input_layernorm.weight", hidden, 1)
        vector(f"{layer}.post_attention_layernorm.weight", hidden, 1)
        for name, kind in (("q", "attention"), ("k", "key_value"), ("v", "key_value")):
            matrix(f"{layer}.self_attn.{name}_proj", config[f"num_{kind}_heads"] * head, hidden)
            if config["attention_bias"]:
                vector(f"{layer}.self_attn.{name}_proj.bias", config[f"num_{kind}_heads"] * head, 0)
            if config["use_qk_norm"] and name != "v":
                vector(f"{layer}.self_attn.{name}_norm.weight", head, 1.3)
        matrix(f"{layer}.self_attn.o_proj", hidden, config["num_attention_heads"] * head)
        if index < config["first_k_dense_replace"]:
            mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        matrix(f"{layer}.mlp.gate", config["n_routed_experts"], hidden)
        tensors[f"{layer}.mlp.gate.e_score_correction_bias"] = 0.1 * torch.randn(config["n_routed_experts"])
        mlp(f"{layer}.mlp.shared_experts", config["moe_intermediate_size"] * config["n_shared_experts"])
        for expert in range(config["n_routed_experts"]):
            mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
    return tensors


class Checkpoint:
    """`folder` is what the server loads. The oracle loads a float32 copy, in which FP8 is dequantised."""

    def __init__(self, root, quantisation=None, unquantised=(), **overrides):
        self.folder, self._plain_folder = root / "model", root / "plain"
        self.config = CONFIG | overrides
        torch.manual_seed(0)
        self.tensors = _random_tensors(self.config)
        plain = {name: tensor.float() for name, tensor in self.tensors.items()}
        for name in plain if quantisation else ():
            if name.endswith("_proj.weight") and not any(part in name for part in unquantised):
                scale_name = f"{name}_scale" if quantisation == "channel" else f"{name}_scale_inv"
                self.tensors[name], self.tensors[scale_name], plain[name] = quantise_weight(plain[name], quantisation)
        # Part of the draft layer, which real checkpoints have and the loader must pass over.
        self.tensors[f"model.layers.{self.config['num_hidden_layers']}.enorm.weight"] = torch.ones(3)

        self.write(self.folder, self.tensors, self.config | _section(quantisation))
        self.write(self._plain_folder, plain, self.config)

    @staticmethod
    def write(folder, tensors, config):
        """Two files, between which even one expert's tensors are divided."""
        folder.mkdir()
        files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
        for file in set(files.values()):
            own = {name: tensor for name, tensor in tensors.items() if files[name] == file}
            save_file(own, folder / file, metadata={"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        byte_tokenizer().save(str(folder / "tokenizer.json"))

    @cached_property
    def oracle(self):
        from transformers import AutoModelForCausalLM

        model, report = AutoModelForCausalLM.from_pretrained(
            self._plain_folder, dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"]
        return model.eval()

    @torch.no_grad()
    def logprobs(self, prompt, output):
        """[len(output), vocabulary]: the oracle's distribution for each output token, given those before it."""
        return self.oracle(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)

    def assert_greedy(self, prompt, output, logprobs):
        expected = self.logprobs(prompt, output).max(-1)
        assert output == expected.indices.tolist()
        torch.testing.assert_close(torch.tensor(logprobs), expected.values, atol=1e-3, rtol=0)


def _section(quantisation):
    return {"quantization_config": QUANTISATION_CONFIGS[quantisation]} if quantisation else {}
