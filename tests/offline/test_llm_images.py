import asyncio

import pytest
from PIL import Image

from glm_ray import LLM, GenerationError, SamplingParams
from glm_ray.api.images.files import RequestImages
from glm_ray.worker.cuda_graphs import Graphs
from tests.support.comparison import SMALL_SIZES
from tests.support.engines import gpu_config
from tests.support.families import MEDIA_IDS
from tests.support.images import image_part, picture, processed, saved

GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(family="glm5_next", tower=True)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model.folder, **SMALL_SIZES) as llm:
        yield llm


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def pil_part(image):
    return {"type": "image_pil", "image_pil": image}


def test_data_urls_and_pillow_images_give_what_transformers_does(model, llm):
    pictures = [picture(100, 60), picture(9, 20, seed=1)]
    conversations = [asking(*map(image_part, pictures)), asking(pil_part(pictures[0]), {"image_pil": pictures[1]})]
    expected = processed(model.folder, llm._model.vision, conversations[0])["input_ids"][0].tolist()

    async def in_a_notebook():
        return llm.chat(conversations, GREEDY)

    for result in asyncio.run(in_a_notebook()):
        [output] = result.outputs
        logprobs = [entry[token_id].logprob for entry, token_id in zip(output.logprobs, output.token_ids, strict=True)]
        assert result.prompt_token_ids == expected
        model.assert_greedy(expected, output.token_ids, logprobs, pictures)


def test_a_bad_image_is_refused_before_anything_runs(llm):
    with pytest.raises(ValueError, match=r"Prompt 1 is refused.* image 1 of 1 can't be used: it is cut short"):
        llm.chat([asking(), asking(image_part(saved(picture(50, 50))[:-99]))], GREEDY)
    with pytest.raises(ValueError, match="PIL image of 0 x 5 can't be used"):
        llm.chat(asking(pil_part(Image.new("RGB", (0, 5)))), GREEDY)
    with pytest.raises(ValueError, match="type bytes is not JSON serializable"):
        llm.chat(asking(pil_part(b"")), GREEDY)


def test_pixels_that_cannot_be_had_fail_only_their_prompt(llm, monkeypatch):
    conversations = [asking(pil_part(picture(50, 50, seed=7))), asking()]
    with (
        monkeypatch.context() as patch,
        pytest.raises(GenerationError, match="failed with ZeroDivisionError") as caught,
    ):
        patch.setattr(RequestImages, "canvas", lambda *_: 1 / 0)
        llm.chat(conversations, GREEDY)
    assert [bool(output) for output in caught.value.outputs] == [False, True]
    assert len(llm.chat(conversations, GREEDY)) == 2


def error_in_bfloat16(model, **settings):
    """The mean distance of the top log-probabilities from the oracle's, which is fed each run's own tokens.

    Rounding changes a few tokens' experts, so over only eight prompts the mean varies twofold.
    """
    pictures = [[picture(224, 224, seed), picture(30 + 20 * (seed % 8), 60, seed + 100)] for seed in range(32)]
    bias = {MEDIA_IDS["image_token_id"]: -100}  # the oracle would take one in the output for another image's
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=10, logit_bias=bias)
    sizes = {"max_prefill_tokens": 96, "max_num_seqs": 4, "max_total_tokens": 4096, "host_cache_gib": 0}
    with LLM(model.folder, dtype="bfloat16", tensor_parallel_size=1, **sizes, **settings) as llm:
        results = llm.chat([asking(*map(pil_part, each)) for each in pictures], params)
    errors = []
    for each, result in zip(pictures, results, strict=True):
        [output] = result.outputs
        expected = model.logprobs(result.prompt_token_ids, output.token_ids, each)
        for row, top in zip(expected, output.logprobs, strict=True):
            errors += [abs(float(row[token_id]) - entry.logprob) for token_id, entry in top.items()]
    return sum(errors) / len(errors)


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [{}, {"speculative_tokens": 2, "adaptive_speculation": False}], ids=["no", "drafts"])
def test_images_in_graphs_are_as_close_to_the_oracle_as_on_the_cpu(checkpoint, monkeypatch, drafts):
    """Chunks end inside images, and the rows of the embedding table are used again and again."""
    model = checkpoint(None, tower={"num_heads": 1}, drafts=bool(drafts), **gpu_config("glm5_next"))
    reference, replays, replay = error_in_bfloat16(model, device="cpu", **drafts), [], Graphs.replay
    monkeypatch.setattr(Graphs, "replay", lambda graphs, *sizes: replays.append(sizes) or replay(graphs, *sizes))
    error = error_in_bfloat16(model, device="cuda", shards_per_gpu=8, **drafts)
    print(f"mean error {error:.4f}; on the CPU {reference:.4f}")
    assert replays and error <= 1.5 * reference
