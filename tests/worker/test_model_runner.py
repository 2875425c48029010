"""The runner on the CPU: slots that change owners, and steps that are padded as for CUDA graphs."""

import pytest
import torch

from glm_ray.config.parallel import ParallelLayout
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import NewPages
from glm_ray.worker.model_runner import ModelRunner
from glm_ray.worker.page_tables import PageTables
from glm_ray.worker.pending_output import PendingOutput
from tests.support.checkpoints import random_prompt
from tests.support.comparison import PAGE
from tests.support.engines import assert_greedy, generate, start
from tests.support.speculation import replay_by_running_again


def test_a_slots_new_owner_never_sees_the_recurrent_state_of_the_last(checkpoint):
    """With one slot. The second prompt starts from zeros, and the third from a checkpoint of the first."""
    model = checkpoint(None, "glm5_next")
    first = random_prompt(2 * PAGE + 3)
    prompts = [first, random_prompt(5), [*first[: 2 * PAGE], 7, 8]]
    outputs = generate(start(model.folder, max_num_seqs=1), prompts, 4)
    assert_greedy(model, prompts, outputs)
    assert [tokens[0].cached_tokens for tokens in outputs] == [0, 0, 2 * PAGE]


def test_a_slot_that_changes_owner_within_a_step_has_the_last_owners_pages():
    tables = PageTables(ParallelLayout(1), Limits(16, 9, 48, 16, 2), spare_page=9, device=torch.device("cpu"))
    tables.extend([NewPages(0, 1, [3, 4]), NewPages(1, 0, [5]), NewPages(0, 0, [6, 7])])
    assert tables.on_device.tolist() == tables.on_host.tolist() == [[6, 7, 4], [5, 9, 9], [9, 9, 9]]


@pytest.mark.parametrize("family", ["glm4_moe", "glm5_next"])
def test_decode_steps_that_are_padded_as_for_graphs_and_read_late_give_the_same(checkpoint, monkeypatch, family):
    paddings, launch, launch_graph = [], ModelRunner.launch, ModelRunner._launch_decode_graph

    def launch_padded(runner, step, share, size):
        paddings.append(size - len(step.slots))
        return launch_graph(runner, step, share, size)

    def launch_with_graphs(runner, step):
        if not runner.decode_graphs.size_for(1):
            runner.capture_decode_graphs()
        return launch(runner, step)

    replay_by_running_again(monkeypatch)
    monkeypatch.setattr(ModelRunner, "_launch_decode_graph", launch_padded)
    monkeypatch.setattr(ModelRunner, "launch", launch_with_graphs)
    monkeypatch.setattr(PendingOutput, "done", lambda _: False)
    model, prompts = checkpoint(None, family), [random_prompt(length) for length in (1, 2, PAGE - 1, PAGE, 45)]
    assert_greedy(model, prompts, generate(start(model.folder, max_num_seqs=7), prompts, 8))
    assert max(paddings) == 2 and min(paddings) == 0
