"""The vision benchmark, on the CPU with a tiny model."""

import json

import pytest
import torch

from benchmarks.slices import WITH_TOWER, write_config
from benchmarks.vision.__main__ import run
from benchmarks.vision.images import largest, random_image
from benchmarks.vision.tower import Towers
from glm_ray.config.model_files import read_config
from glm_ray.kernels import reference
from glm_ray.models.vision.tower import VisionTower
from tests.support.families import CONFIGS, TOWER, on_disk

CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path_factory):
    """Like a slice, it has no tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(on_disk(CONFIGS["glm5_next"] | {"vision_config": TOWER})))
    (folder / "preprocessor_config.json").write_text('{"min_image_tokens": 1, "max_image_tokens": 12}')
    return folder


def test_it_passes_and_every_image_of_the_flood_is_the_largest(folder, tmp_path, capsys, monkeypatch):
    merge, encoded_tokens = VisionTower.merge, []

    def count(tower, hidden):
        encoded_tokens.append(len(hidden) // 4)
        return merge(tower, hidden)

    monkeypatch.setattr(VisionTower, "merge", count)
    assert run(folder, CPU, 1, tmp_path) == []
    assert encoded_tokens.count(12) >= 16 + 3  # the flood, and then the tower alone
    printed = capsys.readouterr().out
    assert "the largest, transformers with SDPA" in printed and "% of a screenshot's time to first token" in printed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_notices_a_wrong_kernel_and_a_wrong_reference(folder, tmp_path, monkeypatch, dtype):
    vision, swiglu = read_config(folder).vision, reference.clamped_swiglu
    monkeypatch.setattr(reference, "clamped_swiglu", lambda x, limit: swiglu(x, 99 if x.dtype == dtype else limit))
    comparison = Towers(folder, vision, CPU, tmp_path).compare(random_image(largest(vision), 0), repeats=0)
    assert not comparison.errors.are_small


def test_the_slice_takes_images_only_when_asked_to(tmp_path):
    assert read_config(write_config("glm-5.3-flash-rank", tmp_path)).vision is None
    vision = read_config(write_config("glm-5.3-flash-rank", tmp_path, **WITH_TOWER)).vision
    assert (vision.depth, vision.hidden_size, largest(vision)) == (24, 1024, (2800, 2240))
