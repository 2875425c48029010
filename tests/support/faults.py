"""Ranks that misbehave while a file exists in the folder $TEST_FAULTS, and the Serve application that has them.

    slow-ROLE-RANK      each step first sleeps for the seconds in the file
    hold-ROLE-RANK      a step waits if one of its sequences has the length in the file, or more
    compile-ROLE-RANK   the next step reports a late compilation
    hold-read-RANK      KV transfers wait
    fail-read-RANK      KV transfers fail; with fail-once-RANK, only the next one
    drop-page-RANK      the next KV transfer leaves a page out
    erase               KV transfers lose the kind of cache that the file names
    gpu                 ranks claim the GPU of tests/support/nvml, and add a byte to the file for each joule
    gpu-id              that GPU has the id in the file, and not GPU-0
    hungry-load         loading draws 500 W of that GPU
    slow-load-RANK      loading first sleeps for the seconds in the file
    hold-copy-RANK      copies to and from the host cache stop after their first piece
    fail-connect-RANK   the first all-reduce fails
    swap-exchange-RANK  in exchanges over a divided cache, the rank sends its parts to the wrong ranks
    check-PATH-RANK     the check of a fast path has the fault in the file: see faulty_check.py
    overlap-from        the file says from how many tokens a step may be overlapped. One that is makes `overlapped`
    graphs              a child process captures graphs and runs the preflight. A replay runs the function again
    memory-bytes        the file says how much memory a rank has
    report-growth       after each step, a rank writes to grown-ROLE-RANK what GPU memory it has taken since the start
    report-placement    a rank writes where Ray has put it to placed-ROLE-RANK, and goes no further

A rank makes the file `loading` when it begins to load, and `copying` when a copy is held.
"""

import os
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from glm_ray.ipc.kv_transfer import STAGING
from glm_ray.memory.sizing import Memory
from glm_ray.replica.rank import Rank

_STEP_JOULES = 4


