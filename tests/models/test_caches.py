"""Each family's engine against transformers, where its cache has to carry the context: chunks, turns and replays."""

import pytest

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.kernels import reference
from glm_ray.models.layers.attention import dense_mla, selector
from glm_ray.worker.profile_run import measure
from tests.support.checkpoints import random_prompt
from tests.support.comparison import EDGE_LENGTHS, PAGE
from tests.support.engines import assert_greedy, generate, low_precision_error, start
from tests.support.families import FAMILIES, MLA_FAMILIES, full_unless


def cached_and_exact(model, engine, prompts):
    outputs = generate(engine, prompts, 7)
    assert_greedy(model, prompts, outputs)
    return [tokens[0].cached_tokens for tokens in outputs]


QUICK_CHUNKS = {"glm4_moe_lite": [512], "glm_moe_dsa": [40], "glm5_next": [3, 40]}


@pytest.mark.parametrize(
    ("family", "chunk"),
    [full_unless(chunk in QUICK_CHUNKS[family], family, chunk) for family in MLA_FAMILIES for chunk in (3, 40, 512)],
)
def test_a_batch_in_chunks_cold_and_then_cached(checkpoint, family, chunk):
    model, lengths = checkpoint(None, family), EDGE_LENGTHS if chunk > 3 else [2, 33, 50]
    engine, prompts = start(model.folder, max_prefill_tokens=chunk), [random_prompt(length) for length in lengths]
    assert cached_and_exact(model, engine, prompts) == [0] * len(prompts)
    assert cached_and_exact(model, engine, prompts) == [(length - 1) // PAGE * PAGE for length in lengths]


def test_a_slot_starts_from_zeros_and_not_from_its_last_sequences_state(checkpoint):
    model = checkpoint(None, "glm5_next")
    engine = start(model.folder, max_num_seqs=1, prefix_cache=False)
    for length in (20, 1, 6):
        assert cached_and_exact(model, engine, [random_prompt(length)]) == [0]


def test_a_branch_inherits_no_later_state_and_leaves_a_checkpoint_for_the_next(checkpoint):
    model = checkpoint(None, "glm5_next")
    engine, system = start(model.folder), random_prompt(2 * PAGE + 5)
    turns = [system + random_prompt(2 * PAGE, seed) for seed in range(3)]
    assert [cached_and_exact(model, engine, [prompt]) for prompt in turns] == [[0], [0], [2 * PAGE]]


def test_long_chunks_expand_their_context_piece_by_piece(checkpoint, monkeypatch):
    monkeypatch.setattr(dense_mla, "MIN_EXPANDED_QUERY_TOKENS", 10)
    monkeypatch.setattr(dense_mla, "CONTEXT_PIECE_TOKENS", 27)
    model = checkpoint(None, "glm4_moe_lite")
    prompts = [random_prompt(length) for length in (1, 9, 12, 150)]
    assert cached_and_exact(model, start(model.folder, max_prefill_tokens=64), prompts) == [0] * 4


@pytest.mark.parametrize("family", [pytest.param("glm_moe_dsa", marks=pytest.mark.full), "glm5_next"])
def test_scores_never_outgrow_their_scratch(checkpoint, monkeypatch, family):
    """Eight prompts, each long and cached with a little that is new, need many times the scratch in one step."""
    monkeypatch.setattr(selector, "SCRATCH_SCORES", 600)
    model, prompts = checkpoint(None, family), [random_prompt(300, seed) for seed in range(8)]
    engine = start(model.folder, max_prefill_tokens=512)
    generate(engine, prompts, 1)
    sizes, select = [], reference.select_best
    monkeypatch.setattr(reference, "select_best", lambda x, *rest: sizes.append(x.numel()) or select(x, *rest))
    assert cached_and_exact(model, engine, [prompt + random_prompt(21) for prompt in prompts]) == [288] * 8
    assert max(sizes) <= 600 < sum(sizes) / 10


@pytest.mark.parametrize("family", [full_unless(family in ("glm4_moe", "glm5_next"), family) for family in FAMILIES])
def test_a_replay_after_preemption_changes_no_token(checkpoint, family):
    model, prompts = checkpoint(None, family), [random_prompt(length) for length in (30, 17, 9)]
    tight = start(model.folder, max_total_tokens=96)
    assert_greedy(model, prompts, generate(tight, prompts, 50))
    assert tight.scheduler.preemptions

    def sampled(engine):
        return [[token.token_id for token in tokens] for tokens in generate(engine, prompts, 50, temperature=1, seed=5)]

    assert sampled(tight) == sampled(start(model.folder))


@pytest.mark.parametrize(
    "family", [full_unless(family in ("glm4_moe", "glm4_moe_lite"), family) for family in FAMILIES]
)
def test_an_fp8_cache_is_smaller_and_nearly_as_exact(checkpoint, family):
    model = checkpoint(None, family)
    prompts = [random_prompt(length, seed) for length in (9, 70, 200) for seed in range(2)]
    engines = [start(model.folder, dtype="bfloat16", kv_cache_dtype=kind) for kind in ("auto", "fp8")]
    wide, narrow = (low_precision_error(model, engine, prompts) for engine in engines)
    print(f"{family}: mean error {wide:.4f} with a bf16 cache, {narrow:.4f} with FP8")
    assert wide != narrow < wide + 0.2  # FP8 adds about 0.1, and a cache that is lost over 1
    wide_bytes, narrow_bytes = (engine._launch.__self__.limits.page_bytes for engine in engines)
    assert narrow_bytes < 0.65 * wide_bytes


def test_a_page_must_hold_whole_pools(checkpoint):
    with pytest.raises(DeploymentError, match=r"page_size is 8.*16 tokens"):
        start(checkpoint(None, "glm5_next", index_kpool=16).folder, page_size=8)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_host_page_has_each_byte_once_however_many_ranks_hold_it(checkpoint, family):
    config, sizes = read_config(checkpoint(None, family, drafts=True).folder), set()
    for ranks, dividing in ((1, 1), (4, 1), (4, 1 if family == "glm4_moe" else 2)):
        layout = {"tensor_parallel_size": ranks, "context_parallel_size": dividing}
        footprint = measure(Settings(model="m", device="cpu", dtype="float32", speculative_tokens=1, **layout), config)
        sizes.add(footprint.host_page_bytes)
        assert ranks > 1 or footprint.host_page_bytes == footprint.page_bytes
    assert len(sizes) == 1
