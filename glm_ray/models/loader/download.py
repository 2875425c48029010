"""Downloads one commit of a Hugging Face repository into this host's cache. No torch.

Files are asked for by name, since a mirror may have no listing. The hub's client resumes a broken transfer five times,
and repeats a file's look-up for 23 s. It gives up at once on a 5xx for the file itself, and only warns of a full disk.
"""

import errno
import os
import re
import shutil
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import FileMetadataError, HfHubHTTPError, OfflineModeIsEnabled, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock

from glm_ray.config.model_files import read_json
from glm_ray.errors import DeploymentError
from glm_ray.log import logger

_Result = TypeVar("_Result")

_INDEX = "model.safetensors.index.json"
_UNSHARDED = "model.safetensors"
_DRAFT = "mtp.safetensors"  # some builds of GLM-4.7 leave it out of the index
_THREADS = 8
_FEW_PAUSES_S = (1, 2)  # while someone waits at a terminal, or the cache can stand in
_MANY_PAUSES_S = (1, 2, 4, 8, 15, 30, *[60] * 29)  # half an hour, for each file
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class Snapshot:
    """The files of one commit. Once the cache has them, nothing here touches the network or writes to the disk."""

    def __init__(self, repository: str, commit: str) -> None:
        self._repository, self._commit = repository, commit
        self.folder = _cache_of(repository) / "snapshots" / commit
        self._absences = _cache_of(repository) / ".no_exist" / commit  # where the hub's client notes them too

    def fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        missing = [name for name in required if not self._has(name)]
        unknown = [name for name in optional if not (self._has(name) or (self._absences / name).exists())]
        offered = self._offered(unknown, can_do_without=bool(required) and not missing)
        if offered or missing:
            with self._turn_for(required):
                self._remove_orphans()
                self._check_disk([*offered, *missing])
                self._each(self._download, offered)  # first, so that whoever finds the required ones finds these
                self._each(self._download, missing)
        return self.folder

    def fetch_weights(self, draft_layer: int | None = None) -> Path:
        self.fetch([_UNSHARDED] if self._has(_UNSHARDED) else [], [_INDEX])
        if not self._has(_INDEX):
            return self.fetch([_UNSHARDED], [_DRAFT])
        shards = read_json(self.folder / _INDEX).get("weight_map")
        if not (shards and isinstance(shards, dict) and all(map(_is_plain_name, shards.values()))):
            raise DeploymentError(f"{self.folder / _INDEX} should have a weight_map from tensors to their files.")
        # A build that drops the draft layer or the vision tower may still list their files.
        spare = (f".layers.{draft_layer}.", "visual.")
        required = {file for tensor, file in shards.items() if not any(part in tensor for part in spare)}
        return self.fetch(sorted(required), sorted({*shards.values(), _DRAFT} - required))

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    @contextmanager
    def _turn_for(self, names: Sequence[str]) -> Iterator[None]:
        """A host's replicas take turns, or each would count the other's unfinished files against the free disk."""
        lock = _cache_of(self._repository, ".locks") / f"glm-ray-{zlib.crc32(repr(names).encode())}.lock"
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(lock):
                yield
        except OSError as error:
            raise DeploymentError(f"model: {self._repository} is not wholly cached. {_unwritable(error)}") from None

    def _offered(self, names: list[str], can_do_without: bool) -> list[str]:
        """A cache that another program filled doesn't say which files the commit lacks."""
        try:
            answers = self._each(self._exists, names, is_brief=can_do_without)
        except DeploymentError as error:
            if not can_do_without:
                raise
            logger.warning("Going on with the cached files, which don't include %s. %s", ", ".join(names), error)
            return []
        return [name for name, exists in zip(names, answers, strict=True) if exists]

    def _exists(self, name: str) -> bool:
        self._look_up("config.json")  # a mirror that has yet to get the commit would deny every file
        try:
            self._look_up(name)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            with suppress(OSError):  # the cache may be read-only
                (self._absences / name).parent.mkdir(parents=True, exist_ok=True)
                (self._absences / name).touch()
            return False
        return True

    def _look_up(self, name: str) -> None:
        url = hf_hub_url(self._repository, name, revision=self._commit)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)

    def _remove_orphans(self) -> None:
        """A killed download leaves ETAG.UUID.incomplete, which no other resumes. A live one holds ETAG.lock."""
        for path in _cache_of(self._repository).glob("blobs/*.incomplete"):
            lock = _cache_of(self._repository, ".locks") / f"{path.name.partition('.')[0]}.lock"
            with suppress(OSError), WeakFileLock(lock, timeout=0.1):  # a timeout is an OSError
                path.unlink()

    def _check_disk(self, names: list[str]) -> None:
        """A file that is the same in another cached commit takes no space."""
        files = self._each(
            lambda name: hf_hub_download(self._repository, name, revision=self._commit, dry_run=True), names
        )
        sizes = [file.file_size or 0 for file in files if file.will_download]
        free_bytes = shutil.disk_usage(constants.HF_HUB_CACHE).free
        if sum(sizes) > free_bytes:
            raise DeploymentError(
                f"model: {self._repository} needs another {sum(sizes) / 1e9:,.2f} GB in {constants.HF_HUB_CACHE}, "
                f"and this host has {free_bytes / 1e9:,.2f} GB free there. Make room, or set HF_HOME to a larger disk."
            )
        if sizes:
            logger.info("Downloading %s MB of %s.", f"{sum(sizes) / 1e6:,.0f}", self._repository)

    def _download(self, name: str) -> None:
        hf_hub_download(self._repository, name, revision=self._commit)

    def _each(self, request: Callable[[str], _Result], names: list[str], is_brief: bool = False) -> list[_Result]:
        pauses_s = _FEW_PAUSES_S if is_brief else _MANY_PAUSES_S
        return _for_each(request, names, self._repository, self._commit, pauses_s)


