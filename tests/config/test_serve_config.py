import pytest

from glm_ray.config import serve_config
from glm_ray.errors import DeploymentError

START = "applications:\n  - import_path: glm_ray.app:build\n    args:\n      model: m\n"


def load(tmp_path, lines):
    (path := tmp_path / "deploy.yaml").write_text(START + "".join(f"      {line}\n" for line in lines))
    return serve_config.load(path)["applications"][0]["args"]


def test_a_key_that_is_written_twice_is_refused_with_both_lines(tmp_path):
    with pytest.raises(DeploymentError, match="`decode` is at line 5, and again at 7"):
        load(tmp_path, ["decode: {max_num_seqs: 8}", "prefill: {}", '"decode": {tensor_parallel_size: 2}'])


def test_a_key_may_replace_one_that_was_merged_in(tmp_path):
    lines = ["prefill: &both {max_num_seqs: 8, tensor_parallel_size: 2}", "decode: {<<: *both, max_num_seqs: 9}"]
    assert load(tmp_path, lines)["decode"] == {"max_num_seqs": 9, "tensor_parallel_size": 2}
