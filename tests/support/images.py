"""Image files, the parts that carry them, and the prompt that transformers' processor makes of a conversation."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image

from tests.support.scripted import TEMPLATE

IMAGE_TOKENS = ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]
# The scripted checkpoint's, with tools. As in GLM-5.3-Flash's, content may also be a list of parts.
IMAGE_TEMPLATE = (
    "{% macro shown(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}"
    "{{ '" + "".join(IMAGE_TOKENS) + "' if part.type in ('image', 'image_url') else part.text }}"
    "{% endfor %}{% endif %}{% endmacro %}"
) + TEMPLATE.replace("m.content", "shown(m.content)")


def picture(width, height, seed=0):
    """Noise with a tint of its own, so that two pictures differ on every scale."""
    generator = np.random.default_rng(seed)
    tint = generator.integers(128, size=3, dtype=np.uint8)
    return Image.fromarray(tint + generator.integers(128, size=(height, width, 3), dtype=np.uint8))


def saved(image, form="PNG", **options):
    file = BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_part(image):
    """For /v1/chat/completions, of a Pillow image, a file's bytes or a URL."""
    file = saved(image) if isinstance(image, Image.Image) else image
    return {"type": "image_url", "image_url": {"url": data_url(file) if isinstance(file, bytes) else file}}


def image_processor(vision):
    """transformers', with the sizes of this VisionConfig."""
    from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil

    return Glm5NextImageProcessorPil(min_image_tokens=vision.min_image_tokens, max_image_tokens=vision.max_image_tokens)


def processed(folder, vision, messages, template=None, **options):
    """The `input_ids`, `pixel_values` and `image_grid_thw` that transformers makes with the folder's tokenizer."""
    from transformers import Glm5NextProcessor, PreTrainedTokenizerFast

    class WithoutVideo(Glm5NextProcessor):
        """Its video processor needs torchvision."""

        def check_argument_for_proper_class(self, *_):
            pass

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    template = template or (folder / "chat_template.jinja").read_text()
    processor = WithoutVideo(image_processor(vision), tokenizer, None, template)
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="np", **options
    )
