"""The child that checks an application against this host and downloads its model, before Ray starts.

It is a process of its own so that it runs with the application's `env_vars`, and takes torch with it when it ends.
"""

import logging

from glm_ray.api.http.keys import ApiKeys
from glm_ray.api.served_model import ServedModel
from glm_ray.cli import gpus
from glm_ray.cli.flags import flag_of
from glm_ray.cli.plan_report import shape
from glm_ray.cli.planning import ApplicationPlan, Host, Replicas, choose_layout, plan_application, plan_one_of_each
from glm_ray.cli.serve.events import Activity, Emit, LayoutChosen, Notice, run_child
from glm_ray.cli.serve.jobs import PrepareJob
from glm_ray.config import hardware
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.log import logger
from glm_ray.models.loader.download import DownloadProgress
from glm_ray.models.loader.locating import locate, pin_for_start
from glm_ray.power.telemetry import check_ceiling


def prepare(job: PrepareJob, emit: Emit) -> None:
    def show_download(progress: DownloadProgress) -> None:
        emit(Activity("Download", str(progress)))

    settings = Settings.parse(job.args)
    ApiKeys(settings, job.http_host)
    emit(Activity("Check", f"reading {settings.model}"))
    pinned = pin_for_start(settings, show_download)
    config = ServedModel.read(pinned, locate(pinned, weights=False)).config

    emit(Activity("Check", "planning memory"))
    host = gpus.this_host()
    if job.chooses_layout:
        layout = choose_layout(settings, config, host)
        settings = settings.model_copy(update=layout)
        emit(LayoutChosen(layout))
    replicas = hardware.wanted_replicas(settings, job.deployments)
    plan = _plan(settings, config, host, replicas, emit)
    if plan.settings.device == "cuda":
        limits_watts = {gpu.id: gpu.limit_watts for gpu in gpus.visible()}
        for pool in plan.pools.values():
            check_ceiling(limits_watts, pool.settings.power_limit_ceiling_watts)
    plan.check_host_cache()
    if plan.caveat:
        emit(Notice(f"It fits, {plan.caveat}."))
    emit(Activity("Check", _summary(plan), is_done=True))

    if pinned.revision:  # a folder has none
        folder = locate(pinned, weights=settings.load_format != "dummy", on_progress=show_download)
        emit(Activity("Download", f"the files are in {folder}", is_done=True))


def _plan(settings: Settings, config: ModelConfig, host: Host, replicas: Replicas, emit: Emit) -> ApplicationPlan:
    """Raises unless it fits. With too few GPUs, the error names a layout that has been planned for them."""
    try:
        hosts = dict.fromkeys(settings.roles, host)
        plan = plan_application(settings, config, hosts, replicas, lambda text: emit(Notice(text)))
    except hardware.TooFewGpusError as error:
        if not host.num_gpus:
            raise DeploymentError("device: cuda needs a GPU, and this host shows none. Try `glm-ray doctor`.") from None
        if settings.pipeline_parallel_size > 1 or settings.prefill or settings.decode:
            raise DeploymentError(
                f"{error} To use other hosts too, join them in a cluster and give --address."
            ) from None
        layout = choose_layout(settings.model_copy(update={"device": "cuda"}), config, host)
        flags = " ".join(f"{flag_of(key)} {value}" for key, value in layout.items())
        smaller = settings.model_copy(update=layout)
        try:
            plan_one_of_each(smaller, config, host).check_fit()
        except DeploymentError as second_error:
            raise DeploymentError(f"{error.shortage} With {flags}, it fails too. {second_error}") from None
        replica_advice = ", and one replica of each pool" if sum(replicas.values()) > len(settings.roles) else ""
        raise DeploymentError(f"{error.shortage} It fits with {flags}{replica_advice}.") from None
    try:
        plan.check_fit()
    except DeploymentError as error:
        if plan.settings.device != "cuda":
            raise
        raise DeploymentError(f"{error} GPUs on this host: {host.num_gpus}.") from None
    return plan


def _summary(plan: ApplicationPlan) -> str:
    settings, limits = plan.settings, plan.pools["decode"].limits
    shapes = " and ".join(dict.fromkeys(shape(pool.settings) for pool in plan.pools.values()))
    on_host = f", and {limits.host_tokens:,} on the host" if limits.host_tokens else ""
    return (
        f"it fits on {settings.device} in {settings.dtype}: {settings.mode}, {shapes}, "
        f"KV for {limits.pool_tokens:,} tokens{on_host}"
    )


class _ShowLog(logging.Handler):
    """The few lines that come from here, such as a download's size, are all worth showing."""

    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit_event = emit

    def emit(self, record: logging.LogRecord) -> None:
        self._emit_event(Notice(record.getMessage()))


def _prepare_and_show_log(job: PrepareJob, emit: Emit) -> None:
    logger.setLevel(logging.INFO)
    logger.addHandler(_ShowLog(emit))
    prepare(job, emit)


if __name__ == "__main__":
    run_child(_prepare_and_show_log, PrepareJob)
