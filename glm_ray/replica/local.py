"""One rank on the caller's own thread, with no executor and no links: for `LLM`, the benchmarks and the tests."""

from collections.abc import Callable

import torch

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Role, Settings
from glm_ray.kv_cache.host.shared_memory import new_shared_file
from glm_ray.models.loader.locating import locate
from glm_ray.power.telemetry import open_meter
from glm_ray.replica.engine import Engine
from glm_ray.sampling.logits_processors import LogitsProcessors
from glm_ray.worker.gpu_device import gpu_id
from glm_ray.worker.worker import Worker


def _silent(progress: str) -> None:
    pass


def local_worker(settings: Settings, role: Role = "decode", report: Callable[[str], None] = _silent) -> Worker:
    """`settings` has a real device and dtype. On a GPU host it takes torch's current device."""
    if settings.num_ranks != 1:
        raise ValueError("one process holds one rank: set the parallel sizes to 1, or use an executor")
    device = torch.device("cuda", torch.cuda.current_device()) if settings.device == "cuda" else torch.device("cpu")
    worker = Worker(settings, read_config(locate(settings, weights=False)), role, 0, device, report)
    if settings.device == "cuda" and settings.power_limit_ceiling_watts:
        open_meter([gpu_id(device)], settings.power_limit_ceiling_watts)
    report("planning memory")
    worker.plan(worker.measure(settings))
    needs_weights = settings.load_format != "dummy"
    worker.load(locate(settings, weights=needs_weights, on_progress=lambda done: report(f"downloading: {done}")))
    worker.allocate(worker.join())
    if worker.runner.limits.num_host_pages:
        with new_shared_file() as path:
            worker.map_host_cache(path)
    return worker


def local_engine(
    settings: Settings, processors: LogitsProcessors | None = None, report: Callable[[str], None] = _silent
) -> Engine:
    worker = local_worker(settings.model_copy(update={"mode": "colocated"}), report=report)
    return Engine(worker.new_scheduler(), worker.runner.launch, processors=processors, copier=worker.host_copier)
