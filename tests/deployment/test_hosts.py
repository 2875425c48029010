"""Stages that share no files, and pools that must agree on the weights whatever their layouts."""

import os
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from glm_ray.errors import DeploymentError
from glm_ray.replica.hosts.stage_host import StageHost
from tests.support.by_layer import parts_in, saved_by_layer
from tests.support.checkpoints import random_prompt
from tests.support.comparison import CHUNK, assert_matches
from tests.support.deployment import Deployment, small
from tests.support.families import FAMILIES, full_unless
from tests.support.hub import REPOSITORY, Hub


def host_cache_files(pid):
    links = Path(f"/proc/{pid}/fd").iterdir()
    return {link.stat().st_ino for link in links if link.exists() and "glm-ray-host-cache" in os.readlink(link)}


@pytest.mark.parametrize("family", [full_unless(family == "glm5_next", family) for family in FAMILIES])
def test_each_stage_serves_from_its_own_downloads_and_host_cache(checkpoint, tmp_path, monkeypatch, family):
    model, folders, one_at_a_time = checkpoint(None, family, drafts=True), {}, threading.Lock()

    def download(host, tensors, download=StageHost.download):
        with one_at_a_time:
            monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / f"from-layer-{tensors.stage.layers.start}"))
            folders[tensors.stage.layers.start] = folder = download(host, tensors)
        return folder

    monkeypatch.setattr(StageHost, "download", download)
    args = small(model, mode="colocated", pipeline_parallel_size=2, host_cache_gib=0.01) | {"model": REPOSITORY}
    with Hub() as hub:
        hub.serve_this_process(monkeypatch, tmp_path)
        args["revision"] = hub.push(saved_by_layer(model, tmp_path / "repository"))
        with Deployment(tmp_path, args | {"speculative_method": "mtp", "speculative_tokens": 2}) as server:
            assert_matches(model, prompt := random_prompt(2 * CHUNK), server.complete(prompt))
            [replica] = server.replicas()
            [last_cache], [first_cache] = map(host_cache_files, replica["shard_pids"])
            assert first_cache != last_cache and not host_cache_files(os.getpid()) & {first_cache, last_cache}

    cut, num_layers = max(folders), model.config["num_hidden_layers"]
    assert parts_in(folders[0]) == {"embedding", *(f"layer-{layer}" for layer in range(cut))}
    assert parts_in(folders[cut]) == {"embedding", "head", *(f"layer-{layer}" for layer in range(cut, num_layers + 1))}
    assert (replica["tensor_parallel_size"], replica["pipeline_parallel_size"]) == (1, 2)
    assert replica["stages"] == [
        {"host": "127.0.0.1", "first_layer": 0, "last_layer": cut - 1},
        {"host": "127.0.0.1", "first_layer": cut, "last_layer": num_layers - 1},
    ]


def test_a_pool_with_another_layout_and_other_weights_is_refused(checkpoint, tmp_path, monkeypatch):
    model, name = checkpoint(), "model.layers.0.self_attn.o_proj.weight"
    tuned = saved_by_layer(model, tmp_path / "tuned", {name: model.tensors[name] * 1.01})
    monkeypatch.setattr(StageHost, "download", lambda _, tensors: model.folder if tensors.stage.is_last else tuned)
    deployment = Deployment(tmp_path, small(model, prefill={"pipeline_parallel_size": 2}))
    with pytest.raises(DeploymentError, match="differ from those that this deployment's first replica"), deployment:
        pass
