"""Waits for a version's requests to end. Deleting it would stop its Admission at once, and its pools in a minute."""

import asyncio

from glm_ray.tools.bench.server import Server
from glm_ray.tools.rollout.watch import POLL_PERIOD_S

_QUIET_S = 1.0  # long enough for every proxy to learn of a new route, and for every ingress to report
_SILENT_S = 30.0  # a version that can't say how busy it is for this long counts as dead
_STUCK_S = 600.0  # and so does one whose requests make no progress for this long
_IN_PROGRESS = "glm_ray_requests_in_progress"
_SIGNS_OF_PROGRESS = (_IN_PROGRESS, "glm_ray_inter_token_seconds_count", "glm_ray_kv_tokens_in_use")


async def drain(server: Server, timeout_s: float | None) -> str | None:
    """Returns None once the server is idle, or else why it was given up on, as the rest of a sentence about it."""
    loop = asyncio.get_running_loop()
    started_s = busy_at_s = answered_at_s = progressed_at_s = loop.time()
    progress: list[float] = []
    while loop.time() - busy_at_s < _QUIET_S:
        await asyncio.sleep(POLL_PERIOD_S)
        scrape = await server.scrape()
        now_s = loop.time()
        if scrape and _IN_PROGRESS in scrape:
            answered_at_s = now_s
            earlier, progress = progress, [scrape.total(sign) for sign in _SIGNS_OF_PROGRESS]
            if progress != earlier:
                progressed_at_s = now_s
            if scrape.total(_IN_PROGRESS) == 0:
                continue
        busy_at_s = now_s
        if now_s - answered_at_s > _SILENT_S:
            return "does not answer"
        if now_s - progressed_at_s > _STUCK_S:
            return f"has made no progress for {_STUCK_S:g} s"
        if timeout_s is not None and now_s - started_s > timeout_s:
            return "has outlasted --drain-timeout"
    return None
