"""The real application, with shards that misbehave while a file exists in the folder $TEST_FAULTS."""

import os
import time
from pathlib import Path

import ray

from glm_ray.actors.shard import Shard
from glm_ray.app import build_with


def _fault(name):
    return Path(os.environ["TEST_FAULTS"], name)


def _delay_s(name):
    try:
        return float(_fault(name).read_text() or 0)
    except FileNotFoundError:
        return 0


class FaultyShard(Shard):
    def load(self, folder):
        time.sleep(_delay_s(f"slow-load-{self._rank}"))
        if _fault("report-placement").exists():
            self._report_placement()
        return super().load(folder)

    def _report_placement(self):
        from glm_ray.engine.cards import card_index

        mask = os.environ["CUDA_VISIBLE_DEVICES"]
        strategy = ray.util.placement_group_table(ray.util.get_current_placement_group())["strategy"]
        _fault(f"placed-{self._role}-{self._rank}").write_text(f"{strategy} {mask} {card_index(self._card, mask)}")
        time.sleep(600)  # there is no such card to load onto

    def allocate(self, limits):
        contact = super().allocate(limits)
        self._break_steps(self._worker.runner)
        if contact.mover:
            self._break_reads(self._port)
        return contact

    def _break_steps(self, runner):
        launch, name = runner.launch, f"{self._role}-{self._rank}"

        def faulty_launch(step):
            time.sleep(_delay_s(f"slow-{name}"))
            while 0 < _delay_s(f"hold-{name}") <= max(step.lengths):  # the file holds a length
                time.sleep(0.01)
            return launch(step)

        runner.launch = faulty_launch

    def _break_reads(self, port):
        start_read = port.start_read

        def faulty_read(pull):
            while _fault(f"hold-read-{self._rank}").exists():
                time.sleep(0.01)
            if _fault(f"fail-read-{self._rank}").exists():
                raise OSError("a planted fault")
            if _fault(f"drop-page-{self._rank}").exists() and len(pull.local_pages) > 1:
                _fault(f"drop-page-{self._rank}").unlink()
                port.memory[pull.local_pages.pop()] = 0
                pull.remote_pages.pop()
            return start_read(pull)

        port.start_read = faulty_read


def build(args):
    return build_with(args, FaultyShard)
