"""Runs checks in child processes, so that a kernel that crashes or a link that hangs is a finding like any other."""

import asyncio
import os
import signal
from collections import deque
from contextlib import suppress

import msgspec

from glm_ray.tools.children import start_module
from glm_ray.tools.doctor.findings import MARK, Finding

_LINE_BYTES = 2**24


async def probe(arguments: list[str], on_gpus: bool, timeout_s: float) -> list[Finding]:
    """`arguments` are those of `python -m glm_ray.tools.doctor`."""
    environment = {"TRITON_INTERPRET": "0"} if on_gpus else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = await start_module(
        "glm_ray.tools.doctor",
        *arguments,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        variables=environment,
        limit=_LINE_BYTES,
    )
    assert process.stdout
    between_checks = Finding(arguments[0], "running", advice="Install glm-ray again, in a new environment.")
    running = between_checks  # what is blamed if the process crashes or hangs now
    findings: list[Finding] = []
    last_lines = deque[str](maxlen=3)
    try:
        while line := (await asyncio.wait_for(process.stdout.readline(), timeout_s)).decode(errors="replace"):
            if not line.startswith(MARK):
                last_lines += line.strip().splitlines()
            elif (finding := msgspec.json.decode(line.removeprefix(MARK), type=Finding)).status == "running":
                running = finding
            else:
                findings.append(finding)
                running = between_checks
        status = await process.wait()
        failure = f"its process ended with status {status}: {' '.join(last_lines)[-600:]}" if status else None
    except TimeoutError:
        failure = f"no result in {timeout_s:g} s (--timeout)"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its compilers
        await process.wait()
    if failure:
        findings.append(Finding(running.check, "FAILED", failure, running.advice))
    return findings


async def probe_together(all_arguments: list[list[str]], on_gpus: bool, timeout_s: float) -> list[Finding]:
    """Runs ranks that wait for each other, so the first failure ends them all."""
    probes = [asyncio.ensure_future(probe(arguments, on_gpus, timeout_s)) for arguments in all_arguments]
    try:
        for next_done in asyncio.as_completed(probes):
            findings = await next_done
            if any(finding.status == "FAILED" for finding in findings):
                return findings
        return [finding for task in probes for finding in task.result()]
    finally:
        for task in probes:
            task.cancel()
        await asyncio.gather(*probes, return_exceptions=True)
