"""The real application, with shards that misbehave while a file exists in the folder $TEST_FAULTS."""

import os
import time
from pathlib import Path

import ray

from glm_ray.app import build_with
from glm_ray.memory.sizing import Memory
from glm_ray.replica.rank import Rank


def _fault(name):
    return Path(os.environ["TEST_FAULTS"], name)


def _delay_s(name):
    try:
        return float(_fault(name).read_text() or 0)
    except FileNotFoundError:
        return 0


class FaultyRank(Rank):
    def open(self, config):
        if _fault("report-placement").exists():
            self._report_placement()
        opened = super().open(config)
        if _fault("memory-bytes").exists():
            self._worker._memory_before_loading = lambda: Memory(int(_fault("memory-bytes").read_text()))
        return opened._replace(gpu_id="GPU-0") if _fault("gpu").exists() else opened

    def connect(self, rendezvous_path):
        if _fault(f"fail-connect-{self._rank}").exists():
            raise OSError("a planted fault")
        return super().connect(rendezvous_path)

    def _report(self, progress):
        if _fault("hungry-load").exists() and progress.startswith("loading"):  # 500 W
            time.sleep(0.02)
            with _fault("gpu").open("ab") as gpu:
                gpu.write(bytes(10))
        super()._report(progress)

    def load(self, folder):
        _fault("loading").touch()
        time.sleep(_delay_s(f"slow-load-{self._rank}"))
        return super().load(folder)

    def _report_placement(self):
        mask = os.environ["CUDA_VISIBLE_DEVICES"]
        strategy = ray.util.placement_group_table(ray.util.get_current_placement_group())["strategy"]
        _fault(f"placed-{self._role}-{self._rank}").write_text(f"{strategy} {mask} {self._gpu_index}")
        time.sleep(600)  # there is no such GPU to load onto

    def allocate(self, limits):
        contact = super().allocate(limits)
        self._break_steps(self._worker.runner)
        if contact.connector:
            self._break_reads(self._reader)
        return contact

    def _break_steps(self, runner):
        launch, name = runner.launch, f"{self._role}-{self._rank}"

        def faulty_launch(step):
            time.sleep(_delay_s(f"slow-{name}"))
            while 0 < _delay_s(f"hold-{name}") <= max(step.lengths):  # the file holds a length
                time.sleep(0.01)
            if _fault(f"compile-{name}").exists():
                _fault(f"compile-{name}").unlink()
                self._compiles_late("a_planted_kernel")
            if _fault("gpu").exists():
                with _fault("gpu").open("ab") as gpu:
                    gpu.write(bytes(4))
            return launch(step)

        runner.launch = faulty_launch

    def _break_reads(self, port):
        start_read, is_done, pulls = port.start_read, port.is_done, {}

        def faulty_read(pull):
            while _fault(f"hold-read-{self._rank}").exists():
                time.sleep(0.01)
            if _fault(f"fail-read-{self._rank}").exists():
                raise OSError("a planted fault")
            if _fault(f"fail-once-{self._rank}").exists():
                _fault(f"fail-once-{self._rank}").unlink()
                raise OSError("a planted fault")
            if _fault(f"drop-page-{self._rank}").exists() and len(pull.local_pages) > 1:
                _fault(f"drop-page-{self._rank}").unlink()
                port.cache.pages[pull.local_pages.pop()] = 0
                pull.remote_pages.pop()
            handle = start_read(pull)
            pulls[handle] = pull
            return handle

        def faulty_check(handle):
            done = is_done(handle)
            if done and handle in pulls:
                _erase(port.cache, pulls.pop(handle), self._worker._model.cache)
            return done

        port.start_read, port.is_done = faulty_read, faulty_check


def _erase(cache, pull, declared):
    """Zero what has arrived of one kind of cache: the last part of its declared name is in the file `erase`."""
    import torch

    from glm_ray.models.interface import PagedCacheSpec

    kind = _fault("erase").read_text() if _fault("erase").exists() else None
    for each in (each for each in declared if each.name.endswith(f".{kind}")):
        blocks = pull.local_pages if isinstance(each, PagedCacheSpec) else list(pull.slots or ())[1:]
        cache.views[each.name].view(torch.uint8)[blocks] = 0


def build(args):
    return build_with(args, FaultyRank)
