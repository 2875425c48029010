"""What rank 0 sends to the earlier stages, over real links."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

from glm_ray.config.parallel import ParallelLayout
from glm_ray.ipc import transport
from glm_ray.ipc.scheduler_output import Encode
from glm_ray.replica.pipeline.follower import EarlyStageFollower
from glm_ray.replica.pipeline.stages import Stages
from glm_ray.worker.dummy_steps import dummy_step
from tests.support.client import wait_until

FRAME_BYTES = 2**16


def step_that_encodes(*canvases):
    step = dummy_step([1])
    step.encodes = [Encode([-1], 1, 1, 0 if canvas else 1, 2, canvas=canvas) for canvas in canvases]
    return step


def test_a_step_may_have_more_pixels_than_a_frame_holds(monkeypatch):
    monkeypatch.setattr(transport, "MAX_FRAME_BYTES", FRAME_BYTES)
    first, second, third = (bytes([value]) * (FRAME_BYTES * 3 // 4) for value in range(3))
    steps, launched = [step_that_encodes(first, b"", second), step_that_encodes(b"", third)], []

    def launch(step, share):
        launched.append(step)
        return SimpleNamespace(keep=None, own_share=bytes)

    def has_launched_all():
        follower.turn(early.receive())
        return len(launched) == len(steps)

    with ExitStack() as links:
        secret = transport.new_secret()
        leader, early = (links.enter_context(closing(transport.Endpoint("127.0.0.1", secret))) for _ in range(2))
        stages = Stages(leader, ParallelLayout(1, 1, 2), [leader.address, early.address], runner=None)
        follower = EarlyStageFollower(early, leader.address, None, leader.address, launch)
        for step in steps:
            stages.enter(step)
        wait_until(has_launched_all, "both steps to reach the first stage", 5)
    assert launched == steps
