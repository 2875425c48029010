"""Whether a checkpoint takes images, and the reason if it doesn't."""

import json
import shutil

import pytest
from safetensors.torch import save_file

from glm_ray.config.model_files import read_config
from glm_ray.config.vision import MAX_CANVAS_PIXELS
from glm_ray.ipc.transport import MAX_FRAME_BYTES
from tests.support.checkpoints import QUANTISATION_CONFIGS, Checkpoint
from tests.support.families import CONFIGS, IMAGE_PROCESSOR, MEDIA_IDS, TOWER, on_disk

INDEX = "model.safetensors.index.json"


def config_with(folder, tower=None, processor=None, **outer):
    config = on_disk(CONFIGS["glm5_next"] | {"vision_config": TOWER | (tower or {})}) | outer
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": IMAGE_PROCESSOR | (processor or {})}))
    return read_config(folder)


def test_the_settings_come_from_both_files(tmp_path):
    config = config_with(tmp_path, {"rope_parameters": {"rope_type": "axial", "rope_theta": 50}, "swiglu_limit": None})
    expected = TOWER | {"rope_theta": 50, "swiglu_limit": 10, "image_token_id": MEDIA_IDS["image_token_id"]}
    expected |= {"min_image_tokens": 4, "max_image_tokens": 64, "out_hidden_size": 256}
    assert config.vision.model_dump() == expected | {"image_mean": (0.4, 0.5, 0.6), "image_std": (0.2, 0.3, 0.25)}
    assert config.no_vision_reason is None


def test_what_transformers_saves_is_served_with_its_defaults(tmp_path):
    from transformers import Glm5NextVisionConfig
    from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil

    config_with(tmp_path, vision_config=(tower := Glm5NextVisionConfig(out_hidden_size=256).to_dict()))
    (tmp_path / "processor_config.json").unlink()
    without_processor = read_config(tmp_path).vision
    Glm5NextImageProcessorPil().save_pretrained(tmp_path)
    assert read_config(tmp_path).vision == without_processor
    assert (
        config_with(tmp_path, vision_config={"out_hidden_size": 256}).vision
        == config_with(tmp_path, vision_config=tower).vision
    )


def test_the_older_file_counts_only_if_the_newer_has_no_section(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"max_image_tokens": 77}')
    assert config_with(tmp_path).vision.max_image_tokens == 64
    (tmp_path / "processor_config.json").write_text('{"processor_class": "Glm5NextProcessor"}')
    assert read_config(tmp_path).vision.max_image_tokens == 77


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"vision_config": None}, "no vision_config"),
        ({"vision_config": [1]}, "vision_config is not a JSON object"),
        ({"image_token_id": 301}, "image_token_id, 301"),
        ({"tower": {"hidden_act": "gelu"}}, "hidden_act: 'gelu'"),
        ({"tower": {"attention_bias": False}}, "attention_bias: False"),
        ({"tower": {"in_channels": 1}}, "in_channels: 1"),
        ({"tower": {"out_hidden_size": 128}}, "out_hidden_size: 128, and glm-ray needs 256"),
        ({"tower": {"num_attention_heads": 3}}, "num_heads times"),
        ({"tower": {"patch_size": [14, 14]}}, "patch_size"),
        ({"tower": {"rope_parameters": {"rope_type": "yarn"}}}, "rope_type: 'yarn'"),
        ({"processor": {"merge_size": 4}}, "merge_size: 4, and glm-ray needs 2"),
        ({"processor": {"do_normalize": False}}, "do_normalize: False"),
        ({"processor": {"resample": 2}}, "resample: 2"),
        ({"processor": {"rescale_factor": 0.0039}}, "rescale_factor: 0.0039"),
        ({"processor": {"patch_expand_factor": 2}}, "patch_expand_factor: 2"),
        ({"processor": {"image_processor_type": "Glm4vImageProcessor"}}, "Glm4vImageProcessor"),
        ({"processor": {"image_std": [1, 0, 1]}}, "image_std"),
        ({"processor": {"min_image_tokens": 65}}, "min_image_tokens is more"),
        ({"processor": {"max_image_tokens": 32000}}, "max_image_tokens should be at most 26749"),
    ],
)
def test_what_is_not_implemented_leaves_a_text_model_and_is_named(tmp_path, changes, reason):
    config = config_with(tmp_path, **changes)
    assert config.vision is None and reason in config.no_vision_reason


def test_the_largest_canvas_that_is_allowed_fits_into_a_frame(tmp_path):
    assert config_with(tmp_path, processor={"max_image_tokens": 26749}).vision
    assert 3 * MAX_CANVAS_PIXELS + 2**20 < MAX_FRAME_BYTES


def test_a_broken_processor_file_leaves_a_text_model_and_shows_no_path(tmp_path):
    config_with(tmp_path)
    (tmp_path / "processor_config.json").write_text("{")
    assert read_config(tmp_path).no_vision_reason == "its processor_config.json can't be read as a JSON object"


@pytest.mark.parametrize("has_tower", [True, False])
@pytest.mark.parametrize("layout", ["index", "stale index", "shard of its own", "no index", "one file beside an index"])
def test_a_folders_files_say_whether_the_tower_was_dropped(checkpoint, tmp_path, layout, has_tower):
    model = checkpoint(None, "glm5_next", tower=True)
    tower = {name: tensor for name, tensor in model.tensors.items() if ".visual." in name}
    text = {"lm_head.weight": model.tensors["lm_head.weight"]}
    kept = text | tower if has_tower else text
    Checkpoint.write(tmp_path, kept, on_disk(model.config))
    if layout == "no index":
        (tmp_path / INDEX).unlink()
    elif layout != "index":
        for path in tmp_path.glob("*.safetensors"):
            path.unlink()
        tower_file = "tower.safetensors" if layout == "shard of its own" else "text.safetensors"
        files = dict.fromkeys(text, "text.safetensors") | dict.fromkeys(tower, tower_file)
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
        file_of = dict.fromkeys(files, "model.safetensors") if layout == "one file beside an index" else files
        for file in {file_of[name] for name in kept}:
            save_file({name: tensor for name, tensor in kept.items() if file_of[name] == file}, tmp_path / file)
    config = read_config(tmp_path)
    assert bool(config.vision) == has_tower
    assert config.no_vision_reason == (None if has_tower else "its checkpoint has no vision tower")


def test_a_copy_of_only_the_small_files_gives_the_same_config(checkpoint, tmp_path):
    for name, model in enumerate([checkpoint(None, "glm5_next", tower=True), checkpoint(None, "glm5_next")]):
        copy = shutil.copytree(model.folder, tmp_path / str(name), ignore=shutil.ignore_patterns("*.safetensors"))
        assert read_config(copy) == read_config(model.folder)


@pytest.mark.parametrize("quantisation", QUANTISATION_CONFIGS)
def test_no_build_is_expected_to_quantise_the_tower(tmp_path, quantisation):
    config = config_with(tmp_path, quantization_config=QUANTISATION_CONFIGS[quantisation])
    assert config.scheme_of("model.language_model.layers.1.mlp.experts.0.gate_proj.weight")
    assert config.scheme_of("model.visual.blocks.1.mlp.gate_proj.weight") is None
