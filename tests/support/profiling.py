"""Which GPU kernels ran: in this process, or in the shards of a server while the file `profile` is in $TEST_FAULTS."""

import json
import os
from collections import Counter
from pathlib import Path

from glm_ray.app import build_with
from glm_ray.replica.rank import Rank

HOPPER_PREFILL_KERNELS = {"gemm", "pack", "chunk_attention"}
HOPPER_DECODE_KERNELS = {"skinny_gemm", "skinny_down"}
PORTABLE_GEMM = "_gemm"


def gpu_profile():
    from torch.profiler import ProfilerActivity, profile

    return profile(activities=[ProfilerActivity.CUDA], acc_events=True)


def launch_counts(profiler):
    return Counter(event.name for event in profiler.events() if event.device_type.name == "CUDA")


def _start_the_profiler_once():
    """Its first start takes seconds, which a step must not, and works only on the thread that imported torch."""
    with gpu_profile():
        pass


class ProfiledRank(Rank):
    """Its first step without the file writes the counts beside it."""

    def allocate(self, limits, weights_id):
        contact = super().allocate(limits, weights_id)
        folder, launch, running = Path(os.environ["TEST_FAULTS"]), self._worker.runner.launch, []

        def profiled_launch(step):
            if (folder / "profile").exists():
                if not running:
                    running.append(gpu_profile())
                    running[0].start()
            elif running:
                running[0].stop()
                counts = launch_counts(running.pop())
                (folder / f"kernels-{self._role}-{self._rank}.json").write_text(json.dumps(counts))
            return launch(step)

        self._on_step_thread(_start_the_profiler_once)
        self._worker.runner.launch = profiled_launch
        return contact


def build(args):
    return build_with(args, ProfiledRank)
