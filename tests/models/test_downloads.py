"""`revision` and the one download path, against a stand-in for the hub."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from huggingface_hub import constants, file_download, hf_hub_download
from huggingface_hub.utils import WeakFileLock, _http
from safetensors.numpy import save

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.models.loader import demo, download, retries
from glm_ray.models.loader.locating import fetch_config, locate, pin, pin_for_start
from tests.support.commands import invoke
from tests.support.families import CONFIGS, TOWER, on_disk
from tests.support.hub import REPOSITORY, Hub
from tests.support.server import ROOT, serve_config

CONFIG = on_disk(CONFIGS["glm4_moe"])
INDEX = "model.safetensors.index.json"
SHARDS = [f"model-{number}.safetensors" for number in range(3)]
TEXTS = {"config.json": json.dumps(CONFIG).encode(), "tokenizer.json": b"{ }", "chat_template.jinja": b"a template"}
START = """
from glm_ray.models.loader.locating import locate, pin
from glm_ray.config.settings import Settings
print(locate(pin(Settings(model="some/model")), weights=True))
"""


def sharded(version="old", listed=None):
    """Each shard has 10 MB, so that the disk's figures show in an error."""
    weight_map = {f"model.layers.{layer}.weight": name for layer, name in enumerate(SHARDS)} | (listed or {})
    shards = {name: f"{version} {name}".encode().ljust(10**7) for name in SHARDS}
    return TEXTS | shards | {INDEX: json.dumps({"weight_map": weight_map}).encode()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start(model=REPOSITORY, **args):
    return locate(pin_for_start(Settings(model=model, **args)), weights=True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """All pauses, the client's and ours, are cut short."""
    with Hub() as hub:
        hub.serve_this_process(monkeypatch, tmp_path)
        for module in (_http, file_download):
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        for name in ("_FEW_PAUSES_S", "_MANY_PAUSES_S"):
            monkeypatch.setattr(retries, name, [pause_s / 10_000 for pause_s in getattr(retries, name)])
        yield hub


def test_a_replica_that_starts_after_an_upstream_push_gets_the_deployments_commit(hub, tmp_path, caplog):
    hub.has_listing, old = True, hub.push(sharded("old"))
    with caplog.at_level("INFO", "ray.serve"):
        settings = pin(Settings(model=REPOSITORY))
    locate(settings, weights=False)  # as the builder does
    new = hub.push(sharded("new"))
    shutil.rmtree(tmp_path / "hub")  # as on another host
    assert contents(locate(settings, weights=True)) == sharded("old")
    assert settings.revision == old and old in caplog.text
    assert contents(start()) == sharded("new") and pin(Settings(model=REPOSITORY)).revision == new
    assert contents(locate(settings, weights=True)) == sharded("old") and pin(settings) == settings


def test_modelopts_file_is_fetched_only_if_the_config_declares_no_format(hub):
    modelopt = {"hf_quant_config.json": json.dumps({"quantization": {"quant_algo": "NVFP4"}}).encode()}
    hub.push(TEXTS | modelopt)
    assert [scheme.bits for scheme in fetch_config(pin(Settings(model=REPOSITORY))).quantisation.schemes] == [4]
    fp8 = CONFIG | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    files = sharded() | {"config.json": json.dumps(fp8).encode()}
    hub.push(files | modelopt)
    assert contents(start()) == files


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    tagged, proposed, main = (hub.push(TEXTS, ref) for ref in ("v1@2", "refs/pr/1", "main"))
    expected = {None: main, "v1@2": tagged, "refs/pr/1": proposed, tagged: tagged, f"main@{tagged}": tagged}
    assert {name: pin(Settings(model=REPOSITORY, revision=name)).revision for name in expected} == expected


def test_a_folder_takes_no_revision_and_a_mistyped_one_is_not_sent_to_the_hub(hub, tmp_path):
    with pytest.raises(DeploymentError, match=r"revision: v1 is for a Hugging Face id.*is a folder. Remove"):
        start(str(tmp_path), revision="v1")
    with pytest.raises(DeploymentError, match="not a folder on this host"):
        start(str(tmp_path / "absent"))


@pytest.mark.parametrize("explains_404", [True, False])
@pytest.mark.parametrize(
    "needed",
    [
        sharded(),
        sharded() | {"mtp.safetensors": b"not in the index"},
        sharded(listed={f"model.layers.{CONFIG['num_hidden_layers']}.eh_proj.weight": "dropped.safetensors"}),
        TEXTS | {"model.safetensors": b"whole", "generation_config.json": b"{}"},
    ],
    ids=["shards", "unlisted draft layer", "dropped draft layer", "one file"],
)
def test_it_fetches_what_is_needed_once_and_then_never_asks_again(hub, needed, explains_404):
    hub.push(needed | {"other-format.safetensors": b"unlisted", "README.md": b"words"})
    hub.explains_404, settings = explains_404, pin(Settings(model=REPOSITORY))
    assert not any("safetensors" in name for name in contents(locate(settings, weights=False)))
    assert contents(locate(settings, weights=True)) == needed and hub.downloads() == sorted(needed)
    hub.requests.clear()
    assert contents(locate(pin(settings), weights=True)) == needed and not hub.requests


def test_progress_counts_the_bytes_that_have_arrived_of_those_that_were_missing(hub, monkeypatch):
    monkeypatch.setattr(download, "_PROGRESS_PERIOD_S", 0.01)
    hub.push(sharded())
    settings, reports, two_have_arrived = pin_for_start(Settings(model=REPOSITORY)), [], threading.Event()

    def on_progress(progress):
        reports.append(str(progress))
        if reports[-1] == "20 of 30 MB":
            two_have_arrived.set()

    hub.before_get = lambda name: name == SHARDS[2] and two_have_arrived.wait(60)
    locate(settings, weights=True, on_progress=on_progress)
    assert two_have_arrived.is_set() and reports[-1] == "30 of 30 MB"
    reports.clear()
    locate(settings, weights=True, on_progress=on_progress)
    assert not reports


SEEING = on_disk(CONFIGS["glm5_next"] | {"vision_config": TOWER})
TOWER_SHARD = {"model.visual.patch_embed.proj.weight": "tower.safetensors"}


def seeing(listed=TOWER_SHARD):
    processor = json.dumps({"image_processor": {"max_image_tokens": 99}}).encode()
    return sharded(listed=listed) | {"config.json": json.dumps(SEEING).encode(), "processor_config.json": processor}


@pytest.mark.parametrize(
    ("files", "max_image_tokens"),
    [
        (seeing() | {"tower.safetensors": b"tower"}, 99),
        (seeing(), None),
        (seeing(listed={}), None),
        (
            TEXTS
            | {"config.json": json.dumps(SEEING).encode(), "preprocessor_config.json": b'{"max_image_tokens": 77}'}
            | {"model.safetensors": save({"text": np.ones(1)})},
            77,
        ),
    ],
    ids=["tower", "listed but dropped", "dropped", "one file, whose header comes too late to count"],
)
def test_whether_there_is_a_tower_is_settled_before_the_weights_arrive(hub, files, max_image_tokens):
    hub.push(files)
    settings = pin(Settings(model=REPOSITORY))
    planned, before = fetch_config(settings), read_config(locate(settings, weights=False))
    assert not any(name.endswith(".safetensors") for name in hub.downloads())
    assert contents(folder := locate(settings, weights=True)) == files
    assert planned == before == read_config(folder)
    assert (before.vision and before.vision.max_image_tokens) == max_image_tokens
    hub.requests.clear()
    locate(settings, weights=True)
    assert not hub.requests


def test_the_towers_shard_is_downloaded_only_once_it_is_wanted(hub):
    hub.push(files := seeing() | {"tower.safetensors": b"tower"})
    assert contents(folder := start(language_model_only=True)) == seeing()
    assert read_config(folder).vision
    assert contents(start()) == files


def test_dummy_weights_need_only_a_config(hub):
    hub.push(only := {"config.json": TEXTS["config.json"]})
    assert contents(locate(Settings(model=REPOSITORY, load_format="dummy"), weights=False)) == only


@pytest.mark.parametrize("outage", ["offline", "refused", 503, 401])
@pytest.mark.parametrize("filled_by", ["glm-ray", "another program"])
def test_a_warm_cache_needs_no_hub(hub, monkeypatch, outage, filled_by):
    hub.push(sharded())
    if filled_by == "glm-ray":
        start()
    else:
        for name in sharded():
            hf_hub_download(REPOSITORY, name)
    if outage == "refused":
        hub.__exit__()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    hub.status = outage
    assert contents(start()) == sharded()


def test_a_cold_cache_offline_says_so_and_names_the_commits_that_it_has(hub, monkeypatch):
    commit = hub.push(sharded())
    locate(Settings(model=REPOSITORY, revision=commit), weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DeploymentError, match=f"HF_HUB_OFFLINE is set. This host has files of {commit}"):
        start()
    with pytest.raises(DeploymentError, match=f"{INDEX}.*not in this host's cache"):
        start(revision=commit)


def test_a_file_is_not_taken_for_absent_while_the_hub_fails_or_a_mirror_lags(hub):
    commit = hub.push(sharded())
    hub.explains_404, upstream, hub.commits = False, hub.commits, {}
    with pytest.raises(DeploymentError, match="404"):
        locate(Settings(model=REPOSITORY, revision=commit), weights=True)
    hub.commits = upstream
    hub.faults["HEAD", "chat_template.jinja"], hub.faults["HEAD", INDEX] = [503] * 20, [429] * 20
    assert contents(start()) == sharded()


def test_failed_requests_are_repeated_and_a_broken_transfer_is_resumed(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10**5)
    hub.has_listing = True
    hub.push(sharded())
    hub.faults["GET", SHARDS[0]] = [500, 502, 503, 504]
    hub.faults["HEAD", SHARDS[1]] = [503] * 20
    hub.faults["GET", SHARDS[2]] = ["cut"]
    assert contents(start()) == sharded()
    assert [first for *request, first in hub.requests if request == ["GET", SHARDS[2]]] == [0, 7_500_000]


def test_an_expired_link_to_the_cdn_is_requested_again(hub):
    with Hub() as hub.cdn:
        hub.push(sharded()), hub.cdn.push(sharded())
        hub.cdn.faults["GET", SHARDS[0]] = [403]
        assert contents(start()) == sharded() and hub.cdn.downloads().count(SHARDS[0]) == 2


def test_a_download_that_was_given_up_goes_on_from_its_finished_files(hub):
    hub.push(sharded())
    hub.faults["GET", SHARDS[1]] = [502] * 36
    with pytest.raises(DeploymentError, match=f"{SHARDS[1]} of some/model.*36 tries failed, the last with: status 502"):
        start()
    assert contents(start()) == sharded()
    assert [hub.downloads().count(name) for name in SHARDS] == [1, 37, 1]


@pytest.mark.parametrize(
    ("args", "dropped", "fault", "cause"),
    [
        ({"model": "some/typo"}, [], None, "config.json of some/typo.*401.*private, gated or misspelt.*HF_TOKEN"),
        ({"model": "not an/id/at all"}, [], None, "neither a folder nor a repository's id"),
        ({"revision": "v9"}, [], None, "at revision v9. It has no such revision"),
        ({"revision": "f" * 40}, [], None, "It has no such revision"),
        ({}, ["tokenizer.json"], None, "supply tokenizer.json.*404"),
        ({}, [SHARDS[2]], None, f"supply {SHARDS[2]}.*404"),
        ({}, [INDEX], None, f"supply model.safetensors of.*404.*{INDEX}"),
        ({}, [], 403, f"supply {SHARDS[0]}.*403.*HF_TOKEN"),
    ],
)
def test_a_refusal_fails_at_once_before_any_weight_and_says_why(hub, caplog, args, dropped, fault, cause):
    hub.push({name: content for name, content in sharded().items() if name not in dropped})
    hub.faults["HEAD", SHARDS[0]] = [fault]
    with pytest.raises(DeploymentError, match=cause):
        start(**args)
    assert "trying again" not in caplog.text and not set(hub.downloads()) & set(SHARDS)


@pytest.mark.parametrize("weight_map", [None, [], {"a": 1}, {"a": "../outside"}])
def test_a_broken_index_is_named(hub, weight_map):
    hub.push(TEXTS | {INDEX: json.dumps({"weight_map": weight_map}).encode()})
    with pytest.raises(DeploymentError, match=f"{INDEX} should have a weight_map"):
        start()


def test_the_disk_must_hold_only_what_is_missing(hub, monkeypatch):
    def with_free(count):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=count))

    hub.has_listing = True
    hub.push(sharded())
    with_free(2 * 10**7)
    with pytest.raises(DeploymentError, match=r"needs another 0.03 GB in .*hub, and this host has 0.02 GB free"):
        start()
    assert not set(hub.downloads()) & set(SHARDS)
    with_free(3 * 10**7)
    start()
    hub.push(changed := sharded() | {SHARDS[0]: sharded("new")[SHARDS[0]]})
    with_free(10**7)
    assert contents(start()) == changed


