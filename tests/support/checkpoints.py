"""Small random checkpoints under the real on-disk names, and transformers as the oracle for them."""

import json
import math
import random
import re
import shutil
from functools import cached_property
from itertools import combinations

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support.families import CONFIGS, IMAGE_PROCESSOR, MEDIA_TOKENS, TOWER, RandomTensors, on_disk
from tests.support.packed import PACKED_FORMS, packs
from tests.support.ties import Ties

TOLERANCE = 1e-3
SPECIAL = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
# As in GLM-5.3-Flash's, a message's content may also be a list of parts.
VISION_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|begin_of_image|><|image|><|end_of_image|>' if part.type in ('image', 'image_url') else part.text }}"
    "{% endfor %}{% endif %}",
)
QUANTISATION_CONFIGS = {
    "block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "channel": {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
    },
} | {name: form.config for name, form in PACKED_FORMS.items()}


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def random_pixels(height, width, seed=0):
    """uint8 [height, width, 3], with a tint of its own, so that two images differ by more than noise."""
    generator = torch.Generator().manual_seed(seed)
    tint = torch.randint(128, (3,), generator=generator)
    return (tint + torch.randint(128, (height, width, 3), generator=generator)).to(torch.uint8)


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


def damaged_copy(folder, scratch, name_ending, index, value=math.nan):
    """A checkpoint's folder with part of one tensor set to `value`."""
    copy = shutil.copytree(folder, scratch / "damaged")
    files = json.loads((copy / "model.safetensors.index.json").read_text())["weight_map"]
    name = next(name for name in files if name.endswith(name_ending))
    tensors = load_file(folder / files[name])
    tensors[name] = tensors[name].clone()
    tensors[name][index] = value
    save_file(tensors, copy / files[name], metadata={"format": "pt"})
    return copy


class Checkpoint:
    """`folder` is what the server loads. The oracle loads a float32 copy, which is dequantised.

    `tower` gives glm5_next a vision tower: True, or changes to `TOWER`.
    """

    def __init__(
        self,
        root,
        quantisation=None,
        family="glm4_moe",
        unquantised=(),
        drafts=False,
        draft_gain=8,
        tower=None,
        **overrides,
    ):
        self.folder, self._plain_folder = root / "model", root / "plain"
        self.config = CONFIGS[family] | overrides
        if tower:
            self.config["vision_config"] = TOWER | ({} if tower is True else tower)
        torch.manual_seed(0)
        self.tensors = RandomTensors(self.config)
        if drafts:
            self.tensors.add_draft_layer(draft_gain)
        self.plain = {name: tensor.float() for name, tensor in self.tensors.items()}
        for name in self._matrices_for(quantisation):
            if not any(part in name for part in unquantised):
                self._quantise(name, quantisation)
        if tower:
            self.tensors.add_tower()
            self.plain |= {name: tensor.float() for name, tensor in self.tensors.items() if ".visual." in name}
        # Parts of the draft layer and the vision tower, which real checkpoints have and the loader must pass over.
        self._draft = f"{self.tensors.root}.layers.{self.config['num_hidden_layers']}."
        self.tensors.setdefault(f"{self._draft}enorm.weight", torch.ones(3))
        self.tensors.setdefault("model.visual.post_layernorm.weight", torch.ones(3))
        self.save(QUANTISATION_CONFIGS.get(quantisation))

    def save(self, quantization_config):
        section = {"quantization_config": quantization_config} if quantization_config else {}
        self.write(self.folder, self.tensors, on_disk(self.config | section))
        main = {name: tensor for name, tensor in self.plain.items() if not name.startswith(self._draft)}
        self.write(self._plain_folder, main, on_disk(self.config))

    def _matrices_for(self, quantisation):
        """Third parties also pack the projections that the FP8 releases leave alone."""
        if form := PACKED_FORMS.get(quantisation):
            linear = (name for name in self.tensors if re.search(r"(?<!eh)(_proj|_mqa|wq_b|wk)\.weight$", name))
            return [name for name in linear if packs(form, self.tensors[name])]
        return self.tensors.quantisable if quantisation else []

    def _quantise(self, name, quantisation):
        if form := PACKED_FORMS.get(quantisation):
            parts, self.plain[name] = form.write(self.plain[name])
            del self.tensors[name]
            self.tensors.update({name.removesuffix("weight") + suffix: part for suffix, part in parts.items()})
        else:
            scale_name = f"{name}_scale" if quantisation == "channel" else f"{name}_scale_inv"
            stored = quantise_weight(self.plain[name], quantisation)
            self.tensors[name], self.tensors[scale_name], self.plain[name] = stored

    @staticmethod
    def write(folder, tensors, config):
        """Two files, between which even one expert's tensors are divided."""
        folder.mkdir(exist_ok=True)
        files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
        for file in set(files.values()):
            in_file = {name: tensor for name, tensor in tensors.items() if files[name] == file}
            save_file(in_file, folder / file, metadata={"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        (folder / "config.json").write_text(json.dumps(config))
        tokenizer, takes_images = byte_tokenizer(), "image_token_id" in config
        if takes_images:
            tokenizer.add_special_tokens(list(MEDIA_TOKENS.values()))
            (folder / "processor_config.json").write_text(json.dumps({"image_processor": IMAGE_PROCESSOR}))
        (folder / "chat_template.jinja").write_text(VISION_TEMPLATE if takes_images else TEMPLATE)
        tokenizer.save(str(folder / "tokenizer.json"))

    @cached_property
    def image_processor(self):
        from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil

        return Glm5NextImageProcessorPil.from_pretrained(self._plain_folder)

    @cached_property
    def oracle(self):
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        loader = AutoModelForImageTextToText if self.config["model_type"] == "glm5_next" else AutoModelForCausalLM
        model, report = loader.from_pretrained(self._plain_folder, dtype=torch.float32, output_loading_info=True)
        assert all(".visual." in name and "vision_config" not in self.config for name in report["missing_keys"])
        assert not report["unexpected_keys"]
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):  # transformers leaves these at its own default
                module.variance_epsilon = self.config["rms_norm_eps"]
        return model.eval()

    @torch.no_grad()
    def logprobs(self, prompt, output, images=()):
        """[len(output), vocabulary]: the oracle's distribution for each output token, given those before it.

        `images` are Pillow's, and the prompt has a placeholder for each of their tokens.
        """
        pixels = self.image_processor(list(images), return_tensors="pt") if images else {}
        logits = self.oracle(torch.tensor([prompt + output[:-1]]), use_cache=False, **pixels).logits
        return logits[0, len(prompt) - 1 :].log_softmax(-1)

    def assert_greedy(self, prompt, output, logprobs, images=()):
        """If the oracle disagrees, its near-ties are tried the other way, alone and in pairs."""

        def oracle(ties):
            with ties:
                return self.logprobs(prompt, output, images).max(-1)

        def agrees(best):
            return output == best.indices.tolist() and (best.values - torch.tensor(logprobs)).abs().max() <= TOLERANCE

        if not agrees(expected := oracle(ties := Ties())):
            others = (
                oracle(Ties(flipped)) for size in (1, 2) for flipped in combinations(range(min(ties.count, 8)), size)
            )
            expected = next(filter(agrees, others), expected)
        assert output == expected.indices.tolist()
        torch.testing.assert_close(torch.tensor(logprobs), expected.values, atol=TOLERANCE, rtol=0)
