"""Two replicas exchange KV only if they have loaded the same weights."""

import shutil

import pytest

from glm_ray.config.settings import Settings
from glm_ray.replica.local import local_worker
from tests.support.checkpoints import damaged_copy
from tests.support.comparison import SMALL_SIZES


def weights_id(folder):
    return local_worker(Settings.parse(SMALL_SIZES | {"model": str(folder), "tensor_parallel_size": 1})).weights_id


@pytest.mark.parametrize(
    ("quantisation", "name"),
    [(None, "1.mlp.experts.3.down_proj.weight"), ("block", "0.self_attn.o_proj.weight_scale_inv")],
)
def test_one_number_that_changes_in_a_folder_changes_the_handshake(checkpoint, tmp_path, quantisation, name):
    original = checkpoint(quantisation).folder
    folder = damaged_copy(original, tmp_path, name, (0, 0), 0.125)
    changed = weights_id(folder)
    shutil.copytree(original, folder, dirs_exist_ok=True)
    assert changed != weights_id(folder) == weights_id(original)


def test_the_same_numbers_in_another_order_are_other_weights(checkpoint, tmp_path):
    model, name = checkpoint(), "model.layers.0.self_attn.k_proj.weight"
    swapped = damaged_copy(model.folder, tmp_path, name, [0, 1], model.tensors[name][[1, 0]])
    assert weights_id(swapped) != weights_id(model.folder)
