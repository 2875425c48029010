"""Repeats the requests to Hugging Face that fail, and explains those that are refused. No torch.

The hub's client resumes a broken transfer five times, and repeats a file's look-up for 23 s. But it gives up at once
on a 5xx for the file itself, which would end a download of hundreds of GB.
"""

import errno
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import FileMetadataError, HfHubHTTPError, OfflineModeIsEnabled, RevisionNotFoundError

from glm_ray.config.checkpoint_files import INDEX_FILE, UNSHARDED_FILE
from glm_ray.errors import DeploymentError
from glm_ray.log import logger

Result = TypeVar("Result")

_THREADS = 8
_FEW_PAUSES_S = (1, 2)
_MANY_PAUSES_S = (1, 2, 4, 8, 15, 30, *[60] * 29)  # half an hour, for each file
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def request_files(
    request: Callable[[str], Result], names: Sequence[str], repository: str, revision: str, is_patient: bool = True
) -> list[Result]:
    """Make one request for each file, side by side. Those that fail are repeated, and one that is refused ends all.

    Don't be patient while someone waits at a terminal, or where the cache can stand in for the answer.
    """
    pauses_s = _MANY_PAUSES_S if is_patient else _FEW_PAUSES_S
    is_over = threading.Event()

    def keep_trying(name: str) -> Result:
        pauses = iter(pauses_s)
        while True:
            try:
                return request(name)
            except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the OS's
                refusal, pause_s = _refusal(error), next(pauses, None)
                failure = f"{name} of {repository} at revision {revision}"
                if refusal is None and pause_s is not None:
                    logger.warning("Can't get %s, and trying again in %g s: %s", failure, pause_s, _cause(error))
                    if not is_over.wait(pause_s):
                        continue
                reason = refusal or f"{len(pauses_s) + 1} tries failed, the last with: {_cause(error)}."
                raise DeploymentError(f"model: Hugging Face did not supply {failure}. {reason}") from None

    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = [pool.submit(keep_trying, name) for name in names]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    finally:
        is_over.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _cause(error: Exception) -> str:
    """What went wrong, without the advice to check the connection that the hub's client wraps around it."""
    answer = next((cause for cause in _chain(error) if isinstance(cause, HfHubHTTPError)), None)
    if answer:
        return f"status {answer.response.status_code} from {answer.response.url.host}"  # a CDN's URL has a signature
    inner = error.__cause__ or error
    return " ".join(str(inner).split()).rstrip(".") or type(inner).__name__


def explain_unwritable(error: Exception) -> str:
    return f"Can't write to {constants.HF_HUB_CACHE}: {_cause(error)}. Set HF_HOME to a disk that takes it."


def _refusal(error: Exception) -> str | None:
    """Why another try would not help, and what would. None if another try might."""
    for cause in _chain(error):
        if isinstance(cause, OfflineModeIsEnabled):
            return "It is not in this host's cache, and HF_HUB_OFFLINE is set."
        if isinstance(cause, HfHubHTTPError):
            return _http_refusal(cause)
    if any(os.strerror(code) in str(error) for code in _DISK_ERRORS):  # Xet's errors have no errno
        return explain_unwritable(error)
    if isinstance(error, ValueError):
        return f"{_cause(error)}."
    if isinstance(error.__cause__, FileMetadataError):
        return f"{constants.ENDPOINT} does not answer as a hub does. Check HF_ENDPOINT."
    return None


def _http_refusal(error: HfHubHTTPError) -> str | None:
    status, request = error.response.status_code, error.response.request
    is_expired_link = status == 403 and request.method == "GET" and not str(request.url).startswith(constants.ENDPOINT)
    if status >= 500 or status in (408, 429) or is_expired_link:
        return None
    if isinstance(error, RevisionNotFoundError):
        return "It has no such revision. Set `revision` to one of its branches, tags or commits, or leave it out."
    if status in (401, 403):
        return (
            f"It answered {status}: `model` is no folder, and the repository is private, gated or misspelt. "
            "For the first two, Ray's processes need an HF_TOKEN that can read it."
        )
    if status == 404:
        return (
            "It answered 404. Check `model` and `revision`: they should name config.json, tokenizer.json, "
            f"and {INDEX_FILE} with its shards or else {UNSHARDED_FILE}."
        )
    return f"It answered {status}: {error.server_message or error.response.reason_phrase}."
