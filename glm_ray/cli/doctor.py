"""`glm-ray doctor`: runs the checks in order, and shows what they find."""

import asyncio
import os
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from glm_ray.cli import display
from glm_ray.errors import CommandError
from glm_ray.power.telemetry import survey_gpus
from glm_ray.tools.doctor.findings import Finding
from glm_ray.tools.doctor.probes import probe, probe_together

_STYLES = {"ok": "green", "warning": "yellow", "FAILED": "bold red"}
_HOST_TIMEOUT_S, _CLUSTER_TIMEOUT_S = 600.0, 120.0  # a host's checks compile kernels


def _has_gpus() -> bool:
    """True even if the driver is broken, since that must be reported as a failure and not as a pass on the CPU."""
    has_hardware = bool(survey_gpus()) or any(Path("/dev").glob("nvidia[0-9]*"))
    return has_hardware and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _summary(findings: list[Finding], place: str) -> list[Finding]:
    """Each kernel that failed, and one line for the rest."""
    passed = sum(finding.status == "ok" for finding in findings)
    shown = [replace(finding, text=f"{place}: {finding.text}") for finding in findings if finding.status == "FAILED"]
    if passed:
        shown.append(Finding("kernels", "ok", f"{passed} of {len(findings)} match their references {place}"))
    if skipped := [finding.check for finding in findings if finding.status == "skipped"]:
        shown.append(Finding("kernels", "skipped", f"{', '.join(skipped)} need a GPU"))
    return shown


class _Report:
    def __init__(self) -> None:
        self.failures: list[str] = []
        self._console = display.console()

    def say(self, text: str) -> None:
        self._console.print(text)

    def show(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._console.print(f"{finding.status:<9}", style=_STYLES.get(finding.status), end="")
            self._console.print(f"{finding.check:<18}{finding.text}", soft_wrap=True)
            if finding.advice:
                self._console.print(f"{'':<27}{finding.advice}", soft_wrap=True)
            if finding.status == "FAILED":
                self.failures.append(finding.check)


async def _examine_host(report: _Report, on_gpus: bool, timeout_s: float) -> None:
    report.say(f"Checking this host's {'GPUs' if on_gpus else 'CPU: no GPU is in use'}.")
    report.show(software := await probe(["software", "cuda" if on_gpus else "cpu"], on_gpus, timeout_s))
    gpus = sum(finding.check.startswith("GPU ") for finding in software)
    if any(check == "torch" or check.startswith("GPU ") for check in report.failures) or (on_gpus and not gpus):
        report.show([Finding("the rest", "skipped", "kernels and links need what has failed")])
        return
    if on_gpus:
        report.say("Running the kernels. The first time, compiling them takes a few minutes.")
    places = [f"on GPU {gpu}" for gpu in range(gpus)] or ["in Triton's interpreter"]
    probes = (probe(["kernels", str(gpu)], on_gpus, timeout_s) for gpu in range(len(places)))
    for place, findings in zip(places, await asyncio.gather(*probes), strict=True):
        report.show(_summary(findings, place))
    ranks = max(2, gpus)
    if gpus == 1:
        report.say("There is one GPU, so two processes share it. Their speeds say nothing of links.")
    for link in ("all-reduce", "KV transfer"):
        with tempfile.TemporaryDirectory(prefix="glm-ray-doctor-") as folder:
            arguments = [[link, str(rank), str(ranks), folder] for rank in range(ranks)]
            findings = await probe_together(arguments, on_gpus, timeout_s)
        if link == "all-reduce":  # every rank has timed the same operation, so one line says it all
            faults = [finding for finding in findings if finding.status != "ok"]
            findings = (faults or findings)[-1:]
        report.show(findings)


async def _examine_cluster(report: _Report, address: str | None, device: str, timeout_s: float) -> None:
    from glm_ray.cli.doctor_nodes import cluster_nodes
    from glm_ray.tools.doctor.cluster.checks import check_cluster

    with cluster_nodes(address, timeout_s) as (nodes, lost):
        report.say(f"Checking the cluster's {len(nodes)} nodes." if len(nodes) > 1 else "Checking the cluster's node.")
        report.show(lost)
        async for findings in check_cluster(nodes, device, timeout_s):
            report.show(findings)


def examine(device: str, timeout_s: float | None, is_cluster: bool, address: str | None) -> None:
    if address is not None and not is_cluster:
        raise CommandError("--address names a cluster to check: add --cluster, or leave it out to check this host.")
    started_s, report = time.monotonic(), _Report()
    if is_cluster:
        asyncio.run(_examine_cluster(report, address, device, timeout_s or _CLUSTER_TIMEOUT_S))
    else:
        on_gpus = device == "cuda" or (device == "auto" and _has_gpus())
        asyncio.run(_examine_host(report, on_gpus, timeout_s or _HOST_TIMEOUT_S))
    if report.failures:
        raise CommandError(f"Failed: {', '.join(dict.fromkeys(report.failures))}.")
    print(f"Nothing failed, in {time.monotonic() - started_s:.0f} s.")
