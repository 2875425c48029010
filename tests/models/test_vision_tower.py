"""The vision tower against transformers, with its ranks as threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from PIL import Image

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.config.stages import Stage
from glm_ray.config.vision import VisionConfig
from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime.dispatch import backend_for
from glm_ray.kernels.runtime.launch import Launcher
from glm_ray.kernels.triton import backend as gpu_backend
from glm_ray.models.interface import BuildContext, RankContext
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Dummy, Safetensors, Shapes
from glm_ray.models.loader.weights import WeightLoader
from glm_ray.models.vision.tower import VisionTower
from glm_ray.tools.doctor.interpreter import mend_interpreter
from glm_ray.tools.doctor.operands import DEVICE, ON_GPU
from glm_ray.worker.allocations import META, Allocations
from tests.support.checkpoints import Checkpoint, random_pixels
from tests.support.families import MEDIA_IDS, on_disk
from tests.support.kernels import assert_near
from tests.support.thread_groups import thread_groups

CPU = torch.device("cpu")
GRIDS = [(2, 2), (1, 7), (9, 5), (8, 8)]
REAL = VisionConfig(out_hidden_size=4096)


def load(config, source, group=None, device=CPU, dtype="float32", ops=None):
    settings = Settings(model="m", dtype=dtype, tensor_parallel_size=1)
    context = RankContext.of(settings, config, 0, ops or backend_for(device), device)
    context = replace(context, group=group or context.group)
    loader = WeightLoader(TensorReader(source, device, context.dtype, id), config)
    return VisionTower(BuildContext(**vars(context), loader=loader, stage=Stage(range(0))), config.vision)


def encode(tower, canvas, cuts):
    hidden = tower.embed_patches(canvas)
    for blocks in cuts:
        hidden = tower.run_blocks(hidden, canvas.shape[0] // 28, canvas.shape[1] // 28, blocks)
    return tower.merge(hidden)


def encode_on_ranks(config, new_source, ranks, canvases):
    def run(group):
        tower = load(config, new_source(), group)
        return torch.cat([encode(tower, canvas, [range(config.vision.depth)]) for canvas in canvases])

    with ThreadPoolExecutor(ranks) as pool:
        first, *others = pool.map(run, thread_groups(ranks, ranks))
    assert all(torch.equal(first, other) for other in others)
    return first


@pytest.mark.parametrize(
    ("ranks", "quantisation", "tower"),
    [
        *((ranks, None, True) for ranks in (1, 2, 4, 8)),
        (4, "block", {"hidden_size": 96, "num_heads": 3, "rope_parameters": {"rope_theta": 30.0}}),
    ],
)
def test_it_matches_transformers(checkpoint, ranks, quantisation, tower):
    model = checkpoint(quantisation, "glm5_next", tower=tower)
    canvases = [random_pixels(28 * rows, 28 * columns, rows) for rows, columns in GRIDS]
    inputs = model.image_processor([Image.fromarray(canvas.numpy()) for canvas in canvases], return_tensors="pt")
    with torch.no_grad():
        expected = model.oracle.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    actual = encode_on_ranks(read_config(model.folder), lambda: Safetensors(model.folder), ranks, canvases)
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)


def test_the_test_checkpoint_shows_its_image_and_its_clamp(checkpoint):
    model = checkpoint(None, "glm5_next", tower=True)
    prompt = [1, 2, *[MEDIA_IDS["image_token_id"]] * 6, 3, 4]
    one, other = (
        model.logprobs(prompt, [0], [Image.fromarray(random_pixels(56, 84, seed).numpy())]) for seed in (0, 1)
    )
    assert (one - other).abs().max() > 0.3
    config = read_config(model.folder)
    unclamped = config.model_copy(update={"vision": config.vision.model_copy(update={"swiglu_limit": 99.0})})
    one, other = (
        encode(load(each, Safetensors(model.folder)), random_pixels(56, 84), [range(3)]) for each in (config, unclamped)
    )
    assert (one - other).abs().max() > 0.3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_how_the_blocks_are_cut_changes_no_bit(checkpoint, dtype):
    folder, canvas = checkpoint(None, "glm5_next", tower=True).folder, random_pixels(84, 140)
    tower = load(read_config(folder), Safetensors(folder), dtype=dtype)
    whole = encode(tower, canvas, [range(3)])
    assert whole.dtype == getattr(torch, dtype)
    assert torch.equal(encode(tower, canvas, [range(1), range(1, 1), range(1, 3)]), whole)


@pytest.mark.skipif(ON_GPU, reason="it is for Triton's interpreter")
def test_the_gpus_kernels_take_the_towers_layouts(checkpoint, monkeypatch):
    aten = torch.ops.aten
    monkeypatch.setattr(aten, "_scaled_dot_product_flash_attention", aten._scaled_dot_product_flash_attention_for_cpu)
    mend_interpreter()
    folder, canvas = checkpoint(None, "glm5_next", tower=True).folder, random_pixels(28, 56)
    towers = (load(read_config(folder), Safetensors(folder), ops=ops) for ops in (gpu_backend, None))
    assert_near(*(encode(tower, canvas, [range(2)]) for tower in towers), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [4, 1])  # of width 16, and of the real 64
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (9, 5), (39, 69)])
def test_on_a_gpu_it_matches_the_cpu_never_waits_and_may_be_cut_anywhere(checkpoint, rows, columns, heads):
    folder = checkpoint(None, "glm5_next", tower={"num_heads": heads}).folder
    canvas = random_pixels(28 * rows, 28 * columns)
    tower = load(read_config(folder), Safetensors(folder), device=DEVICE, dtype="bfloat16")
    whole = encode(tower, on_gpu := canvas.to(DEVICE), [range(3)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        cut = encode(tower, on_gpu, [range(1), range(1, 3)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(cut, whole)
    assert_near(whole.float().cpu(), encode(load(read_config(folder), Safetensors(folder)), canvas, [range(3)]), 0.06)


def test_dummy_weights_are_the_same_tower_at_every_split(checkpoint):
    config, canvases = read_config(checkpoint("block", "glm5_next", tower=True).folder), [random_pixels(56, 84)]
    alone, divided = (encode_on_ranks(config, lambda: Dummy(config, CPU), ranks, canvases) for ranks in (1, 4))
    assert alone.abs().max() > 1e-3
    torch.testing.assert_close(divided, alone)


def test_a_tensor_that_is_missing_only_at_loading_names_the_way_out(checkpoint, tmp_path):
    model, name = checkpoint(None, "glm5_next", tower=True), "model.visual.blocks.2.attn.proj.bias"
    Checkpoint.write(
        tmp_path, {key: value for key, value in model.tensors.items() if key != name}, on_disk(model.config)
    )
    with pytest.raises(DeploymentError, match=f"has no tensor {name}.*language_model_only: true"):
        load(read_config(tmp_path), Safetensors(tmp_path))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_real_tower_has_its_published_size_and_scratch_in_proportion_to_the_patches(checkpoint, dtype):
    config = read_config(checkpoint(None, "glm5_next").folder).model_copy(update={"vision": REAL})
    element_bytes = getattr(torch, dtype).itemsize
    with Allocations() as allocations:
        tower = load(config, Shapes(config), device=META, dtype=dtype)
        weight_bytes = allocations.peak_bytes = allocations.live_bytes
        embeddings = encode(tower, torch.empty((2240, 2800, 3), dtype=torch.uint8, device=META), [range(2)])
    assert round(weight_bytes / element_bytes * 2 / 1e9, 2) == 1.13 and embeddings.shape == (8000, 4096)
    assert allocations.peak_bytes - weight_bytes < 32000 * 16 * 1024 * element_bytes


def test_no_size_needs_a_variant_of_its_own(checkpoint, monkeypatch):
    config = read_config(checkpoint(None, "glm5_next").folder).model_copy(update={"vision": REAL})
    tower, variants = load(config, Shapes(config), device=META, dtype="bfloat16"), set()

    def record(launcher, grid, tensors, constants, integers=(), warps=4, stages=3):
        variants.add((launcher, constants, warps, stages, *(tensor is None for tensor in tensors)))

    def variants_of(rows, columns):
        variants.clear()
        encode(tower, torch.empty((28 * rows, 28 * columns, 3), dtype=torch.uint8, device=META), [range(1)])
        return set(variants)

    monkeypatch.setattr(Launcher, "__call__", record)
    largest = variants_of(80, 100)
    assert largest and all(variants_of(*grid) == largest for grid in [*GRIDS, (39, 69)])