class FaultyRank(Rank):
    """Like Rank, it imports torch late: Serve's own actors import this class."""

    check_program = "tests.support.faulty_check"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._faults = Path(os.environ["TEST_FAULTS"])

    def open(self, config):
        if self._has("report-placement"):
            self._report_placement()
        opened = super().open(config)
        self._on_step_thread(_use_one_core)
        gpu_id = (self._faults / "gpu-id").read_text() if self._has("gpu-id") else "GPU-0"
        return opened._replace(gpu_id=gpu_id) if self._has("gpu") else opened

    def _make_worker(self, settings):
        super()._make_worker(settings)
        if self._has("memory-bytes"):
            self._worker._memory_before_loading = lambda: Memory(int(self._number("memory-bytes")))
        if self._has("overlap-from"):
            self._overlap_short_steps()
        if self._has(f"swap-exchange-{self._rank}"):
            group_class = type(self._worker.group)
            all_to_all = group_class.all_to_all
            group_class.all_to_all = lambda group, x, out=None: all_to_all(group, x.flip(0), out)

    def _overlap_short_steps(self):
        from glm_ray.models import decoder
        from glm_ray.worker import base_runner

        def forward_overlapped(*arguments, forward=decoder.forward_overlapped):
            (self._faults / "overlapped").touch()
            return forward(*arguments)

        base_runner.MIN_OVERLAPPED_TOKENS = int(self._number("overlap-from"))
        decoder.forward_overlapped = forward_overlapped

    def connect(self, rendezvous_path, fast_paths):
        if self._has(f"fail-connect-{self._rank}"):
            raise OSError("a planted fault")
        return super().connect(rendezvous_path, fast_paths)

    def load(self, folder):
        (self._faults / "loading").touch()
        time.sleep(self._number(f"slow-load-{self._rank}"))
        return super().load(folder)

    def allocate(self, limits, weights_id):
        contact = super().allocate(limits, weights_id)
        if self._has("graphs"):
            self._on_step_thread(_warm_up_without_a_gpu, self._worker)
        self._break_steps(self._worker.stage_runner)
        if self._has("report-growth"):
            self._on_step_thread(self._report_growth, self._worker.stage_runner)
        if contact.connector:
            self._break_reads(self._ends.reader)
        return contact

    def map_host_cache(self, path):
        super().map_host_cache(path)
        copier = self._worker.host_copier
        for name in ("_pieces_of_load", "_pieces_of_store"):
            setattr(copier, name, partial(self._held_midway, getattr(copier, name)))

    def _held_midway(self, pieces_of, order):
        for piece in pieces_of(order):
            yield piece
            if self._has(f"hold-copy-{self._rank}"):
                (self._faults / "copying").touch()
                self._wait_while(lambda: self._has(f"hold-copy-{self._rank}"))

    def _report(self, progress):
        if self._has("hungry-load") and progress.startswith("loading"):
            time.sleep(0.02)
            self._draw(joules=10)
        super()._report(progress)

    def _has(self, name):
        return (self._faults / name).exists()

    def _take(self, name):
        """Whether a fault that happens once is due."""
        try:
            (self._faults / name).unlink()
        except FileNotFoundError:
            return False
        return True

    def _number(self, name):
        try:
            return float((self._faults / name).read_text() or 0)
        except FileNotFoundError:
            return 0

    def _wait_while(self, is_held):
        while is_held() and not self._stopping.is_set():
            time.sleep(0.01)

    def _draw(self, joules):
        with (self._faults / "gpu").open("ab") as counter:
            counter.write(bytes(joules))

    def _report_placement(self):
        import ray

        mask = os.environ["CUDA_VISIBLE_DEVICES"]
        strategy = ray.util.placement_group_table(ray.util.get_current_placement_group())["strategy"]
        (self._faults / f"placed-{self._role}-{self._rank}").write_text(f"{strategy} {mask} {self._gpu_index}")
        time.sleep(600)  # there is no such GPU to load onto

    def _report_growth(self, runner):
        import torch

        launch, start_bytes = runner.launch, torch.cuda.memory_reserved()

        def reporting_launch(*arguments):
            output = launch(*arguments)
            grown_bytes = torch.cuda.memory_reserved() - start_bytes
            (self._faults / f"grown-{self._role}-{self._rank}").write_text(str(grown_bytes))
            return output

        runner.launch = reporting_launch

    def _break_steps(self, runner):
        launch, name = runner.launch, f"{self._role}-{self._rank}"

        def faulty_launch(step, *activations):
            time.sleep(self._number(f"slow-{name}"))
            self._wait_while(lambda: 0 < self._number(f"hold-{name}") <= max(step.lengths))
            if self._take(f"compile-{name}"):
                self._compiles_late("a_planted_kernel")
            if self._has("gpu"):
                self._draw(_STEP_JOULES)
            return launch(step, *activations)

        runner.launch = faulty_launch

    def _break_reads(self, reader):
        start_read, is_done, pulls = reader.start_read, reader.is_done, {}

        def faulty_read(pull):
            self._wait_while(lambda: self._has(f"hold-read-{self._rank}"))
            if self._has(f"fail-read-{self._rank}") or self._take(f"fail-once-{self._rank}"):
                raise OSError("a planted fault")
            if len(pull.local_rows) > 1 and pull.strip.local_pool != STAGING and self._take(f"drop-page-{self._rank}"):
                reader.cache.pools[pull.strip.local_pool][pull.local_rows[-1]] = 0
                pull = replace(pull, remote_rows=pull.remote_rows[:-1], local_rows=pull.local_rows[:-1])
            handle = start_read(pull)
            pulls[handle] = pull
            return handle

        def faulty_check(handle):
            done = is_done(handle)
            if done and (pull := pulls.pop(handle, None)) and self._has("erase"):
                self._erase(reader.cache, pull, kind=(self._faults / "erase").read_text())
            return done

        reader.start_read, reader.is_done = faulty_read, faulty_check

    def _erase(self, cache, pull, kind):
        """Zeroes what has arrived of the caches whose declared names end in `kind`. The pools have one layout."""
        import torch

        pool = cache.pools[pull.strip.local_pool]
        for name, view in cache.views.items():
            if name.endswith(f".{kind}") and view.untyped_storage().data_ptr() == pool.data_ptr():
                view.view(torch.uint8)[pull.local_rows] = 0


def _warm_up_without_a_gpu(worker):
    import pytest

    from tests.support.speculation import replay_by_running_again

    replay_by_running_again(pytest.MonkeyPatch())
    worker._warm_up(worker.stage_runner)


def _use_one_core():
    """Tests share the cores, and their tensors are too small to gain from a second thread."""
    import torch

    torch.set_num_threads(1)


def build(args):
    from glm_ray.app import build_with

    return build_with(args, FaultyRank)
