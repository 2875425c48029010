"""A replica of one rank, in this process."""

from collections.abc import Callable

import torch

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Role, Settings
from glm_ray.models.loader.locating import locate
from glm_ray.replica.engine import Engine
from glm_ray.sampling.logits_processors import LogitsProcessors
from glm_ray.worker.profile_run import measure
from glm_ray.worker.worker import Worker


def _silent(progress: str) -> None:
    pass


def local_worker(settings: Settings, role: Role = "decode", report: Callable[[str], None] = _silent) -> Worker:
    """A rank that is alone, in this process, with no Ray. `settings` has a real device and dtype."""
    settings = settings.model_copy(update={"tensor_parallel_size": 1})
    device = torch.device("cuda", torch.cuda.current_device()) if settings.device == "cuda" else torch.device("cpu")
    folder = locate(settings, weights=settings.load_format != "dummy")
    worker = Worker(settings, read_config(folder), role, 0, device, report)
    worker.plan(measure(settings, worker.config))
    worker.load(folder)
    worker.allocate(worker.join(rendezvous_path=""))
    return worker


def local_engine(
    settings: Settings, processors: LogitsProcessors | None = None, report: Callable[[str], None] = _silent
) -> Engine:
    worker = local_worker(settings.model_copy(update={"mode": "colocated"}), report=report)
    return Engine(worker.new_scheduler(), worker.runner.launch, processors=processors)