def resolve(repository: str, revision: str) -> str:
    """The commit that `revision` names. If the hub can't say, the one in the cache's ref, which this never moves."""

    def request(name: str) -> str:
        return hf_hub_download(repository, name, revision=revision, dry_run=True).commit_hash

    try:
        [commit] = _for_each(request, ["config.json"], repository, revision, _FEW_PAUSES_S)
    except DeploymentError as error:
        cached = sorted(path.parent.name for path in _cache_of(repository).glob("snapshots/*/config.json"))
        hint = f" This host has files of {' and '.join(cached)}, which `revision` can name." if cached else ""
        raise DeploymentError(f"{error}{hint}") from None
    return commit


def write_ref(repository: str, name: str, commit: str) -> None:
    """Makes `commit` what the branch or tag means on this host while the hub can't say."""
    if is_commit(name) or not _is_plain_name(name):
        return
    ref = _cache_of(repository) / "refs" / name
    unfinished = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")
    with suppress(OSError):  # the cache may be read-only
        ref.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(commit)
        unfinished.replace(ref)


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and not name.startswith("/") and ".." not in name.split("/")


def _cache_of(repository: str, area: str = "") -> Path:
    return Path(constants.HF_HUB_CACHE, area, repo_folder_name(repo_id=repository, repo_type="model"))


def _for_each(
    request: Callable[[str], _Result], names: list[str], repository: str, revision: str, pauses_s: Sequence[float]
) -> list[_Result]:
    """Makes the requests side by side, and repeats those that fail. One that is refused ends them all."""
    is_over = threading.Event()

    def persist(name: str) -> _Result:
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
        futures = [pool.submit(persist, name) for name in names]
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
    """The client wraps a failed look-up in advice to check the connection."""
    answer = next((each for each in _chain(error) if isinstance(each, HfHubHTTPError)), None)
    if answer:
        return f"status {answer.response.status_code} from {answer.response.url.host}"  # a CDN's URL has a signature
    inner = error.__cause__ or error
    return " ".join(str(inner).split()).rstrip(".") or type(inner).__name__


def _unwritable(error: Exception) -> str:
    return f"Can't write to {constants.HF_HUB_CACHE}: {_cause(error)}. Set HF_HOME to a disk that takes it."


def _refusal(error: Exception) -> str | None:
    """Why asking again would not help, and what would. None if it might."""
    for each in _chain(error):
        if isinstance(each, OfflineModeIsEnabled):
            return "It is not in this host's cache, and HF_HUB_OFFLINE is set."
        if isinstance(each, HfHubHTTPError):
            return _http_refusal(each)
    if any(os.strerror(code) in str(error) for code in _DISK_ERRORS):  # Xet's errors have no errno
        return _unwritable(error)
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
            f"and {_INDEX} with its shards or else {_UNSHARDED}."
        )
    return f"It answered {status}: {error.server_message or error.response.reason_phrase}."
