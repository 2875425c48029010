"""All that a stage needs of its host besides its ranks: files, shared memory and NVML. No torch."""

import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.ipc.power import GpuReading
from glm_ray.kv_cache.host.shared_memory import new_shared_file
from glm_ray.models.loader.download import DownloadProgress
from glm_ray.models.loader.locating import locate
from glm_ray.models.loader.stage_tensors import StageTensors
from glm_ray.power.telemetry import Meter, count_linked, open_meter, survey_gpus
from glm_ray.replica.hosts.weight_samples import sample_weights


class OpenedHost(NamedTuple):
    name: str
    address: str  # on which its ranks listen
    config: ModelConfig  # by its own files
    rendezvous_path: str


class HostReadings(NamedTuple):
    gpus: list[GpuReading]
    now_s: float  # by the same clock


class StageHost:
    """It lives in a process on the stage's host. Each call comes on a thread of its own."""

    def __init__(self, settings: Settings, address: str) -> None:
        self._settings, self._address = settings, address
        self._scratch, self._host_cache = ExitStack(), ExitStack()
        self._download_progress: DownloadProgress | None = None

    def open(self) -> OpenedHost:
        config = read_config(locate(self._settings, weights=False))
        # It stays until the end, since NCCL's monitor keeps reading its store.
        scratch = self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="glm-ray-"))
        return OpenedHost(socket.gethostname(), self._address, config, str(Path(scratch, "rendezvous")))

    def count_linked(self, gpu_ids: list[str]) -> int:
        gpus = {gpu.id: gpu for gpu in survey_gpus()}
        return count_linked([gpus[gpu_id] for gpu_id in gpu_ids if gpu_id in gpus])

    def open_meter(self, gpu_ids: list[str]) -> bool:
        """Whether NVML can read these GPUs."""
        if meter := open_meter(gpu_ids, self._settings.power_limit_ceiling_watts):
            self._meter = meter
        return meter is not None

    def restart_meter(self, gpu_ids: list[str]) -> None:
        self._meter = Meter(gpu_ids)

    def read_meter(self) -> HostReadings:
        return HostReadings(self._meter.read(), time.monotonic())

    def download(self, tensors: StageTensors) -> Path:
        def on_progress(progress: DownloadProgress) -> None:
            self._download_progress = progress

        needs_weights = self._settings.load_format != "dummy"
        return locate(self._settings, weights=needs_weights, on_progress=on_progress, tensors=tensors)

    def download_progress(self) -> DownloadProgress | None:
        return self._download_progress

    def sample_weights(self, folder: Path, tensors: StageTensors, uses_draft_layer: bool) -> set[str]:
        return set() if self._settings.load_format == "dummy" else sample_weights(folder, tensors, uses_draft_layer)

    def open_host_cache(self) -> str:
        """The path of an empty file for the stage's ranks to map."""
        return self._host_cache.enter_context(new_shared_file())

    def close_host_cache(self) -> None:
        """The memory then goes with the last rank that has mapped it."""
        self._host_cache.close()

    def close(self) -> None:
        self.close_host_cache()
        self._scratch.close()
