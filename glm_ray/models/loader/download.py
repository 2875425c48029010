"""Downloads one commit of a Hugging Face repository into this host's cache. No torch.

Every download goes through here. Files are requested by name, since a mirror may have no listing.
"""

import re
import shutil
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock

from glm_ray.config.checkpoint_files import (
    DRAFT_FILE,
    INDEX_FILE,
    UNSHARDED_FILE,
    absence_note,
    read_json,
    required_files,
    tower_files,
)
from glm_ray.config.vision_files import PROCESSOR_FILES
from glm_ray.errors import DeploymentError
from glm_ray.log import logger
from glm_ray.models.loader.retries import Result, explain_unwritable, request_files
from glm_ray.models.loader.stage_tensors import StageTensors

_PROGRESS_PERIOD_S = 0.5
_STAT_BLOCK_BYTES = 512


class DownloadProgress(NamedTuple):
    """Of the files that are being fetched together, without those that were cached."""

    arrived_bytes: int
    total_bytes: int

    def __str__(self) -> str:
        return f"{self.arrived_bytes / 1e6:,.0f} of {self.total_bytes / 1e6:,.0f} MB"


OnProgress = Callable[[DownloadProgress], None]  # it may be called from another thread


class Snapshot:
    """The files of one commit. Once the cache has them, nothing here touches the network or writes to the disk."""

    def __init__(self, repository: str, commit: str, on_progress: OnProgress | None = None) -> None:
        self.commit = commit
        self.folder = _cache_of(repository) / "snapshots" / commit
        self._repository = repository
        self._on_progress = on_progress

    def fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        missing = [name for name in required if not self._has(name)]
        available = self._available(optional, can_do_without=bool(required) and not missing)
        if available or missing:
            with self._host_lock(required):
                self._remove_orphans()
                total_bytes = self._bytes_to_download([*available, *missing])
                self._check_disk(total_bytes)
                with self._reporting_progress(total_bytes):
                    # The optional files come first, so that whoever finds the required ones finds these too.
                    self._request(self._download, available)
                    self._request(self._download, missing)
        return self.folder

    def fetch_weights(self, tensors: StageTensors | None = None) -> Path:
        """The files that hold `tensors`, or else all."""
        draft_layer = tensors.draft_layer if tensors else None
        draft_files = [DRAFT_FILE] if draft_layer else []
        # With an unsharded file in the cache, the start goes on even if the hub can't say whether there is an index.
        self.fetch([UNSHARDED_FILE] if self._has(UNSHARDED_FILE) else [], [INDEX_FILE])
        if not self._has(INDEX_FILE):
            return self.fetch([UNSHARDED_FILE], draft_files)
        wanted = {name: file for name, file in self._index().items() if not tensors or tensors.includes(name)}
        required = required_files(wanted, draft_layer)
        return self.fetch(sorted(required), sorted({*wanted.values(), *draft_files} - required))

    def fetch_vision_files(self) -> None:
        """All that `read_config` needs to know whether there is a tower, so that its answer stays as weights arrive."""
        self.fetch(["config.json"], [*PROCESSOR_FILES, INDEX_FILE])
        if self._has(INDEX_FILE):
            files = sorted(tower_files(self._index()))
            self._available(files, can_do_without=True)  # which notes those that are absent

    def _index(self) -> dict[str, str]:
        file_of = read_json(self.folder / INDEX_FILE).get("weight_map")
        if not (file_of and isinstance(file_of, dict) and all(map(_is_plain_name, file_of.values()))):
            raise DeploymentError(f"{self.folder / INDEX_FILE} should have a weight_map from tensors to their files.")
        return file_of

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    @contextmanager
    def _host_lock(self, names: Sequence[str]) -> Iterator[None]:
        """A host's stages download one at a time, or each would count the other's files against the free disk."""
        are_weights = any(name.endswith(".safetensors") for name in names)  # of whichever stage
        kind = "weights" if are_weights else zlib.crc32(repr(names).encode())
        lock = _cache_of(self._repository, ".locks") / f"glm-ray-{kind}.lock"
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(lock):
                yield
        except OSError as error:
            raise DeploymentError(
                f"model: {self._repository} is not wholly cached. {explain_unwritable(error)}"
            ) from None

    def _available(self, names: Sequence[str], can_do_without: bool) -> list[str]:
        """Those that the commit has, and the cache not yet. One that another program filled may not note absences."""
        names = [name for name in names if not (self._has(name) or absence_note(self.folder, name).exists())]
        try:
            answers = self._request(self._exists, names, is_patient=not can_do_without)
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
                note = absence_note(self.folder, name)
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
            return False
        return True

    def _look_up(self, name: str) -> None:
        url = hf_hub_url(self._repository, name, revision=self.commit)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)

    def _remove_orphans(self) -> None:
        """A killed download leaves ETAG.UUID.incomplete, which nothing resumes. One that still runs holds ETAG.lock."""
        for path in _cache_of(self._repository).glob("blobs/*.incomplete"):
            lock = _cache_of(self._repository, ".locks") / f"{path.name.partition('.')[0]}.lock"
            with suppress(OSError), WeakFileLock(lock, timeout=0.1):  # a timeout is an OSError
                path.unlink()

    def _bytes_to_download(self, names: list[str]) -> int:
        """A file that is the same in another cached commit takes no space."""

        def size_bytes(name: str) -> int:
            file = hf_hub_download(self._repository, name, revision=self.commit, dry_run=True)
            return (file.file_size or 0) if file.will_download else 0

        return sum(self._request(size_bytes, names))

    def _check_disk(self, needed_bytes: int) -> None:
        """The hub's client only warns of a full disk."""
        free_bytes = shutil.disk_usage(constants.HF_HUB_CACHE).free
        if needed_bytes > free_bytes:
            raise DeploymentError(
                f"model: {self._repository} needs another {needed_bytes / 1e9:,.2f} GB in {constants.HF_HUB_CACHE}, "
                f"and this host has {free_bytes / 1e9:,.2f} GB free there. Make room, or set HF_HOME to a larger disk."
            )

    @contextmanager
    def _reporting_progress(self, total_bytes: int) -> Iterator[None]:
        """The hub's client reports only to its own progress bars, so a thread watches the cache grow."""
        if total_bytes:
            logger.info("Downloading %s MB of %s.", f"{total_bytes / 1e6:,.0f}", self._repository)
        on_progress = self._on_progress
        if not (on_progress and total_bytes):
            yield
            return
        bytes_before, has_ended = self._cached_bytes(), threading.Event()

        def watch() -> None:
            while not has_ended.wait(_PROGRESS_PERIOD_S):
                on_progress(DownloadProgress(min(self._cached_bytes() - bytes_before, total_bytes), total_bytes))

        watcher = threading.Thread(target=watch, name="download-progress", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()
        on_progress(DownloadProgress(total_bytes, total_bytes))

    def _cached_bytes(self) -> int:
        """By the blocks in use, since a file's length may be set before its bytes arrive."""
        total_bytes = 0
        for path in _cache_of(self._repository).glob("blobs/*"):
            with suppress(OSError):  # a finished file has just been renamed
                total_bytes += path.stat().st_blocks * _STAT_BLOCK_BYTES
        return total_bytes

    def _download(self, name: str) -> None:
        hf_hub_download(self._repository, name, revision=self.commit)

    def _request(self, request: Callable[[str], Result], names: list[str], is_patient: bool = True) -> list[Result]:
        return request_files(request, names, self._repository, self.commit, is_patient)


def resolve(repository: str, revision: str) -> str:
    """The commit that `revision` names. If the hub can't say, the one in the cache's ref, which this never moves."""

    def request(name: str) -> str:
        return hf_hub_download(repository, name, revision=revision, dry_run=True).commit_hash

    try:
        [commit] = request_files(request, ["config.json"], repository, revision, is_patient=False)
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
