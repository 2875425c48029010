"""What a replica does on each stage's host, with no ranks."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.config.stages import cut_into_stages
from glm_ray.errors import DeploymentError
from glm_ray.ipc.power import GpuReading
from glm_ray.models.loader.locating import pin
from glm_ray.models.loader.stage_tensors import StageTensors
from glm_ray.replica.executor import LOOPBACK, ByStage, RankDiedError
from glm_ray.replica.hosts import metering
from glm_ray.replica.hosts.metering import Meters
from glm_ray.replica.hosts.stage_host import HostReadings, OpenedHost, StageHost
from glm_ray.replica.hosts.weight_samples import sample_weights
from glm_ray.replica.startup import StartUp
from tests.support.by_layer import parts_in, saved_by_layer
from tests.support.hub import REPOSITORY, Hub

DRAFTING = {"speculative_tokens": 2, "speculative_method": "mtp"}


def tensors_by_stage(settings, config, role="decode"):
    return [StageTensors.of(settings, config, role, stage) for stage in cut_into_stages(settings, config)]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(None, "glm5_next", drafts=True, tower=True)


@pytest.mark.parametrize(
    ("role", "args", "on_first", "on_last"),
    [
        ("prefill", {}, {"tower"}, set()),
        ("decode", {}, set(), set()),
        ("decode", {"mode": "colocated"} | DRAFTING, {"tower"}, {"embedding"}),
    ],
)
def test_a_host_downloads_only_its_stage(model, tmp_path, monkeypatch, role, args, on_first, on_last):
    config, parts = read_config(model.folder), []
    with Hub() as hub:
        hub.push(saved_by_layer(model, tmp_path / "repository"))
        for stage in range(2):
            hub.serve_this_process(monkeypatch, tmp_path / f"host-{stage}")
            settings = pin(Settings(model=REPOSITORY, pipeline_parallel_size=2, **args))
            folder = StageHost(settings, LOOPBACK).download(tensors_by_stage(settings, config, role)[stage])
            assert read_config(folder) == config
            parts.append(parts_in(folder))
    assert parts == [
        {"embedding", "layer-0", "layer-1"} | on_first,
        {"layer-2", "layer-3", "layer-4", "head"} | on_last,
    ]


def test_a_folder_with_one_stages_files_has_the_whole_models_config(model, tmp_path):
    folder = saved_by_layer(model, tmp_path / "model")
    (folder / "tower.safetensors").unlink()
    assert not read_config(folder).vision
    (folder / "layer-0.safetensors").unlink()
    assert read_config(folder) == read_config(model.folder) and read_config(folder).vision


def samples(folder, role="decode", **args):
    settings, config = Settings(model=str(folder), **DRAFTING | args), read_config(folder)
    return set().union(*(sample_weights(folder, each, True) for each in tensors_by_stage(settings, config, role)))


def test_the_samples_of_the_weights_depend_on_neither_stages_nor_pool_nor_files(model, tmp_path):
    by_layer = saved_by_layer(model, tmp_path / "model")
    assert samples(model.folder) == samples(by_layer, "prefill", pipeline_parallel_size=2)


@pytest.mark.parametrize(
    "ending", ["embed_tokens.weight", "lm_head.weight", "2.mlp.experts.0.up_proj.weight", "4.eh_proj.weight"]
)
def test_another_tensor_gives_other_samples(model, tmp_path, ending):
    [name] = [name for name in model.tensors if name.endswith(ending)]
    tuned = saved_by_layer(model, tmp_path / "model", {name: model.tensors[name] * 1.01})
    assert len(samples(tuned, pipeline_parallel_size=2) - samples(model.folder)) == 1


def test_hosts_with_different_configs_are_named(checkpoint):
    config = read_config(checkpoint().folder)
    configs = {"left": config, "right": config.model_copy(update={"rms_norm_eps": 0.1})}

    async def call_hosts(method):
        return [OpenedHost(name, LOOPBACK, config, "") for name, config in configs.items()]

    start_up = StartUp("decode-0", Settings(model="m"), "decode", SimpleNamespace(call_hosts=call_hosts), print)
    with pytest.raises(DeploymentError, match="differs between left and right"):
        asyncio.run(start_up.open())


def readings(gpu_ids, clock_ahead_s=0.0):
    """Its counters last moved a second ago."""
    now_s = time.monotonic() + clock_ahead_s
    return HostReadings([GpuReading(gpu_id, 1.0, now_s - 1, 100, 100, 700, 50) for gpu_id in gpu_ids], now_s)


def taken_from(read, count):
    """What a replica hears first, if `read` answers for its two hosts."""

    async def listen():
        meters = Meters("decode-0", SimpleNamespace(call_hosts=lambda _: read()), ByStage([["a"], ["b"]]))
        taken = asyncio.Queue()
        reading = asyncio.ensure_future(meters.keep_reading(taken.put_nowait))
        try:
            return [await asyncio.wait_for(taken.get(), 10) for _ in range(count)]
        finally:
            reading.cancel()

    return asyncio.run(listen())


def test_readings_are_put_on_one_clock_however_late_an_answer_comes():
    delays_s = [0, 0.5]

    async def read():
        hosts = [readings("ab", clock_ahead_s=-5000), readings("c", clock_ahead_s=70)]
        await asyncio.sleep(delays_s.pop(0) if delays_s else 0)
        return hosts

    for gpus in taken_from(read, 2):
        offsets_s = {gpu.id: gpu.clock_offset_s for gpu in gpus}
        assert offsets_s == pytest.approx({"a": 5000, "b": 5000, "c": -70}, abs=0.25)


def test_a_gpu_that_stages_share_counts_once():
    async def read():
        return [readings("a"), readings("a")]

    assert [gpu.id for gpu in taken_from(read, 1)[0]] == ["a"]


@pytest.mark.parametrize("fault", ["has no reading", "is lost", "hangs"])
def test_one_host_without_telemetry_is_a_replica_without(monkeypatch, fault):
    monkeypatch.setattr(metering, "_READING_TIMEOUT_S", 0.05)

    async def read():
        if fault == "is lost":
            raise RankDiedError("a planted fault")
        await asyncio.sleep(60 if fault == "hangs" else 0)
        return [readings("a"), readings("")]

    assert taken_from(read, 2) == [[], []]