def test_what_a_killed_download_left_makes_room_and_a_live_download_is_left_alone(hub, tmp_path, monkeypatch):
    hub.has_listing = True
    hub.push(sharded())
    locate(Settings(model=REPOSITORY), weights=False)
    blobs, locks = tmp_path / "hub/models--some--model/blobs", tmp_path / "hub/.locks/models--some--model"
    orphan, live = blobs / "dead.0123abcd.incomplete", blobs / "live.4567cdef.incomplete"
    orphan.touch(), live.touch()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if orphan.exists() else 10**9))
    with WeakFileLock(locks / "live.lock"):
        assert contents(start()) == sharded()
    assert list(blobs.glob("*.incomplete")) == [live]


def test_a_disk_that_fills_up_meanwhile_fails_at_once(hub, monkeypatch, caplog):
    def write(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    hub.push(sharded())
    locate(Settings(model=REPOSITORY), weights=False)
    monkeypatch.setattr(file_download, "http_get", write)
    with pytest.raises(DeploymentError, match=r"Can't write to .*No space left on device"):
        start()
    assert "trying again" not in caplog.text


def test_two_replicas_on_a_host_share_one_parallel_download(hub, tmp_path):
    together = threading.Barrier(len(SHARDS), timeout=60)
    commit, hub.before_get = hub.push(sharded()), lambda name: name in SHARDS and together.wait()
    options = {"env": os.environ | hub.environment(tmp_path), "cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
    replicas = [subprocess.Popen([sys.executable, "-c", START], **options) for _ in range(2)]
    folder = tmp_path / "hub/models--some--model/snapshots" / commit
    assert [replica.communicate()[0] for replica in replicas] == [f"{folder}\n"] * 2
    assert contents(folder) == sharded() and hub.downloads() == sorted(sharded()) and not together.broken


def test_the_demo_is_rewritten_once_for_each_commit_of_its_source(hub, monkeypatch):
    rewritten = []
    monkeypatch.setattr(demo, "rewrite", lambda source, target: rewritten.append(shutil.copytree(source, target)))
    hub.repository, hub.explains_404 = demo.SOURCE, False
    texts = dict.fromkeys(["config.json", *demo.COPIED], b"{}")
    old = hub.push(texts | {"model.safetensors": b"old"})
    assert contents(start("demo"))["model.safetensors"] == b"old"
    hub.push(texts | {"model.safetensors": b"new"})
    assert contents(start("demo"))["model.safetensors"] == b"new"
    hub.status = 503
    assert [contents(start("demo", revision=name))["model.safetensors"] for name in (None, old)] == [b"new", b"old"]
    assert len(rewritten) == 2


def test_plan_reads_only_the_config_of_its_revision(hub, tmp_path):
    tagged = hub.push(sharded(), "v1")
    hub.push({"config.json": b'{"model_type": "llama"}'})
    args = {"model": REPOSITORY, "revision": "v1", "device": "cpu", "tensor_parallel_size": 1}
    (path := tmp_path / "deploy.yaml").write_text(yaml.safe_dump(serve_config(args, (), "glm_ray.app:build")))
    result = invoke("plan", path)
    assert result.exit_code == 0 and f"some/model at {tagged}," in result.stdout
    assert hub.downloads() == ["config.json"]


def test_only_a_start_changes_what_a_branch_means_while_the_hub_is_down(hub, tmp_path):
    def start_without_hub():
        hub.status = 503
        found, hub.status = contents(start()), None
        return found

    hub.has_listing = True
    hub.push(sharded("old"))
    locate(Settings(model=REPOSITORY), weights=True)
    new = hub.push(sharded("new"))
    args = {"model": REPOSITORY, "device": "cpu", "tensor_parallel_size": 1}
    (path := tmp_path / "deploy.yaml").write_text(yaml.safe_dump(serve_config(args, (), "glm_ray.app:build")))
    planned = invoke("plan", path)
    locate(pin(Settings(model=REPOSITORY)), weights=False)  # as a rollout's checks do
    assert start_without_hub() == sharded("old") and new in planned.stdout
    start(revision=f"main@{new}")  # as its candidate does
    assert start_without_hub() == sharded("new")
